//! Replay of a program's thunks as CUDA graphs.

mod build;
mod instance;
mod partition;

use std::ptr;

use ferrox_program::Thunk;
use ferrox_runtime::memory::Bindings;
use ferrox_runtime::{Result, nsight};
use rustc_hash::FxHashMap;

use self::instance::BoundGraph;
use self::partition::{FEWEST_NODES, Piece, partition};
use crate::clock::Brackets;
use crate::code::Code;

/// A program's graphs. Whatever has none is left to the runtime, which issues it thunk by thunk.
#[derive(Default)]
pub struct Graphs {
    /// By the address of the first thunk that each stands for.
    replays: FxHashMap<usize, Replay>,
    stage: Stage,
    branches_on_host: bool,
}

/// Building a node costs more than launching it, so the first execution builds only the graphs that pay at once.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Unused,
    UsedOnce,
    Complete,
}

struct Replay {
    covered: usize,
    /// Each with the number of its launches.
    graphs: Vec<(BoundGraph, u64)>,
}

impl Graphs {
    /// Whether no loop or branch makes the host wait, unless it holds a host transfer.
    pub fn branch_on_card(&self) -> bool {
        !self.branches_on_host
    }

    pub fn build_due(&mut self, code: &Code, bindings: &Bindings) -> Result<()> {
        if self.stage != Stage::Complete {
            let _span = tracing::debug_span!("build graphs").entered();
            let _active = code.gpu.context.activate()?;
            self.build(code, bindings, &code.program.root.thunks, true, None);
            self.stage = if self.stage == Stage::Unused { Stage::UsedOnce } else { Stage::Complete };
        }
        Ok(())
    }

    /// Builds every graph that there can be, however small, with each thunk timed by `clock`.
    pub fn build_timed(&mut self, code: &Code, bindings: &Bindings, clock: &dyn Brackets) {
        if std::mem::replace(&mut self.stage, Stage::Complete) != Stage::Complete {
            self.build(code, bindings, &code.program.root.thunks, true, Some(clock));
        }
    }

    fn build(
        &mut self,
        code: &Code,
        bindings: &Bindings,
        thunks: &[Thunk],
        conditionals: bool,
        clock: Option<&dyn Brackets>,
    ) {
        for piece in partition(thunks, &code.joins, conditionals, if clock.is_some() { 1 } else { FEWEST_NODES }) {
            if self.stage == Stage::Unused && !piece.pays_at_once || self.replays.contains_key(&key(piece.covered)) {
                continue;
            }
            match Replay::build(code, bindings, &piece, clock) {
                Ok(replay) => drop(self.replays.insert(key(piece.covered), replay)),
                Err(error) => {
                    tracing::warn!(%error, program = code.program.name, "a graph was refused");
                    if piece.branches {
                        self.branches_on_host = true;
                        self.build(code, bindings, piece.covered, false, clock);
                    }
                }
            }
        }
    }

    /// Launches the graphs that stand for the first of `thunks`, if there are any, and says for how many.
    pub fn replay(&mut self, code: &Code, thunks: &[Thunk], bindings: &Bindings) -> Result<usize> {
        let Some(replay) = self.replays.get_mut(&key(thunks)) else { return Ok(0) };
        let _range =
            nsight::range(|| format!("graph: {} to {}", thunks[0].info.id, thunks[replay.covered - 1].info.id));
        let _active = code.gpu.context.activate()?;
        if let Err(error) = replay.graphs.iter_mut().try_for_each(|(graph, _)| graph.rebind(code, bindings)) {
            tracing::warn!(%error, program = code.program.name, "a graph could not be updated, and will be rebuilt");
            self.replays.remove(&key(thunks));
            self.stage = Stage::UsedOnce;
            return Ok(0);
        }
        for (graph, launches) in &mut replay.graphs {
            (0..*launches).try_for_each(|_| graph.launch(&code.gpu.stream))?;
        }
        Ok(replay.covered)
    }
}

impl Replay {
    fn build(code: &Code, bindings: &Bindings, piece: &Piece, clock: Option<&dyn Brackets>) -> Result<Self> {
        let graphs = piece
            .rounds
            .iter()
            .map(|round| Ok((build::graph(code, bindings, piece.body, round.copies, clock)?, round.launches)));
        Ok(Self { covered: piece.covered.len(), graphs: graphs.collect::<Result<_>>()? })
    }
}

fn key(thunks: &[Thunk]) -> usize {
    ptr::from_ref(&thunks[0]).addr()
}
