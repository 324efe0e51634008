//! Chooses how each `dot` is computed, since no one way is fastest at every size. [`form::choose`] has the rules.
//!
//! - A large matmul becomes a call to the GEMM library, in the layout that moves the least data.
//! - A small or skinny one stays a `dot`, of `[batch, m, k]` by `[batch, k, n]`, for a kernel that is generated for
//!   the tensor cores. If it has few results and a long K dimension, K is split and the partial results are summed.
//! - The smallest, and those of integers but for bytes on a CPU, become a multiplication and a reduction.
//!
//! The last two fuse with their neighbours. For example, a transposed operand costs a GEMM nothing:
//!
//! ```text
//! before:  t: f32[4096,2048]   = transpose w
//!          y: f32[1024,2048]   = dot x, t
//! after:   g: f32[1,1024,2048] = gemm (reshape x), (reshape w) nt
//!          y: f32[1024,2048]   = reshape g
//! ```

mod bytes;
mod form;

use ferrox_device_model::Target;
use ferrox_ir::{
    BinaryOp, Builder, Dims, Dot, ElementType, Gemm, Graph, Literal, Op, Precision, Value, inverse_permutation,
    other_axes, rewrite_graph,
};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use self::form::{Form, Shape};

/// The length of each piece of a split K dimension is a multiple of this.
const PIECE_MULTIPLE: usize = 8;

/// An operand as it lies in memory: a transpose in front of it is absorbed into the lists of axes.
struct Factor {
    value: Value,
    batch: Dims,
    contracting: Dims,
    /// In the order of the result.
    free: Dims,
}

pub fn run(graph: &Graph, target: &Target) -> Graph {
    // A program of one matmul has nothing to fuse, and the library needs no assembly for a new shape.
    let is_work = |op: &Op| !matches!(op, Op::Parameter(..)) && !op.is_view();
    let work = graph.nodes().map(|(_, node)| &node.op).filter(|op| is_work(op)).exactly_one();
    let prefers_library = matches!(work, Ok(Op::Dot(_)));
    rewrite(graph, &|shape| form::choose(shape, prefers_library, target), target)
}

/// For a kernel that runs a whole loop, and so can hold neither a library call nor tensor-core tiles.
pub fn as_reductions(graph: &Graph, target: &Target) -> Graph {
    rewrite(graph, &|_| None, target)
}

fn rewrite(graph: &Graph, choose: &dyn Fn(&Shape) -> Option<Form>, target: &Target) -> Graph {
    let uses = graph.use_counts();
    let transposes = graph.nodes().filter_map(|(_, node)| match &node.op {
        Op::Transpose(permutation) if uses[node.operands[0]] == 1 => Some((node.operands[0], *permutation.last()?)),
        _ => None,
    });
    let wanted_minor_axes: FxHashMap<Value, usize> = transposes.collect();
    rewrite_graph(graph, |b, node, operands| {
        let Op::Dot(dot) = &node.op else {
            return b.push(node.op.with_bodies(|body| rewrite(body, choose, target)), operands);
        };
        let lhs = Factor::new(b, operands[0], &dot.lhs_batch, &dot.lhs_contracting);
        let rhs = Factor::new(b, operands[1], &dot.rhs_batch, &dot.rhs_contracting);
        let shape = Shape::new(b, &lhs, &rhs, dot);
        let result = match choose(&shape) {
            Some(Form::Library) if !target.has_nvidia_libraries() && bytes::are_read(b, [&lhs, &rhs], dot) => {
                bytes::library(b, [lhs, rhs], dot, wanted_minor_axes.get(&node.result()).copied())
            }
            Some(form) => {
                let wanted_minor_axis = wanted_minor_axes.get(&node.result()).copied();
                let is_widened = shape.element == ElementType::Bf16 && !target.libraries_take_bf16();
                let element = if is_widened { ElementType::F32 } else { shape.element };
                as_matrices(b, [lhs, rhs], Some(element), wanted_minor_axis, |b, matrices, transposed| match form {
                    Form::Library => library(b, matrices, transposed, dot),
                    Form::Generated => generated(b, matrices, transposed, shape.pieces(target)),
                })
            }
            None => reduction(b, [lhs, rhs], dot),
        };
        smallvec![b.convert(result, dot.result)]
    })
}

