//! Failures, and the end of the process.

use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use ferrox_ir::ElementType;
use ferrox_program::CompiledKernel;
use ferrox_runtime::ErrorKind;

use crate::gemms::{gemm_thunk, on_card, operands, shape};
use crate::programs::*;

/// Runs the calling test again in a new process, which calls `test` and must exit cleanly.
pub fn in_own_process(test: impl FnOnce()) {
    if env::var_os("FERROX_TEST_CHILD").is_some() {
        return test();
    }
    let name = thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.args(["--ignored", "--exact", &name]).env("FERROX_TEST_CHILD", "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{}: {text}", output.status);
}

#[test]
#[ignore = "needs a GPU"]
fn bad_ptx_fails_the_results_and_all_that_is_computed_from_them() {
    let load = |broken: bool| {
        let mut plan = Plan::new();
        let value = plan.parameter(integers(1), true);
        if broken {
            let ptx = plan.0.kernels[0].ptx.as_ref().map(|ptx| ptx.replace("ld.param", "nonsense"));
            plan.0.kernels[0] = Arc::new(CompiledKernel { ir: affine_kernel("affine"), ptx });
        }
        plan.load([affine(value, value, 1, 1)])
    };
    let error = run(&load(false), run(&load(true), [upload(&[1])]))[0].to_vec().unwrap_err();
    assert!(error.message().contains("kernel affine") && error.message().contains("nonsense"), "{error}");
    assert_eq!(read(&run(&load(false), [upload(&[1])])[0]), [2]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_misaligned_access_is_a_device_fault() {
    in_own_process(|| {
        let mut plan = Plan::new();
        let (output, scratch) = (plan.result(integers(1)), plan.temporary(8));
        let misaligned = ferrox_program::Slice { offset: 1, bytes: 4, ..scratch };
        let results = run(&plan.load([affine(misaligned, output, 1, 1)]), []);
        assert_eq!(results[0].ready().wait().unwrap_err().kind(), ErrorKind::DeviceFault);
        assert_eq!(results[0].to_vec().unwrap_err().kind(), ErrorKind::DeviceFault);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_process_may_end_while_it_warms_up() {
    in_own_process(|| assert!(device().target().compiles_to_ptx()));
}

#[test]
#[ignore = "needs a GPU"]
fn the_process_may_end_with_work_in_flight() {
    in_own_process(|| {
        let gemm = shape([1, 512, 512, 512], ElementType::F32);
        let mut plan = Plan::new();
        let step = gemm_thunk(&mut plan, gemm);
        let (program, arguments) = (plan.load([repeat(10_000, [step])]), operands(&gemm, 0).each_ref().map(on_card));
        run(&program, arguments.clone())[0].ready().wait().unwrap();
        (0..4).for_each(|_| run(&program, arguments.clone())[0].ready().on_ready(drop));
    });
}
