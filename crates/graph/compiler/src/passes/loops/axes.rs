//! Finds the axes along which a graph is a batch of independent computations, as `vmap` makes them.
//!
//! Axes that share a parallel [`Factor`] of some op fall into one class. A class is independent unless one of its axes
//! lacks such a factor in some op, or an array has two of them.

use cranelift_entity::SecondaryMap;
use ferrox_ir::factors::{Factor, FactorKind};
use ferrox_ir::{Graph, Node, NodeId, Op, Value};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::guards::speculate;
use super::predicate::batched_test;
use crate::Context;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class(usize);

/// The class of every axis along which data moves.
const MIXED: usize = 0;

/// The numbers of the axes of one graph's values, and of the graphs inside it.
#[derive(Default)]
pub struct Numbering {
    first_axes: SecondaryMap<Value, usize>,
    pub regions: FxHashMap<NodeId, Vec<Numbering>>,
}

/// A union-find forest over axes.
pub struct AxisClasses {
    parents: Vec<usize>,
    pub top: Numbering,
}

/// The axes of one array: the number of its first, and its sizes.
#[derive(Clone, Copy)]
struct Axes<'a> {
    first: usize,
    dims: &'a [usize],
}

impl AxisClasses {
    pub fn of(graph: &Graph, cx: &Context) -> Self {
        let mut classes = Self { parents: vec![MIXED], top: Numbering::default() };
        let top = classes.number(graph, None, cx);
        classes.separate(graph, &top);
        // After this no lookup is longer than one step.
        (0..classes.parents.len()).for_each(|axis| classes.parents[axis] = classes.parents[classes.parents[axis]]);
        Self { top, ..classes }
    }

    /// The independent classes of the largest result that has any.
    pub fn independent(&self, graph: &Graph) -> Vec<Class> {
        let of = |value: Value| {
            let large = graph.ty(value).dims.iter().positions(|&size| size > 1);
            large.map(|axis| self.class(&self.top, value, axis)).filter(|class| class.0 != MIXED).collect_vec()
        };
        let slices = |classes: &Vec<Class>, value| {
            classes.iter().map(|&class| self.size(graph, value, class)).product::<usize>()
        };
        graph
            .results()
            .iter()
            .map(|&value| (of(value), value))
            .max_by_key(|(classes, value)| slices(classes, *value))
            .map_or(Vec::new(), |best| best.0)
    }

    /// The size of the class's axis in a value of the top graph, or 1 if it has none.
    pub fn size(&self, graph: &Graph, value: Value, class: Class) -> usize {
        self.axis(graph, &self.top, value, class).map_or(1, |axis| graph.ty(value).dims[axis])
    }

    pub fn axis(&self, graph: &Graph, numbering: &Numbering, value: Value, class: Class) -> Option<usize> {
        (0..graph.ty(value).rank()).find(|&axis| self.class(numbering, value, axis) == class)
    }

    fn class(&self, numbering: &Numbering, value: Value, axis: usize) -> Class {
        Class(self.parents[numbering.first_axes[value] + axis])
    }

    fn root(&mut self, mut axis: usize) -> usize {
        while self.parents[axis] != axis {
            self.parents[axis] = self.parents[self.parents[axis]];
            axis = self.parents[axis];
        }
        axis
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.parents[a.max(b)] = a.min(b);
    }

    /// Joins the axes of arrays that hold the same data, such as an operand and a region's parameter.
    fn join_arrays(&mut self, a: &[Axes], b: &[Axes]) {
        for (a, b) in a.iter().zip(b) {
            // No factor runs along an axis of size 1, so such an axis stays out of every class.
            a.dims.iter().positions(|&size| size > 1).for_each(|axis| self.join(a.first + axis, b.first + axis));
        }
    }

