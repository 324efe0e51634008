//! A program's kernels in executable memory.

#![expect(unsafe_code, reason = "runs generated code")]

use std::cell::RefCell;

use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{FuncId, Module, ModuleError, default_libcall_names};
use ferrox_kernel_ir::Kernel;
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::error::Error;
use crate::machine::{ALIGNMENT, MachineCode};
use crate::processor::Processor;

type Function = unsafe extern "C" fn(arguments: *const u64, scratch: *mut Line, block: u32);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; ALIGNMENT]);

thread_local! {
    /// Holds a block's shared arrays and spills.
    static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// One kernel.
pub struct Entry {
    function: Function,
    scratch_lines: usize,
}

pub struct Code {
    entries: Vec<Entry>,
    /// Owns the code's memory. The lock only makes it `Sync`, and it is absent only while being dropped.
    module: Mutex<Option<JITModule>>,
}

impl Code {
    pub fn compile(processor: &Processor, kernels: &[&Kernel]) -> Result<Self, Error> {
        let machines: Vec<_> = kernels.par_iter().map(|kernel| processor.generate(kernel)).collect::<Result<_, _>>()?;
        let mut code = Self { entries: Vec::new(), module: Mutex::new(None) };
        let builder = JITBuilder::with_isa(processor.isa.clone(), default_libcall_names());
        let module = code.module.get_mut().insert(JITModule::new(builder));
        let ids: Vec<_> = machines.iter().map(|machine| define(module, machine)).collect::<Result<_, _>>()?;
        module.finalize_definitions().map_err(module_error)?;
        let entry = |(id, machine): (FuncId, MachineCode)| Entry {
            // SAFETY: both generators give each function that signature, in the platform's calling convention.
            function: unsafe { std::mem::transmute::<*const u8, Function>(module.get_finalized_function(id)) },
            scratch_lines: machine.scratch_bytes.div_ceil(ALIGNMENT),
        };
        code.entries = ids.into_iter().zip(machines).map(entry).collect();
        Ok(code)
    }

    pub fn entry(&self, kernel: usize) -> &Entry {
        &self.entries[kernel]
    }
}

impl Entry {
    /// Runs one block.
    ///
    /// # Safety
    ///
    /// `arguments` must hold the address of each of the kernel's buffers and then each of its scalars, and with them
    /// the kernel must do nothing that its IR leaves undefined.
    pub unsafe fn run(&self, arguments: &[u64], block: u32) {
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.resize(scratch.len().max(self.scratch_lines), Line([0; ALIGNMENT]));
            // SAFETY: the caller vouches for the arguments, and an entry is borrowed from the owner of its code.
            unsafe { (self.function)(arguments.as_ptr(), scratch.as_mut_ptr(), block) }
        });
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if let Some(module) = self.module.get_mut().take() {
            // SAFETY: the code is reached only through entries, which borrow `self`.
            unsafe { module.free_memory() };
        }
    }
}

fn define(module: &mut JITModule, machine: &MachineCode) -> Result<FuncId, Error> {
    let id = module.declare_anonymous_function(&module.make_signature()).map_err(module_error)?;
    module.define_function_bytes(id, ALIGNMENT as u64, &machine.bytes, &[]).map_err(module_error)?;
    Ok(id)
}

fn module_error(error: ModuleError) -> Error {
    match error {
        ModuleError::Allocation { .. } => Error::OutOfMemory(error.to_string()),
        _ => Error::internal(error),
    }
}
