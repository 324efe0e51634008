//! Loads and stores, and every check on them.

mod tensor;
pub(crate) mod tiles;
pub(crate) mod turns;

use std::cell::{Cell, OnceCell};
use std::fmt;
use std::ops::Range;

use ferrox_kernel_ir::{Access, Address, Array, Binary, Kernel, Reg, Storage};

use crate::causality::{Causality, Unit};
use crate::races::{Clock, History};
use crate::registers::Registers;
use crate::{Cause, Fault};

/// Histories are made a page at a time, so that a small update to a large buffer stays cheap.
const PAGE: usize = 1024;

/// The memory behind an array. Regions may overlap.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub bytes: &'a [Cell<u8>],
    /// For each byte, whether it has ever been written; nothing if all have.
    pub initialised: Option<&'a [Cell<bool>]>,
}

impl Region<'_> {
    pub fn addresses(&self) -> Range<usize> {
        let range = self.bytes.as_ptr_range();
        range.start.addr()..range.end.addr()
    }
}

/// The histories of a stretch of writable memory, which arrays that overlap have in common.
struct Shadow {
    addresses: Range<usize>,
    /// The logarithm of the bytes that one history covers: the narrowest element there.
    log2_bytes: u32,
    pages: Vec<OnceCell<Box<[History]>>>,
}

impl Shadow {
    fn new(addresses: Range<usize>, log2_bytes: u32) -> Self {
        let pages = vec![OnceCell::new(); (addresses.len() >> log2_bytes).div_ceil(PAGE)];
        Self { addresses, log2_bytes, pages }
    }

    #[inline]
    fn histories(&self, address: usize, bytes: usize) -> impl Iterator<Item = &History> {
        let first = (address - self.addresses.start) >> self.log2_bytes;
        (first..first + (bytes >> self.log2_bytes)).map(|index| self.history(index))
    }

    #[inline(always)]
    fn history(&self, index: usize) -> &History {
        &self.pages[index / PAGE].get_or_init(|| vec![History::default(); PAGE].into())[index % PAGE]
    }
}

pub(crate) struct Memory<'a> {
    kernel: &'a Kernel,
    buffers: &'a [Region<'a>],
    /// The first buffer of the running block's segment.
    first_buffer: usize,
    global_shadows: Vec<Shadow>,
    /// The arrays of each block of the cluster, and where those of the running block start.
    shared: Vec<(Vec<Cell<u8>>, Shadow)>,
    first_shared: usize,
    /// The clock orders the accesses of a kernel that has no specialised warps, and so no `causality`.
    clock: Clock,
    causality: Option<Causality>,
    turns: turns::Turns,
}

