use ferrox_kernel_ir::Access;
use ferrox_program::{Launch, Program, ThunkKind};

use crate::{after, compile, kinds};

/// A scan of four steps over `%xs`, of type `stack`, with the carries `%x` and `%ys`. The `step` makes `%y` and `%zs`
/// of those, of `%i` and of `%own`, which is its slice of `%xs`.
fn scan(stack: &str, x: &str, step: &str) -> String {
    let (layer, sizes) = (&stack[2..], stack[2..].rsplit_once('x').unwrap().0.replace('x', ", "));
    format!(
        "(%xs: <{stack}>, %first: <{x}>, %at: <i32>) -> (<{x}>, <{stack}>) {{
        %c0 = s.constant dense<0> : <i32>
        %zeros = s.constant dense<0.0> : <{stack}>
        %r:3 = s.while(%i = %c0, %x = %first, %ys = %zeros) : <i32>, <{x}>, <{stack}>
        cond {{
            %n = s.constant dense<4> : <i32>
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        }} do {{
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            %own = s.dynamic_slice %xs, %i, %c0, %c0, sizes = [1, {sizes}]
                : (<{stack}>, <i32>, <i32>, <i32>) -> <1x{layer}>
            {step}
            s.return %next, %y, %zs : <i32>, <{x}>, <{stack}>
        }}
        return %r#1, %r#2 : <{x}>, <{stack}> }}"
    )
}

/// Each step writes `%x` to its layer's cache, and multiplies it by `read`.
fn cached(read: &str) -> String {
    let step = format!(
        "%new = s.dynamic_update_slice %own, %x, %c0, %at, %c0
            : (<1x2048x2048xf32>, <1x1x2048xf32>, <i32>, <i32>, <i32>) -> <1x2048x2048xf32>
        %both = s.add %own, %new : <1x2048x2048xf32>
        %y = s.dot_general %x, {read}, batching_dims = [0] x [0], contracting_dims = [2] x [1]
            : (<1x1x2048xf32>, <1x2048x2048xf32>) -> <1x1x2048xf32>
        %zs = s.dynamic_update_slice %ys, %new, %i, %c0, %c0
            : (<4x2048x2048xf32>, <1x2048x2048xf32>, <i32>, <i32>, <i32>) -> <4x2048x2048xf32>"
    );
    after("caches", &scan("4x2048x2048xf32", "1x1x2048xf32", &step))
}

#[test]
fn a_scanned_cache_is_updated_by_its_new_row_alone() {
    for read in ["%new", "%own"] {
        let graph = cached(read);
        assert_eq!(graph.matches("dynamic-update-slice").count(), 1, "{graph}");
        assert!(graph.contains("f32[4,2048,2048] = dynamic-update-slice") && !graph.contains("broadcast"), "{graph}");
    }
}

#[test]
fn a_cache_that_is_read_in_both_states_keeps_its_copy() {
    assert_eq!(cached("%both").matches("dynamic-update-slice").count(), 2);
}

/// Divides each row of `%x` by its sum, and multiplies the result by `%w`.
fn normalised_matmul(rows: usize, [k, n]: [usize; 2]) -> String {
    format!(
        "%zero = s.constant dense<0.0> : <bf16>
        %sums = s.reduce(%x init: %zero) applies s.add across dimensions = [1]
            : (<{rows}x{k}xbf16>, <bf16>) -> <{rows}xbf16>
        %wide = s.broadcast_in_dim %sums, dims = [0] : (<{rows}xbf16>) -> <{rows}x{k}xbf16>
        %h = s.divide %x, %wide : <{rows}x{k}xbf16>
        %y = s.dot_general %h, %w, contracting_dims = [1] x [0]
            : (<{rows}x{k}xbf16>, <{k}x{n}xbf16>) -> <{rows}x{n}xbf16>"
    )
}

fn launches(program: &Program) -> Vec<&Launch> {
    let mut launches = Vec::new();
    program.root.for_all(&mut |thunk| {
        if let ThunkKind::Kernel(launch) = &thunk.kind {
            launches.push(launch);
        }
    });
    launches
}

fn normalised_layer(rows: usize) -> Program {
    let body = normalised_matmul(rows, [1024, 8192]);
    compile(&format!(
        "(%x: <{rows}x1024xbf16>, %w: <1024x8192xbf16>) -> <{rows}x8192xbf16> {{ {body}
        return %y : <{rows}x8192xbf16> }}"
    ))
}

#[test]
fn a_norm_of_few_rows_is_the_prologue_of_its_matmul() {
    assert_eq!([1, 2, 9].map(|rows| kinds(&normalised_layer(rows)).len()), [1, 1, 2]);
}

#[test]
fn stacked_weights_are_read_in_place_and_prefetched_by_the_norm_before_them() {
    let matmul = normalised_matmul(16, [2048, 2048]);
    let step = format!(
        "%w = s.reshape %own : (<1x2048x2048xbf16>) -> <2048x2048xbf16>
        {matmul}
        %zs = s.negate %ys : <4x2048x2048xbf16>"
    );
    let text = scan("4x2048x2048xbf16", "16x2048xbf16", &step).replace("%r#1, %r#2", "%r#1, %xs");
    let (program, layer_bytes) = (compile(&text), 2048 * 2048 * 2);
    let (mut streamed, mut prefetched) = (Vec::new(), Vec::new());
    for launch in launches(&program) {
        let kernel = &program.kernels[launch.kernel].ir;
        if let &[weights] = &kernel.streamed[..] {
            assert_eq!(kernel.buffers[weights as usize].access, Access::EarlyRead);
            streamed.push((launch.buffers[weights as usize].offset, launch.buffers[weights as usize].bytes));
        } else if kernel.prefetches {
            prefetched
                .extend(launch.buffers.iter().filter(|slice| slice.allocation == 0).map(|slice| slice.offset).next());
        }
    }
    assert_eq!(streamed, [0, 1, 2, 3].map(|layer| (layer * layer_bytes, layer_bytes)));
    assert_eq!(prefetched, [0, 1, 2, 3].map(|layer| layer * layer_bytes));
}

#[test]
fn weights_that_fit_in_the_cache_are_left_there() {
    let evicts = |n: usize| {
        let body = normalised_matmul(1, [1024, n]);
        let text = format!(
            "(%x: <1x1024xbf16>, %w: <1024x{n}xbf16>) -> <1x{n}xbf16> {{ {body}
            return %y : <1x{n}xbf16> }}"
        );
        compile(&text).kernels.iter().any(|kernel| kernel.ir.evicts_streamed)
    };
    assert_eq!([12_800, 12_864].map(evicts), [false, true]);
}

#[test]
fn a_loop_over_weights_loads_its_first_iteration_before_the_wait() {
    let program = compile(
        "(%x: <1x3072xbf16>, %w: <3072x16384xbf16>) -> <1x16384xbf16> {
        %y = s.dot_general %x, %w, contracting_dims = [1] x [0] : (<1x3072xbf16>, <3072x16384xbf16>) -> <1x16384xbf16>
        return %y : <1x16384xbf16> }",
    );
    let (early, rest) = program.kernels[0].ptx.as_ref().unwrap().split_once("griddepcontrol.wait").unwrap();
    let [early, looped] =
        [early, rest.split_once("nounroll").unwrap().1].map(|part| part.matches("L2::cache_hint").count());
    assert!(early > 0 && early == looped, "{early} early loads, and {looped} in the loop");
}
