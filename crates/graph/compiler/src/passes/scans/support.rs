//! Finds arrays that are never nonzero in the same place, so that adding them can cancel nothing.
//!
//! The gradient of `w[:n]` and `w[n:]` is such a sum: each part is padded with zeros to the shape of `w`.

use std::ops::Range;

use cranelift_entity::SecondaryMap;
use ferrox_ir::{BinaryOp, Graph, Op, PadAxis, UnaryOp, Value};
use itertools::Itertools;

/// Boxes are compared in pairs, so this keeps the analysis linear in the body. It is far above a cell's gates.
const MOST_BOXES: usize = 64;

/// A range of indices along each axis.
type IndexBox = Vec<Range<i64>>;

/// For each value, the boxes outside which it is zero, or `None` if it may be nonzero anywhere.
pub struct Supports(SecondaryMap<Value, Option<Vec<IndexBox>>>);

impl Supports {
    pub fn of(body: &Graph) -> Self {
        let mut supports = Self(SecondaryMap::new());
        for (_, node) in body.nodes() {
            let support = match &node.op {
                Op::Pad(axes) if is_zero(body, node.operands[1]) => {
                    let inside = |(axis, &size): (&PadAxis, &usize)| axis.low..size as i64 - axis.high;
                    Some(vec![axes.iter().zip(&body.ty(node.result()).dims).map(inside).collect()])
                }
                Op::Convert(_) | Op::Unary(UnaryOp::Neg) => supports.0[node.operands[0]].clone(),
                Op::Binary(BinaryOp::Add | BinaryOp::Sub) => supports.disjoint_union(&node.operands),
                _ => continue,
            };
            supports.0[node.result()] = support;
        }
        supports
    }

    /// Whether at most one of `values`, which have one shape, is nonzero at any index.
    pub fn are_disjoint(&self, values: &[Value]) -> bool {
        values.len() <= 1 || self.disjoint_union(values).is_some()
    }

    fn disjoint_union(&self, values: &[Value]) -> Option<Vec<IndexBox>> {
        let boxes = values.iter().map(|&value| self.0[value].as_deref()).collect::<Option<Vec<_>>>()?.concat();
        let are_apart =
            |(a, b): (&IndexBox, &IndexBox)| a.iter().zip(b).any(|(a, b)| a.end <= b.start || b.end <= a.start);
        (boxes.len() <= MOST_BOXES && boxes.iter().tuple_combinations().all(are_apart)).then_some(boxes)
    }
}

/// Whether every element is a float's zero, of either sign.
pub fn is_zero(graph: &Graph, value: Value) -> bool {
    graph.splat(value).is_some_and(|scalar| scalar.ty().element.is_float() && scalar.f64_at(0) == 0.0)
}
