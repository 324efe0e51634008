//! Control flow: runs each statement for all of a block's active threads before the next.

use std::borrow::Cow;
use std::fmt;

use ferrox_kernel_ir::{Expr, Kernel, Reg, Statement, TileStatement, WARP};

use crate::memory::{Memory, Region};
use crate::registers::Registers;
use crate::tiles::Unfinished;
use crate::{Cause, Fault, mma};

const MAX_SHARED_BYTES: usize = 48 << 10;
const MAX_DYNAMIC_SHARED_BYTES: usize = 227 << 10;

/// `kernel` must have passed [`ferrox_kernel_ir::verify`].
pub(crate) fn run(kernel: &Kernel, blocks: u32, buffers: &[Region<'_>], scalars: &[i64]) -> Result<(), Fault> {
    let name = &kernel.name;
    check_launch(kernel, buffers.len(), scalars.len()).map_err(|fault| fault.within(format_args!("kernel {name}")))?;
    let everyone: Vec<usize> = (0..kernel.threads as usize).collect();
    let (registers, memory) = (Registers::new(kernel), Memory::new(kernel, buffers));
    let mut machine = Machine { kernel, scalars, block: 0, registers, memory, unfinished: Unfinished::default() };
    for block in 0..blocks {
        let in_segment = kernel.segments.map_or(blocks, |segments| segments.blocks);
        machine.block = block % in_segment;
        machine.memory.begin_block((block / in_segment) as usize);
        let outcome = machine.run(&kernel.body, &everyone).and_then(|()| machine.unfinished.end_block());
        outcome.map_err(|f| f.within(format_args!("kernel {name}, block {block}")))?;
    }
    Ok(())
}

fn check_launch(kernel: &Kernel, buffers: usize, scalars: usize) -> Result<(), Fault> {
    let expected = (kernel.buffers.len(), kernel.scalars as usize);
    let most_shared_bytes = if kernel.resident_blocks.is_some() { MAX_DYNAMIC_SHARED_BYTES } else { MAX_SHARED_BYTES };
    let complaint = if (buffers, scalars) != expected {
        format!("given {buffers} buffers and {scalars} scalars for {} and {}", expected.0, expected.1)
    } else if kernel.shared_bytes() > most_shared_bytes {
        format!("{} bytes of shared memory", kernel.shared_bytes())
    } else {
        return Ok(());
    };
    Err(Fault::new(Cause::Malformed, complaint))
}

struct Machine<'a> {
    kernel: &'a Kernel,
    scalars: &'a [i64],
    block: u32,
    registers: Registers<'a>,
    memory: Memory<'a>,
    unfinished: Unfinished,
}

