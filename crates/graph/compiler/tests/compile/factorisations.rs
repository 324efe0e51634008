use ferrox_device_model::Target;

use crate::{after, after_for, compile, kinds};

fn cholesky(batch: usize, size: usize) -> String {
    let ty = format!("<{batch}x{size}x{size}xf32>");
    format!("(%a: {ty}) -> {ty} {{ %l = s.cholesky %a, lower = true : {ty}  return %l : {ty} }}")
}

#[test]
fn each_small_matrix_gets_a_warp() {
    let graph = after("factorisations", &cholesky(4096, 27));
    assert!(graph.contains("grid=[4096] threads=32"), "{graph}");
    for size in [9, 27, 64] {
        assert_eq!(kinds(&compile(&cholesky(4096, size))), ["kernel"]);
    }
}

#[test]
fn tiny_matrices_are_left_to_fuse_and_large_ones_to_the_library() {
    for size in [8, 65] {
        assert!(after("factorisations", &cholesky(4096, size)).contains("cholesky"));
    }
}

#[test]
fn a_cpu_keeps_its_library() {
    assert!(after_for(&Target::cpu(), "factorisations", &cholesky(4096, 27)).contains("cholesky"));
}
