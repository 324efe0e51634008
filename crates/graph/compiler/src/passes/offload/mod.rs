//! Works out which values lie in the host's memory, and writes the transfers that take them there and back.
//!
//! A program marks only where an array changes memory. In a scan that is one step's slice, so the stack that the
//! slices go to, and the loops that carry it, are found to be on the host from there.
//!
//! ```text
//! ys = broadcast 0                              ys = host-memory
//! for t: ys[t] = place(x, host)        =>       for t: ys = copy-to-host ys, x, t
//! for t: x = place(ys[t], device)               for t: x = copy-to-device ys, t
//! ```
//!
//! A value stays on the host through reshapes, barriers and loops, and through slices, updates and concatenations along
//! its first axis. Any other op gets a copy on the device. Later, [`rows`] finds the indices that the host can know in
//! advance, and [`schedule`] moves the transfers so that they overlap with kernels.

pub mod rows;
pub mod schedule;

use cranelift_entity::EntitySet;
use ferrox_fusion::strip_reshapes;
use ferrox_ir::{Builder, Callee, FirstRow, Graph, Node, Op, Rows, SliceAxis, Space, TensorType, Transfer};
use ferrox_ir::{Value, Values, rewrite};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::scans::form::{Role, Scan};
use crate::Context;

/// A constant is sent to the host in up to this many pieces, so that the device holds only one. This is a judgement:
/// each piece costs a call to the driver.
const CONSTANT_PIECES: usize = 16;
/// No such piece is smaller than this, which takes the bus about as long as the call takes the host.
const LEAST_PIECE_BYTES: usize = 256 << 10;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !places_arrays(graph) {
        return graph.clone();
    }
    if cx.target.is_host() || !cx.allows("keep arrays in the host's memory", None) {
        return rewrite(graph, &mut |_, op, operands| matches!(op, Op::Place { .. }).then(|| operands.into()));
    }
    let (b, _, results) = translate(graph, &[]);
    b.finish(&results)
}

/// Whether anything in the graph is yet to be moved between memories.
pub fn places_arrays(graph: &Graph) -> bool {
    graph.any_node(&|_, node| matches!(node.op, Op::Place { .. }))
}

fn has_transfers(graph: &Graph) -> bool {
    graph.any_node(&|_, node| node.op.transfer().is_some())
}

/// What is known of the values of a graph under construction.
#[derive(Default)]
struct Homes {
    on_host: EntitySet<Value>,
    /// The copies on the device that the program did not ask for. All their readers share them.
    fetched: FxHashMap<Value, Value>,
}

/// The graph with transfers in place of its marks, and its results. `on_host` says which parameters lie on the host.
fn translate(graph: &Graph, on_host: &[bool]) -> (Builder, Homes, Values) {
    let (mut b, parameters) = Builder::with_parameters(graph.types(graph.parameters()));
    let mut homes = Homes::default();
    homes.on_host.extend(parameters.iter().zip(on_host).filter(|(_, on_host)| **on_host).map(|(&value, _)| value));
    let results = b.inline_with(graph, &parameters, |b, node, operands| homes.node(b, graph, node, operands));
    (b, homes, results)
}

/// The region, with all its results on the device.
fn ending_on_device(graph: &Graph, on_host: &[bool]) -> Graph {
    let (mut b, mut homes, results) = translate(graph, on_host);
    let results = results.iter().map(|&result| homes.readable(&mut b, result)).collect_vec();
    b.finish(&results)
}

