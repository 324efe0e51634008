//! Chooses how each `dot` is computed, since no one way is fastest at every size. [`form::choose`] has the rules.
//!
//! - On the tensor cores it stays a `dot`, of `[batch, m, k]` by `[batch, k, n]`, for a generated kernel. If it has few
//!   results and a long K dimension, K is split and the partial results are summed.
//! - It becomes a call to the GEMM library, in the layout that moves the least data, if that is predicted to be faster
//!   or if the tensor cores are not exact enough.
//! - The smallest, and those of wide integers, become a multiplication and a reduction.
//!
//! The first and the last fuse with their neighbours. A transposed operand costs a GEMM nothing:
//!
//! ```text
//! before:  t: f32[4096,2048]   = transpose w
//!          y: f32[1024,2048]   = dot x, t
//! after:   g: f32[1,1024,2048] = gemm (reshape x), (reshape w) nt
//!          y: f32[1024,2048]   = reshape g
//! ```

mod bytes;
mod form;
mod time;

use cranelift_entity::EntitySet;
use ferrox_device_model::Target;
use ferrox_ir::{
    BinaryOp, Builder, Dims, Dot, ElementType, Gemm, Graph, Literal, Op, Precision, RaggedDot, TensorType, Value,
    inverse_permutation, rewrite_graph,
};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use self::form::{Form, Neighbours, Shape};
use crate::factor::Factor;

/// The most ops, views included, that a dequantisation is looked for behind. Unpacking and scaling int4 takes about ten.
const MOST_DEQUANTISING_OPS: usize = 12;
/// A ragged kernel counts lines and tiles in 32 bits.
const MOST_RAGGED_SIZE: usize = 1 << 30;

pub fn run(graph: &Graph, target: &Target) -> Graph {
    let is_work = |op: &Op| !matches!(op, Op::Parameter(..)) && !op.is_view();
    let work = graph.nodes().map(|(_, node)| &node.op).filter(|op| is_work(op)).exactly_one();
    let mut forms = FxHashMap::default();
    let mut choose = |shape: &Shape| *forms.entry(*shape).or_insert_with(|| form::choose(shape, target));
    rewrite(graph, &mut choose, matches!(work, Ok(Op::Dot(_))), target)
}

/// For a kernel that runs a whole loop, and so can hold neither a library call nor tensor-core tiles.
pub fn as_reductions(graph: &Graph, target: &Target) -> Graph {
    rewrite(graph, &mut |_| None, false, target)
}

/// Whether the target has a kernel for a ragged dot of these operands.
pub fn has_ragged_kernel(dot: &RaggedDot, operands: [&TensorType; 2], target: &Target) -> bool {
    let elements = form::operand_types(operands.map(|ty| ty.element), dot.result, operands[0].dims[2], target);
    let fits = operands.iter().all(|ty| ty.dims.iter().all(|&size| size < MOST_RAGGED_SIZE));
    fits && form::has_instructions(elements, dot.result, dot.precision, target)
}

/// Whether the target has a matmul that reads the windows of a convolution's input where they lie.
pub fn has_convolution_kernel(
    elements: [ElementType; 2],
    result: ElementType,
    precision: Precision,
    target: &Target,
) -> bool {
    let elements = form::operand_types(elements, result, 1, target);
    form::has_instructions(elements, result, precision, target)
}

/// Whether `value` shows windows of an array, and so would be many times as large if it were stored.
pub fn shows_windows(graph: &Graph, value: Value) -> bool {
    let node = graph.producer(value);
    let passes_on = node.op.is_view() || matches!(node.op, Op::Pad(_) | Op::Convert(_));
    matches!(node.op, Op::Windows(_)) || passes_on && shows_windows(graph, node.operands[0])
}

