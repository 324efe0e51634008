use ferrox_kernel_ir::Access;
use ferrox_program::Program;

use crate::{after, arena_bytes, compile, kinds};

fn dot(result: &str, lhs: &str, rhs: &str, [m, k, n]: [usize; 3], ty: &str) -> String {
    format!(
        "{result} = s.dot_general {lhs}, {rhs}, contracting_dims = [1] x [0]
            : (<{m}x{k}x{ty}>, <{k}x{n}x{ty}>) -> <{m}x{n}x{ty}>"
    )
}

/// A matmul and the `tanh` of its result.
fn layer(sizes: [usize; 3], ty: &str) -> Program {
    let [m, k, n] = sizes;
    compile(&format!(
        "(%x: <{m}x{k}x{ty}>, %w: <{k}x{n}x{ty}>) -> <{m}x{n}x{ty}> {{ {}
        %z = s.tanh %y : <{m}x{n}x{ty}>
        return %z : <{m}x{n}x{ty}> }}",
        dot("%y", "%x", "%w", sizes, ty)
    ))
}

fn uses_tensor_cores(program: &Program) -> bool {
    program.kernels.iter().any(|kernel| kernel.ptx.as_ref().unwrap().contains("mma.sync"))
}

#[test]
fn a_skinny_matmul_is_one_kernel_with_its_neighbour() {
    let skinny = layer([32, 512, 1024], "f32");
    assert_eq!((kinds(&skinny), uses_tensor_cores(&skinny)), (vec!["kernel"], true));
}

#[test]
fn a_vector_of_f32_keeps_all_its_bits() {
    assert!(!uses_tensor_cores(&layer([1, 4096, 4096], "f32")));
    assert!(uses_tensor_cores(&layer([1, 4096, 4096], "bf16")));
}

#[test]
fn weights_are_read_before_the_previous_kernel_ends() {
    let buffers = layer([8, 512, 64], "bf16").kernels[0].ir.buffers.clone();
    assert_eq!(buffers.iter().filter(|buffer| buffer.access == Access::EarlyRead).count(), 1);
}

#[test]
fn what_lies_between_two_matmuls_is_not_stored() {
    let program = compile(&format!(
        "(%q: <256x64xf32>, %a: <64x8192xf32>, %b: <8192x64xf32>) -> <256x64xf32> {{ {}
        %t = s.tanh %s : <256x8192xf32>
        {}
        return %g : <256x64xf32> }}",
        dot("%s", "%q", "%a", [256, 64, 8192], "f32"),
        dot("%g", "%t", "%b", [256, 8192, 64], "f32")
    ));
    // The K dimension of the second is split, and another kernel adds the pieces.
    assert_eq!(kinds(&program), ["kernel", "kernel"]);
    assert!(arena_bytes(&program) <= 256 * 8192 * 4 / 4);
}

#[test]
fn matmuls_of_one_operand_in_a_loop_become_one() {
    let text = format!(
        "(%x: <4x256xf32>, %a: <256x256xf32>, %b: <256x256xf32>, %go: <i1>) -> <4x256xf32> {{
        %y = s.while(%h = %x) : <4x256xf32> cond {{ s.return %go : <i1> }} do {{ {} {}
            %next = s.multiply %p, %q : <4x256xf32>
            s.return %next : <4x256xf32>
        }}
        return %y : <4x256xf32> }}",
        dot("%p", "%h", "%a", [4, 256, 256], "f32"),
        dot("%q", "%h", "%b", [4, 256, 256], "f32")
    );
    let graph = after("simplify-core", &text);
    assert_eq!(graph.matches("= dot").count(), 1, "{graph}");
    assert!(graph.find("= concatenate").unwrap() < graph.find("= while").unwrap(), "{graph}");
}