impl Homes {
    fn node(&mut self, b: &mut Builder, graph: &Graph, node: &Node, operands: &[Value]) -> Values {
        let on_host = operands.iter().map(|&operand| self.on_host.contains(operand)).collect_vec();
        let is_involved = on_host.contains(&true)
            || node.op.regions().iter().any(|region| places_arrays(region))
            || node.op.is_loop() && node.results().any(|result| is_only_sent(graph, result));
        match &node.op {
            Op::Place { space: Space::Host, is_there: true } => {
                self.on_host.insert(operands[0]);
                operands.into()
            }
            Op::Place { space: Space::Host, .. } => smallvec![self.send(b, operands[0])],
            Op::Place { .. } if on_host[0] => smallvec![self.fetch(b, operands[0])],
            Op::Place { .. } => operands.into(),
            op if !is_involved => b.push(op.clone(), operands),
            // A checkpoint's barrier would keep a residual from being fetched while the layer after it is computed.
            Op::Barrier => {
                let held = operands.iter().copied().filter(|&operand| !self.on_host.contains(operand)).collect_vec();
                let mut released = if held.is_empty() { Values::new() } else { b.push(Op::Barrier, &held) }.into_iter();
                let result = |(&operand, on_host): (_, bool)| if on_host { Some(operand) } else { released.next() };
                operands.iter().zip(on_host).filter_map(result).collect()
            }
            op if op.is_loop() => self.repeat(b, graph, node, operands, on_host),
            Op::Case(branches) => {
                let branches = branches.iter().map(|branch| ending_on_device(branch, &on_host[1..]).into()).collect();
                let index = self.readable(b, operands[0]);
                b.push(Op::Case(branches), &[&[index], &operands[1..]].concat())
            }
            op => match self.movement(b, op, operands, graph.ty(node.results().next().unwrap_or(node.operands[0]))) {
                Some(result) => {
                    self.on_host.insert(result);
                    smallvec![result]
                }
                None => {
                    let operands = operands.iter().map(|&operand| self.readable(b, operand)).collect_vec();
                    b.push(op.clone(), &operands)
                }
            },
        }
    }

    /// The result on the host, of type `ty`, of an op that only moves whole rows.
    fn movement(&mut self, b: &mut Builder, op: &Op, operands: &[Value], ty: &TensorType) -> Option<Value> {
        let array = b.ty(operands[0]).clone();
        let has_whole_rows =
            |part: &TensorType| part.count() > 0 && part.rank() > 0 && part.dims[1..] == array.dims[1..];
        let is_on_host = |position: usize| self.on_host.contains(operands[position]);
        Some(match op {
            Op::Reshape(dims) => b.reshape(operands[0], dims),
            Op::Slice(axes) if has_whole_rows(ty) && axes[0] == SliceAxis::range(axes[0].start, axes[0].limit) => {
                let rows = Rows { array, count: ty.dims[0], first: known(axes[0].start) };
                self.transfer(b, Transfer::Read { rows, to: Space::Host }, &operands[..1])
            }
            Op::DynamicSlice(_) if is_on_host(0) && has_whole_rows(ty) => {
                let index = self.readable(b, operands[1]);
                let rows = Rows { array, count: ty.dims[0], first: FirstRow::Operand(b.element(index)) };
                self.transfer(b, Transfer::Read { rows, to: Space::Host }, &[operands[0], index])
            }
            Op::DynamicUpdateSlice if (is_on_host(0) || is_on_host(1)) && has_whole_rows(b.ty(operands[1])) => {
                let (target, index) = (self.send(b, operands[0]), self.readable(b, operands[2]));
                self.write(b, target, operands[1], FirstRow::Operand(b.element(index)), Some(index))
            }
            Op::Concatenate(0) if (0..operands.len()).all(|at| is_on_host(at) && b.ty(operands[at]).count() > 0) => {
                let (mut whole, mut row) = (self.transfer(b, Transfer::Reserve(ty.clone()), &[]), 0);
                for &piece in operands {
                    whole = self.write(b, whole, piece, known(row), None);
                    row += b.ty(piece).dims[0];
                }
                whole
            }
            _ => return None,
        })
    }

    /// A carry lies on the host if it starts there, or if an iteration leaves it there. So does a scan's output that is
    /// wanted nowhere else, such as the gradient of stacked parameters.
    fn repeat(
        &mut self,
        b: &mut Builder,
        graph: &Graph,
        node: &Node,
        operands: &[Value],
        mut on_host: Vec<bool>,
    ) -> Values {
        let old_body = *node.op.regions().last().expect("a loop has a body");
        let scan = match node.op {
            Op::Repeat { count, .. } => Scan::of(graph, count, old_body, &node.operands),
            _ => None,
        };
        let is_output = |carry: usize| scan.as_ref().is_some_and(|scan| matches!(scan.roles[carry], Role::Output(_)));
        for (carry, result) in node.results().enumerate() {
            on_host[carry] |= is_output(carry) && is_only_sent(graph, result);
        }
        let body = loop {
            let (mut inner, mut homes, mut results) = translate(old_body, &on_host);
            let arrivals = (0..results.len()).filter(|&at| !on_host[at] && homes.on_host.contains(results[at]));
            let arrivals = arrivals.collect_vec();
            if arrivals.is_empty() {
                for (result, _) in results.iter_mut().zip(&on_host).filter(|(_, on_host)| **on_host) {
                    *result = homes.send(&mut inner, *result);
                }
                break inner.finish(&results).into();
            }
            arrivals.into_iter().for_each(|carry| on_host[carry] = true);
        };
        let op = match &node.op {
            Op::While { condition, .. } => Op::While { condition: ending_on_device(condition, &on_host).into(), body },
            &Op::Repeat { count, .. } => Op::Repeat { count, body },
            op => unreachable!("{} is not a loop", op.name()),
        };
        let mut operands = Values::from_slice(operands);
        for carry in (0..node.results().len()).filter(|&carry| on_host[carry]) {
            operands[carry] = match is_output(carry) {
                true => self.transfer(b, Transfer::Reserve(b.ty(operands[carry]).clone()), &[]),
                false => self.send(b, operands[carry]),
            };
        }
        let results = b.push(op, &operands);
        self.on_host.extend(results.iter().zip(on_host).filter(|(_, on_host)| *on_host).map(|(&result, _)| result));
        results
    }

