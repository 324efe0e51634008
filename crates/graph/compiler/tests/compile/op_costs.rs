//! The op profiles steer fusion.

use ferrox_device_model::{OpProfiles, OpTiming, Target};
use ferrox_ir::ElementType;
use ferrox_kernel_ir::{Expr, Statement, Unary};

/// The floor is read before the matmul and after it, by two kernels that therefore cannot merge.
const PROGRAM: &str = "
    func.func @main(%x: tensor<2048x2048xf32>, %w: tensor<2048x2048xf32>) -> tensor<2048x2048xf32> {
      %shared = stablehlo.floor %x : tensor<2048x2048xf32>
      %before = stablehlo.multiply %shared, %w : tensor<2048x2048xf32>
      %matmul = stablehlo.dot_general %before, %w, contracting_dims = [1] x [0]
          : (tensor<2048x2048xf32>, tensor<2048x2048xf32>) -> tensor<2048x2048xf32>
      %after = stablehlo.maximum %shared, %matmul : tensor<2048x2048xf32>
      return %after : tensor<2048x2048xf32>
    }";

fn has_floor(statements: &[Statement]) -> bool {
    statements.iter().any(|statement| match statement {
        Statement::Let(_, Expr::Unary(Unary::Floor, _)) => true,
        Statement::If { then, otherwise, .. } => has_floor(then) || has_floor(otherwise),
        Statement::Loop(body) => has_floor(body),
        _ => false,
    })
}

fn kernels_with_floor(throughput: f64) -> usize {
    let table = [(("floor", ElementType::F32), OpTiming { clock_cycles: 8, throughput: Some(throughput) })];
    let target = Target::h100().with_op_profiles(&OpProfiles::single("sm_90".into(), table.into()));
    let program = ferrox_compiler::compile(&ferrox_stablehlo::read(PROGRAM.as_bytes(), "test").unwrap(), &target);
    program.unwrap().kernels.iter().filter(|kernel| has_floor(&kernel.ir.body)).count()
}

#[test]
fn a_shared_value_is_recomputed_when_cheap_and_stored_when_dear() {
    assert_eq!(kernels_with_floor(128.0), 2);
    assert_eq!(kernels_with_floor(0.1), 1);
}