impl Factor {
    fn new(b: &Builder, value: Value, batch: &[usize], contracting: &[usize]) -> Self {
        let (rank, node) = (b.ty(value).rank(), b.producer(value));
        let (value, order): (_, Dims) = match &node.op {
            Op::Transpose(permutation) => (node.operands[0], permutation.clone()),
            _ => (value, (0..rank).collect()),
        };
        let stored = |axes: &[usize]| axes.iter().map(|&axis| order[axis]).collect();
        Self {
            value,
            batch: stored(batch),
            contracting: stored(contracting),
            free: stored(&other_axes(rank, &[batch, contracting])),
        }
    }

    fn count(&self, b: &Builder, axes: &[usize]) -> usize {
        b.ty(self.value).sizes_of(axes).iter().product()
    }

    /// Whether neighbouring elements in memory are along a contracted axis.
    fn contracts_minor_axis(&self, b: &Builder) -> bool {
        let minor =
            b.ty(self.value).dims.iter().enumerate().rposition(|(axis, &size)| size > 1 && !self.batch.contains(&axis));
        minor.is_some_and(|axis| self.contracting.contains(&axis))
    }
}

fn accumulator(lhs: ElementType, rhs: ElementType, result: ElementType) -> ElementType {
    match result {
        _ if [lhs, rhs, result].contains(&ElementType::F64) => ElementType::F64,
        _ if [lhs, rhs, result].iter().any(|element| element.is_float()) => ElementType::F32,
        _ => result,
    }
}

/// Arranges the factors as batches of matrices, perhaps transposed, for `multiply`, and its result as the dot's. They
/// are converted to `element`, if there is one.
fn as_matrices(
    b: &mut Builder,
    mut factors: [Factor; 2],
    element: Option<ElementType>,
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
        let converted = element.map_or(factor.value, |element| b.convert(factor.value, element));
        let arranged = b.transpose(converted, &groups.iter().flatten().copied().collect::<Dims>());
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

/// A dot of `[batch, m, k]` by `[batch, k, n]` into f32, with K split into `pieces` whose results are then summed.
fn generated(b: &mut Builder, matrices: [Value; 2], transposed: [bool; 2], pieces: usize) -> Value {
    let batch = b.ty(matrices[0]).dims[0];
    let [lhs, rhs] = [0, 1].map(|side| {
        let k_axis = if transposed[side] { 1 + side } else { 2 - side };
        let (dims, mut matrix) = (b.dims(matrices[side]), matrices[side]);
        let (k, free) = (dims[k_axis], dims[3 - k_axis]);
        let length = if pieces == 1 { k } else { k.div_ceil(pieces).next_multiple_of(PIECE_MULTIPLE) };
        if pieces * length > k {
            let zero = b.constant(Literal::scalar(b.element(matrix), 0.0));
            matrix = b.pad_axis(matrix, zero, k_axis, 0, pieces * length - k);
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
    });
    let axis = |axis| Dims::from_slice(&[axis]);
    let dot = Dot {
        lhs_batch: axis(0),
        rhs_batch: axis(0),
        lhs_contracting: axis(2),
        rhs_contracting: axis(1),
        precision: Precision::Default,
        result: ElementType::F32,
    };
    let output = b.op(Op::Dot(Box::new(dot)), &[lhs, rhs]);
    let dims = b.dims(output);
    let partial = b.reshape(output, &[batch, pieces, dims[1], dims[2]]);
    b.reduce(BinaryOp::Add, partial, &[1])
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