    /// `value` on the host.
    fn send(&mut self, b: &mut Builder, value: Value) -> Value {
        if self.on_host.contains(value) {
            return value;
        }
        let ty = b.ty(value).clone();
        let rows = ty.dims.first().copied().unwrap_or(1);
        let pieces = (ty.bytes() / LEAST_PIECE_BYTES).min(CONSTANT_PIECES).min(rows);
        let Some(scalar) = b.splat(value).filter(|_| pieces > 1).cloned() else {
            return self.transfer(b, Transfer::Whole { ty, to: Space::Host }, &[value]);
        };
        let count = rows.div_ceil(pieces);
        let piece = b.filled(scalar, &[&[count], &ty.dims[1..]].concat());
        let empty = self.transfer(b, Transfer::Reserve(ty), &[]);
        (0..rows).step_by(count).fold(empty, |whole, row| self.write(b, whole, piece, known(row), None))
    }

    /// A new copy on the device. Rows come straight from their array.
    fn fetch(&mut self, b: &mut Builder, value: Value) -> Value {
        let (ty, origin) = (b.ty(value).clone(), b.producer(strip_reshapes(b, value)).clone());
        let copy = match origin.op.transfer() {
            Some(Transfer::Read { rows, .. }) => {
                self.transfer(b, Transfer::Read { rows: rows.clone(), to: Space::Device }, &origin.operands)
            }
            _ => self.transfer(b, Transfer::Whole { ty: ty.clone(), to: Space::Device }, &[value]),
        };
        b.reshape(copy, &ty.dims)
    }

    /// `value` where a kernel can read it.
    fn readable(&mut self, b: &mut Builder, value: Value) -> Value {
        if self.on_host.contains(value) && !self.fetched.contains_key(&value) {
            let copy = self.fetch(b, value);
            self.fetched.insert(value, copy);
        }
        self.fetched.get(&value).copied().unwrap_or(value)
    }

    /// `array` with new rows. If those have just been sent to the host, they go straight to the array instead.
    fn write(
        &mut self,
        b: &mut Builder,
        array: Value,
        mut part: Value,
        first: FirstRow,
        index: Option<Value>,
    ) -> Value {
        let (dims, origin) = (b.dims(part), b.producer(strip_reshapes(b, part)).clone());
        if let Some(Transfer::Whole { to: Space::Host, .. }) = origin.op.transfer() {
            part = b.reshape(origin.operands[0], &dims);
        }
        let rows = Rows { array: b.ty(array).clone(), count: dims[0], first };
        self.transfer(b, Transfer::Write(rows), &[array, part].into_iter().chain(index).collect_vec())
    }

    fn transfer(&mut self, b: &mut Builder, transfer: Transfer, operands: &[Value]) -> Value {
        let to = transfer.to();
        let result = b.op(Callee::Transfer(transfer).into(), operands);
        self.on_host.extend((to == Space::Host).then_some(result));
        result
    }
}

/// Whether all that the graph does with `value` is to send it to the host.
fn is_only_sent(graph: &Graph, value: Value) -> bool {
    let mut readers = graph.nodes().filter(|(_, node)| node.operands.contains(&value)).peekable();
    readers.peek().is_some()
        && readers.all(|(_, node)| node.op == Op::Place { space: Space::Host, is_there: false })
        && !graph.results().contains(&value)
}

fn known(row: usize) -> FirstRow {
    FirstRow::Known { row: row as i64, step: 0 }
}
