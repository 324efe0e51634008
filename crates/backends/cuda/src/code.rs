//! What a program's thunks run, directly or in a graph.

use std::sync::{Arc, OnceLock};

use ferrox_program::{Launch, Program};
use ferrox_runtime::Result;
use ferrox_runtime::executor::{Joins, Requests};

use crate::calls::Calls;
use crate::driver::code::Grid;
use crate::gpu::Gpu;
use crate::kernels::Kernel;

pub struct Code {
    pub gpu: &'static Gpu,
    pub program: Arc<Program>,
    pub calls: Calls,
    pub joins: Joins,
    pub kernels: Vec<Arc<Kernel>>,
    loaded: OnceLock<()>,
}

impl Code {
    /// Starts to assemble the kernels and to plan the library calls, and waits for neither.
    pub fn request(gpu: &'static Gpu, program: &Arc<Program>, requests: &Requests) -> Result<Self> {
        let calls = Calls::request(gpu, requests)?;
        let kernels = gpu.kernels.request(gpu, &program.kernels)?;
        Ok(Self {
            gpu,
            program: program.clone(),
            calls,
            joins: requests.joins.clone(),
            kernels,
            loaded: OnceLock::new(),
        })
    }

    pub fn grid(&self, launch: &Launch) -> Result<Grid> {
        let (function, kernel) = (self.kernels[launch.kernel].function()?, &self.program.kernels[launch.kernel].ir);
        let blocks = launch.blocks + kernel.prefetching_blocks();
        Ok(Grid { function, blocks, threads: kernel.threads, tensor_maps: kernel.tensor_maps().into() })
    }

    /// Loads in flight take room in the first-level cache. Left to itself the driver gives that room to shared memory,
    /// for blocks that a small launch does not have, and a stream of weights then runs at half the speed.
    fn keep_caches(&self) -> Result<()> {
        const SHARED_PERCENT: i32 = 25;
        /// What that share holds. With a limit of 32 KiB, a decoder's layer at batch 16 took 65 µs on an H200, not 55.
        const MOST_SHARED_BYTES: usize = 50 << 10;

        let blocks = self.program.most_blocks();
        let _active = self.gpu.context.activate()?;
        for ((kernel, compiled), blocks) in self.kernels.iter().zip(&self.program.kernels).zip(blocks) {
            // The driver keeps 1 KiB for each block.
            let each = compiled.ir.shared_bytes() + 1024;
            if (blocks as usize).div_ceil(self.gpu.target.processors) * each <= MOST_SHARED_BYTES {
                kernel.function()?.prefer_shared_memory(SHARED_PERCENT)?;
            }
        }
        Ok(())
    }

    pub fn wait(&self) -> Result<()> {
        if self.loaded.get().is_none() {
            let _span = tracing::debug_span!("wait for code").entered();
            self.calls.wait()?;
            self.kernels.iter().try_for_each(|kernel| kernel.function().map(drop))?;
            self.keep_caches()?;
            self.loaded.get_or_init(|| ());
        }
        Ok(())
    }
}
