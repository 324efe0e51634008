//! Captures foreign calls as graphs.

#![expect(unsafe_code, reason = "calls other libraries' handlers")]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrox_ir::Foreign;
use ferrox_runtime::Result;
use ferrox_runtime::executor::Handlers;
use ferrox_runtime::memory::Memory;
use parking_lot::Mutex;

use crate::driver::graph::Graph;
use crate::driver::stream::Stream;
use crate::gpu::Gpu;
use crate::memory::Block;
use crate::shutdown;

pub struct ForeignCalls {
    handlers: Handlers,
    /// The scratch memory of the graphs, which is kept for as long as they are. A block serves every request that has
    /// its position among a handler's requests and fits, since one call's work ends before the next one's starts.
    scratch: Mutex<Vec<(usize, Arc<Block>)>>,
}

impl ForeignCalls {
    pub fn new(handlers: Handlers) -> Self {
        Self { handlers, scratch: Mutex::default() }
    }

    /// The context must be active, and `addresses` be those of a thunk of this call.
    pub fn capture(&self, gpu: &'static Gpu, call: &Foreign, addresses: &[u64]) -> Result<Graph> {
        let requests = AtomicUsize::new(0);
        let allocate = |bytes| self.block(gpu, requests.fetch_add(1, Ordering::Relaxed), bytes);
        let mut graph = Graph::capture(&mut Stream::new()?, |stream| {
            let stream = stream.raw().expose_provenance();
            // SAFETY: the program has been checked, so its thunks' slices hold the types of their signatures.
            shutdown::guarded(|| unsafe { self.handlers.capture(call, addresses, stream, &allocate) })
        })?;
        // A handler need not issue anything, and drivers have crashed on a child graph with no node.
        if graph.is_empty()? {
            graph.chain().finish()?;
        }
        Ok(graph)
    }

    fn block(&self, gpu: &'static Gpu, position: usize, bytes: usize) -> Result<Arc<dyn Memory>> {
        let mut blocks = self.scratch.lock();
        if let Some((_, block)) = blocks.iter().find(|(at, block)| *at == position && block.bytes() >= bytes) {
            return Ok(block.clone());
        }
        let block = Arc::new(Block::new(gpu, bytes)?);
        blocks.push((position, block.clone()));
        Ok(block)
    }
}
