//! Runs a cluster of blocks whose warps are specialised. Each warp runs by itself until it waits or signals.
//!
//! Races are found by [causality](crate::causality), and so in any interleaving. The interleaving still varies from one
//! cluster to the next, so that in some a producer runs as far ahead as it may, and in others as late.

use std::ops::Range;

use ferrox_kernel_ir::{
    BarrierObject, Expr, Kernel, PANEL_WORDS, Reg, Specialisation, Statement, TensorCopy, TileStatement, Turn, WARP,
    WARPGROUP, WarpStatement,
};

use crate::barriers::{Barrier, Signal};
use crate::block::{Block, check_whole_warps};
use crate::causality::Release;
use crate::control::Cursor;
use crate::matmuls::Matmuls;
use crate::memory::Memory;
use crate::memory::turns::FlagValue;
use crate::{Cause, Fault};

const WARPS_IN_GROUP: usize = WARPGROUP / WARP;

/// Warps and barrier objects are numbered through the whole cluster.
pub(crate) struct Cluster<'a, 'm> {
    kernel: &'a Kernel,
    specialisation: &'a Specialisation,
    first_block: u32,
    blocks: &'a [Block<'a>],
    memory: &'a mut Memory<'m>,
    warps_in_block: usize,
    states: Vec<State<'a>>,
    barriers: Vec<Barrier>,
    /// Those of each warpgroup, indexed by its first warp.
    matmuls: Vec<Matmuls<'a>>,
}

#[derive(Clone, Copy)]
enum State<'a> {
    Ready,
    /// For the current phase of this barrier object to end.
    Waiting(usize),
    /// At a statement that its warpgroup runs as one. Meeting there orders no accesses.
    Meeting(&'a Statement),
    Ended,
}

