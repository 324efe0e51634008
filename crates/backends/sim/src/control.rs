//! Control flow for threads that run in lockstep: a whole block, or one specialised warp.

use std::ops::Range;
use std::rc::Rc;

use ferrox_kernel_ir::{Reg, Statement};

use crate::registers::Registers;

/// Where the threads are in a kernel. It keeps its own stack, so that one warp can stop while others run.
pub(crate) struct Cursor<'a> {
    /// What is left to run, with the next last. The second branch of an `If` lies under the first.
    frames: Vec<Frame<'a>>,
}

/// A sequence of statements, and the threads that are in it, in ascending order.
struct Frame<'a> {
    statements: &'a [Statement],
    next: usize,
    is_loop: bool,
    active: Rc<[usize]>,
}

impl<'a> Cursor<'a> {
    pub fn new(body: &'a [Statement], threads: Range<usize>) -> Self {
        Self { frames: vec![Frame { statements: body, next: 0, is_loop: false, active: threads.collect() }] }
    }

    /// Follows branches and loops to the next statement of another kind, and returns it with the threads that run it.
    #[inline]
    pub fn next(&mut self, registers: &Registers) -> Option<(&'a Statement, &[usize])> {
        let statement = loop {
            let frame = self.frames.last_mut()?;
            let Some(statement) = frame.statements.get(frame.next) else {
                frame.next = 0;
                if !frame.is_loop {
                    self.frames.pop();
                }
                continue;
            };
            frame.next += 1;
            match statement {
                Statement::If { condition, then, otherwise } => {
                    let active = frame.active.clone();
                    for (statements, wanted) in [(otherwise, false), (then, true)] {
                        if !statements.is_empty()
                            && let Some(active) = threads_where(registers, *condition, wanted, &active)
                        {
                            self.frames.push(Frame { statements, next: 0, is_loop: false, active });
                        }
                    }
                }
                Statement::Loop(statements) => {
                    let active = frame.active.clone();
                    self.frames.push(Frame { statements, next: 0, is_loop: true, active });
                }
                Statement::BreakIf(condition) => match threads_where(registers, *condition, false, &frame.active) {
                    Some(staying) => frame.active = staying,
                    None => _ = self.frames.pop(),
                },
                _ => break statement,
            }
        };
        Some((statement, &self.frames.last()?.active))
    }
}

/// The active threads in which `condition` is `wanted`, if there are any.
fn threads_where(registers: &Registers, condition: Reg, wanted: bool, active: &Rc<[usize]>) -> Option<Rc<[usize]>> {
    let values = registers.lanes(condition);
    let chosen = active.iter().copied().filter(|&thread| (values[thread].get() != 0) == wanted);
    match chosen.clone().count() {
        0 => None,
        count if count == active.len() => Some(active.clone()),
        _ => Some(chosen.collect()),
    }
}
