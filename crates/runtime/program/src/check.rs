//! Checks a program's thunks against its buffer plan, before anything indexes by them.

use std::collections::HashSet;

use ferrox_device_model::Capability;
use ferrox_ir::{Callee, Collective, Format, MeshAxis, Space, TensorType};
use itertools::chain;

use crate::proto::Malformed;
use crate::{AllocationKind, Program, SequentialThunk, Slice, Thunk, ThunkKind};

impl Program {
    /// Fails unless every index and slice fits. Kernels are code, and what they do is not checked.
    pub fn check(&self) -> Result<(), Malformed> {
        check_plan(self)?;
        require(has_sound_specs(self), || "its specs do not fit its devices".into())?;
        require(has_sound_layouts(self), || "its layouts do not fit its arrays".into())?;
        check_thunks(self, &self.root)
    }
}

fn check_thunks(program: &Program, sequence: &SequentialThunk) -> Result<(), Malformed> {
    sequence.thunks.iter().try_for_each(|thunk| {
        require(is_consistent(program, thunk), || format!("thunk {} does not fit its slices", thunk.info.id))?;
        let has_sound_edges = |edges: &Vec<usize>| thunk.can_run_beside_others() && !edges.contains(&0);
        require(thunk.info.waits_for.iter().all(has_sound_edges), || {
            format!("thunk {} cannot wait so", thunk.info.id)
        })?;
        if let Some(Callee::Collective(Collective { groups, .. })) = thunk.kind.callee() {
            let members: usize = groups.iter().map(Vec::len).sum();
            require(members == program.devices(), || format!("thunk {} is for {members} devices", thunk.info.id))?;
        }
        thunk.children().into_iter().try_for_each(|child| check_thunks(program, child))
    })
}

fn has_sound_layouts(program: &Program) -> bool {
    let fits = |(format, ty): (&Format, &TensorType)| {
        let is_order = |axes: &[usize]| axes.len() == ty.rank() && (0..ty.rank()).all(|axis| axes.contains(&axis));
        format.layout.permutation().is_none_or(is_order)
    };
    program.formats.parameters.iter().zip(&program.parameters).all(fits)
        && program.formats.results.iter().zip(program.results.iter().map(|result| &result.ty)).all(fits)
}

fn has_sound_specs(program: &Program) -> bool {
    program.partitioning.as_ref().is_none_or(|all| {
        let is_sound = |axes: &Vec<MeshAxis>| {
            let parts = axes.iter().try_fold(1usize, |parts, axis| parts.checked_mul(axis.size));
            parts.is_some_and(|parts| (1..=all.devices).contains(&parts)) && axes.iter().all(|axis| axis.stride > 0)
        };
        all.devices > 0
            && (all.parameters.len(), all.results.len()) == (program.parameters.len(), program.results.len())
            && all.unreduced.each_ref().map(Vec::len) == [all.parameters.len(), all.results.len()]
            && chain(&all.parameters, &all.results).flat_map(|spec| &spec.0).all(is_sound)
            && all.unreduced.iter().flatten().all(is_sound)
    })
}

fn check_plan(program: &Program) -> Result<(), Malformed> {
    require(program.allocations.len() >= program.parameters.len(), || "a parameter has no allocation".into())?;
    for (index, allocation) in program.allocations.iter().enumerate() {
        let fits = match (&allocation.kind, program.parameters.get(index)) {
            (AllocationKind::Parameter { .. }, Some(ty)) => ty.bytes() == allocation.bytes,
            (AllocationKind::Parameter { .. }, None) | (_, Some(_)) => false,
            (AllocationKind::Constants(literals), None) => {
                literals.iter().all(|(offset, literal)| lies_within(*offset, literal.bytes().len(), allocation.bytes))
            }
            (AllocationKind::Result | AllocationKind::Arena, None) => true,
        };
        require(fits, || format!("allocation {index} does not fit what it holds"))?;
    }
    let mut taken = HashSet::new();
    for (index, result) in program.results.iter().enumerate() {
        let fits = program.allocations.get(result.allocation).is_some_and(|allocation| {
            matches!(allocation.kind, AllocationKind::Result | AllocationKind::Parameter { donated: true })
                && allocation.bytes == result.ty.bytes()
        });
        require(fits && taken.insert(result.allocation), || format!("result {index} has no allocation of its own"))?;
    }
    Ok(())
}

fn is_consistent(program: &Program, thunk: &Thunk) -> bool {
    let is_transfer = matches!(thunk.kind.callee(), Some(Callee::Transfer(_)));
    let holds = |slice: &Slice, bytes: usize| {
        let allocation = program.allocations.get(slice.allocation);
        let allocation = allocation.filter(|whole| is_transfer || whole.space == Space::Device || whole.bytes == 0);
        slice.bytes >= bytes && allocation.is_some_and(|whole| lies_within(slice.offset, slice.bytes, whole.bytes))
    };
    match &thunk.kind {
        ThunkKind::Sequential(_) | ThunkKind::Repeat { .. } => true,
        ThunkKind::Kernel(launch) => program.kernels.get(launch.kernel).is_some_and(|kernel| {
            (1..=Capability::MOST_BLOCKS).contains(&launch.blocks)
                && launch.buffers.len() == kernel.ir.buffers.len()
                && launch.scalars.len() == kernel.ir.scalars as usize
                && launch.buffers.iter().all(|slice| holds(slice, 0))
        }),
        ThunkKind::Call { callee, operands, results } => callee.signature().is_some_and(|signature| {
            let hold = |slices: &[Slice], types: &[TensorType]| {
                let fits = |(slice, ty): (&Slice, &TensorType)| slice.bytes == ty.bytes() && holds(slice, 1);
                slices.len() == types.len() && slices.iter().zip(types).all(fits)
            };
            hold(operands, &signature.operands)
                && hold(results, &signature.results)
                && callee.aliases().iter().all(|alias| operands[alias.operand] == results[alias.result])
        }),
        ThunkKind::Copy { source, destination } => {
            source.bytes == destination.bytes && holds(source, 1) && holds(destination, 1)
        }
        ThunkKind::While { predicate, .. } => holds(predicate, 1),
        ThunkKind::Conditional { index, branches } => holds(index, 4) && !branches.is_empty(),
        ThunkKind::HostSend { ty, source: slice, .. } | ThunkKind::HostRecv { ty, destination: slice, .. } => {
            holds(slice, ty.bytes())
        }
    }
}

fn lies_within(offset: usize, bytes: usize, total: usize) -> bool {
    offset.checked_add(bytes).is_some_and(|end| end <= total)
}

fn require(condition: bool, message: impl FnOnce() -> String) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(Malformed(message())) }
}
