//! The prepare stage, which precedes loading: it checks a program, and gathers what its thunks need from the executor.

use std::sync::Arc;

use ferrox_ir::{Callee, Collective};
use ferrox_program::{Program, SequentialThunk, ThunkKind};
use rustc_hash::FxHashSet;

use crate::handlers::Handlers;
use crate::overlap::Joins;
use crate::{Device, Error, Result};

/// What a program's thunks ask of the executor.
#[derive(Default)]
pub struct Requests {
    /// All but the collectives and the transfers.
    pub callees: FxHashSet<Callee>,
    /// The groups of each collective, which need communicators. Every device finds them in this order.
    pub groupings: Vec<Vec<Vec<usize>>>,
    pub joins: Joins,
    pub handlers: Handlers,
    /// Whether issuing any thunk may wait for the host: for a callback, a handler with effects or a factorisation.
    pub uses_host: bool,
    /// Whether there are any transfers, which the host issues one by one.
    pub has_transfers: bool,
    /// Whether the data decides how often any thunk runs.
    pub branches: bool,
    /// Whether the data decides how often any GEMM runs.
    pub branches_to_gemm: bool,
}

pub(crate) fn prepare(device: &Device, program: &mut Arc<Program>) -> Result<Requests> {
    let malformed = |fault| Error::invalid_argument(format!("the program {} is malformed: {fault}", program.name));
    program.check().map_err(malformed)?;
    let mut requests = Requests { handlers: Handlers::load(device, program)?, ..Requests::default() };
    requests.add(program, &program.root, false)?;
    Ok(requests)
}

impl Requests {
    fn add(&mut self, program: &Program, sequence: &SequentialThunk, in_branch: bool) -> Result<()> {
        for thunk in &sequence.thunks {
            let branches = matches!(thunk.kind, ThunkKind::While { .. } | ThunkKind::Conditional { .. });
            self.branches |= branches;
            self.branches_to_gemm |= in_branch && !thunk.gemms().is_empty();
            self.uses_host |= matches!(thunk.kind, ThunkKind::HostSend { .. } | ThunkKind::HostRecv { .. });
            match thunk.kind.callee() {
                Some(Callee::Collective(Collective { groups, .. })) => {
                    self.groupings.extend((!self.groupings.contains(groups)).then(|| groups.clone()));
                }
                Some(Callee::Transfer(_)) => self.has_transfers = true,
                Some(callee) => {
                    self.uses_host |= callee.has_effects() || callee.solver_on_host().is_some();
                    self.callees.insert(callee.clone());
                }
                None => {}
            }
            thunk.children().into_iter().try_for_each(|child| self.add(program, child, in_branch || branches))?;
        }
        self.joins.add(&program.kernels, &sequence.thunks);
        Ok(())
    }
}
