//! What an [`Op::Call`] calls: work that is handed whole to a library, for which no kernel is generated.
//!
//! A [`Callee`] is plain data, and its methods are the one description of a call that the passes, the buffer plan and
//! the executors read: [`signature`](Callee::signature), [`aliases`](Callee::aliases),
//! [`has_effects`](Callee::has_effects), [`can_be_captured`](Callee::can_be_captured) and
//! [`library`](Callee::library).

use std::fmt;

use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use crate::{Collective, Correlation, ElementType, Fft, Foreign, Gemm, Method, Op, Solver, TensorType, Transfer};

/// A family of callees, which an executor has all or none of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Library {
    Gemm,
    Solver,
    Fft,
    Convolution,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Libraries(u32);

impl Libraries {
    pub const ALL: Self = Self(u32::MAX);

    pub fn contains(self, library: Library) -> bool {
        self.0 >> library as u32 & 1 == 1
    }
}

impl FromIterator<Library> for Libraries {
    fn from_iter<I: IntoIterator<Item = Library>>(libraries: I) -> Self {
        Self(libraries.into_iter().fold(0, |bits, library| bits | 1 << library as u32))
    }
}

/// A callee fills every result, and writes no operand except through an [`Alias`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Callee {
    Gemm(Gemm),
    Solver(Solver),
    Fft(Fft),
    Convolution(Correlation),
    Collective(Collective),
    Transfer(Transfer),
    /// Gives a u32: which of the program's devices this is.
    DeviceIndex,
    Foreign(Foreign),
}

/// The types of a call's operands and results. None is empty. Complex numbers are passed as pairs of reals, along a
/// last axis of size 2.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature {
    pub operands: Vec<TensorType>,
    pub results: Vec<TensorType>,
}

/// The positions of an operand and a result of one type, which the callee gets at one address: it updates the operand
/// in place. In the graph they remain two values, and the buffer plan copies the operand first if it is needed later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Alias {
    pub operand: usize,
    pub result: usize,
}

impl Callee {
    /// The name of the op that calls it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Gemm(_) => "gemm",
            Self::Solver(solver) => solver.method.name(),
            Self::Fft(fft) => fft.kind.name(),
            Self::Convolution(correlation) => correlation.name(),
            Self::Collective(collective) => collective.exchange.name(),
            Self::Transfer(transfer) => transfer.name(),
            Self::DeviceIndex => "partition-id",
            Self::Foreign(_) => "custom-call",
        }
    }

    /// `None` if the callee breaks its own rules, as one read from a damaged file may.
    pub fn signature(&self) -> Option<Signature> {
        let signature = match self {
            Self::Gemm(gemm) => Some(gemm.signature()),
            Self::Solver(solver) => solver.signature(),
            Self::Fft(fft) => fft.signature(),
            Self::Convolution(correlation) => correlation.signature(),
            Self::Collective(collective) => collective.signature(),
            Self::Transfer(transfer) => transfer.signature(),
            Self::DeviceIndex => {
                Some(Signature { operands: Vec::new(), results: vec![TensorType::scalar(ElementType::U32)] })
            }
            Self::Foreign(foreign) => foreign.signature(),
        }?;
        let is_sound = |ty: &TensorType| ty.is_within_limits() && ty.count() > 0;
        chain(&signature.operands, &signature.results).all(is_sound).then_some(signature)
    }

    /// No operand or result is in more than one.
    pub fn aliases(&self) -> &[Alias] {
        match self {
            Self::Foreign(foreign) => &foreign.aliases,
            Self::Transfer(Transfer::Write(_)) => &[Alias { operand: 0, result: 0 }],
            _ => &[],
        }
    }

    /// The position of the operand that the result at `result` overwrites.
    pub fn aliased_operand(&self, result: usize) -> Option<usize> {
        self.aliases().iter().find(|alias| alias.result == result).map(|alias| alias.operand)
    }

    /// Whether a result overwrites the operand at `operand`.
    pub fn overwrites(&self, operand: usize) -> bool {
        self.aliases().iter().any(|alias| alias.operand == operand)
    }

    /// Whether it does more than fill its results, so that its calls are never merged, dropped or reordered.
    pub fn has_effects(&self) -> bool {
        matches!(self, Self::Foreign(foreign) if foreign.effect.is_some())
    }

    /// Whether the call may still be under way while later thunks run.
    pub fn is_asynchronous(&self) -> bool {
        matches!(self, Self::Collective(_) | Self::Transfer(_))
    }

    /// Whether a CUDA graph can hold the call. It cannot if the callee may wait for the device, allocate memory or
    /// compute on the host.
    pub fn can_be_captured(&self) -> bool {
        match self {
            Self::Gemm(_) | Self::Convolution(_) | Self::Fft(_) => true,
            Self::Solver(_) | Self::Collective(_) | Self::Transfer(_) | Self::DeviceIndex => false,
            Self::Foreign(foreign) => foreign.can_be_captured,
        }
    }

    /// The factorisation, if it is one that a GPU leaves to the host.
    pub fn solver_on_host(&self) -> Option<&Solver> {
        match self {
            Self::Solver(solver) if solver.method == Method::Schur => Some(solver),
            _ => None,
        }
    }

    /// The library that the target must have, if any.
    pub fn library(&self) -> Option<Library> {
        match self {
            Self::Gemm(_) => Some(Library::Gemm),
            Self::Solver(_) => self.solver_on_host().is_none().then_some(Library::Solver),
            Self::Fft(_) => Some(Library::Fft),
            Self::Convolution(_) => Some(Library::Convolution),
            Self::Collective(_) | Self::Transfer(_) | Self::DeviceIndex | Self::Foreign(_) => None,
        }
    }
}

impl From<Callee> for Op {
    fn from(callee: Callee) -> Self {
        Self::Call(Box::new(callee))
    }
}

impl fmt::Display for Callee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm(gemm) => write!(f, "gemm {gemm}"),
            Self::Solver(Solver { method, element, batch, rows, columns }) => {
                write!(f, "{} {batch}x{rows}x{columns} {element}", method.name())
            }
            Self::Fft(Fft { kind, real, batch, lengths }) => {
                write!(f, "{} {batch}x{} {real}", kind.name(), lengths.iter().format("x"))
            }
            Self::Convolution(correlation) => correlation.fmt(f),
            Self::Collective(collective) => collective.fmt(f),
            Self::Transfer(transfer) => transfer.fmt(f),
            Self::DeviceIndex => f.write_str(self.name()),
            Self::Foreign(foreign) => write!(f, "{} {:?}", self.name(), foreign.name),
        }
    }
}
