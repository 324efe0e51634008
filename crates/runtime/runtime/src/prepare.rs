//! The prepare stage: checks a program, and gathers what its thunks need.

use ferrox_ir::{Collective, Routine};
use ferrox_program::{Gemm, Program, SequentialThunk, ThunkKind};
use rustc_hash::FxHashSet;

use crate::overlap::Joins;
use crate::{Error, Result};

/// What a program's thunks ask of the executor.
#[derive(Default)]
pub struct Requests {
    pub gemms: FxHashSet<Gemm>,
    /// All but the collectives.
    pub routines: FxHashSet<Routine>,
    /// The groups of each collective, which need communicators. Every device finds them in this order.
    pub groupings: Vec<Vec<Vec<usize>>>,
    pub joins: Joins,
    /// Whether any thunk sends to the host or receives from it.
    pub uses_host: bool,
    /// Whether the data decides how often any thunk runs.
    pub branches: bool,
    /// Whether the data decides how often any GEMM runs.
    pub branches_to_gemm: bool,
}

pub(crate) fn prepare(program: &Program) -> Result<Requests> {
    let malformed = |fault| Error::invalid_argument(format!("the program {} is malformed: {fault}", program.name));
    program.check().map_err(malformed)?;
    let mut requests = Requests::default();
    requests.add(program, &program.root, false);
    Ok(requests)
}

impl Requests {
    fn add(&mut self, program: &Program, sequence: &SequentialThunk, in_branch: bool) {
        for thunk in &sequence.thunks {
            let branches = matches!(thunk.kind, ThunkKind::While { .. } | ThunkKind::Conditional { .. });
            self.branches |= branches;
            self.uses_host |= matches!(thunk.kind, ThunkKind::HostSend { .. } | ThunkKind::HostRecv { .. });
            if let ThunkKind::Gemm { gemm, .. } = thunk.kind {
                self.gemms.insert(gemm);
                self.branches_to_gemm |= in_branch;
            }
            match &thunk.kind {
                ThunkKind::Routine { routine: Routine::Collective(Collective { groups, .. }), .. } => {
                    self.groupings.extend((!self.groupings.contains(groups)).then(|| groups.clone()));
                }
                ThunkKind::Routine { routine, .. } => _ = self.routines.insert(routine.clone()),
                _ => {}
            }
            thunk.children().into_iter().for_each(|child| self.add(program, child, in_branch || branches));
        }
        self.joins.add(&program.kernels, &sequence.thunks);
    }
}
