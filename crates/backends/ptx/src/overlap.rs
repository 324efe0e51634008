//! Programmatic dependent launch: what a kernel does while its predecessor is still running, and when the next may start.
//!
//! A kernel that starts early is written in this order:
//! 1. Its early loads, from [`Access::EarlyRead`] buffers, and the arithmetic of their addresses.
//! 2. `griddepcontrol.wait`, which returns when the predecessor has ended.
//! 3. If it is short-running, the loads that depend on no other load, and then `griddepcontrol.launch_dependents`.
//! 4. Everything else.
//!
//! Letting the next kernel start before this one's own wait has ended was measured to be slower than no overlap at all:
//! many kernels pile up, and their blocks crowd onto few multiprocessors.

use std::collections::HashSet;

use ferrox_kernel_ir::{Access, Array, Kernel, Statement};
use itertools::{Either, Itertools};

use crate::operand::Class;
use crate::writer::Writer;

/// The most bytes that a thread loads early. They stay in registers while it waits, and the kernel that is still running
/// needs registers too.
const MOST_EARLY_BYTES: usize = 320;

impl Writer<'_> {
    pub fn starts_early(&self) -> bool {
        self.isa.is_hopper() && self.kernel.starts_early
    }

    /// The whole program of the blocks that [only prefetch](Kernel::prefetches). They wait like the others, so as not
    /// to compete with the previous kernel's own weights.
    pub fn prefetching_blocks(&mut self) {
        let Kernel { prefetches: true, threads, scalars, .. } = *self.kernel else { return };
        let (blocks, line, others) = (self.kernel.prefetching_blocks(), Kernel::PREFETCHED_LINE_BYTES, self.label());
        let [block, first, thread] = [(); 3].map(|()| self.temporary(Class::B32));
        let [start, offset, bytes, address] = [(); 4].map(|()| self.temporary(Class::B64));
        let is_past = self.temporary(Class::Pred);
        put!(self, "mov.u32 {block}, %ctaid.x");
        put!(self, "mov.u32 {first}, %nctaid.x");
        put!(self, "sub.s32 {first}, {first}, {blocks}");
        put!(self, "setp.ge.u32 {is_past}, {block}, {first}");
        put!(self, "@!{is_past} bra {others}");
        put!(self, "griddepcontrol.wait");
        put!(self, "griddepcontrol.launch_dependents");
        put!(self, "sub.s32 {block}, {block}, {first}");
        put!(self, "mov.u32 {thread}, %tid.x");
        put!(self, "mad.lo.s32 {thread}, {block}, {threads}, {thread}");
        put!(self, "mul.wide.u32 {start}, {thread}, {line}");
        let buffers = self.kernel.buffers.len();
        for buffer in buffers - Kernel::PREFETCHED_RANGES..buffers {
            let (base, head, exit) = (self.bases[&Array::Global(buffer as u32)], self.label(), self.label());
            put!(self, "ld.param.u64 {bytes}, [$arg{}]", buffer + scalars as usize);
            put!(self, "mov.u64 {offset}, {start}");
            self.place(head);
            put!(self, ".pragma \"nounroll\"");
            put!(self, "setp.ge.u64 {is_past}, {offset}, {bytes}");
            put!(self, "@{is_past} bra {exit}");
            put!(self, "add.s64 {address}, {base}, {offset}");
            put!(self, "prefetch.global.L2 [{address}]");
            put!(self, "add.s64 {offset}, {offset}, {}", (blocks * threads) as usize * line);
            put!(self, "bra {head}");
            self.place(exit);
        }
        put!(self, "ret");
        self.place(others);
    }

    pub fn overlapping_body(&mut self) {
        let (early, late) = split(self.kernel);
        // The assembler moves no load past either instruction, so those before it are all in flight together.
        let (first, rest) =
            late.split_at(if self.kernel.is_short_running { independent_loads(&early, &late) } else { 0 });
        let mut packed = Vec::new();
        let signal = self.kernel.is_short_running.then_some("launch_dependents");
        for (statements, is_early, control) in [(&early[..], true, Some("wait")), (first, false, signal)] {
            for &statement in statements {
                match statement {
                    Statement::Load(results, address) => packed.extend(self.load_packed(results, *address, is_early)),
                    _ => self.statements([statement], None),
                }
            }
            control.into_iter().for_each(|control| put!(self, "griddepcontrol.{control}"));
        }
        packed.into_iter().for_each(|packed| self.unpack(packed));
        self.statements(rest.iter().copied(), None);
    }
}

/// The kernel's statements in two parts, of which only the second must wait for earlier kernels to end.
///
/// The first has the early loads, the arithmetic of their addresses, and any arithmetic that opens the kernel.
fn split(kernel: &Kernel) -> (Vec<&Statement>, Vec<&Statement>) {
    let mut bytes = 0;
    let waves = kernel.waves(|load| {
        let is_possible = load.access == Access::EarlyRead && load.wave == 0;
        bytes += if is_possible { load.bytes } else { 0 };
        is_possible && bytes <= MOST_EARLY_BYTES
    });
    let leading = kernel.body.iter().take_while(|statement| matches!(statement, Statement::Let(..))).count();
    kernel.body.iter().enumerate().partition_map(|(position, statement)| {
        if position < leading || waves[position].is_some() { Either::Left(statement) } else { Either::Right(statement) }
    })
}

/// How many of the `late` statements, from the first, are loads and arithmetic that use nothing loaded.
fn independent_loads(early: &[&Statement], late: &[&Statement]) -> usize {
    let mut loaded = HashSet::new();
    let is_independent = |statement: &&&Statement| match statement {
        Statement::Let(_, expr) => expr.operands().iter().all(|operand| !loaded.contains(operand)),
        Statement::Load(results, address) => {
            loaded.extend(results.iter().copied());
            !loaded.contains(&address.index)
        }
        _ => false,
    };
    early.iter().chain(late).take_while(is_independent).count().saturating_sub(early.len())
}