impl Machine<'_> {
    /// `active` lists threads in ascending order.
    fn run(&mut self, statements: &[Statement], active: &[usize]) -> Result<(), Fault> {
        if active.is_empty() {
            return Ok(());
        }
        statements.iter().try_for_each(|statement| self.step(statement, active))
    }

    fn step(&mut self, statement: &Statement, active: &[usize]) -> Result<(), Fault> {
        match statement {
            Statement::Let(result, expr) => self.registers.evaluate(*result, *expr, active, self.block, self.scalars),
            Statement::Assign(variable, value) => {
                self.registers.evaluate(*variable, Expr::Copy(*value), active, self.block, self.scalars)
            }
            Statement::Load(results, address) => self.memory.load(&self.registers, results, *address, active),
            Statement::Store(address, values) => self.memory.store(&self.registers, values, *address, active),
            Statement::Tally(address) => self.memory.tally(&self.registers, *address, active),
            Statement::Prefetch(address) => self.memory.prefetch(&self.registers, *address, active),
            Statement::Ballot { result, condition } => self.ballot(*result, *condition, active),
            Statement::Shuffle { result, value, mask } => self.shuffle(*result, *value, *mask as usize, active),
            Statement::Mma(matmul) => {
                check_whole_warps(active, format_args!("multiplies into {}", matmul.result[0]))?;
                active.iter().step_by(WARP).for_each(|&first| mma::multiply(&self.registers, matmul, first));
                Ok(())
            }
            Statement::ShuffleFrom { result, value, lane } => {
                check_whole_warps(active, format_args!("shuffles {value}"))?;
                let [result, value, lane] = [result, value, lane].map(|reg| self.registers.lanes(*reg));
                let source = |thread: usize| thread / WARP * WARP + lane[thread].get() as usize % WARP;
                active.iter().for_each(|&thread| result[thread].set(value[source(thread)].get()));
                Ok(())
            }
            Statement::Tile(statement) => self.tile(statement, active),
            Statement::Warp(_) => unimplemented!(),
            Statement::Barrier => self.barrier(active),
            Statement::If { condition, then, otherwise } => {
                let (taken, others) =
                    (self.threads_where(*condition, true, active), self.threads_where(*condition, false, active));
                self.run(then, &taken)?;
                self.run(otherwise, &others)
            }
            Statement::Loop(body) => self.repeat(body, active),
            Statement::BreakIf(_) => unreachable!("a verified break is directly in a loop"),
        }
    }

    fn repeat(&mut self, body: &[Statement], active: &[usize]) -> Result<(), Fault> {
        let mut active = Cow::Borrowed(active);
        for statement in body.iter().cycle() {
            match statement {
                Statement::BreakIf(condition) => match self.threads_where(*condition, false, &active) {
                    Cow::Borrowed([]) => return Ok(()),
                    Cow::Borrowed(_) => {}
                    Cow::Owned(staying) => active = staying.into(),
                },
                _ => self.step(statement, &active)?,
            }
        }
        unreachable!("a verified loop is not empty")
    }

    /// The active threads in which `condition` is `wanted`; borrowed if that is all or none of them.
    fn threads_where<'t>(&self, condition: Reg, wanted: bool, active: &'t [usize]) -> Cow<'t, [usize]> {
        let values = self.registers.lanes(condition);
        let chosen = active.iter().copied().filter(|&thread| (values[thread].get() != 0) == wanted);
        match chosen.clone().count() {
            0 => Cow::Borrowed(&[]),
            count if count == active.len() => Cow::Borrowed(active),
            _ => chosen.collect(),
        }
    }

    fn barrier(&mut self, active: &[usize]) -> Result<(), Fault> {
        if active.len() < self.kernel.threads as usize {
            let message = format_args!("waits at a barrier that thread {} does not reach", first_absent(0, active));
            return Err(Fault::in_thread(Cause::Divergence, active[0], message));
        }
        self.memory.barrier();
        Ok(())
    }

    fn ballot(&self, result: Reg, condition: Reg, active: &[usize]) -> Result<(), Fault> {
        check_whole_warps(active, format_args!("votes on {condition}"))?;
        let (result, condition) = (self.registers.lanes(result), self.registers.lanes(condition));
        for warp in active.chunks(WARP) {
            let votes = warp.iter().map(|&thread| condition[thread].get() << (thread % WARP)).sum();
            warp.iter().for_each(|&thread| result[thread].set(votes));
        }
        Ok(())
    }

    fn tile(&mut self, statement: &TileStatement, active: &[usize]) -> Result<(), Fault> {
        let is_per_thread = matches!(statement, TileStatement::Copy { .. });
        if !is_per_thread && active.len() < self.kernel.threads as usize {
            let message = format_args!("works on tiles without thread {}", first_absent(0, active));
            return Err(Fault::in_thread(Cause::Divergence, active[0], message));
        }
        self.unfinished.step(statement, &self.registers, &self.memory, active)
    }

    fn shuffle(&self, result: Reg, value: Reg, mask: usize, active: &[usize]) -> Result<(), Fault> {
        check_whole_warps(active, format_args!("shuffles {value}"))?;
        let (result, value) = (self.registers.lanes(result), self.registers.lanes(value));
        active.iter().for_each(|&thread| result[thread].set(value[thread ^ mask].get()));
        Ok(())
    }
}

fn check_whole_warps(active: &[usize], action: fmt::Arguments<'_>) -> Result<(), Fault> {
    let Some(warp) = active.chunk_by(|a, b| a / WARP == b / WARP).find(|warp| warp.len() < WARP) else { return Ok(()) };
    let message = format_args!("{action} without thread {}", first_absent(warp[0] / WARP * WARP, warp));
    Err(Fault::in_thread(Cause::Divergence, warp[0], message))
}

fn first_absent(start: usize, threads: &[usize]) -> usize {
    start + threads.iter().zip(start..).take_while(|&(&thread, expected)| thread == expected).count()
}
