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
    for size in [9, 27, 64, 128] {
        assert_eq!(kinds(&compile(&cholesky(4096, size))), ["kernel"]);
    }
}

#[test]
fn tiny_matrices_are_left_to_fuse_and_large_ones_to_the_library() {
    for size in [8, 129] {
        assert!(after("factorisations", &cholesky(4096, size)).contains("cholesky"));
    }
}

#[test]
fn a_cpu_keeps_its_library() {
    assert!(after_for(&Target::cpu(), "factorisations", &cholesky(4096, 27)).contains("cholesky"));
}

#[test]
fn a_factorisation_takes_in_its_solve_and_the_ops_around_them() {
    let text = "(%a: <4096x27x27xf32>, %y: <4096x27x1xf32>) -> <4096x27x1xf32> {
        %t = s.transpose %a, dims = [0, 2, 1] : (<4096x27x27xf32>) -> <4096x27x27xf32>
        %sum = s.add %a, %t : <4096x27x27xf32>
        %l = s.cholesky %sum, lower = true : <4096x27x27xf32>
        %x = \"s.triangular_solve\"(%l, %y) {left_side = true, lower = true, unit_diagonal = false,
            transpose_a = #stablehlo<transpose NO_TRANSPOSE>} : (<4096x27x27xf32>, <4096x27x1xf32>) -> <4096x27x1xf32>
        %z = s.negate %x : <4096x27x1xf32>
        return %z : <4096x27x1xf32> }";
    assert_eq!(kinds(&compile(text)), ["kernel"]);
}

#[test]
fn a_step_keeps_its_matrix_in_registers() {
    let program = compile(&cholesky(4096, 27));
    let ptx = program.kernels[0].ptx.as_deref().unwrap();
    let longest_run = ptx.split("bar").map(|between_barriers| between_barriers.matches("fma.rn").count()).max();
    assert!(longest_run >= Some(27), "a thread should update a whole column at once");
    assert!(ptx.matches("st.shared").count() < 4 * 27, "{ptx}");
}
