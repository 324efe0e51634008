//! Turning thunks into a graph's nodes.

use ferrox_program::{Thunk, ThunkKind};
use ferrox_runtime::memory::Bindings;
use ferrox_runtime::profile::is_timed;
use ferrox_runtime::{Error, Result};

use super::instance::{Argument, BoundGraph, Call, Nodes};
use super::partition::{Round, rounds};
use crate::builtins::Control;
use crate::clock::Brackets;
use crate::code::Code;
use crate::driver::code::Grid;
use crate::driver::graph::{Chain, Graph, OVERLAPPING_KERNELS};
use crate::memory::Block;

/// A graph of `thunks`, `copies` times over, each timed by `clock` if there is one.
pub fn graph(
    code: &Code,
    bindings: &Bindings,
    thunks: &[Thunk],
    copies: u64,
    clock: Option<&dyn Brackets>,
) -> Result<BoundGraph> {
    let mut graph = Graph::new()?;
    let mut builder = Builder { code, bindings, clock, nodes: Nodes::default(), counters: Vec::new() };
    builder.unrolled(&mut graph.chain(), thunks, copies)?;
    Ok(BoundGraph::new(graph.instantiate()?, builder.nodes, builder.counters, bindings))
}

struct Builder<'a> {
    code: &'a Code,
    bindings: &'a Bindings,
    clock: Option<&'a dyn Brackets>,
    nodes: Nodes,
    counters: Vec<Block>,
}

impl<'a> Builder<'a> {
    fn unrolled(&mut self, chain: &mut Chain, thunks: &[Thunk], copies: u64) -> Result<()> {
        // A loop's kernels read its invariants early, so those must have been written.
        chain.fence();
        (0..copies).try_for_each(|_| self.sequence(chain, thunks))
    }

    fn sequence(&mut self, chain: &mut Chain, thunks: &[Thunk]) -> Result<()> {
        thunks.iter().enumerate().try_for_each(|(index, thunk)| match self.clock {
            Some(clock) if is_timed(thunk) => {
                let follows_another = thunks[..index].last().is_some_and(is_timed);
                clock.around(chain, thunk, follows_another, &mut |chain| self.thunk(chain, thunk))
            }
            _ => self.thunk(chain, thunk),
        })
    }

    fn thunk(&mut self, chain: &mut Chain, thunk: &Thunk) -> Result<()> {
        use Argument::{Slice, Value};
        let context = &self.code.gpu.context;
        match &thunk.kind {
            ThunkKind::Sequential(body) => self.sequence(chain, &body.thunks),
            ThunkKind::Kernel(launch) => {
                let scalars = launch.scalars.iter().map(|&scalar| Value(scalar as u64));
                let arguments = launch.buffers.iter().copied().map(Slice).chain(scalars).collect();
                let overlaps = self.code.program.target.overlaps_kernels()
                    && self.code.program.kernels[launch.kernel].ir.starts_early
                    && self.code.gpu.driver >= OVERLAPPING_KERNELS;
                self.nodes.add_kernel(chain, self.code.grid(launch)?, arguments, self.bindings, overlaps)
            }
            ThunkKind::Call { callee, .. } => {
                let call = Call { callee: callee.clone(), slices: thunk.slices() };
                self.nodes.add_call(chain, self.code, call, self.bindings)
            }
            &ThunkKind::Copy { source, destination } => {
                let grid = self.code.gpu.builtins()?.copy(source.bytes);
                self.kernel(chain, grid, [Slice(source), Slice(destination), Value(source.bytes as u64)])
            }
            ThunkKind::While { condition: test, predicate, body } => {
                let (grid, condition) = (&self.control()?.test_predicate, chain.condition(context)?);
                let decide = |builder: &mut Self, chain: &mut Chain| {
                    builder.sequence(chain, &test.thunks)?;
                    builder.kernel(chain, grid.clone(), [Value(condition.0), Slice(*predicate)])
                };
                chain.fence();
                decide(self, chain)?;
                let mut inside = chain.repeat_while(context, condition)?;
                self.sequence(&mut inside, &body.thunks)?;
                decide(self, &mut inside)
            }
            ThunkKind::Repeat { count, body } => {
                rounds(&body.thunks, *count).into_iter().try_for_each(|round| self.round(chain, &body.thunks, round))
            }
            ThunkKind::Conditional { index, branches } => {
                let (grid, condition) = (self.control()?.choose_branch.clone(), chain.condition(context)?);
                self.kernel(chain, grid, [Value(condition.0), Slice(*index), Value(branches.len() as u64 - 1)])?;
                for (mut inside, branch) in chain.switch(context, condition, branches.len())?.into_iter().zip(branches)
                {
                    self.sequence(&mut inside, &branch.thunks)?;
                    inside.finish()?;
                }
                Ok(())
            }
            ThunkKind::HostSend { .. } | ThunkKind::HostRecv { .. } => {
                Err(Error::internal("a host transfer cannot be part of a graph"))
            }
        }
    }

    fn round(&mut self, chain: &mut Chain, body: &[Thunk], Round { copies, launches }: Round) -> Result<()> {
        if launches == 1 {
            return self.unrolled(chain, body, copies);
        }
        let (gpu, control) = (self.code.gpu, self.control()?);
        let (condition, counter) = (chain.condition(&gpu.context)?, Block::new(gpu, size_of::<u64>())?);
        chain.kernel(&control.start_count, &[condition.0, counter.address(), launches])?;
        let mut inside = chain.repeat_while(&gpu.context, condition)?;
        self.unrolled(&mut inside, body, copies)?;
        inside.kernel(&control.count_down, &[condition.0, counter.address()])?;
        self.counters.push(counter);
        Ok(())
    }

    fn kernel(&mut self, chain: &mut Chain, grid: Grid, arguments: impl IntoIterator<Item = Argument>) -> Result<()> {
        self.nodes.add_kernel(chain, grid, arguments.into_iter().collect(), self.bindings, false)
    }

    fn control(&self) -> Result<&'a Control> {
        let control = self.code.gpu.builtins()?.control.as_ref();
        control.ok_or_else(|| Error::unavailable("the driver has no conditional nodes"))
    }
}