    /// `exempt` is a reduction whose result each slice may take from its own elements alone.
    fn number(&mut self, graph: &Graph, exempt: Option<NodeId>, cx: &Context) -> Numbering {
        let (mut numbering, uses) = (Numbering::default(), graph.use_counts());
        let exempt = exempt.into_iter().chain(speculate::batched_tests(graph, &uses)).collect_vec();
        for (id, node) in graph.nodes() {
            for result in node.results() {
                numbering.first_axes[result] = self.parents.len();
                self.parents.extend(self.parents.len()..self.parents.len() + graph.ty(result).rank());
            }
            let (operands, results) =
                (numbering.all(graph, node.operands.iter().copied()), numbering.all(graph, node.results()));
            if node.op.is_control_flow() {
                let is_used = node.results().map(|result| uses[result] > 0).collect_vec();
                let regions = self.control_flow(node, &operands, &results, &is_used, cx);
                numbering.regions.insert(id, regions);
            } else if !exempt.contains(&id) {
                self.relate(graph, node, &[operands, results].concat());
            }
        }
        numbering
    }

    fn control_flow(
        &mut self,
        node: &Node,
        operands: &[Axes],
        results: &[Axes],
        is_used: &[bool],
        cx: &Context,
    ) -> Vec<Numbering> {
        let mut numberings = Vec::new();
        let is_case = matches!(node.op, Op::Case(_));
        for (position, region) in node.op.regions().into_iter().enumerate() {
            let test = match &node.op {
                Op::While { condition, body } if position == 0 => Some(batched_test(condition, body, is_used, cx)),
                _ => None,
            };
            let numbering = self.number(region, test.flatten(), cx);
            self.join_arrays(
                &operands[usize::from(is_case)..],
                &numbering.all(region, region.parameters().iter().copied()),
            );
            if test.is_none() {
                self.join_arrays(results, &numbering.all(region, region.results().iter().copied()));
            }
            numberings.push(numbering);
        }
        if !is_case {
            self.join_arrays(operands, results);
        }
        numberings
    }

    /// Joins the axes of each factor along which `node` can be sliced, and mixes all other axes of its `arrays`.
    fn relate(&mut self, graph: &Graph, node: &Node, arrays: &[Axes]) {
        let mut factors = if is_kept_whole(&node.op) { Vec::new() } else { Factor::all_of(graph, node) };
        // A slice has size 1 along a cut axis, so a factor that is only part of an axis will not do.
        factors.retain(|factor| {
            let fills_axes = factor.axes.iter().all(|&(array, axis)| arrays[array].dims[axis] == factor.size);
            factor.kind == FactorKind::Parallel && fills_axes
        });
        for factor in &factors {
            let numbers = factor.axes.iter().map(|&(array, axis)| arrays[array].first + axis);
            numbers.tuple_windows().for_each(|(a, b)| self.join(a, b));
        }
        let sliced: FxHashSet<_> = factors.iter().flat_map(|factor| &factor.axes).collect();
        for (array, axes) in arrays.iter().enumerate() {
            let whole = (0..axes.dims.len()).filter(|&axis| !sliced.contains(&(array, axis)));
            whole.for_each(|axis| self.join(MIXED, axes.first + axis));
        }
    }

    /// Mixes each class of which some array has two axes.
    fn separate(&mut self, graph: &Graph, numbering: &Numbering) {
        for (id, node) in graph.nodes() {
            for array in numbering.all(graph, node.results()) {
                let roots = (0..array.dims.len()).map(|axis| self.root(array.first + axis)).collect_vec();
                roots.into_iter().duplicates().for_each(|root| self.join(MIXED, root));
            }
            let inner = numbering.regions.get(&id).into_iter().flatten();
            node.op.regions().into_iter().zip(inner).for_each(|(region, numbering)| self.separate(region, numbering));
        }
    }
}

/// The ops that have parallel factors, but along which this pass does not slice a loop.
fn is_kept_whole(op: &Op) -> bool {
    matches!(op, Op::Convolution(_) | Op::SelectAndScatter { .. })
}

impl Numbering {
    fn all<'a>(&self, graph: &'a Graph, values: impl Iterator<Item = Value>) -> Vec<Axes<'a>> {
        values.map(|value| Axes { first: self.first_axes[value], dims: &graph.ty(value).dims }).collect()
    }
}
