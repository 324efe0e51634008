//! The statements that mean the same in every kernel, whether or not its warps are specialised.

use std::fmt;

use ferrox_kernel_ir::{Expr, Kernel, Reg, Statement, WARP};

use crate::memory::Memory;
use crate::registers::Registers;
use crate::{Cause, Fault, mma};

pub(crate) struct Block<'a> {
    /// What [`Expr::Block`] gives.
    pub index: u32,
    pub registers: Registers<'a>,
    scalars: &'a [i64],
}

impl<'a> Block<'a> {
    pub fn new(kernel: &'a Kernel, scalars: &'a [i64]) -> Self {
        Self { index: 0, registers: Registers::new(kernel), scalars }
    }

    /// `active` lists threads in ascending order.
    #[inline]
    pub fn step(&self, memory: &Memory, statement: &Statement, active: &[usize]) -> Result<(), Fault> {
        let registers = &self.registers;
        match statement {
            Statement::Let(result, expr) => registers.evaluate(*result, *expr, active, self.index, self.scalars),
            Statement::Assign(variable, value) => {
                registers.evaluate(*variable, Expr::Copy(*value), active, self.index, self.scalars)
            }
            Statement::Load(results, address) => memory.load(registers, results, *address, active),
            Statement::Store(address, values) => memory.store(registers, values, *address, active),
            Statement::Atomic(op, address, value) => memory.atomic(registers, *op, (*address, *value), active),
            Statement::Prefetch(address) => memory.prefetch(registers, *address, active),
            Statement::Ballot { result, condition } => self.ballot(*result, *condition, active),
            Statement::Shuffle { result, value, mask } => self.shuffle(*result, *value, *mask as usize, active),
            Statement::Mma(matmul) => {
                check_whole_warps(active, format_args!("multiplies into {}", matmul.result[0]))?;
                active.iter().step_by(WARP).for_each(|&first| mma::multiply(registers, matmul, first));
                Ok(())
            }
            Statement::ShuffleFrom { result, value, lane } => {
                check_whole_warps(active, format_args!("shuffles {value}"))?;
                let [result, value, lane] = [result, value, lane].map(|reg| registers.lanes(*reg));
                let source = |thread: usize| thread / WARP * WARP + lane[thread].get() as usize % WARP;
                active.iter().for_each(|&thread| result[thread].set(value[source(thread)].get()));
                Ok(())
            }
            Statement::Tile(_) | Statement::Warp(_) | Statement::Barrier | Statement::WarpBarrier => {
                unreachable!("the caller synchronises")
            }
            Statement::If { .. } | Statement::Loop(_) | Statement::BreakIf(_) => unreachable!("the cursor branches"),
        }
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

    fn shuffle(&self, result: Reg, value: Reg, mask: usize, active: &[usize]) -> Result<(), Fault> {
        check_whole_warps(active, format_args!("shuffles {value}"))?;
        let (result, value) = (self.registers.lanes(result), self.registers.lanes(value));
        active.iter().for_each(|&thread| result[thread].set(value[thread ^ mask].get()));
        Ok(())
    }
}

pub(crate) fn check_whole_warps(active: &[usize], action: fmt::Arguments<'_>) -> Result<(), Fault> {
    let Some(warp) = active.chunk_by(|a, b| a / WARP == b / WARP).find(|warp| warp.len() < WARP) else { return Ok(()) };
    let message = format_args!("{action} without thread {}", first_absent(warp[0] / WARP * WARP, warp));
    Err(Fault::in_thread(Cause::Divergence, warp[0], message))
}

pub(crate) fn first_absent(start: usize, threads: &[usize]) -> usize {
    start + threads.iter().zip(start..).take_while(|&(&thread, expected)| thread == expected).count()
}
