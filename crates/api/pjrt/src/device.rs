//! Implements PJRT's devices and memory spaces. One object serves as both a device and its PJRT description.

use std::sync::{Arc, Weak};

use ferrox::unstable;
pub use ferrox::unstable::Space as MemoryKind;

use crate::abi::{Address, Deleter, List, Out, Text, Unused};
use crate::description::Description;
use crate::error::{Error, Result};
use crate::named_value::NamedValue;

const MEMORY_KINDS: [MemoryKind; 2] = [MemoryKind::Device, MemoryKind::Host];

pub struct Device {
    /// Its place among the devices of all processes.
    pub id: i32,
    process: i32,
    /// With its local id, if it belongs to this process.
    local: Option<(i32, ferrox::Device)>,
    description: Description,
    pub memories: [Arc<Memory>; 2],
    memory_addresses: [Address<Memory>; 2],
}

#[repr(C)]
pub struct Memory {
    /// Callers look here for a table of functions, and do without if it is null.
    functions: Address<()>,
    this: Weak<Self>,
    id: i32,
    pub kind: MemoryKind,
    name: String,
    pub device: Address<Device>,
    /// The handle that puts arrays in this memory.
    store: Result<ferrox::Device>,
}

impl Device {
    pub fn new(id: i32, process: i32, description: Description, local: Option<(i32, ferrox::Device)>) -> Arc<Self> {
        let inner = local.as_ref().map(|(_, inner)| inner.clone()).ok_or_else(|| elsewhere(id, process));
        Arc::new_cyclic(|device: &Weak<Self>| {
            let memories = MEMORY_KINDS.map(|kind| {
                Arc::new_cyclic(|this| Memory {
                    this: this.clone(),
                    functions: Address::NULL,
                    id: id * MEMORY_KINDS.len() as i32 + kind as i32,
                    kind,
                    name: format!("ferrox:{id}:{}", kind.name()),
                    device: Address(device.as_ptr()),
                    store: inner.clone().map(|inner| unstable::in_space(&inner, kind)),
                })
            });
            Self {
                id,
                process,
                description,
                memory_addresses: memories.each_ref().map(|memory| Address::of(&**memory)),
                memories,
                local,
            }
        })
    }

    pub fn inner(&self) -> Result<&ferrox::Device> {
        self.local.as_ref().map(|(_, inner)| inner).ok_or_else(|| elsewhere(self.id, self.process))
    }

    pub fn local_id(&self) -> Option<i32> {
        self.local.as_ref().map(|&(id, _)| id)
    }

    pub fn memory(&self, kind: MemoryKind) -> &Arc<Memory> {
        &self.memories[kind as usize]
    }
}

impl Memory {
    pub fn shared(&self) -> Arc<Self> {
        self.this.upgrade().expect("a memory lives only in an Arc")
    }

    pub fn store(&self) -> Result<&ferrox::Device> {
        self.store.as_ref().map_err(Clone::clone)
    }
}

fn elsewhere(id: i32, process: i32) -> Error {
    Error::invalid(format!("device {id} belongs to process {process}, and this one cannot use it"))
}

pub fn description(device: &Device, description: Out<Address<Device>>) -> Result<()> {
    description.set(Address::of(device));
    Ok(())
}

pub fn id(device: &Device, id: Out<i32>) -> Result<()> {
    id.set(device.id);
    Ok(())
}

pub fn local_id(device: &Device, id: Out<i32>) -> Result<()> {
    id.set(device.local_id().unwrap_or(-1));
    Ok(())
}

pub fn process_index(device: &Device, index: Out<i32>) -> Result<()> {
    index.set(device.process);
    Ok(())
}

pub fn kind(device: &Device, kind: Out<Text>) -> Result<()> {
    kind.lend(device.description.kind.as_bytes());
    Ok(())
}

pub fn short_name(device: &Device, name: Out<Text>) -> Result<()> {
    name.lend(device.description.short_name.as_bytes());
    Ok(())
}

pub fn long_name(device: &Device, name: Out<Text>) -> Result<()> {
    name.lend(device.description.long_name.as_bytes());
    Ok(())
}

pub fn description_attributes(device: &Device, count: Out<usize>, first: Out<Address<NamedValue>>) -> Result<()> {
    count.set(device.description.attributes.len());
    first.set(Address(device.description.attributes.as_ptr()));
    Ok(())
}

pub fn attributes(device: &Device, attributes: Out<List<NamedValue>>, deleter: Out<Deleter>) -> Result<()> {
    attributes.lend(&device.description.attributes);
    deleter.set(Deleter::NOTHING);
    Ok(())
}

pub fn is_addressable(device: &Device, is_addressable: Out<bool>) -> Result<()> {
    is_addressable.set(device.local.is_some());
    Ok(())
}

pub fn memories(device: &Device, memories: Out<List<Address<Memory>>>) -> Result<()> {
    memories.lend(&device.memory_addresses);
    Ok(())
}

pub fn default_memory(device: &Device, memory: Out<Address<Memory>>) -> Result<()> {
    memory.set(Address::of(&**device.memory(MemoryKind::Device)));
    Ok(())
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Statistic {
    value: usize,
    is_set: bool,
}

/// The last statistic is taken field by field, because the struct's size leaves out its padding.
#[expect(clippy::too_many_arguments, reason = "the C struct has these fields")]
pub fn memory_stats(
    device: &Device,
    in_use: Out<usize>,
    peak: Out<Statistic>,
    allocations: Out<[Statistic; 2]>,
    limit: Out<Statistic>,
    pools: Out<[Statistic; 5]>,
    _peak_pool: Unused,
    peak_pool_is_set: Out<bool>,
) -> Result<()> {
    let known = |value| Statistic { value, is_set: true };
    let stats = device.inner()?.memory_stats();
    in_use.set(stats.bytes_in_use);
    peak.set(known(stats.peak_bytes_in_use));
    allocations.set(Default::default());
    limit.set(stats.bytes_limit.map(known).unwrap_or_default());
    pools.set(Default::default());
    peak_pool_is_set.set(false);
    Ok(())
}

pub fn memory_id(memory: &Memory, id: Out<i32>) -> Result<()> {
    id.set(memory.id);
    Ok(())
}

pub fn memory_kind(memory: &Memory, kind: Out<Text>) -> Result<()> {
    kind.lend(memory.kind.name().as_bytes());
    Ok(())
}

pub fn memory_kind_id(memory: &Memory, id: Out<i32>) -> Result<()> {
    id.set(memory.kind as i32);
    Ok(())
}

pub fn memory_name(memory: &Memory, name: Out<Text>) -> Result<()> {
    name.lend(memory.name.as_bytes());
    Ok(())
}

pub fn memory_devices(memory: &Memory, devices: Out<List<Address<Device>>>) -> Result<()> {
    devices.lend(std::slice::from_ref(&memory.device));
    Ok(())
}