impl<'a> Memory<'a> {
    pub fn new(kernel: &'a Kernel, buffers: &'a [Region<'a>]) -> Self {
        let mut writable: Vec<_> = (buffers.iter().zip(&kernel.buffers))
            .filter(|(_, buffer)| buffer.access == Access::ReadWrite)
            .map(|(region, buffer)| (region.addresses(), buffer.storage.bytes().ilog2()))
            .collect();
        writable.sort_by_key(|(addresses, _)| addresses.start);
        writable.dedup_by(|(next, next_log2_bytes), (merged, log2_bytes)| {
            let overlaps = next.start < merged.end;
            if overlaps {
                (merged.end, *log2_bytes) = (merged.end.max(next.end), *next_log2_bytes.min(log2_bytes));
            }
            overlaps
        });
        let shared = (0..kernel.cluster()).flat_map(|_| &kernel.shared).map(|array| {
            let bytes = vec![Cell::new(0); array.length as usize * array.storage.bytes()];
            let addresses = Region { bytes: &bytes, initialised: None }.addresses();
            (bytes, Shadow::new(addresses, array.storage.bytes().ilog2()))
        });
        Self {
            kernel,
            buffers,
            first_buffer: 0,
            global_shadows: writable
                .into_iter()
                .map(|(addresses, log2_bytes)| Shadow::new(addresses, log2_bytes))
                .collect(),
            shared: shared.collect(),
            first_shared: 0,
            clock: Clock::default(),
            turns: turns::Turns::default(),
            causality: kernel.specialisation.as_ref().map(|declared| Causality::new(kernel, declared.barriers.len())),
        }
    }

    /// A kernel that has no clusters counts each block as one.
    pub fn begin_cluster(&mut self, segment: usize) {
        self.first_buffer = segment * self.kernel.buffers_in_segment();
        self.clock.begin_block();
        self.turns.begin_cluster();
        self.shared.iter_mut().for_each(|(_, shadow)| shadow.pages.fill(OnceCell::new()));
    }

    /// Makes the accesses that follow those of block `rank` of the cluster.
    pub fn enter_block(&mut self, rank: usize) {
        self.first_shared = rank * self.kernel.shared.len();
        self.causality().rank = rank;
    }

    pub fn causality(&mut self) -> &mut Causality {
        self.causality.as_mut().expect("the warps are specialised")
    }

    pub fn barrier(&mut self) {
        self.clock.barrier();
    }

    pub fn warp_barrier(&mut self) {
        self.clock.warp_barrier();
    }

    pub fn load(&self, registers: &Registers, results: &[Reg], at: Address, active: &[usize]) -> Result<(), Fault> {
        let access = self.prepare(registers, "loads", results.len(), at);
        let Region { bytes, initialised } = access.region;
        let is_shared = matches!(at.array, Array::Shared(_));
        for &thread in active {
            let range = access.locate(thread)?;
            let mut is_initialised = initialised.is_none_or(|flags| flags[range.clone()].iter().all(Cell::get));
            if let Some(shadow) = access.shadow {
                for history in shadow.histories(bytes.as_ptr().addr() + range.start, range.len()) {
                    self.record_read(history, thread)
                        .map_err(|conflict| access.fault(Cause::Race, thread, conflict))?;
                    is_initialised &= !is_shared || history.is_written();
                }
            }
            if !is_initialised {
                return Err(access.fault(Cause::Uninitialised, thread, "which is uninitialised"));
            }
        }
        for (position, &result) in results.iter().enumerate() {
            let lanes = registers.lanes(result);
            match access.storage {
                Storage::U8 => access.read(position, lanes, active, |[byte]| byte.into()),
                Storage::S8 => access.read(position, lanes, active, |[byte]| (byte as i8 as u32).into()),
                Storage::U16 => access.read(position, lanes, active, |b| u16::from_le_bytes(b).into()),
                Storage::S16 => access.read(position, lanes, active, |b| (i16::from_le_bytes(b) as u32).into()),
                Storage::Bf16 => access.read(position, lanes, active, |b| u64::from(u16::from_le_bytes(b)) << 16),
                Storage::I32 | Storage::F32 => access.read(position, lanes, active, |b| u32::from_le_bytes(b).into()),
                Storage::I64 | Storage::F64 => access.read(position, lanes, active, u64::from_le_bytes),
            }
        }
        Ok(())
    }

    pub fn store(&self, registers: &Registers, values: &[Reg], at: Address, active: &[usize]) -> Result<(), Fault> {
        let access = self.prepare(registers, "stores", values.len(), at);
        let addresses = access.region.addresses();
        let read_only: Vec<_> = (self.buffers.iter().map(Region::addresses).enumerate())
            .filter(|(index, other)| {
                self.kernel.buffers[*index].access != Access::ReadWrite && overlap(other, &addresses)
            })
            .collect();
        for &thread in active {
            let range = access.locate(thread)?;
            let written = addresses.start + range.start..addresses.start + range.end;
            if let Some((index, _)) = read_only.iter().find(|(_, other)| overlap(other, &written)) {
                return Err(access.fault(Cause::ReadOnly, thread, format_args!("which is passed as Read in g{index}")));
            }
            if let Some(shadow) = access.shadow {
                for history in shadow.histories(written.start, written.len()) {
                    self.record_write(history, thread, Unit::Threads)
                        .map_err(|conflict| access.fault(Cause::Race, thread, conflict))?;
                }
            }
            if let Some(flags) = access.region.initialised {
                flags[range].iter().for_each(|flag| flag.set(true));
            }
        }
        for (position, &value) in values.iter().enumerate() {
            let lanes = registers.lanes(value);
            match access.storage {
                Storage::U8 | Storage::S8 => access.write(position, lanes, active, |x| [x as u8]),
                Storage::U16 | Storage::S16 => access.write(position, lanes, active, |x| (x as u16).to_le_bytes()),
                Storage::Bf16 => access.write(position, lanes, active, |x| ((x >> 16) as u16).to_le_bytes()),
                Storage::I32 | Storage::F32 => access.write(position, lanes, active, |x| (x as u32).to_le_bytes()),
                Storage::I64 | Storage::F64 => access.write(position, lanes, active, u64::to_le_bytes),
            }
        }
        Ok(())
    }

    pub fn atomic(
        &self,
        registers: &Registers,
        op: Binary,
        (at, value): (Address, Reg),
        active: &[usize],
    ) -> Result<(), Fault> {
        let access = self.prepare(registers, "combines into", 1, at);
        let (shadow, is_shared) = (access.shadow.expect("it is writable"), matches!(at.array, Array::Shared(_)));
        for &thread in active {
            let range = access.locate(thread)?;
            let cells = &access.region.bytes[range.clone()];
            let mut is_initialised = access.region.initialised.is_none_or(|flags| flags[range].iter().all(Cell::get));
            for history in shadow.histories(cells.as_ptr().addr(), cells.len()) {
                is_initialised &= !is_shared || history.is_written();
                history.combine(self.clock).map_err(|conflict| access.fault(Cause::Race, thread, conflict))?;
            }
            if !is_initialised {
                return Err(access.fault(Cause::Uninitialised, thread, "which is uninitialised"));
            }
            let old = u64::from_le_bytes(std::array::from_fn(|byte| cells.get(byte).map_or(0, Cell::get)));
            let new = registers.lanes(value)[thread].get();
            let signed = |bits: &u64| (bits << (64 - 8 * cells.len())) as i64;
            let combined = match op {
                Binary::Add => old.wrapping_add(new),
                Binary::Min => std::cmp::min_by_key(old, new, signed),
                Binary::Max => std::cmp::max_by_key(old, new, signed),
                Binary::MinUnsigned => old.min(new),
                Binary::MaxUnsigned => old.max(new),
                Binary::And => old & new,
                Binary::Or => old | new,
                Binary::Xor => old ^ new,
                _ => unreachable!("a verified atomic is not {op:?}"),
            };
            cells.iter().zip(combined.to_le_bytes()).for_each(|(cell, byte)| cell.set(byte));
        }
        Ok(())
    }

    pub fn prefetch(&self, registers: &Registers, at: Address, active: &[usize]) -> Result<(), Fault> {
        let access = self.prepare(registers, "prefetches", 1, at);
        active.iter().try_for_each(|&thread| access.locate(thread).map(drop))
    }

    fn shared_array(&self, index: u32) -> &(Vec<Cell<u8>>, Shadow) {
        &self.shared[self.first_shared + index as usize]
    }

    /// The error describes the access that this one races with.
    #[inline(always)]
    fn record_read(&self, history: &History, thread: usize) -> Result<(), String> {
        match &self.causality {
            None => history.read(self.clock, thread).map_err(|conflict| conflict.to_string()),
            Some(causality) => causality.read(history, thread),
        }
    }

    #[inline(always)]
    fn record_write(&self, history: &History, thread: usize, unit: Unit) -> Result<(), String> {
        match &self.causality {
            None => history.write(self.clock, thread).map_err(|conflict| conflict.to_string()),
            Some(causality) => causality.write(history, thread, unit),
        }
    }

    fn prepare<'s>(
        &'s self,
        registers: &'s Registers,
        verb: &'static str,
        count: usize,
        address: Address,
    ) -> Transfer<'s> {
        let (storage, index_type) = (self.kernel.storage(address.array), registers.ty(address.index));
        let (region, shadow) = match address.array {
            Array::Global(index) => {
                let region = self.buffers[self.first_buffer + index as usize];
                let start = region.addresses().start;
                let is_writable = self.kernel.buffers[index as usize].access == Access::ReadWrite;
                (region, self.global_shadows.iter().find(|shadow| is_writable && shadow.addresses.contains(&start)))
            }
            Array::Shared(index) => {
                let (bytes, shadow) = self.shared_array(index);
                (Region { bytes, initialised: None }, Some(shadow))
            }
        };
        let (indices, spare_bits) = (registers.lanes(address.index), 64 - index_type.bits());
        let length = region.bytes.len() / storage.bytes();
        Transfer { verb, count, address, storage, region, length, shadow, indices, spare_bits }
    }
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// One load or store, with what is the same for every thread worked out.
struct Transfer<'a> {
    verb: &'static str,
    count: usize,
    address: Address,
    storage: Storage,
    region: Region<'a>,
    length: usize,
    shadow: Option<&'a Shadow>,
    indices: &'a [Cell<u64>],
    spare_bits: u32,
}