fn rewrite(graph: &Graph, choose: &mut dyn FnMut(&Shape) -> Option<Form>, is_alone: bool, target: &Target) -> Graph {
    let uses = graph.use_counts();
    let transposes = graph.nodes().filter_map(|(_, node)| match &node.op {
        Op::Transpose(permutation) if uses[node.operands[0]] == 1 => {
            // A batch axis cannot be written as the minor one, but the rest can be in order, for a plain transpose.
            let Op::Dot(dot) = &graph.producer(node.operands[0]).op else { return None };
            Some((node.operands[0], *permutation.iter().rfind(|&&axis| axis >= dot.lhs_batch.len())?))
        }
        _ => None,
    });
    let wanted_minor_axes: FxHashMap<Value, usize> = transposes.collect();
    let computations =
        graph.nodes().filter(|(_, node)| node.op.is_elementwise() || matches!(node.op, Op::Reduce { .. }));
    let computed_on: FxHashSet<Value> =
        computations.flat_map(|(_, node)| &node.operands).map(|&operand| viewed(graph, operand)).collect();
    let mut after_matmul = EntitySet::<Value>::new();
    for (_, node) in graph.nodes() {
        let passes_on = node.op.is_elementwise() || matches!(node.op, Op::Reshape(_));
        if node.op.is_matmul() || passes_on && node.operands.iter().any(|&operand| after_matmul.contains(operand)) {
            after_matmul.insert(node.result());
        }
    }
    rewrite_graph(graph, |b, node, operands| {
        let dot = match &node.op {
            Op::Dot(dot) => dot,
            &Op::RaggedDot(dot) => return smallvec![ragged(b, dot, operands, target)],
            op => return b.push(op.with_bodies(|body| rewrite(body, choose, false, target)), operands),
        };
        let [lhs, rhs] = Factor::both(b, dot, operands).map(|factor| factor.untransposed(b));
        let neighbours = Neighbours {
            is_alone,
            has_epilogue: computed_on.contains(&node.result()),
            follows_matmul: after_matmul.contains(node.operands[0]),
            reads_windows: [0, 1].map(|side| shows_windows(graph, node.operands[side])),
            has_narrow_source: node.operands.iter().any(|&operand| is_widened(graph, operand, MOST_DEQUANTISING_OPS)),
        };
        let shape = Shape::new(b, [&lhs, &rhs], dot, neighbours, target);
        let wanted_minor_axis = wanted_minor_axes.get(&node.result()).copied();
        let result = match choose(&shape) {
            Some(Form::Library) if !target.has_nvidia_libraries() && bytes::are_read(b, [&lhs, &rhs], dot) => {
                bytes::library(b, [lhs, rhs], dot, wanted_minor_axis)
            }
            Some(form) => {
                let is_widened = shape.elements[0] == ElementType::Bf16 && !target.libraries_take_bf16();
                let mut factors = [lhs, rhs];
                for (factor, element) in factors.iter_mut().zip(shape.elements) {
                    factor.value = b.convert(factor.value, if is_widened { ElementType::F32 } else { element });
                }
                as_matrices(b, factors, wanted_minor_axis, |b, matrices, transposed| match form {
                    Form::Library => library(b, matrices, transposed, dot),
                    Form::Generated { pieces, length } => generated(b, matrices, transposed, &shape, [pieces, length]),
                })
            }
            None => reduction(b, [lhs, rhs], dot),
        };
        smallvec![b.convert(result, dot.result)]
    })
}

/// The value of which `value` is a view, or itself.
fn viewed(graph: &Graph, value: Value) -> Value {
    let node = graph.producer(value);
    if node.op.is_view() { viewed(graph, node.operands[0]) } else { value }
}

/// Whether at most `ops` cheap ops separate `value` from a stored array of narrower elements, of at most 8 bits.
fn is_widened(graph: &Graph, value: Value, ops: usize) -> bool {
    let node = graph.producer(value);
    let is_cheap =
        node.op.is_view() || node.op.is_elementwise() || matches!(node.op, Op::Concatenate(_) | Op::DynamicSlice(_));
    let is_whole = |&&operand: &&Value| !matches!(graph.producer(operand).op, Op::Broadcast { .. });
    match node.op {
        Op::Parameter(..) | Op::Constant(_) | Op::Barrier => {
            let element = graph.ty(value).element;
            ops < MOST_DEQUANTISING_OPS && element.bytes() == 1 && element != ElementType::Bool
        }
        // Shifting copies of a word unpacks its fields.
        Op::Binary(BinaryOp::ShiftRightArithmetic | BinaryOp::ShiftRightLogical) if !is_whole(&&node.operands[0]) => {
            true
        }
        _ => {
            is_cheap
                && ops > 0
                && node.operands.iter().filter(is_whole).take(2).any(|&operand| is_widened(graph, operand, ops - 1))
        }
    }
}

