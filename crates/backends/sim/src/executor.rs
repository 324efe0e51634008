//! The simulator as a device.

#![expect(unsafe_code, reason = "reads raw slices")]

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use ferrox_device_model::Target;
use ferrox_ir::{Correlation, Gemm};
use ferrox_program::{CompiledKernel, Launch, Program};
use ferrox_runtime::host::{self, HostBackend, HostSlice, Shadow};
use ferrox_runtime::{Device, Error, Result};
use parking_lot::Mutex;

use crate::memory::Region;
use crate::{correlation, gemm, machine};

/// A device that runs the programs compiled for an H100.
pub fn executor(ordinal: usize) -> Result<Device> {
    executor_for(Target::h100(), ordinal)
}

/// A device that runs the programs compiled for `card`.
pub fn executor_for(card: Target, ordinal: usize) -> Result<Device> {
    host::device(Simulator, Target { name: "sim".into(), ..card }.with_configured_op_profiles()?, ordinal)
}

struct Simulator;

/// For each byte of an allocation, whether it has been written.
struct Initialised(Mutex<Vec<bool>>);

impl HostBackend for Simulator {
    type Kernels = Vec<Arc<CompiledKernel>>;
    type Shadow = Initialised;

    fn load(&self, program: &Arc<Program>) -> Result<Self::Kernels> {
        crate::load::check(program).map(|()| program.kernels.clone())
    }

    fn launch(&self, kernels: &Self::Kernels, launch: &Launch, buffers: &[HostSlice<Initialised>]) -> Result<()> {
        let kernel = &kernels[launch.kernel].ir;
        if let Some(index) = buffers.iter().position(|buffer| buffer.pointer.addr() % 16 != 0) {
            return Err(Error::device_fault(format!("kernel {}, g{index} is not aligned to 16 bytes", kernel.name)));
        }
        with_regions(buffers, |regions| machine::run(kernel, launch.blocks, regions, &launch.scalars))
            .map_err(|fault| Error::device_fault(fault.to_string()))
    }

    fn gemm(&self, gemm: &Gemm, operands: &[HostSlice<Initialised>], result: HostSlice<Initialised>) -> Result<()> {
        with_regions(&[operands[0], operands[1], result], |regions| {
            gemm::multiply(gemm, regions[0], regions[1], regions[2])
        })
        .map_err(|fault| Error::device_fault(format!("gemm {gemm}, {fault}")))
    }

    fn convolution(
        &self,
        correlation: &Correlation,
        operands: &[HostSlice<Initialised>],
        results: &[HostSlice<Initialised>],
    ) -> Result<()> {
        with_regions(operands.iter().chain(results), |regions| correlation::run(correlation, regions))
            .map_err(|fault| Error::device_fault(format!("{correlation}, {fault}")))
    }
}

/// Lends `work` the memory of `slices`. Those of one allocation share its flags, and so see each other's writes.
fn with_regions<'a, 'b: 'a, T>(
    slices: impl IntoIterator<Item = &'a HostSlice<'b, Initialised>> + Clone,
    work: impl FnOnce(&[Region<'_>]) -> T,
) -> T {
    let mut shadows: Vec<_> = slices.clone().into_iter().map(|slice| slice.shadow).collect();
    shadows.sort_by_key(|&shadow| ptr::from_ref(shadow));
    shadows.dedup_by_key(|shadow| ptr::from_ref(*shadow));
    let mut guards: Vec<_> = shadows.iter().map(|shadow| shadow.0.lock()).collect();
    let flags: Vec<_> = guards.iter_mut().map(|guard| Cell::from_mut(&mut guard[..]).as_slice_of_cells()).collect();
    let regions = slices.into_iter().map(|slice| {
        let allocation = shadows.partition_point(|&shadow| ptr::from_ref(shadow) < ptr::from_ref(slice.shadow));
        // SAFETY: the slice is valid, and written by nothing else, for this call. Cells may overlap, and a byte is
        // read only once its flag says that it has been written.
        let bytes = unsafe { slice::from_raw_parts(slice.pointer.cast::<Cell<u8>>(), slice.bytes) };
        Region { bytes, initialised: Some(&flags[allocation][slice.range()]) }
    });
    work(&regions.collect::<Vec<_>>())
}

impl Shadow for Initialised {
    fn new(bytes: usize) -> Self {
        Self(Mutex::new(vec![false; bytes]))
    }

    fn written(&self, range: Range<usize>) {
        self.0.lock()[range].fill(true);
    }

    fn copied(&self, range: Range<usize>, source: &Self, source_offset: usize) {
        let flags = source.0.lock()[source_offset..][..range.len()].to_vec();
        self.0.lock()[range].copy_from_slice(&flags);
    }

    fn check_read(&self, range: Range<usize>) -> Result<()> {
        match self.0.lock()[range].iter().position(|&flag| !flag) {
            Some(byte) => {
                Err(Error::device_fault(format!("the host reads an array whose byte {byte} is uninitialised")))
            }
            None => Ok(()),
        }
    }

    fn discarded(&self) {
        self.0.lock().fill(false);
    }
}
