//! The spread in which each value can be had without moving data between threads.
//!
//! A matmul's result has the accumulator's. It passes forward through elementwise ops, transposes, reductions and loops,
//! so that a softmax between two matmuls stays in the registers of the first. What follows from no matmul or reduction has
//! no preference: it is loaded or computed wherever it is wanted.

use ferrox_ir::{Graph, Node, Op, Value, other_axes, row_major_strides};
use itertools::Itertools;

use crate::spread::{Spread, bits_below};
use crate::values::source_of_view;
use crate::{Shape, coordinates};

pub struct Preferences(Vec<Option<Spread>>);

impl Preferences {
    pub fn new(shape: Shape, graph: &Graph, arguments: &[Option<Spread>]) -> Self {
        let mut all = Self(Vec::with_capacity(graph.value_count()));
        for (_, node) in graph.nodes() {
            let operands = all.of_each(&node.operands);
            let results = match &node.op {
                Op::Parameter(position, _) => vec![arguments[*position].clone()],
                Op::While { body, .. } => {
                    let next = Self::new(shape, body, &operands).of_each(body.results());
                    next.into_iter().zip(operands).map(|(next, first)| next.or(first)).collect()
                }
                Op::Case(branches) => {
                    let each = |branch: &Graph| Self::new(shape, branch, &operands[1..]).of_each(branch.results());
                    let first_of = |a: Vec<Option<_>>, b| a.into_iter().zip(b).map(|(a, b)| a.or(b)).collect();
                    branches.iter().map(|branch| each(branch)).reduce(first_of).unwrap_or_default()
                }
                _ => vec![of_node(shape, graph, node, operands); node.results().len()],
            };
            all.0.extend(results);
        }
        all
    }

    pub fn of(&self, value: Value) -> Option<&Spread> {
        self.0[value.as_u32() as usize].as_ref()
    }

    fn of_each(&self, values: &[Value]) -> Vec<Option<Spread>> {
        values.iter().map(|&value| self.of(value).cloned()).collect()
    }
}

fn of_node(shape: Shape, graph: &Graph, node: &Node, operands: Vec<Option<Spread>>) -> Option<Spread> {
    let (ty, first) = (graph.ty(node.results().next()?), operands.into_iter().flatten().next());
    match &node.op {
        Op::Dot(_) => Some(Spread::accumulator(shape, ty.dims[..].try_into().ok()?)),
        Op::Reduce { axes, .. } => {
            let input = graph.ty(node.operands[0]);
            let spread = first.filter(|_| input.rank() > 0).unwrap_or_else(|| Spread::usual(shape, input.count()));
            Some(spread.map(kept_index(&input.dims, axes)).without_repeats())
        }
        Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_)
            if graph.ty(node.operands[0]).count() == ty.count() =>
        {
            let source = source_of_view(graph, node)?;
            let moved = bits_below(ty.count()).map(|bit| (source(bit), bit)).collect_vec();
            Some(first?.map(|index| moved.iter().filter(|(from, _)| index & from != 0).map(|(_, to)| to).sum()))
        }
        op if op.is_elementwise() && graph.ty(node.operands[0]).dims == ty.dims => first,
        _ => None,
    }
}

/// The element of a reduction's result to which an element of its input goes.
pub fn kept_index(dims: &[usize], axes: &[usize]) -> impl Fn(usize) -> usize {
    let kept = other_axes(dims.len(), &[axes]);
    let strides = row_major_strides(&kept.iter().map(|&axis| dims[axis]).collect_vec());
    move |index| {
        let place = coordinates(index, dims).collect_vec();
        kept.iter().zip(&strides).map(|(&axis, stride)| place[axis] * stride).sum()
    }
}