fn ragged(b: &mut Builder, dot: RaggedDot, operands: &[Value], target: &Target) -> Value {
    let elements = [0, 1].map(|side| b.element(operands[side]));
    let elements = form::operand_types(elements, dot.result, b.ty(operands[0]).dims[2], target);
    let [lhs, rhs] = [0, 1].map(|side| b.convert(operands[side], elements[side]));
    let result = form::rounded(elements[0], dot.result);
    let output = b.op(Op::RaggedDot(RaggedDot { result, ..dot }), &[lhs, rhs, operands[2]]);
    b.convert(output, dot.result)
}

fn accumulator(lhs: ElementType, rhs: ElementType, result: ElementType) -> ElementType {
    match result {
        _ if [lhs, rhs, result].contains(&ElementType::F64) => ElementType::F64,
        _ if [lhs, rhs, result].iter().any(|element| element.is_float()) => ElementType::F32,
        _ => result,
    }
}

/// Arranges the factors as batches of matrices, perhaps transposed, for `multiply`, and its result as the dot's.
fn as_matrices(
    b: &mut Builder,
    mut factors: [Factor; 2],
    wanted_minor_axis: Option<usize>,
    multiply: impl FnOnce(&mut Builder, [Value; 2], [bool; 2]) -> Value,
) -> Value {
    // The larger operand keeps the order of its axes, and the other follows.
    let larger = usize::from(b.ty(factors[1].value).count() > b.ty(factors[0].value).count());
    let (batch_order, contracting_order) =
        (inverse_permutation(&factors[larger].batch), inverse_permutation(&factors[larger].contracting));
    let free_starts = [batch_order.len(), batch_order.len() + factors[0].free.len()];
    let mut result_axes = [0, 1]
        .map(|side| inverse_permutation(&factors[side].free).iter().map(|p| p + free_starts[side]).collect::<Dims>());
    if wanted_minor_axis.is_some_and(|axis| result_axes[0].contains(&axis)) {
        factors.swap(0, 1);
        result_axes.swap(0, 1);
    }

    let mut dims: Dims =
        batch_order.iter().map(|&position| b.ty(factors[0].value).dims[factors[0].batch[position]]).collect();
    let contracts_minor = factors.each_ref().map(|factor| factor.contracts_minor_axis(b));
    let matrices = [0, 1].map(|side| {
        let factor = &factors[side];
        let reordered =
            |axes: &[usize], order: &[usize]| order.iter().map(|&position| axes[position]).collect::<Dims>();
        let free = factor.free.iter().copied().sorted().collect::<Dims>();
        dims.extend(b.ty(factor.value).sizes_of(&free));
        let mut groups =
            [reordered(&factor.batch, &batch_order), reordered(&factor.contracting, &contracting_order), free];
        if contracts_minor[side] {
            groups.swap(1, 2);
        }
        let sizes = groups.each_ref().map(|axes| factor.count(b, axes));
        let arranged = b.transpose(factor.value, &groups.iter().flatten().copied().collect::<Dims>());
        b.reshape(arranged, &sizes)
    });
    let output = multiply(b, matrices, [!contracts_minor[0], contracts_minor[1]]);
    let output = b.reshape(output, &dims);
    let axes = batch_order.iter().chain(result_axes.iter().flatten()).copied().collect::<Dims>();
    b.transpose(output, &inverse_permutation(&axes))
}

fn library(b: &mut Builder, matrices: [Value; 2], transposed: [bool; 2], dot: &Dot) -> Value {
    let element = b.element(matrices[0]);
    let result = if dot.result == element { element } else { accumulator(element, element, element) };
    b.op(Gemm::of(matrices.map(|matrix| b.ty(matrix)), transposed, dot.precision, result).into(), &matrices)
}

