//! Describes what each allocation is for, so that an out-of-memory error can say what holds the memory.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;
use ferrox_ir::{Location, TensorType};
use ferrox_program::{AllocationKind, Program, ThunkInfo};
use itertools::Itertools;

/// How many of an arena's temporaries are named.
const NAMED_TEMPORARIES: usize = 5;

#[derive(Clone)]
pub enum Holder {
    Upload(TensorType),
    Copy(TensorType),
    /// One of a program's allocations. It is text, because arrays must not keep their programs alive.
    Allocation(Arc<str>),
    Workspace,
    /// What a library on the host takes by itself, with a description of the call.
    Scratch(Arc<str>),
}

impl Holder {
    pub(crate) fn scratch_of(call: &ThunkInfo) -> Self {
        Self::Scratch(format!("{}{}", call.annotation, at(call.location.as_deref())).into())
    }

    pub(super) fn is_for_a_library(&self) -> bool {
        matches!(self, Self::Workspace | Self::Scratch(_))
    }

    /// One for each allocation of a program that has passed the prepare stage.
    pub(crate) fn of_allocations(program: &Program) -> Vec<Self> {
        let Program { name, allocations, .. } = program;
        let mut sources = vec![None; allocations.len()];
        let mut temporaries = vec![Vec::new(); allocations.len()];
        program.root.for_all(&mut |thunk| {
            for slice in thunk.written(&program.kernels) {
                match allocations[slice.allocation].kind {
                    AllocationKind::Arena => temporaries[slice.allocation].push((slice.bytes, &thunk.info)),
                    _ => sources[slice.allocation] = thunk.info.location.as_deref().or(sources[slice.allocation]),
                }
            }
        });
        let mut types: Vec<_> = (0..allocations.len()).map(|index| program.parameters.get(index)).collect();
        program.results.iter().for_each(|result| types[result.allocation] = Some(&result.ty));
        let describe = |index: usize| match (&allocations[index].kind, types[index]) {
            (AllocationKind::Constants(_), _) => format!("the constants of {name}"),
            (AllocationKind::Arena, _) | (_, None) => {
                let stored: String = program.stored_scores().map(|line| format!("\n    {line}")).collect();
                format!("the temporaries of {name}{}{stored}", largest(&temporaries[index]))
            }
            (_, Some(ty)) => format!("{ty}, a result of {name}{}", at(sources[index])),
        };
        let unowned = Arc::<str>::default();
        let holder = |index: usize| match allocations[index].kind {
            AllocationKind::Parameter { donated: false } => unowned.clone(),
            _ => describe(index).into(),
        };
        (0..allocations.len()).map(holder).map(Self::Allocation).collect()
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Upload(ty) => write!(f, "{ty}, from the host"),
            Self::Copy(ty) => write!(f, "{ty}, a copy"),
            Self::Allocation(description) => f.write_str(description),
            Self::Workspace => f.write_str("a library's workspace"),
            Self::Scratch(call) => write!(f, "the scratch space of {call}"),
        }
    }
}

fn largest(temporaries: &[(usize, &ThunkInfo)]) -> String {
    let sorted = temporaries.iter().sorted_by_key(|(bytes, _)| Reverse(*bytes));
    let lines = sorted.map(|(bytes, info)| {
        format!("\n    {}: {}{}", ByteSize(*bytes as u64), info.annotation, at(info.location.as_deref()))
    });
    lines.unique().take(NAMED_TEMPORARIES).collect()
}

fn at(source: Option<&Location>) -> String {
    source.map(|source| format!(", at {source}")).unwrap_or_default()
}
