//! Splits every complex value of a graph of core ops into an array of real parts and one of imaginary parts.

mod functions;

use std::sync::Arc;

use cranelift_entity::EntityRef;
use ferrox_ir::formula::{formula, formulas};
use ferrox_ir::{BinaryOp, Builder, Dot, ElementType, Graph, Literal, Monoid, Node, Op, TensorType};
use ferrox_ir::{UnaryOp, Value, Values};
use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use self::functions::Complex;
use crate::{bitcast, touches_complex};

/// What a value has become: itself, or its real and imaginary parts.
type Parts = SmallVec<[Value; 2]>;

/// At the graph's boundary the parts stay together, along a last axis.
pub(crate) fn split(graph: &Graph) -> Graph {
    let types = graph.types(graph.parameters());
    let (mut b, parameters) = Builder::with_parameters(types.iter().map(packed_type));
    let arguments = parameters.iter().zip(&types).map(|(&array, ty)| unpacked(&mut b, array, ty)).collect_vec();
    let results = translate(&mut b, graph, &arguments).iter().map(|parts| packed(&mut b, parts)).collect_vec();
    b.finish(&results)
}

fn part_count(ty: &TensorType) -> usize {
    1 + usize::from(ty.element.is_complex())
}

fn packed_type(ty: &TensorType) -> TensorType {
    if ty.element.is_complex() {
        TensorType::new(ty.element.real(), &[&ty.dims[..], &[2]].concat())
    } else {
        ty.clone()
    }
}

fn packed(b: &mut Builder, parts: &[Value]) -> Value {
    let &[re, im] = parts else { return parts[0] };
    let dims = [&b.dims(re)[..], &[1]].concat();
    let columns = [re, im].map(|part| b.reshape(part, &dims));
    b.concatenate(&columns, dims.len() - 1)
}

fn unpacked(b: &mut Builder, array: Value, ty: &TensorType) -> Parts {
    if !ty.element.is_complex() {
        return smallvec![array];
    }
    let columns = [0, 1].map(|part| b.slice_axis(array, ty.rank(), part, part + 1));
    columns.map(|column| b.reshape(column, &ty.dims)).into()
}

/// A region takes and returns parts in place of each complex value. A comparator takes its parameters in groups of
/// two, and gets both real parts before both imaginary ones.
fn split_region(region: &Graph, group: usize) -> Graph {
    let (mut b, mut arguments) = (Builder::new(), vec![Parts::new(); region.parameters().len()]);
    for (parameters, arguments) in region.parameters().chunks(group).zip(arguments.chunks_mut(group)) {
        let ty = region.ty(parameters[0]);
        for _ in 0..part_count(ty) {
            arguments.iter_mut().for_each(|parts| parts.push(b.parameter(ty.with_element(ty.element.real()))));
        }
    }
    let results = translate(&mut b, region, &arguments);
    b.finish(&results.concat())
}

fn translate(b: &mut Builder, graph: &Graph, arguments: &[Parts]) -> Vec<Parts> {
    let mut translated: Vec<Parts> = Vec::with_capacity(graph.value_count());
    for (_, node) in graph.nodes() {
        if let Op::Parameter(index, _) = node.op {
            translated.push(arguments[index].clone());
            continue;
        }
        b.locate(node.location.clone());
        let operands = node.operands.iter().map(|operand| translated[operand.index()].clone()).collect_vec();
        let mut results = split_node(b, graph, node, &operands).into_iter();
        translated.extend(node.results().map(|result| results.by_ref().take(part_count(graph.ty(result))).collect()));
    }
    graph.results().iter().map(|result| translated[result.index()].clone()).collect()
}

