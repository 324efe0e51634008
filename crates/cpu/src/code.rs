//! A program's kernels as machine code: compiling, running and freeing it.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{CompiledCode, Context};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{FuncId, Module, ModuleError, ModuleReloc, default_libcall_names};
use ferrox_kernel::Kernel;
use ferrox_runtime::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::lower::lower;

/// Enough for a thread that finishes early to find more to do.
const TASKS_PER_THREAD: u32 = 8;

/// How many compiled kernels are kept for later programs.
const REMEMBERED_KERNELS: usize = 512;

type Entry = unsafe extern "C" fn(buffers: *const usize, scalars: *const i64, first_block: u32, end_block: u32);

/// An instruction set, with the settings that kernels are compiled under.
pub(crate) struct Isa {
    target: OwnedTargetIsa,
    /// Kernels that take their sizes as arguments, and so recur in other programs.
    remembered: Mutex<HashMap<Kernel, Arc<Compiled>>>,
}

struct Compiled {
    function: Function,
    code: CompiledCode,
}

impl Isa {
    pub fn new(processor: isa::Builder) -> Result<Self> {
        let mut flags = settings::builder();
        let choices = [
            ("opt_level", "speed"),
            ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
            ("unwind_info", "false"),
            // Shared arrays can make a frame larger than the stack's guard page.
            ("enable_probestack", "true"),
            ("probestack_strategy", "inline"),
        ];
        choices.into_iter().try_for_each(|(name, value)| flags.set(name, value)).map_err(internal)?;
        Ok(Self {
            target: processor.finish(settings::Flags::new(flags)).map_err(internal)?,
            remembered: Mutex::default(),
        })
    }

    fn compile(&self, kernel: &Kernel) -> Result<Arc<Compiled>> {
        let may_recur = kernel.scalars > 0;
        if may_recur && let Some(compiled) = self.remembered.lock().get(kernel) {
            return Ok(compiled.clone());
        }
        let _span = tracing::debug_span!("generate machine code").entered();
        let (target, mut controls) = (&*self.target, Default::default());
        let mut context = Context::for_function(lower(kernel, target)?);
        context.compile(target, &mut controls).map_err(|error| internal(format!("{:?}", error.inner)))?;
        let code = context.take_compiled_code().expect("the function has been compiled");
        let compiled = Arc::new(Compiled { function: context.func, code });
        if may_recur {
            let mut remembered = self.remembered.lock();
            if remembered.len() >= REMEMBERED_KERNELS {
                remembered.clear();
            }
            remembered.insert(kernel.clone(), compiled.clone());
        }
        Ok(compiled)
    }
}

pub(crate) struct Code {
    entries: Vec<Entry>,
    /// Owns the code's memory. The lock only makes it `Sync`, and it is absent only while being dropped.
    module: Mutex<Option<JITModule>>,
}

impl Code {
    pub fn compile(isa: &Isa, kernels: &[&Kernel]) -> Result<Self> {
        let compiled: Vec<Arc<Compiled>> = (kernels.par_iter())
            .map(|kernel| isa.compile(kernel).map_err(|error| error.within(format_args!("kernel {}", kernel.name))))
            .collect::<Result<_>>()?;
        let mut builder = JITBuilder::with_isa(isa.target.clone(), default_libcall_names());
        builder.symbols(library());
        let mut code = Self { entries: Vec::new(), module: Mutex::new(None) };
        let module = code.module.get_mut().insert(JITModule::new(builder));
        let ids: Vec<_> = compiled.iter().map(|compiled| define(module, compiled)).collect::<Result<_>>()?;
        module.finalize_definitions().map_err(module_error)?;
        // SAFETY: `lower` gives each function the signature of `Entry`, in the platform's calling convention.
        let entry = |id| unsafe { std::mem::transmute::<*const u8, Entry>(module.get_finalized_function(id)) };
        code.entries = ids.into_iter().map(entry).collect();
        Ok(code)
    }

    /// # Safety
    ///
    /// There must be an address for each of the kernel's buffers and a value for each of its scalars, and with them
    /// the kernel must do nothing that its IR leaves undefined.
    pub unsafe fn launch(&self, kernel: usize, blocks: u32, buffers: &[usize], scalars: &[i64]) {
        let entry = self.entries[kernel];
        // SAFETY: the caller vouches for the arguments, and `self` keeps the code alive.
        let run = |first, end| unsafe { entry(buffers.as_ptr(), scalars.as_ptr(), first, end) };
        if blocks == 1 || rayon::current_num_threads() == 1 {
            return run(0, blocks);
        }
        let step = blocks.div_ceil(rayon::current_num_threads() as u32 * TASKS_PER_THREAD);
        (0..blocks.div_ceil(step)).into_par_iter().for_each(|task| run(task * step, blocks.min((task + 1) * step)));
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if let Some(module) = self.module.get_mut().take() {
            // SAFETY: the code is reached only through `launch`, which borrows `self`.
            unsafe { module.free_memory() };
        }
    }
}

fn define(module: &mut JITModule, Compiled { function, code }: &Compiled) -> Result<FuncId> {
    let id = module.declare_anonymous_function(&function.signature).map_err(module_error)?;
    let buffer = &code.buffer;
    let relocations: Vec<_> = buffer.relocs().iter().map(|r| ModuleReloc::from_mach_reloc(r, function, id)).collect();
    module.define_function_bytes(id, buffer.alignment.into(), buffer.data(), &relocations).map_err(module_error)?;
    Ok(id)
}

/// What Cranelift calls on a processor without FMA or SSE4.1. Left to itself, it would search the process's symbols,
/// among which a plugin cannot count on the C maths library's.
fn library() -> impl IntoIterator<Item = (&'static str, *const u8)> {
    macro_rules! functions {
        ($($name:literal $ty:ident::$method:ident($($argument:ident),*),)*) => {
            [$({
                extern "C" fn function($($argument: $ty),*) -> $ty {
                    $ty::$method($($argument),*)
                }
                ($name, function as *const u8)
            }),*]
        };
    }
    functions! {
        "ceilf" f32::ceil(x),
        "ceil" f64::ceil(x),
        "floorf" f32::floor(x),
        "floor" f64::floor(x),
        "truncf" f32::trunc(x),
        "trunc" f64::trunc(x),
        "nearbyintf" f32::round_ties_even(x),
        "nearbyint" f64::round_ties_even(x),
        "fmaf" f32::mul_add(a, b, c),
        "fma" f64::mul_add(a, b, c),
    }
}

fn module_error(error: ModuleError) -> Error {
    match error {
        ModuleError::Allocation { .. } => Error::new(ErrorKind::OutOfMemory, format!("no memory for code: {error}")),
        _ => internal(error),
    }
}

fn internal(cause: impl Display) -> Error {
    Error::internal(format!("Cranelift failed: {cause}"))
}
