use ferrox_compiler::CompileError;
use ferrox_device_model::Target;
use ferrox_ir::{Callee, ElementType};
use ferrox_program::{Program, ThunkKind};
use itertools::Itertools;

use crate::module;

fn compile_for(card: &str, text: &str) -> Result<Program, CompileError> {
    ferrox_compiler::compile(&module(text), &Target::named(card).unwrap())
}

#[test]
fn turing_gives_the_libraries_no_bf16() {
    let text = "(%x: <T>, %w: <3x3x32x32xbf16>, %m: <M>) -> (<T>, <M>) {
        %y = s.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f],
            window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
            : (<T>, <3x3x32x32xbf16>) -> <T>
        %p = s.dot_general %m, %m, contracting_dims = [1] x [0] : (<M>, <M>) -> <M>
        return %y, %p : <T>, <M> }";
    let text = text.replace("<T>", "<8x32x32x32xbf16>").replace("<M>", "<2048x2048xbf16>");
    for (card, expected) in [("sm_75", ElementType::F32), ("sm_80", ElementType::Bf16)] {
        let mut elements = Vec::new();
        compile_for(card, &text).unwrap().root.for_all(&mut |thunk| match &thunk.kind {
            ThunkKind::Call { callee: Callee::Gemm(gemm), .. } => elements.push(gemm.operands[0]),
            ThunkKind::Call { callee: Callee::Convolution(spec), .. } => elements.push(spec.element),
            _ => {}
        });
        assert_eq!(elements, [expected; 2], "{card}");
    }
}

#[test]
fn a_kernel_that_no_card_could_launch_is_refused() {
    let count = 2100;
    let list = |item: &dyn Fn(usize) -> String| (0..count).map(item).join(", ");
    let (types, scalars) = (list(&|_| "<2xf32>".into()), list(&|i| format!("%a{i}: <f32>, %b{i}: <f32>")));
    let text = format!(
        "({}) -> ({types}) {{
        %r:{count} = \"s.sort\"({}) ({{ ^bb0({scalars}):
            %less = s.compare LT, %a0, %b0 : (<f32>, <f32>) -> <i1>
            s.return %less : <i1>
        }}) {{dimension = 0 : i64}} : ({types}) -> ({types})
        return {} : {types} }}",
        list(&|i| format!("%x{i}: <2xf32>")),
        list(&|i| format!("%x{i}")),
        list(&|i| format!("%r#{i}")),
    );
    let error = compile_for("sm_80", &text).err().unwrap().to_string();
    assert!(error.ends_with("arguments, and sm_80 allows 4095"), "{error}");
}
