//! Finds the layers that are taken out of a stack, updated and put back, and applies their updates to the stack.
//!
//! A *write-back* is the op that puts them back: a dynamic update of the stack, or a concatenation of all its layers.

use cranelift_entity::{EntitySet, SecondaryMap};
use ferrox_fusion::{in_place_targets, strip_reshapes};
use ferrox_ir::{Graph, Node, Op, Value, Values, rewrite_graph};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::window::{Extent, Window};
use crate::Context;

struct Layer {
    stack: Value,
    window: Window,
    /// The slice of the stack, and then the result of each update.
    versions: Vec<Value>,
}

struct WriteBack {
    result: Value,
    /// Of one stack, and apart from one another.
    layers: Vec<Layer>,
    /// Whether an updated layer has other readers than the write-back.
    is_read: bool,
}

/// How often each value is read, directly or through reshapes.
type Reads = SecondaryMap<Value, usize>;

/// A stack may be a layer of another, as when the keys and values of each layer share an array. The inner one goes
/// first.
pub fn remove(mut graph: Graph, cx: &Context) -> Graph {
    loop {
        let mut found = find(&graph);
        found.retain(|write_back| cx.allows("update a stack in place", graph.producer(write_back.result)));
        if found.is_empty() {
            return graph;
        }
        graph = without(&graph, &found);
    }
}

fn find(graph: &Graph) -> Vec<WriteBack> {
    let (reads, mut taken, mut found) = (reads(graph), EntitySet::new(), Vec::new());
    for (_, node) in graph.nodes().rev() {
        let layers = match node.op {
            Op::DynamicUpdateSlice => stored_layers(graph, node, &reads),
            Op::Concatenate(axis) => concatenated_layers(graph, node, axis),
            _ => None,
        };
        let Some(write_back) = layers.and_then(|layers| WriteBack::new(graph, node, layers, &reads)) else { continue };
        // What one rewrite replaces is left alone by the others until the next round.
        let replaced =
            || write_back.layers.iter().flat_map(|layer| layer.versions.iter().copied()).chain(node.results());
        if !replaced().any(|value| taken.contains(value)) {
            taken.extend(replaced());
            found.push(write_back);
        }
    }
    found
}

/// A scatter of one window reads what it may have to leave as it is. That read is a part of its update, and not
/// counted.
fn reads(graph: &Graph) -> Reads {
    let mut reads = Reads::new();
    let readers = graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Reshape(_)));
    for &value in readers.flat_map(|(_, node)| &node.operands).chain(graph.results()) {
        reads[strip_reshapes(graph, value)] += 1;
    }
    for old in graph.nodes().filter_map(|(_, node)| kept_part(graph, node)).unique() {
        reads[strip_reshapes(graph, graph.producer(old).operands[0])] -= 1;
    }
    reads
}

/// The `old` of `update(target, select(_, _, old), starts)`, if that is what the target has there.
fn kept_part(graph: &Graph, update: &Node) -> Option<Value> {
    let operands = graph.operands_of(update.results().next()?, &Op::DynamicUpdateSlice)?;
    let old = graph.operands_of(operands[1], &Op::Select)?[2];
    let slice = graph.producer(old);
    let is_same_place = || slice.operands[0] == operands[0] && slice.operands[1..] == operands[2..];
    (matches!(slice.op, Op::DynamicSlice(_)) && is_same_place()).then_some(old)
}

/// The layers that `last`, and the dynamic updates just before it, put back where they came from.
fn stored_layers(graph: &Graph, last: &Node, reads: &Reads) -> Option<Vec<Layer>> {
    let (mut node, mut layers) = (last, Vec::<Layer>::new());
    loop {
        let (target, layer) = (node.operands[0], Layer::of(graph, node.operands[1])?);
        let is_apart = layers.iter().all(|other| other.window.is_apart_from(&layer.window));
        let is_first = layer.stack == target;
        layers.push((is_apart && Window::of(graph, node)? == layer.window).then_some(layer)?);
        if is_first {
            return Some(layers);
        }
        node = Some(graph.producer(target)).filter(|node| node.op == Op::DynamicUpdateSlice && reads[target] == 1)?;
    }
}

