//! The kernels that graphs need besides a program's own.

use ferrox_runtime::Result;

use crate::driver::code::{self, Function, Grid, Image};
use crate::driver::graph::CONDITIONAL_NODES;
use crate::gpu::Gpu;

const COPY_THREADS: usize = 256;

pub struct Builtins {
    copy: Function,
    /// Absent where the driver has no conditional nodes.
    pub control: Option<Control>,
    _image: Image,
}

/// Kernels that set a conditional node's condition, which is their first argument. `control.ptx` describes the rest.
pub struct Control {
    pub test_predicate: Grid,
    pub choose_branch: Grid,
    pub start_count: Grid,
    pub count_down: Grid,
    _image: Image,
}

impl Builtins {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let _span = tracing::debug_span!("warm the assembler").entered();
        let _active = gpu.context.activate()?;
        let image = Image::load(&code::assemble(include_str!("ptx/copy.ptx"))?)?;
        let control = (gpu.driver >= CONDITIONAL_NODES).then(Control::load).and_then(|control| {
            control.inspect_err(|error| tracing::warn!(%error, "the host will drive loops and branches")).ok()
        });
        Ok(Self { copy: image.function("copy")?, control, _image: image })
    }

    /// A copy as a kernel, which a graph runs and updates faster than a copy node. Its arguments are the source, the
    /// destination and `bytes`.
    pub fn copy(&self, bytes: usize) -> Grid {
        let blocks = bytes.div_ceil(16 * COPY_THREADS).max(1) as u32;
        Grid::new(self.copy, blocks, COPY_THREADS as u32)
    }
}

impl Control {
    fn load() -> Result<Self> {
        let image = Image::load(&code::assemble(include_str!("ptx/control.ptx"))?)?;
        let single = |name| image.function(name).map(|function| Grid::new(function, 1, 1));
        Ok(Self {
            test_predicate: single("test_predicate")?,
            choose_branch: single("choose_branch")?,
            start_count: single("start_count")?,
            count_down: single("count_down")?,
            _image: image,
        })
    }
}
