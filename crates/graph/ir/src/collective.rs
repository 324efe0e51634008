//! Describes the collectives, such as all-reduce, by which the devices of one program exchange arrays.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{BinaryOp, Builder, Callee, ElementType, Literal, Monoid, Op, Signature, TensorType, UnaryOp, Value};

/// Every device of a group must reach it, and all reach their collectives in one order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collective {
    pub exchange: Exchange,
    /// Of one size, and together they hold each of the program's device indices once. A device's place in its group
    /// is its *rank*.
    pub groups: Vec<Vec<usize>>,
    /// For each operand, the type and the number of the elements in one *piece*.
    pub pieces: Vec<(ElementType, usize)>,
}

/// A reduction is one for which [`Exchange::can_reduce`] holds, and gives every device the same bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Exchange {
    /// Takes a piece, and gives the reduction of all.
    AllReduce(BinaryOp),
    /// Takes a piece for each rank, and gives the reduction of those for its own.
    ReduceScatter(BinaryOp),
    /// Takes a piece, and gives that of each rank.
    AllGather,
    /// Takes a piece for each rank, and gives the one that each has for its own.
    AllToAll,
    /// Takes a piece, and gives that of the rank which is listed for its own, or else zeros. A source may repeat.
    Fetch(Vec<Option<usize>>),
}

impl Exchange {
    /// These are NCCL's reductions, less its greatest and least floats, which lose NaNs.
    pub fn can_reduce(op: BinaryOp, element: ElementType) -> bool {
        use ElementType::*;
        match element {
            I8 | U8 | I32 | U32 | I64 | U64 => {
                matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Min | BinaryOp::Max)
            }
            F16 | Bf16 | F32 | F64 => matches!(op, BinaryOp::Add | BinaryOp::Mul),
            _ => false,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all-reduce",
            Self::ReduceScatter(_) => "reduce-scatter",
            Self::AllGather => "all-gather",
            Self::AllToAll => "all-to-all",
            Self::Fetch(_) => "collective-permute",
        }
    }

    /// Whether an operand, and whether a result, has a piece for each rank.
    pub fn has_all_pieces(&self) -> [bool; 2] {
        [matches!(self, Self::ReduceScatter(_) | Self::AllToAll), matches!(self, Self::AllGather | Self::AllToAll)]
    }
}

impl Collective {
    pub fn group_size(&self) -> usize {
        self.groups.first().map_or(0, Vec::len)
    }

    pub(crate) fn signature(&self) -> Option<Signature> {
        let size = self.group_size();
        let is_sound = match &self.exchange {
            Exchange::AllReduce(op) | Exchange::ReduceScatter(op) => {
                self.pieces.iter().all(|&(element, _)| Exchange::can_reduce(*op, element))
            }
            Exchange::Fetch(sources) => sources.len() == size && sources.iter().flatten().all(|&rank| rank < size),
            _ => true,
        };
        let [operands, results] = self.exchange.has_all_pieces().map(|has_all| {
            let ty = |&(element, count)| TensorType::new(element, &[size, count][usize::from(!has_all)..]);
            self.pieces.iter().map(ty).collect()
        });
        (is_sound && are_groups(&self.groups) && !self.pieces.is_empty()).then_some(Signature { operands, results })
    }
}

/// Whether lists of devices can be a [`Collective`]'s groups.
pub fn are_groups(groups: &[Vec<usize>]) -> bool {
    let count = groups.iter().map(Vec::len).sum();
    count > 0 && groups.iter().map(Vec::len).all_equal() && groups.iter().flatten().copied().sorted().eq(0..count)
}

impl From<Collective> for Op {
    fn from(collective: Collective) -> Self {
        Callee::Collective(collective).into()
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pieces = self.pieces.iter().map(|(element, count)| format!("{element}[{count}]"));
        write!(f, "{} {} among {:?}", self.exchange.name(), pieces.format(" "), self.groups)
    }
}

impl Builder {
    /// A u32: which of the program's devices this is.
    pub fn device_index(&mut self) -> Value {
        self.op(Callee::DeviceIndex.into(), &[])
    }

    /// Exchanges an array of any type, by any monoid. Where it or the result has a piece for each rank, they lie along
    /// a first axis.
    pub fn exchange(&mut self, exchange: &Exchange, groups: &[Vec<usize>], operand: Value) -> Value {
        let (ty, size, [takes_all, gives_all]) = (self.ty(operand).clone(), groups[0].len(), exchange.has_all_pieces());
        let piece = &ty.dims[usize::from(takes_all)..];
        let dims = [&[size][usize::from(!gives_all)..], piece].concat();
        match *exchange {
            _ if ty.count() == 0 => return self.filled(Literal::integer(ty.element, 0), &dims),
            _ if size == 1 && *exchange != Exchange::Fetch(vec![None]) => return self.reshape(operand, &dims),
            Exchange::AllReduce(op) | Exchange::ReduceScatter(op) if !Exchange::can_reduce(op, ty.element) => {
                debug_assert!(Monoid::new(op, ty.element).is_some());
                let all =
                    self.exchange(if takes_all { &Exchange::AllToAll } else { &Exchange::AllGather }, groups, operand);
                return self.reduce(op, all, &[0]);
            }
            _ if ty.element.is_complex() => {
                let [real, imaginary] = [UnaryOp::Real, UnaryOp::Imag].map(|part| {
                    let part = self.unary(part, operand);
                    self.exchange(exchange, groups, part)
                });
                return self.binary(BinaryOp::Complex, real, imaginary);
            }
            _ => {}
        }
        let count = piece.iter().product();
        let collective =
            Collective { exchange: exchange.clone(), groups: groups.into(), pieces: vec![(ty.element, count)] };
        let flat = self.reshape(operand, &[size, count][usize::from(!takes_all)..]);
        let result = self.op(collective.into(), &[flat]);
        self.reshape(result, &dims)
    }
}
