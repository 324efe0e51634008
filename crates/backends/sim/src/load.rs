//! What the simulator checks when it loads a program, before any of it runs.

use ferrox_kernel_ir::verify;
use ferrox_program::Program;
use ferrox_runtime::{Error, Result};

use crate::early_loads;

pub(crate) fn check(program: &Program) -> Result<()> {
    let verified = program.kernels.iter().try_for_each(|kernel| verify(&kernel.ir));
    verified.map_err(|error| Error::device_fault(error.to_string()))?;
    early_loads::check(program).map_err(|fault| Error::device_fault(fault.to_string()))
}
