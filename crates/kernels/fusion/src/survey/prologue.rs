//! Finds a matmul's operand that needs a reduction of each of its rows, as normalised activations do.

use ferrox_device_model::Target;
use ferrox_ir::{Node, NodeId, Op, Value};
use itertools::Itertools;

use super::{Role, Survey};
use crate::group::{Group, UNROLLED, in_place_targets, reduced_extent};

/// Every block computes all the rows, and the tensor cores take this many at no more cost than one.
pub const MOST_PROLOGUE_ROWS: usize = 8;

/// A small operand that each block computes whole, as a row kernel would, and leaves in shared memory.
pub struct Prologue {
    pub value: Value,
    pub bytes: usize,
    pub columns: usize,
    /// The kernel's outputs that have the same rows and columns, such as a residual stream with its latest sum.
    pub outputs: Vec<Value>,
    pub survey: Survey,
}

impl Prologue {
    pub fn find(group: Group, nodes: &[NodeId], target: &Target) -> Option<Self> {
        let graph = group.graph;
        let is_long = |node: &&Node| matches!(node.op, Op::Reduce { .. }) && reduced_extent(graph, node) > UNROLLED;
        let all = || nodes.iter().map(|&id| graph.node(id));
        let rows = all().filter(is_long).map(|node| graph.ty(node.result()).count()).all_equal_value().ok()?;
        let viewed = |&operand: &Value| {
            let source = |&value: &Value| {
                let node = graph.producer(value);
                (!(group.is_input)(value) && node.op.is_view()).then(|| node.operands[0])
            };
            std::iter::successors(Some(operand), source).last()
        };
        let is_rowwise = |value: Value| {
            let nodes = Group { outputs: &[value], ..group }.contents().0;
            nodes
                .into_iter()
                .map(|id| graph.node(id))
                .all(|node| !node.op.is_matmul() && (!is_long(&node) || reduces_rows(group, node)))
        };
        let of = |value: Value| {
            let is_alike = |&output: &Value| {
                let is_update = !in_place_targets(graph, graph.producer(output)).is_empty();
                graph.ty(output).count() == graph.ty(value).count() && !is_update && is_rowwise(output)
            };
            let outputs = group.outputs.iter().copied().filter(is_alike).collect_vec();
            let group = Group { outputs: &[&[value], &outputs[..]].concat(), ..group };
            let survey = Survey::new(group, &group.contents().0, rows, &[], target)?;
            let Role::Wide(columns, _) = survey.roles[0] else { return None };
            let has_loops = survey.work.repeated_trips + survey.work.spread_trips > 0.0;
            let fits = survey.roles.iter().all(|role| matches!(role, Role::Wide(..)))
                && survey.extents().all(|extent| extent == columns);
            let bytes = graph.ty(value).bytes();
            (fits && !survey.staged.is_empty() && !has_loops).then_some(Self { value, bytes, columns, outputs, survey })
        };
        let operands =
            all().filter(|node| node.op.is_matmul() && rows <= MOST_PROLOGUE_ROWS).flat_map(|node| &node.operands);
        operands.filter_map(viewed).unique().filter(|&value| !(group.is_input)(value) && is_rowwise(value)).find_map(of)
    }
}

/// Whether the reduction is over its input's last axes.
fn reduces_rows(group: Group, node: &Node) -> bool {
    let (Op::Reduce { axes, .. }, dims) = (&node.op, &group.graph.ty(node.operands[0]).dims) else { return false };
    (0..dims.len()).filter(|&axis| dims[axis] > 1).map(|axis| axes.contains(&axis)).is_sorted()
}
