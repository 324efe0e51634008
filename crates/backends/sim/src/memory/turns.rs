//! Sums in global memory to which several blocks add [by turns](Addend).
//!
//! Blocks run in the order of their indices, so a turn that has not ended when a warp waits for it never will. Running in
//! that order would hide a missing wait, so each sum remembers the turn that the next addition must have waited for.

use std::cell::Cell;
use std::collections::HashMap;

use ferrox_kernel_ir::{Addend, Array};

use super::{Memory, Region};
use crate::registers::Registers;
use crate::{Cause, Fault};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct FlagValue {
    pub flags: Array,
    pub element: i64,
    pub number: i32,
}

#[derive(Default)]
pub(super) struct Turns {
    /// For the address of each sum, the turn in which it last changed. It is nothing until that turn ends.
    latest: HashMap<usize, Option<FlagValue>>,
    /// For each warp of the cluster, the turn that it last waited for, and the sums that it is adding to.
    warps: HashMap<usize, (Option<FlagValue>, Vec<usize>)>,
}

impl Turns {
    pub fn begin_cluster(&mut self) {
        self.warps.clear();
    }
}

impl Memory<'_> {
    pub fn await_turn(&mut self, warp: usize, turn: FlagValue) -> Result<(), Fault> {
        let (number, seen) = (turn.number, i32::from_le_bytes(self.flag(turn)?.each_ref().map(Cell::get)));
        if seen != number {
            return Err(Fault::new(Cause::Deadlock, format!("it waits for turn {number}, but the flag says {seen}")));
        }
        self.turns.warps.entry(warp).or_default().0 = Some(turn);
        Ok(())
    }

    pub fn end_turn(&mut self, warp: usize, turn: FlagValue) -> Result<(), Fault> {
        self.flag(turn)?.iter().zip(turn.number.to_le_bytes()).for_each(|(cell, byte)| cell.set(byte));
        let sums = std::mem::take(&mut self.turns.warps.entry(warp).or_default().1);
        self.turns.latest.extend(sums.into_iter().map(|sum| (sum, Some(turn))));
        Ok(())
    }

    /// `thread` is one of those of `warp`, as its block numbers them.
    pub fn add(
        &mut self,
        registers: &Registers,
        (warp, thread): (usize, usize),
        Addend { from, to, length, .. }: Addend,
        is_first: bool,
    ) -> Result<(), Fault> {
        self.causality().started_addition(warp);
        let (source, sum) = (self.prepare(registers, "adds", 4, from), self.prepare(registers, "adds to", 4, to));
        let [from, to] = [&source, &sum].map(|access| {
            let start = access.locate(thread)?.start;
            let outside = || access.fault(Cause::OutOfBounds, thread, format_args!("the first of {length}"));
            let range = start..start + 4 * length as usize;
            Ok((access.region.bytes.get(range.clone()).ok_or_else(outside)?, range))
        });
        let ((addend, _), (total, range)) = (from?, to?);
        let (causality, shadow) = self.causality.as_ref().zip(source.shadow).expect("a verified addend is shared");
        for history in shadow.histories(addend.as_ptr().addr(), addend.len()) {
            if !history.is_written() {
                return Err(source.fault(Cause::Uninitialised, thread, "which is uninitialised"));
            }
            causality.read_addend(history, warp).map_err(|conflict| source.fault(Cause::Race, thread, conflict))?;
        }
        let (address, awaited) = (total.as_ptr().addr(), self.turns.warps.get(&warp).and_then(|(turn, _)| *turn));
        match self.turns.latest.get(&address) {
            None if !is_first => return Err(sum.fault(Cause::Uninitialised, thread, "which has had no first turn")),
            Some(&latest) if is_first || latest.is_none() || latest != awaited => {
                return Err(sum.fault(Cause::Race, thread, "and has not waited for the turn before"));
            }
            _ => {}
        }
        let read = |cells: &[Cell<u8>; 4]| f32::from_le_bytes(cells.each_ref().map(Cell::get));
        for (total, addend) in total.as_chunks().0.iter().zip(addend.as_chunks().0) {
            let next = if is_first { read(addend) } else { read(total) + read(addend) };
            total.iter().zip(next.to_le_bytes()).for_each(|(cell, byte)| cell.set(byte));
        }
        sum.region.initialised.iter().flat_map(|flags| &flags[range.clone()]).for_each(|flag| flag.set(true));
        self.turns.latest.insert(address, None);
        self.turns.warps.entry(warp).or_default().1.push(address);
        Ok(())
    }

    fn flag(&self, FlagValue { flags, element, .. }: FlagValue) -> Result<&[Cell<u8>; 4], Fault> {
        let Array::Global(buffer) = flags else { unreachable!("a verified flag is in global memory") };
        let Region { bytes, initialised } = self.buffers[self.first_buffer + buffer as usize];
        let fault = |cause, reason| Fault::new(cause, format!("it uses flag {element} of g{buffer}, which {reason}"));
        let flag =
            bytes.as_chunks().0.get(element as usize).ok_or_else(|| fault(Cause::OutOfBounds, "is outside it"))?;
        match initialised.is_none_or(|flags| flags[4 * element as usize].get()) {
            true => Ok(flag),
            false => Err(fault(Cause::Uninitialised, "is uninitialised")),
        }
    }
}
