//! A card as the runtime sees it.

use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_program::{Cubin, Program};
use ferrox_runtime::Result;
use ferrox_runtime::communicator::{Communicator, Group};
use ferrox_runtime::device_time::DeviceType;
use ferrox_runtime::executor::{self, CopyEngine, Executor, Module, Requests};
use ferrox_runtime::memory::{Account, Charge, Memory};
use ferrox_runtime::timeline::Tracer;

use crate::collectives::Link;
use crate::gpu::Gpu;
use crate::memory::Block;
use crate::module::GpuModule;
use crate::shutdown;
use crate::tracer::GpuTracer;

impl Executor for &'static Gpu {
    fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn device_type(&self) -> DeviceType {
        DeviceType::Gpu
    }

    fn account(&self) -> &Arc<Account> {
        &self.allocator.account
    }

    fn allocate(&self, charge: Charge) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(Block::charged(self, charge)?))
    }

    fn host_account(&self) -> Option<&Arc<Account>> {
        Some(&self.offload.account)
    }

    fn allocate_on_host(&self, charge: Charge) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.offload.allocate(self, charge)?))
    }

    fn release_memory(&self) -> Result<()> {
        self.context.activate().map(|_active| self.offload.release())?;
        self.allocator.release(self)
    }

    fn load(&self, program: &Arc<Program>, requests: &Requests) -> Result<Box<dyn Module>> {
        Ok(Box::new(GpuModule::load(self, program, requests)?))
    }

    fn adopt(&self, program: &Program, cubin: &Cubin) {
        self.kernels.adopt(self, &program.kernels, cubin);
    }

    fn stream(&self) -> &dyn executor::Stream {
        self
    }

    fn copy_engine(&self) -> Option<&dyn CopyEngine> {
        Some(self)
    }

    fn lend_stream(&self, work: &dyn Fn(Option<usize>) -> Result<()>) -> Result<()> {
        let _active = self.context.activate()?;
        shutdown::guarded(|| work(Some(self.stream.raw().expose_provenance())))
    }

    fn tracer(&self) -> Result<Box<dyn Tracer>> {
        Ok(Box::new(GpuTracer::start(self)?))
    }

    fn connect(&self, group: Group) -> Result<Arc<dyn Communicator>> {
        Ok(Arc::new(Link::connect(self, group)?))
    }
}
