//! A kernel that its author has cut into the cells of a grid, as Pallas does, and how its body reaches its arrays.

use itertools::Itertools;

use crate::{BinaryOp, Dims, Direction, ElementType, Graph, Node, Op, Region, TensorType, Value};

/// Runs a body for each cell of a grid, with the results that row-major order would give.
///
/// The op's operands are the arrays. Its results are the final contents of those that are `written`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    pub counts: Dims,
    /// The axes, from the one along which neighbouring blocks of a GPU differ. It changes no result.
    pub launch_order: Dims,
    /// Takes the cell's s32 position along each axis, and returns nothing. It is not one of the op's
    /// [regions](Op::regions), so passes leave it as its author wrote it.
    pub body: Region,
    pub written: Vec<usize>,
    /// The written operands whose initial contents mean nothing, unless the body reads them.
    pub unset: Vec<usize>,
    /// Whether the author wrote it for cells that run at once. Such cells are trusted not to meet at the indices that they
    /// compute from data.
    pub is_concurrent: bool,
    /// The author's hints: the warps of a cell, and the tiles of each matmul operand that a loop keeps in flight.
    pub warps: usize,
    pub stages: usize,
}

/// Reads or writes a tile of one of the arrays of the [`Grid`] around it.
///
/// It takes a mask, the values, and an s32 index for each of the array's axes, all of the tile's shape. Then it takes
/// where the cell's block starts along each axis. An element that is masked or outside the array is not touched, and
/// reading it gives its element of the values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// Which operand of the grid, and its type.
    pub array: usize,
    pub ty: TensorType,
    /// The sizes of the cell's block. A cell that leaves its block of a written array may race with others.
    pub block: Dims,
    pub kind: AccessKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AccessKind {
    /// Of an array that the grid does not write. It is the only kind that has no effect, and so no fixed order.
    Read,
    Load,
    /// If a tile has an index twice, either value may be left.
    Store,
    /// Combines each value with the element, by an op that commutes.
    Combine(BinaryOp),
}

/// The operands of an [`Access`].
pub struct AccessOperands<'a, T> {
    pub mask: T,
    pub values: T,
    pub indices: &'a [T],
    pub starts: &'a [T],
}

impl AccessKind {
    pub fn writes(self) -> bool {
        matches!(self, Self::Store | Self::Combine(_))
    }
}

impl Access {
    pub fn operands<'a, T: Copy>(&self, operands: &'a [T]) -> AccessOperands<'a, T> {
        let (indices, starts) = operands[2..].split_at(self.ty.rank());
        AccessOperands { mask: operands[0], values: operands[1], indices, starts }
    }

    pub(crate) fn result(&self, operands: &[&TensorType]) -> Result<Option<TensorType>, String> {
        let rank = self.ty.rank();
        if operands.len() != 2 + 2 * rank || self.block.len() != rank {
            return Err(format!("it takes a mask, values, and an index and a start for each axis of {}", self.ty));
        }
        let AccessOperands { mask, values, indices, starts } = self.operands(operands);
        let fits = values.element == self.ty.element
            && *mask == values.with_element(ElementType::Bool)
            && indices.iter().all(|&index| *index == values.with_element(ElementType::I32))
            && starts.iter().all(|&start| *start == TensorType::scalar(ElementType::I32));
        let combines = match self.kind {
            AccessKind::Combine(op) => crate::Monoid::new(op, self.ty.element).is_some(),
            _ => true,
        };
        if !fits || !combines {
            return Err(format!("the operands do not fit {}", self.ty));
        }
        Ok((!self.kind.writes()).then(|| values.clone()))
    }
}

impl Grid {
    pub fn cells(&self) -> usize {
        self.counts.iter().fold(1, |cells: usize, &count| cells.saturating_mul(count))
    }

    pub(crate) fn results(&self, operands: &[&TensorType]) -> Result<Vec<TensorType>, String> {
        let positions = vec![TensorType::scalar(ElementType::I32); self.counts.len()];
        if self.body.types(self.body.parameters()) != positions || !self.body.results().is_empty() {
            return Err("its body must take an s32 for each axis, and return nothing".into());
        }
        if !(1..=i32::MAX as usize).contains(&self.cells()) {
            return Err("it must have from 1 to 2147483647 cells".into());
        }
        if !self.launch_order.iter().copied().sorted().eq(0..self.counts.len()) {
            return Err("its launch order must name each axis once".into());
        }
        if operands.iter().any(|ty| ty.count() == 0) {
            return Err("its arrays must have elements".into());
        }
        if !self.written.is_sorted_by(|a, b| a < b) || self.written.last().is_some_and(|&last| last >= operands.len()) {
            return Err("its written arrays must be operands, in order".into());
        }
        let is_foreign = |_: &Graph, node: &Node| match &node.op {
            Op::Access(access) => {
                operands.get(access.array) != Some(&&access.ty)
                    || self.written.contains(&access.array) == (access.kind == AccessKind::Read)
            }
            Op::Grid(_) => true,
            op => op.has_effects() && !op.is_control_flow(),
        };
        if self.body.any_node(&is_foreign) {
            return Err("its body has an effect that is no access to its arrays".into());
        }
        Ok(self.written.iter().map(|&array| operands[array].clone()).collect())
    }
}

impl Graph {
    /// The accesses in this graph and in its regions, in order.
    pub fn accesses(&self) -> Vec<&Access> {
        let mut accesses = Vec::new();
        for (_, node) in self.nodes() {
            match &node.op {
                Op::Access(access) => accesses.push(&**access),
                op => accesses.extend(op.regions().into_iter().flat_map(|region| region.accesses())),
            }
        }
        accesses
    }

    /// Whether this body of a loop leaves its parameter at `position` as it is.
    pub fn keeps(&self, position: usize) -> bool {
        self.results().get(position).is_none_or(|&result| result == self.parameters()[position])
    }
}

/// A `While` that goes on until an s32 or s64 carry, which rises by one, reaches a fixed end.
pub struct Counted {
    pub counter: usize,
    pub end: End,
    /// Each carry that a step changes by a constant, with that constant. They have the counter's type, and it is one.
    pub inductions: Vec<(usize, i64)>,
}

#[derive(Clone, Copy)]
pub enum End {
    Constant(i64),
    /// The loop's operand at this position.
    Operand(usize),
}

impl Counted {
    pub fn of(condition: &Graph, body: &Graph) -> Option<Self> {
        let less = Op::Compare { direction: Direction::Lt, total_order: false };
        let &[tested, end] = condition.operands_of(condition.results()[0], &less)? else { return None };
        let ty = condition.ty(tested);
        if condition.has_effects() || !matches!(ty.element, ElementType::I32 | ElementType::I64) {
            return None;
        }
        let end = match condition.splat(end) {
            Some(end) => End::Constant(end.integer_at(0) as i64),
            None => End::Operand(condition.parameter_position(end).filter(|&position| body.keeps(position))?),
        };
        let induction = |(position, &result): (usize, &Value)| {
            let terms = body.operands_of(result, &Op::Binary(BinaryOp::Add)).filter(|_| body.ty(result) == ty)?;
            let step = body.splat(terms[1]).filter(|_| terms[0] == body.parameters()[position])?;
            Some((position, step.integer_at(0) as i64))
        };
        let inductions: Vec<_> = body.results().iter().enumerate().filter_map(induction).collect();
        let counter = condition.parameter_position(tested)?;
        inductions.contains(&(counter, 1)).then_some(Self { counter, end, inductions })
    }
}
