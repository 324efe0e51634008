use crate::{arena_bytes, compile, kinds};

const SOFTMAX: &str = "
    %low = s.constant dense<0xFF800000> : <f32>
    %zero = s.constant dense<0.0> : <f32>
    %max = s.reduce(%x init: %low) applies s.maximum across dimensions = [1] : (<8192x1024xf32>, <f32>) -> <8192xf32>
    %maxima = s.broadcast_in_dim %max, dims = [0] : (<8192xf32>) -> <8192x1024xf32>
    %shifted = s.subtract %x, %maxima : <8192x1024xf32>
    %exp = s.exponential %shifted : <8192x1024xf32>
    %sum = s.reduce(%exp init: %zero) applies s.add across dimensions = [1] : (<8192x1024xf32>, <f32>) -> <8192xf32>
    %total = s.broadcast_in_dim %sum, dims = [0] : (<8192xf32>) -> <8192x1024xf32>
    %y = s.divide %exp, %total : <8192x1024xf32>";

#[test]
fn a_softmax_is_one_kernel_that_reads_each_element_once_in_vectors() {
    let program =
        compile(&format!("(%x: <8192x1024xf32>) -> <8192x1024xf32> {{ {SOFTMAX} return %y : <8192x1024xf32> }}"));
    assert_eq!((kinds(&program), arena_bytes(&program)), (vec!["kernel"], 0));
    let kernel = &program.kernels[0];
    let count = |instruction: &str| {
        kernel.ptx.as_ref().unwrap().lines().filter(|line| line.contains(instruction) && line.contains(".v4.")).count()
    };
    let vectors_per_thread = 8192 * 1024 / 4 / kernel.ir.threads as usize;
    let ferrox_program::ThunkKind::Kernel(launch) = &program.root.thunks[0].kind else { unreachable!() };
    assert_eq!([count("ld.global"), count("st.global")], [vectors_per_thread / launch.blocks as usize; 2]);
}

#[test]
fn column_sums_are_taken_in_the_pass_that_makes_the_rows() {
    let program = compile(&format!(
        "(%x: <8192x1024xf32>) -> <1024xf32> {{ {SOFTMAX}
        %down = s.reduce(%y init: %zero) applies s.add across dimensions = [0] : (<8192x1024xf32>, <f32>) -> <1024xf32>
        return %down : <1024xf32> }}"
    ));
    assert_eq!(kinds(&program), ["kernel", "kernel"]);
    assert!(arena_bytes(&program) <= 8192 * 1024 * 4 / 16);
}

#[test]
fn a_sum_over_all_pairs_stores_no_pair() {
    let program = compile(
        "(%p: <4096x3xf32>) -> <4096xf32> {
        %zero = s.constant dense<0.0> : <f32>
        %a = s.broadcast_in_dim %p, dims = [0, 2] : (<4096x3xf32>) -> <4096x4096x3xf32>
        %b = s.broadcast_in_dim %p, dims = [1, 2] : (<4096x3xf32>) -> <4096x4096x3xf32>
        %d = s.subtract %a, %b : <4096x4096x3xf32>
        %dd = s.multiply %d, %d : <4096x4096x3xf32>
        %r = s.reduce(%dd init: %zero) applies s.add across dimensions = [2] : (<4096x4096x3xf32>, <f32>) -> <4096x4096xf32>
        %e = s.rsqrt %r : <4096x4096xf32>
        %t = s.reduce(%e init: %zero) applies s.add across dimensions = [1] : (<4096x4096xf32>, <f32>) -> <4096xf32>
        return %t : <4096xf32> }",
    );
    assert_eq!((kinds(&program), arena_bytes(&program)), (vec!["kernel"], 0));
}

fn layers(rows: usize) -> String {
    let ty = format!("<{rows}x512xf32>");
    format!(
        "(%x: {ty}, %w: <512x512xf32>) -> {ty} {{
        %turned = s.transpose %w, dims = [1, 0] : (<512x512xf32>) -> <512x512xf32>
        %a = s.dot_general %x, %turned, contracting_dims = [1] x [0] : ({ty}, <512x512xf32>) -> {ty}
        %b = s.tanh %a : {ty}
        %c = s.dot_general %b, %turned, contracting_dims = [1] x [0] : ({ty}, <512x512xf32>) -> {ty}
        %d = s.tanh %c : {ty}
        return %d : {ty} }}"
    )
}

#[test]
fn large_products_go_to_the_library_untransposed_and_equal_layers_share_a_kernel() {
    let program = compile(&layers(256));
    assert_eq!((kinds(&program), program.kernels.len()), (vec!["gemm", "kernel", "gemm", "kernel"], 1));
}

#[test]
fn a_matrix_vector_product_takes_its_activation_along() {
    assert_eq!(kinds(&compile(&layers(1))), ["kernel", "kernel"]);
}