/// A dot of `[batch, m, k]` by `[batch, k, n]`, with K split into pieces of one length, whose results are then summed.
fn generated(b: &mut Builder, matrices: [Value; 2], transposed: [bool; 2], shape: &Shape, split: [usize; 2]) -> Value {
    let [pieces, length] = split;
    let is_whole = pieces == 1 && length == shape.k;
    let dot = Dot::of_matrices([false; 2], shape.precision, if is_whole { shape.rounded() } else { shape.sums() });
    let mut part = |start: usize, [pieces, length]: [usize; 2]| {
        let operands = [0, 1].map(|side| in_pieces(b, matrices[side], side, transposed[side], start, [pieces, length]));
        let output = b.op(Op::Dot(Box::new(dot.clone())), &operands);
        let dims = b.dims(output);
        let partial = b.reshape(output, &[shape.batch, pieces, dims[1], dims[2]]);
        if pieces == 1 {
            b.reshape(partial, &[shape.batch, dims[1], dims[2]])
        } else {
            b.reduce(BinaryOp::Add, partial, &[1])
        }
    };
    let (total, covered) = (part(0, split), pieces * length);
    if covered >= shape.k {
        return total;
    }
    let rest = part(covered, [1, shape.k - covered]);
    b.add(total, rest)
}

/// One side of a matmul, with each piece of K from `start` on as a batch of its own. Zeros make up for what K lacks.
fn in_pieces(b: &mut Builder, matrix: Value, side: usize, transposed: bool, start: usize, split: [usize; 2]) -> Value {
    let (dims, k_axis, [pieces, length]) = (b.dims(matrix), if transposed { 1 + side } else { 2 - side }, split);
    let (batch, k, free, end) = (dims[0], dims[k_axis], dims[3 - k_axis], start + pieces * length);
    let zero = b.constant(Literal::scalar(b.element(matrix), 0.0));
    let matrix = b.slice_axis(matrix, k_axis, start, end.min(k));
    let matrix = b.pad_axis(matrix, zero, k_axis, 0, end.saturating_sub(k));
    // A plain transpose may be the very one that another matmul stores. The tensor cores cannot transpose fp8 or TF32,
    // so reading that copy in place of the original would be slow.
    let may_share = !transposed || b.element(matrix).bits() == 16 || b.element(matrix).is_integer();
    if pieces == 1 && may_share {
        return if transposed { b.transpose(matrix, &[0, 2, 1]) } else { matrix };
    }
    let (split, order) = match (k_axis, side) {
        (1, 0) => ([batch, pieces, length, free], [0, 1, 3, 2]),
        (1, _) => ([batch, pieces, length, free], [0, 1, 2, 3]),
        (_, 0) => ([batch, free, pieces, length], [0, 2, 1, 3]),
        _ => ([batch, free, pieces, length], [0, 2, 3, 1]),
    };
    let matrix = b.reshape(matrix, &split);
    let matrix = b.transpose(matrix, &order);
    b.reshape(matrix, &[batch * pieces, split[order[2]], split[order[3]]])
}

/// Multiplies broadcasts and sums. The summed axes come last if the larger operand has them so, and otherwise first.
fn reduction(b: &mut Builder, factors: [Factor; 2], dot: &Dot) -> Value {
    let [lhs, rhs] = &factors;
    let element = accumulator(b.element(lhs.value), b.element(rhs.value), dot.result);
    let larger = if b.ty(rhs.value).count() > b.ty(lhs.value).count() { rhs } else { lhs };
    let summed = b.ty(lhs.value).sizes_of(&lhs.contracting);
    let kept =
        [(lhs, &lhs.batch), (lhs, &lhs.free), (rhs, &rhs.free)].map(|(factor, axes)| b.ty(factor.value).sizes_of(axes));
    let kept = kept.iter().flatten().copied().collect_vec();
    let (dims, kept_start, summed_start) = match larger.contracts_minor_axis(b) {
        true => ([&kept[..], &summed].concat(), 0, kept.len()),
        false => ([&summed[..], &kept].concat(), summed.len(), 0),
    };
    let free_start = kept_start + lhs.batch.len();
    let [lhs, rhs] = [(lhs, free_start), (rhs, free_start + lhs.free.len())].map(|(factor, free_start)| {
        let mut axes = b.dims(factor.value);
        for (group, start) in
            [(&factor.batch, kept_start), (&factor.contracting, summed_start), (&factor.free, free_start)]
        {
            group.iter().zip(start..).for_each(|(&axis, place)| axes[axis] = place);
        }
        let converted = b.convert(factor.value, element);
        b.broadcast(converted, &dims, &axes)
    });
    let products = b.mul(lhs, rhs);
    b.reduce(BinaryOp::Add, products, &(summed_start..summed_start + summed.len()).collect::<Dims>())
}