impl Transfer<'_> {
    #[inline]
    fn index(&self, thread: usize) -> i64 {
        ((self.indices[thread].get() << self.spare_bits) as i64) >> self.spare_bits
    }

    #[inline]
    fn element(&self, thread: usize) -> i64 {
        self.index(thread).wrapping_add(self.address.offset.into())
    }

    /// The bytes of the region that `thread` touches.
    #[inline]
    fn locate(&self, thread: usize) -> Result<Range<usize>, Fault> {
        let element = self.element(thread);
        if self.index(thread) < 0 {
            Err(self.fault(Cause::OutOfBounds, thread, format_args!("by the negative index {}", self.index(thread))))
        } else if element < 0 || element as usize + self.count > self.length {
            Err(self.fault(Cause::OutOfBounds, thread, format_args!("outside its {} elements", self.length)))
        } else if element as usize & (self.count - 1) != 0 {
            Err(self.fault(Cause::Misaligned, thread, "which is not aligned to the access"))
        } else {
            Ok(element as usize * self.storage.bytes()..(element as usize + self.count) * self.storage.bytes())
        }
    }

    fn read<const N: usize>(
        &self,
        position: usize,
        to: &[Cell<u64>],
        active: &[usize],
        widen: impl Fn([u8; N]) -> u64,
    ) {
        let elements = self.region.bytes.as_chunks::<N>().0;
        for &thread in active {
            let element = &elements[self.element(thread) as usize + position];
            to[thread].set(widen(std::array::from_fn(|byte| element[byte].get())));
        }
    }

    fn write<const N: usize>(
        &self,
        position: usize,
        from: &[Cell<u64>],
        active: &[usize],
        cut: impl Fn(u64) -> [u8; N],
    ) {
        let elements = self.region.bytes.as_chunks::<N>().0;
        for &thread in active {
            let element = &elements[self.element(thread) as usize + position];
            element.iter().zip(cut(from[thread].get())).for_each(|(cell, byte)| cell.set(byte));
        }
    }

    #[cold]
    fn fault(&self, cause: Cause, thread: usize, reason: impl fmt::Display) -> Fault {
        let Self { verb, count, storage, address, .. } = self;
        let element = self.element(thread);
        Fault::in_thread(
            cause,
            thread,
            format_args!("{verb} {count} {storage:?} at {address}, element {element}, {reason}"),
        )
    }
}
