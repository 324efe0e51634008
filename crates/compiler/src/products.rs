//! Sends each large product to the GEMM library, in the layout that moves the least data, and writes the others as
//! reductions, which fuse with their neighbours.

use ferrox_ir::{BinaryOp, Builder, Dims, Dot, ElementType, Graph, Op, Value, other_axes, rewrite_graph};
use ferrox_target::Target;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::with_bodies;

/// An operand as it lies in memory: a transpose in front of it is folded into the lists of axes.
struct Factor {
    value: Value,
    batch: Dims,
    contracting: Dims,
    /// In the order of the result.
    free: Dims,
}

pub fn run(graph: &Graph, target: &Target) -> Graph {
    let uses = graph.use_counts();
    let transposes = graph.nodes().filter_map(|(_, node)| match &node.op {
        Op::Transpose(permutation) if uses[node.operands[0]] == 1 => Some((node.operands[0], *permutation.last()?)),
        _ => None,
    });
    let wanted_minor_axes: FxHashMap<Value, usize> = transposes.collect();
    rewrite_graph(graph, |b, node, operands| {
        let Op::Dot(dot) = &node.op else { return b.push(with_bodies(&node.op, |body| run(body, target)), operands) };
        let lhs = Factor::new(b, operands[0], &dot.lhs_batch, &dot.lhs_contracting);
        let rhs = Factor::new(b, operands[1], &dot.rhs_batch, &dot.rhs_contracting);
        let result = match library_type(b, &lhs, &rhs, dot, target) {
            Some(element) => gemm(b, [lhs, rhs], dot, element, wanted_minor_axes.get(&node.result()).copied()),
            None => reduction(b, [lhs, rhs], dot),
        };
        [b.convert(result, dot.result)][..].into()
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

/// The type in which the library should take the operands, if it should.
fn library_type(b: &Builder, lhs: &Factor, rhs: &Factor, dot: &Dot, target: &Target) -> Option<ElementType> {
    let [batch, m, n, k] =
        [lhs.count(b, &lhs.batch), lhs.count(b, &lhs.free), rhs.count(b, &rhs.free), lhs.count(b, &lhs.contracting)];
    let each = m.saturating_mul(n).saturating_mul(k);
    // On a GPU a generated kernel streams a matrix against a vector as fast as the library, and ends small products
    // within the time of a launch. On a CPU the library's vector code wins much sooner.
    let is_worthwhile = match target.is_gpu() {
        true => m.min(n) > 2 && k > 8 && each >= 1 << 12 && each.saturating_mul(batch) > 1 << 21,
        false => m.max(n) > 1 && k > 1 && each >= 1 << 12,
    };
    let (left, right) = (b.element(lhs.value), b.element(rhs.value));
    let fits = [batch, m, n, k].iter().all(|&size| size <= i32::MAX as usize);
    let element = match left {
        _ if left != right || dot.result == ElementType::F64 => accumulator(left, right, dot.result),
        _ if left.is_float() && left.bits() < 16 => ElementType::Bf16,
        _ => left,
    };
    (target.libraries.contains(ferrox_ir::Library::Gemm)
        && is_worthwhile
        && fits
        && element.is_float()
        && dot.result.is_float())
    .then_some(element)
}

fn accumulator(lhs: ElementType, rhs: ElementType, result: ElementType) -> ElementType {
    match result {
        _ if [lhs, rhs, result].contains(&ElementType::F64) => ElementType::F64,
        _ if [lhs, rhs, result].iter().any(|element| element.is_float()) => ElementType::F32,
        _ => result,
    }
}

fn gemm(
    b: &mut Builder,
    mut factors: [Factor; 2],
    dot: &Dot,
    element: ElementType,
    wanted_minor_axis: Option<usize>,
) -> Value {
    // The larger operand keeps the order of its axes, and the other follows.
    let larger = usize::from(b.ty(factors[1].value).count() > b.ty(factors[0].value).count());
    let stored_order = |axes: &[usize]| (0..axes.len()).sorted_by_key(|&position| axes[position]).collect::<Dims>();
    let (batch_order, contracting_order) =
        (stored_order(&factors[larger].batch), stored_order(&factors[larger].contracting));
    let free_starts = [dot.lhs_batch.len(), dot.lhs_batch.len() + factors[0].free.len()];
    let mut result_axes =
        [0, 1].map(|side| stored_order(&factors[side].free).iter().map(|p| p + free_starts[side]).collect::<Dims>());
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
        let converted = b.convert(factor.value, element);
        let arranged = b.transpose(converted, &groups.iter().flatten().copied().collect::<Dims>());
        b.reshape(arranged, &sizes)
    });
    let result = if dot.result == element { element } else { accumulator(element, element, element) };
    let op = Op::Gemm {
        transpose_lhs: !contracts_minor[0],
        transpose_rhs: contracts_minor[1],
        precision: dot.precision,
        result,
    };
    let product = b.op(op, &matrices);
    let product = b.reshape(product, &dims);
    let axes = batch_order.iter().chain(result_axes.iter().flatten()).copied().collect::<Dims>();
    b.transpose(product, &stored_order(&axes))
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
