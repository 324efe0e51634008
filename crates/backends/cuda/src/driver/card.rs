//! A card, and its description for the compiler.

use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUmemLocation, CUmemLocationType};
use ferrox_device_model::{Capability, Target};
use ferrox_ir::Libraries;
use ferrox_runtime::{Error, Result};

use super::{cuda, device_count, text_before_nul};

#[derive(Clone, Copy)]
pub struct Card(pub(super) CUdevice);

impl Card {
    pub fn get(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::invalid_argument(format!("there is no card {ordinal}: the driver finds {count}")));
        }
        let mut device = 0;
        // SAFETY: the driver writes one integer.
        unsafe { cuda!(cuDeviceGet(&mut device, ordinal as i32)) }?;
        Ok(Self(device))
    }

    /// Fails for a card that Ferrox cannot use.
    pub fn target(self, libraries: Libraries) -> Result<Target> {
        use CUdevice_attribute::*;
        let name = self.name()?;
        let capability = Capability {
            major: self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            minor: self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        };
        if capability < Capability::OLDEST {
            let oldest = Capability::OLDEST;
            return Err(Error::unavailable(format!("{name} is too old: it is {capability}, below {oldest}")));
        }
        if self.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
            return Err(Error::unavailable(format!("the driver offers no memory pools on {name}")));
        }
        let memory_hz = f64::from(self.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?) * 1e3;
        let bus_bytes = f64::from(self.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8.0;
        // A card that shares the host's memory, or a virtual one, may report a figure as zero.
        let (typical, known) = (Target::typical(capability), |figure: f64| (figure > 0.0).then_some(figure));
        let target = Target {
            name,
            processors: self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            clock_hz: known(f64::from(self.attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?) * 1e3)
                .unwrap_or(typical.clock_hz),
            // Data moves on both edges of the clock.
            bandwidth: known(2.0 * memory_hz * bus_bytes).unwrap_or(typical.bandwidth),
            last_level_cache_bytes: self.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            libraries,
            ..typical
        };
        Ok(target.with_configured_op_profiles()?)
    }

    pub fn memory_bytes(self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the driver writes one size.
        unsafe { cuda!(cuDeviceTotalMem_v2(&mut bytes, self.0)) }?;
        Ok(bytes)
    }

    fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the driver writes no more than the length that it is given.
        unsafe { cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.0)) }?;
        Ok(text_before_nul(&name))
    }

    /// Whether its copies and kernels can reach the memory of `peer` directly.
    pub fn can_access(self, peer: Self) -> Result<bool> {
        let mut can_access = 0;
        // SAFETY: the driver writes one integer.
        unsafe { cuda!(cuDeviceCanAccessPeer(&mut can_access, self.0, peer.0)) }?;
        Ok(can_access != 0)
    }

    /// Whether its streams can set a [`Counter`](super::stream::Counter).
    pub fn can_set_counters(self) -> Result<bool> {
        Ok(self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)? != 0)
    }

    pub(super) fn location(self) -> CUmemLocation {
        CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: self.0 }
    }

    fn attribute(self, attribute: CUdevice_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the driver writes one integer.
        unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, self.0)) }?;
        Ok(value as u32)
    }
}