/// The layers of a concatenation that has the shape of their stack, and each in its place.
fn concatenated_layers(graph: &Graph, node: &Node, axis: usize) -> Option<Vec<Layer>> {
    let whole = graph.ty(node.result());
    let layer = |(position, &operand): (usize, &Value)| {
        let layer = Layer::of(graph, operand)?;
        let place = (0..whole.rank()).map(|other| if other == axis { Extent::At(position) } else { Extent::All });
        (graph.ty(layer.stack) == whole && layer.window.0.iter().copied().eq(place)).then_some(layer)
    };
    node.operands.iter().enumerate().map(layer).collect()
}

impl Layer {
    /// The layer of which `value` is the last version.
    fn of(graph: &Graph, value: Value) -> Option<Self> {
        let earlier = |&version: &Value| {
            let &target = in_place_targets(graph, graph.producer(version)).first()?;
            Some(strip_reshapes(graph, target))
        };
        let mut versions = std::iter::successors(Some(strip_reshapes(graph, value)), earlier).collect_vec();
        versions.reverse();
        let slice = Some(graph.producer(versions[0])).filter(|node| node.op != Op::DynamicUpdateSlice)?;
        let (window, stack) = (Window::of(graph, slice)?, slice.operands[0]);
        let is_admitted = versions[1..].iter().all(|&version| window.admits(graph, stack, graph.producer(version)));
        is_admitted.then_some(Self { stack, window, versions })
    }
}

impl WriteBack {
    /// `None` if something might need the stack as it was after it has changed. That would copy all of it.
    fn new(graph: &Graph, node: &Node, layers: Vec<Layer>, reads: &Reads) -> Option<Self> {
        let stack = layers.iter().map(|layer| layer.stack).all_equal_value().ok()?;
        let updated = layers.iter().filter(|layer| layer.versions.len() > 1).collect_vec();
        let is_read = updated.iter().any(|layer| reads[layer.versions[layer.versions.len() - 1]] > 1);
        // While nothing reads the new layers, the updates can wait for all the readers of the old ones.
        let mut overwritten =
            updated.iter().flat_map(|layer| &layer.versions[usize::from(!is_read)..layer.versions.len() - 1]);
        let own_reads = layers.len() + usize::from(node.op == Op::DynamicUpdateSlice);
        let is_private = overwritten.all(|&version| reads[version] == 1)
            && (!is_read || reads[strip_reshapes(graph, stack)] == own_reads);
        (!updated.is_empty() && is_private).then_some(Self { result: node.result(), layers, is_read })
    }
}

fn without(graph: &Graph, write_backs: &[WriteBack]) -> Graph {
    // For each version that becomes a window of its stack: its write-back, its layer, and whether an update makes it.
    let mut versions = FxHashMap::default();
    for (number, write_back) in write_backs.iter().enumerate() {
        for layer in &write_back.layers {
            let replaced = layer.versions.iter().enumerate().skip(usize::from(!write_back.is_read));
            versions.extend(replaced.map(|(updates, &version)| (version, (number, layer, updates > 0))));
        }
    }
    let numbers: FxHashMap<Value, usize> = write_backs.iter().map(|write_back| write_back.result).zip(0..).collect();
    // Each stack with the updates so far, and what each node has become.
    let (mut stacks, mut built) = (vec![None; write_backs.len()], SecondaryMap::<Value, Option<Value>>::new());
    rewrite_graph(graph, |b, node, operands| {
        let parameters = b.parameters().iter().copied().collect::<Values>();
        let translate = |value| graph.parameter_position(value).map(|at| parameters[at]).or(built[value]);
        let translate = |value| translate(value).expect("a stack and its starts precede its layers");
        let mut operands = Values::from_slice(operands);
        for (operand, &old) in operands.iter_mut().zip(&node.operands) {
            if let Some(&(number, layer, _)) = versions.get(&strip_reshapes(graph, old)) {
                let stack = stacks[number].unwrap_or_else(|| translate(layer.stack));
                let window = layer.window.translated(translate).read(b, stack);
                *operand = b.reshape(window, &graph.ty(old).dims);
            }
        }
        let result = node.results().next();
        if let Some(&(number, layer, true)) = result.and_then(|result| versions.get(&result)) {
            let stack = stacks[number].unwrap_or_else(|| translate(layer.stack));
            let keeps_part = kept_part(graph, node).is_some();
            stacks[number] = Some(layer.window.translated(translate).update(b, stack, &node.op, &operands, keeps_part));
        }
        let results: Values = match result.and_then(|result| stacks[*numbers.get(&result)?]) {
            Some(stack) => smallvec![stack],
            None => b.push(node.op.clone(), &operands),
        };
        node.results().zip(&results).for_each(|(old, &new)| built[old] = Some(new));
        results
    })
}
