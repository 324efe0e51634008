//! Scratch memory for libraries whose calls lie in CUDA graphs. Calls run one at a time, so programs can share it.

use std::sync::{Arc, Weak};

use ferrox_runtime::Result;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::gpu::Gpu;
use crate::memory::Block;

struct Workspace {
    block: Block,
    bytes: usize,
}

/// The largest workspace that a live program has asked for.
#[derive(Default)]
pub struct SharedWorkspace(Mutex<Weak<Workspace>>);

/// A program's workspace, which stays where it is for as long as the program's graphs point at it.
#[derive(Default)]
pub struct HeldWorkspace(OnceCell<Option<Arc<Workspace>>>);

impl SharedWorkspace {
    fn of_at_least(&self, gpu: &'static Gpu, bytes: usize) -> Result<Arc<Workspace>> {
        let mut largest = self.0.lock();
        if let Some(workspace) = largest.upgrade().filter(|workspace| workspace.bytes >= bytes) {
            return Ok(workspace);
        }
        let workspace = Arc::new(Workspace { block: Block::new(gpu, bytes)?, bytes });
        *largest = Arc::downgrade(&workspace);
        Ok(workspace)
    }
}

impl HeldWorkspace {
    /// Its address. The first call finds one that meets each of the `library`'s `needs`, in bytes.
    pub fn address(
        &self,
        gpu: &'static Gpu,
        library: &str,
        mut needs: impl Iterator<Item = Result<usize>>,
    ) -> Result<u64> {
        let workspace = self.0.get_or_try_init(|| {
            let bytes = needs.try_fold(0, |most: usize, need| need.map(|bytes| most.max(bytes)))?;
            let workspace = (bytes > 0).then(|| gpu.workspace.of_at_least(gpu, bytes)).transpose();
            workspace.map_err(|error| error.within(format_args!("{library}'s workspace")))
        })?;
        Ok(workspace.as_ref().map_or(0, |workspace| workspace.block.address()))
    }
}