/// The parts of all the node's results, in one list.
fn split_node(b: &mut Builder, graph: &Graph, node: &Node, operands: &[Parts]) -> Values {
    let partwise = |b: &mut Builder, op: &Op| {
        let part = |part: usize| operands.iter().map(|parts| parts[part % parts.len()]).collect_vec();
        (0..2).map(|index| b.op(op.clone(), &part(index))).collect()
    };
    let is_complex = touches_complex(graph, node);
    match &node.op {
        Op::Reduce { axes, body } if is_complex && Monoid::of(body).is_some_and(|sum| sum.op == BinaryOp::Add) => {
            let sum = Monoid { op: BinaryOp::Add, element: b.element(operands[0][0]) };
            partwise(b, &Op::Reduce { axes: axes.clone(), body: sum.region() })
        }
        op if !is_complex || !op.regions().is_empty() || *op == Op::Barrier => {
            let (mut op, group) = (op.clone(), if matches!(op, Op::Sort { .. }) { 2 } else { 1 });
            op.regions_mut().into_iter().for_each(|region| *region = Arc::new(split_region(region, group)));
            b.push(op, &operands.concat())
        }
        Op::Send { .. } => {
            let arrays = operands.iter().map(|parts| packed(b, parts)).collect_vec();
            b.push(node.op.clone(), &arrays)
        }
        Op::Recv { channel, types } => {
            let arrays =
                b.push(Op::Recv { channel: *channel, types: types.iter().map(packed_type).collect() }, &operands[0]);
            arrays.into_iter().zip(node.results()).flat_map(|(array, old)| unpacked(b, array, graph.ty(old))).collect()
        }
        Op::Constant(literal) => {
            let ty = literal.ty().with_element(literal.ty().element.real());
            let part =
                |shift: u32| Literal::from_bits(ty.clone(), (0..ty.count()).map(|at| literal.bits_at(at) >> shift));
            smallvec![b.constant(part(0)), b.constant(part(ty.element.bits()))]
        }
        Op::Iota { ty, axis } => {
            let re = b.iota(ty.element.real(), &ty.dims, *axis);
            smallvec![re, b.like(re, 0.0)]
        }
        Op::Convert(element) => {
            let mut parts: Values = operands[0].iter().map(|&part| b.convert(part, element.real())).collect();
            parts.resize(part_count(graph.ty(node.result())), b.like(parts[0], 0.0));
            parts
        }
        Op::Bitcast(_) => reinterpreted(b, &operands[0], graph.ty(node.result())),
        Op::Dot(spec) => dot(b, spec, &operands[0], &operands[1]),
        Op::Compare { direction, .. } => smallvec![formula(b, all_parts(operands), |[a, b, c, d]| {
            functions::compare(*direction, Complex::new(a, b), Complex::new(c, d))
        })],
        Op::Unary(UnaryOp::Real) => smallvec![operands[0][0]],
        Op::Unary(UnaryOp::Imag) => smallvec![operands[0][1]],
        Op::Unary(UnaryOp::Abs) => smallvec![formula(b, all_parts(operands), |[x, y]| Complex::new(x, y).abs())],
        Op::Unary(op) => {
            formulas(b, all_parts(operands), |[x, y]| functions::unary(*op, Complex::new(x, y)).parts())[..].into()
        }
        Op::Binary(BinaryOp::Complex) => operands.concat().into(),
        Op::Binary(op) => formulas(b, all_parts(operands), |[a, b, c, d]| {
            functions::binary(*op, Complex::new(a, b), Complex::new(c, d)).parts()
        })[..]
            .into(),
        op => partwise(b, op),
    }
}

fn all_parts<const N: usize>(operands: &[Parts]) -> [Value; N] {
    std::array::from_fn(|index| operands[index / 2][index % 2])
}

/// Either operand may be real.
fn dot(b: &mut Builder, spec: &Dot, lhs: &[Value], rhs: &[Value]) -> Values {
    let op = Op::Dot(Box::new(Dot { result: spec.result.real(), ..spec.clone() }));
    let mut term = |i: usize, j: usize| Some(b.op(op.clone(), &[*lhs.get(i)?, *rhs.get(j)?]));
    let (real, squared, mixed) = (term(0, 0).expect("there are real parts"), term(1, 1), [term(0, 1), term(1, 0)]);
    if !spec.result.is_complex() {
        return smallvec![real];
    }
    let im = mixed.into_iter().flatten().reduce(|x, y| b.add(x, y)).unwrap_or_else(|| b.like(real, 0.0));
    smallvec![squared.map_or(real, |squared| b.sub(real, squared)), im]
}

/// A bitcast from or to complex numbers.
fn reinterpreted(b: &mut Builder, parts: &[Value], to: &TensorType) -> Values {
    use ElementType::{C64, F32, U32, U64};
    // Between equal widths it must stay elementwise, for it may be in a region of scalars.
    match (parts, b.element(parts[0]).bits(), to.element) {
        (&[re, im], 32, element) if element.bits() == 64 && element != C64 => {
            smallvec![formula(b, [re, im], |parts| {
                let [low, high] = parts.map(|part| part.bitcast(U32).convert(U64));
                (low | high << 32).bitcast(element)
            })]
        }
        (&[whole], 64, C64) => formulas(b, [whole], |[whole]| {
            [whole.bitcast(U64), whole.bitcast(U64) >> 32].map(|half| half.convert(U32).bitcast(F32))
        })[..]
            .into(),
        (&[_, _], bits, element) if 2 * bits == element.bits() => parts.into(),
        (_, bits, _) => {
            let (array, result) = (packed(b, parts), packed_type(to));
            let pieces = (result.element.bits() / bits) as usize;
            let array = if pieces > 1 { b.reshape(array, &[result.count(), pieces]) } else { array };
            let array = bitcast::expand(b, array, result.element);
            let array = b.reshape(array, &result.dims);
            unpacked(b, array, to)[..].into()
        }
    }
}