impl<'a, 'm> Cluster<'a, 'm> {
    pub fn new(
        kernel: &'a Kernel,
        specialisation: &'a Specialisation,
        first_block: u32,
        blocks: &'a [Block<'a>],
        memory: &'a mut Memory<'m>,
    ) -> Self {
        let (causality, warps_in_block) = (memory.causality(), kernel.threads as usize / WARP);
        causality.begin_cluster(first_block, blocks.len());
        let arrivals = specialisation.barriers.repeat(blocks.len()).into_iter().enumerate();
        let barriers = arrivals.map(|(index, arrivals)| Barrier::new(index, arrivals, causality)).collect();
        let states = vec![State::Ready; blocks.len() * warps_in_block];
        let matmuls = states.iter().map(|_| Matmuls::default()).collect();
        Self { kernel, specialisation, first_block, blocks, memory, warps_in_block, states, barriers, matmuls }
    }

    pub fn run(mut self) -> Result<(), Fault> {
        let mut cursors: Vec<_> =
            (0..self.states.len()).map(|warp| Cursor::new(&self.kernel.body, self.threads(warp..warp + 1))).collect();
        let (first_block, mut warp) = (self.first_block as usize, 0);
        while let Some(next) = self.choose(warp) {
            warp = next;
            let block = first_block + warp / self.warps_in_block;
            self.resume(warp, &mut cursors[warp]).map_err(|fault| fault.within(format_args!("block {block}")))?;
        }
        self.check_end().map_err(|fault| fault.within(format_args!("block {first_block}")))
    }

    /// The warp to run after `last`. Clusters take it in turns to prefer the first, the last, and the next.
    fn choose(&self, last: usize) -> Option<usize> {
        let (mut warps, is_ready) = (0..self.states.len(), |&warp: &usize| matches!(self.states[warp], State::Ready));
        match self.first_block as usize / self.blocks.len() % 3 {
            0 => warps.find(is_ready),
            1 => warps.rfind(is_ready),
            _ => (last + 1..warps.end).chain(0..=last).find(is_ready),
        }
    }

    /// Runs `warp` up to and including its next statement that involves other warps.
    fn resume(&mut self, warp: usize, cursor: &mut Cursor<'a>) -> Result<(), Fault> {
        let block = &self.blocks[warp / self.warps_in_block];
        self.memory.enter_block(warp / self.warps_in_block);
        while let Some((statement, active)) = cursor.next(&block.registers) {
            match *statement {
                Statement::Tile(TileStatement::Copy { to, from, words, valid }) => {
                    let copies = self.memory.start_copy(&block.registers, [to, from], words, valid, active)?;
                    copies.iter().try_for_each(|copy| self.memory.complete_copy(copy))?;
                    self.memory.causality().started_copy(warp);
                }
                Statement::Tile(_) | Statement::Warp(_) => {
                    check_whole_warps(active, format_args!("runs a statement of its whole warp"))?;
                    return self.synchronise(warp, statement);
                }
                _ => {
                    self.check_accumulators(warp, statement, active[0])?;
                    block.step(self.memory, statement, active)?;
                }
            }
        }
        self.states[warp] = State::Ended;
        Ok(())
    }

    /// An accumulator is a variable, which only these two statements read and write in a builder's kernel.
    fn check_accumulators(&self, warp: usize, statement: &Statement, thread: usize) -> Result<(), Fault> {
        let (Statement::Assign(reg, _) | Statement::Let(_, Expr::Copy(reg))) = *statement else {
            return Ok(());
        };
        if self.matmuls[self.warpgroup(warp).start].writes(reg) {
            let message = format_args!("uses {reg}, which an unfinished matmul is writing");
            return Err(Fault::in_thread(Cause::Race, thread, message));
        }
        Ok(())
    }

    fn synchronise(&mut self, warp: usize, statement: &'a Statement) -> Result<(), Fault> {
        match *statement {
            Statement::Tile(TileStatement::GroupCopies) => self.memory.causality().group_copies(warp),
            Statement::Tile(TileStatement::AwaitCopies(unfinished)) => {
                // It includes a fence, since a kernel without specialised warps has no statement for one.
                self.memory.causality().await_copies(warp, unfinished);
                self.memory.causality().fence(warp);
            }
            Statement::Warp(inner) => {
                let outcome = self.warp_statement(warp, inner);
                return outcome.map_err(|fault| fault.within(format_args!("warp {}", warp % self.warps_in_block)));
            }
            _ => return self.meet(warp, statement),
        }
        Ok(())
    }

    fn warp_statement(&mut self, warp: usize, statement: WarpStatement) -> Result<(), Fault> {
        let arrival = |arrivals, bytes, release| Signal { arrivals, bytes, release };
        match statement {
            WarpStatement::Arrive(object) => {
                self.signal(warp, self.barrier(warp, object)?, arrival(1, 0, Release::Everything))
            }
            WarpStatement::ArriveInCluster(object) => self
                .in_every_block(self.barrier(warp, object)?)
                .into_iter()
                .try_for_each(|barrier| self.signal(warp, barrier, arrival(1, 0, Release::Reads))),
            WarpStatement::ArriveExpecting(object, bytes) => {
                self.signal(warp, self.barrier(warp, object)?, arrival(1, bytes.into(), Release::Reads))
            }
            WarpStatement::ArriveAfterCopies(object) => {
                self.signal(warp, self.barrier(warp, object)?, arrival(WARP as u32, 0, Release::Copies))
            }
            WarpStatement::Wait(object, parity) => {
                let (barrier, parity) = (self.barrier(warp, object)?, self.uniform(warp, parity)?);
                if !matches!(parity, 0 | 1) {
                    return Err(Fault::new(Cause::Malformed, format!("it waits for the parity {parity}")));
                }
                if !self.barriers[barrier].wait(warp, parity as u32, self.memory.causality())? {
                    self.states[warp] = State::Waiting(barrier);
                }
                Ok(())
            }
            WarpStatement::CopyTensor(copy) => self.copy_tensor(warp, copy),
            WarpStatement::FenceTiles => {
                self.memory.causality().fence(warp);
                Ok(())
            }
            WarpStatement::Add(addend) => {
                for reg in [addend.from.index, addend.to.index] {
                    self.uniform(warp, reg)?;
                }
                let (is_first, thread) =
                    (self.uniform(warp, addend.is_first)? != 0, self.threads(warp..warp + 1).start);
                self.memory.add(&self.blocks[warp / self.warps_in_block].registers, (warp, thread), addend, is_first)
            }
            WarpStatement::ChangeTurn { ended, awaited } => {
                let (ended, awaited) = (self.turn(warp, ended)?, self.turn(warp, awaited)?);
                self.memory.causality().await_additions(warp);
                ended.into_iter().try_for_each(|turn| self.memory.end_turn(warp, turn))?;
                awaited.into_iter().try_for_each(|turn| self.memory.await_turn(warp, turn))
            }
        }
    }

    fn turn(&self, warp: usize, Turn { flag, number }: Turn) -> Result<Option<FlagValue>, Fault> {
        let element = i64::from(self.uniform(warp, flag.index)?) + i64::from(flag.offset);
        Ok(Some(FlagValue { flags: flag.array, element, number: self.uniform(warp, number)? })
            .filter(|turn| turn.number != 0))
    }

    fn copy_tensor(&mut self, warp: usize, copy: TensorCopy) -> Result<(), Fault> {
        let (map, own) = (self.specialisation.tensor_maps[copy.map as usize], self.barrier(warp, copy.barrier)?);
        let [origin, row, column, to] =
            [copy.origin, copy.row, copy.column, copy.to.index].map(|r| self.uniform(warp, r));
        let (words, to) = (self.memory.read_box(&map, origin?, [row?, column?])?, to?);
        let bytes = 4 * PANEL_WORDS as i64 * i64::from(map.box_rows);
        for barrier in if copy.multicasts { self.in_every_block(own) } else { vec![own] } {
            let (rank, phases) = (barrier / self.specialisation.barriers.len(), self.barriers[barrier].phases + 1);
            self.memory.write_box(rank, (copy.to, to), &words, (warp, barrier, phases))?;
            self.signal(warp, barrier, Signal { arrivals: 0, bytes: -bytes, release: Release::Reads })?;
        }
        Ok(())
    }

    fn signal(&mut self, warp: usize, barrier: usize, signal: Signal) -> Result<(), Fault> {
        let causality = self.memory.causality();
        if self.barriers[barrier].signal(warp, signal, causality)? {
            for (waiter, state) in self.states.iter_mut().enumerate() {
                if matches!(*state, State::Waiting(awaited) if awaited == barrier) {
                    self.barriers[barrier].admit(waiter, causality);
                    *state = State::Ready;
                }
            }
        }
        Ok(())
    }

    /// The last warp of a warpgroup to reach `statement` runs it for all four.
    fn meet(&mut self, warp: usize, statement: &'a Statement) -> Result<(), Fault> {
        self.states[warp] = State::Meeting(statement);
        let warps = self.warpgroup(warp);
        let is_here = |state: &State| matches!(*state, State::Meeting(other) if std::ptr::eq(other, statement));
        if !self.states[warps.clone()].iter().all(is_here) {
            return Ok(());
        }
        self.states[warps.clone()].fill(State::Ready);
        let threads: Vec<_> = self.threads(warps.clone()).collect();
        let registers = &self.blocks[warp / self.warps_in_block].registers;
        let matmuls = &mut self.matmuls[warps.start];
        match *statement {
            Statement::Tile(TileStatement::Multiply(ref matmul)) => {
                matmuls.start(matmul, registers, self.memory, &threads)?;
                warps.for_each(|warp| self.memory.causality().started_matmul(warp));
            }
            Statement::Tile(TileStatement::AwaitMatmuls(unfinished)) => {
                matmuls.finish(unfinished, registers, &threads);
                warps.for_each(|warp| self.memory.causality().await_matmuls(warp, unfinished));
            }
            _ => unreachable!("no other statement is a warpgroup's"),
        }
        Ok(())
    }

    fn check_end(&mut self) -> Result<(), Fault> {
        self.check_deadlock()?;
        let causality = self.memory.causality();
        self.barriers.iter().try_for_each(|barrier| barrier.check_end(causality))?;
        for (warp, matmuls) in self.matmuls.iter().enumerate() {
            if !matmuls.is_empty() || !causality.copies_have_landed(warp) {
                let work = if matmuls.is_empty() { "copies" } else { "matmuls" };
                return Err(Fault::new(
                    Cause::Race,
                    format!("{} ends with {work} in flight", causality.warp_name(warp)),
                ));
            }
        }
        Ok(())
    }

    /// Says what each warp waits for, unless all have ended.
    fn check_deadlock(&mut self) -> Result<(), Fault> {
        let is_stuck = |state: &State| matches!(state, State::Waiting(_));
        let diverges = (0..self.states.len()).any(|warp| {
            matches!(self.states[warp], State::Meeting(_)) && !self.states[self.warpgroup(warp)].iter().any(is_stuck)
        });
        let causality = self.memory.causality();
        let describe = |(warp, state): (usize, &State)| match *state {
            State::Ready | State::Ended => None,
            State::Waiting(barrier) => Some((warp, self.barriers[barrier].describe(causality))),
            State::Meeting(_) => Some((warp, "the rest of its warpgroup".into())),
        };
        let waits: Vec<_> = self.states.iter().enumerate().filter_map(describe).collect();
        let lines = waits.chunk_by(|a, b| a.0 + 1 == b.0 && a.1 == b.1).map(|run| {
            let others = if run.len() > 1 { format!(" (and the next {})", run.len() - 1) } else { String::new() };
            format!("\n  {}{others} waits for {}", causality.warp_name(run[0].0), run[0].1)
        });
        let cause = if diverges { Cause::Divergence } else { Cause::Deadlock };
        match waits.is_empty() {
            true => Ok(()),
            false => Err(Fault::new(cause, format!("no warp can go on:{}", lines.collect::<String>()))),
        }
    }

    /// The value of an I32 that must be the same in all the threads of `warp`.
    fn uniform(&self, warp: usize, reg: Reg) -> Result<i32, Fault> {
        let lanes = &self.blocks[warp / self.warps_in_block].registers.lanes(reg)[self.threads(warp..warp + 1)];
        match lanes.iter().position(|value| *value != lanes[0]) {
            Some(lane) => Err(Fault::new(Cause::Divergence, format!("{reg} differs between lanes 0 and {lane}"))),
            None => Ok(lanes[0].get() as i32),
        }
    }

    /// The barrier object that `warp` means, in its own block.
    fn barrier(&self, warp: usize, object: BarrierObject) -> Result<usize, Fault> {
        let index = i64::from(self.uniform(warp, object.index)?) + i64::from(object.offset);
        let count = self.specialisation.barriers.len();
        match (0..count as i64).contains(&index) {
            true => Ok(warp / self.warps_in_block * count + index as usize),
            false => Err(Fault::new(Cause::OutOfBounds, format!("it names barrier object {index} of {count}"))),
        }
    }

    fn in_every_block(&self, barrier: usize) -> Vec<usize> {
        let count = self.specialisation.barriers.len();
        (barrier % count..self.barriers.len()).step_by(count).collect()
    }

    fn warpgroup(&self, warp: usize) -> Range<usize> {
        let first = warp - warp % self.warps_in_block % WARPS_IN_GROUP;
        first..first + WARPS_IN_GROUP
    }

    /// The threads of neighbouring warps, as their block numbers them.
    fn threads(&self, warps: Range<usize>) -> Range<usize> {
        let first = warps.start % self.warps_in_block * WARP;
        first..first + warps.len() * WARP
    }
}
