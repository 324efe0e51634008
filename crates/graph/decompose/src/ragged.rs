//! Expands a ragged dot for which the target has no kernel: into a call to the host's library, or ordinary matmuls.
//!
//! For the latter, the ragged dimension is cut into blocks of one size, and a loop does one matmul for each pair of a
//! block and a group that meet. Each step moves on to the next block or to the next group, so there are
//! `blocks + groups - 1` steps, whatever the sizes of the groups. With blocks of 4 and the offsets 0, 6, 7, 12:
//!
//! ```text
//! step    0     1     2     3     4
//! block   0     1     1     1     2
//! group   0     0     1     2     2
//! kept    0..4  4..6  6..7  7..8  8..12
//! ```

use ferrox_ir::formula::{formula, formulas};
use ferrox_ir::{BinaryOp, Builder, Dot, ElementType, Gemm, Library, Literal, Op, Ragged, RaggedDot, Value, region};
use smallvec::smallvec;

use crate::Options;
use crate::shorthand::Shorthand;

/// An average group spans this many blocks. Each group wastes one, so the loop does a quarter more than is needed.
const BLOCKS_PER_GROUP: usize = 4;
/// A block's length is a multiple of this, which keeps its matmul aligned and worth a launch.
const BLOCK_MULTIPLE: usize = 32;
/// A step of the loop takes at least as long as this many multiply-adds, on a GPU and with few threads. So no block does
/// fewer, and a whole matmul that does no more is repeated for every group instead. Both are cautious estimates.
const STEP_WORK: usize = 1 << 22;
const STEP_WORK_OF_FEW_THREADS: usize = 1 << 14;
/// The dense form copies arrays for every group, which may come to this many elements.
const MOST_DENSE_ELEMENTS: usize = 1 << 22;

/// The result has elements.
pub(crate) fn expand(b: &mut Builder, dot: RaggedDot, operands: &[Value], options: &Options) -> Value {
    let &[lhs, rhs, offsets] = operands else { unreachable!("a ragged dot has three operands") };
    let (groups, [m, k, n]) = (b.dims(offsets)[0] - 1, [b.dims(lhs)[1], b.dims(lhs)[2], b.dims(rhs)[2]]);
    let (work, length) = (m.saturating_mul(k).saturating_mul(n), b.dims(lhs)[dot.ragged.lhs_axis()]);
    let step_work = if options.few_threads { STEP_WORK_OF_FEW_THREADS } else { STEP_WORK };
    let is_real = [b.element(lhs), b.element(rhs), dot.result].iter().all(|element| !element.is_complex());
    if work == 0 || groups == 0 {
        let [_, matrices] = dot.ragged.matrices(groups);
        b.filled(Literal::integer(dot.result, 0), &[matrices, m, n])
    } else if is_real && options.keeps_ragged_dot.is_some_and(|keeps| keeps(&dot, [b.ty(lhs), b.ty(rhs)])) {
        b.op(Op::RaggedDot(dot), operands)
    } else if options.libraries.contains(Library::Gemm)
        && !options.nvidia_libraries
        && let Some((elements, result)) = host_types([b.element(lhs), b.element(rhs)], dot.result)
    {
        let operands = [b.convert(lhs, elements[0]), b.convert(rhs, elements[1]), offsets];
        let gemm = Gemm::of_ragged_dot(&RaggedDot { result, ..dot }, operands.map(|operand| b.ty(operand)));
        let product = b.op(gemm.into(), &operands);
        b.convert(product, dot.result)
    } else if groups == 1 || work <= step_work && groups * (m * k + length * n) <= MOST_DENSE_ELEMENTS {
        dense(b, dot, [lhs, rhs], offsets)
    } else {
        let block = length.div_ceil(BLOCKS_PER_GROUP * groups).max(step_work / (work / length));
        by_blocks(b, dot, [lhs, rhs], offsets, block.next_multiple_of(BLOCK_MULTIPLE).min(length))
    }
}

/// The types of the operands and of the result with which the host's library can compute it, losing nothing.
fn host_types(operands: [ElementType; 2], result: ElementType) -> Option<([ElementType; 2], ElementType)> {
    use ElementType::{Bf16, F16, F32, F64, I8, I32, U8};
    if result.is_integer() && result.bits() <= 32 && matches!(operands, [I8 | U8, I8 | U8]) {
        return Some((operands, I32));
    }
    if !result.is_float() || operands.iter().any(|element| element.is_complex()) {
        return None;
    }
    let element = match operands {
        _ if result == F64 || operands.contains(&F64) => F64,
        [F16, F16] => F16,
        _ if operands.iter().all(|&element| element == Bf16 || element.bits() <= 8) => Bf16,
        _ => F32,
    };
    Some(([element; 2], if result == element { result } else { element.max(F32) }))
}

/// One matmul with a batch for each group, in which all that lies outside the group is masked.
fn dense(b: &mut Builder, dot: RaggedDot, operands: [Value; 2], offsets: Value) -> Value {
    let (groups, length) = (b.dims(offsets)[0] - 1, b.dims(operands[0])[dot.ragged.lhs_axis()]);
    let [starts, ends] = [0, 1].map(|first| {
        let bounds = b.slice_axis(offsets, 0, first, first + groups);
        b.broadcast(bounds, &[groups, length], &[0])
    });
    let positions = b.iota(ElementType::I32, &[groups, length], 1);
    let is_inside = formula(b, [positions, starts, ends], |[at, start, end]| at.ge(start) & at.lt(end));
    let operands = operands.map(|operand| {
        let dims = b.dims(operand);
        b.broadcast(operand, &[groups, dims[1], dims[2]], &[0, 1, 2])
    });
    match dot.ragged {
        Ragged::Rows => {
            let all = matmul(b, dot, operands);
            let (zeros, dims) = (b.like(all, 0.0), b.dims(all));
            let own = masked(b, is_inside, 1, all, zeros);
            let sum = b.reduce(BinaryOp::Add, own, &[0]);
            b.reshape(sum, &[1, dims[1], dims[2]])
        }
        Ragged::Contraction => masked_matmul(b, dot, operands, is_inside),
    }
}

fn by_blocks(b: &mut Builder, dot: RaggedDot, [lhs, rhs]: [Value; 2], offsets: Value, block: usize) -> Value {
    let (groups, length) = (b.dims(offsets)[0] - 1, b.dims(lhs)[dot.ragged.lhs_axis()]);
    let (m, n) = (b.dims(lhs)[1], b.dims(rhs)[2]);
    let accumulator = if dot.result.is_float() && dot.result.bits() < 32 { ElementType::F32 } else { dot.result };
    let mut zeros = |element, matrices| b.filled(Literal::integer(element, 0), &[matrices, m, n]);
    let carries = match dot.ragged {
        Ragged::Rows => vec![zeros(dot.result, 1)],
        // Only the current group's sum is kept in the accumulator's type.
        Ragged::Contraction => vec![zeros(dot.result, groups), zeros(accumulator, 1)],
    };
    // A loop's operands are stored, so it takes a transposed one as it lies, and transposes each block.
    let are_transposed = [lhs, rhs].map(|operand| b.untransposed(operand).is_some());
    let [lhs, rhs] = [lhs, rhs].map(|operand| {
        let dims = b.dims(operand);
        b.untransposed(operand).map_or(operand, |stored| b.reshape(stored, &[dims[0], dims[2], dims[1]]))
    });
    let slice = |b: &mut Builder, side: usize, stored, axis: usize, start, size| {
        let order = if are_transposed[side] { [0, 2, 1] } else { [0, 1, 2] };
        let part = b.slice_from(stored, order[axis], start, size);
        b.transpose(part, &order)
    };
    let state = [&[b.zero(ElementType::I32)], &carries[..], &[lhs, rhs, offsets]].concat();
    let body = region(b.types(&state), |b, state| {
        let &[index, result, .., lhs, rhs, offsets] = state else { unreachable!("the state was listed above") };
        let Step { group, start, is_kept, starts_group } = Step::new(b, index, offsets, block, length);
        let next = b.binary_with(BinaryOp::Add, index, 1.0);
        let lhs = slice(b, 0, lhs, dot.ragged.lhs_axis(), start, block);
        match dot.ragged {
            Ragged::Rows => {
                let rhs = slice(b, 1, rhs, 0, group, 1);
                let (new, old) = (matmul(b, dot, [lhs, rhs]), b.slice_from(result, 1, start, block));
                let rows = masked(b, is_kept, 1, new, old);
                smallvec![next, b.update_from(result, rows, 1, start)]
            }
            Ragged::Contraction => {
                let rhs = slice(b, 1, rhs, 1, start, block);
                let term = masked_matmul(b, RaggedDot { result: accumulator, ..dot }, [lhs, rhs], is_kept);
                let (sum, starts_group) = (b.add(state[2], term), b.broadcast(starts_group, &[1, m, n], &[]));
                let sum = b.select(starts_group, term, sum);
                let rounded = b.convert(sum, dot.result);
                smallvec![next, b.update_from(result, rounded, 0, group), sum]
            }
        }
    });
    b.push(Op::Repeat { count: (length.div_ceil(block) + groups - 1) as u64, body }, &state)[1]
}

/// What one step of the loop works on.
struct Step {
    group: Value,
    /// Where the block starts. The last one is moved back to end with the array.
    start: Value,
    /// `[1, block]`: the positions of the block that are in the group, and that no earlier step has had.
    is_kept: Value,
    /// Whether this is the first step of the group. Every group has one, even if it is empty.
    starts_group: Value,
}

impl Step {
    fn new(b: &mut Builder, index: Value, offsets: Value, block: usize, length: usize) -> Self {
        let groups = b.dims(offsets)[0] - 1;
        let (starts, numbers) = (b.slice_axis(offsets, 0, 0, groups), b.iota(ElementType::I32, &[groups], 0));
        let has_begun = formula(b, [starts, numbers, index], |[start, number, index]| {
            (start / block + number).le(index).convert(ElementType::I32)
        });
        let following = b.reduce(BinaryOp::Add, has_begun, &[0]);
        let group = b.binary_with(BinaryOp::Sub, following, 1.0);
        let [low, high] = [group, following].map(|at| b.take(offsets, at));
        let [start, first, starts_group] = formulas(b, [index, group, low], |[index, group, low]| {
            let aligned = (index - group) * block;
            [aligned.min(length - block), aligned.max(low), aligned.le(low)]
        });
        let within = b.iota(ElementType::I32, &[1, block], 1);
        let is_kept = formula(b, [within, start, first, high], |[within, start, first, high]| {
            (start + within).ge(first) & (start + within).lt(high)
        });
        Self { group, start, is_kept, starts_group }
    }
}

/// `[batch, m, k]` by `[batch, k, n]`.
fn matmul(b: &mut Builder, RaggedDot { precision, result, .. }: RaggedDot, operands: [Value; 2]) -> Value {
    b.op(Op::Dot(Box::new(Dot::of_matrices([false; 2], precision, result))), &operands)
}

/// Sums only where `mask`, which is `[batch, k]`, holds. Both operands are masked, since zero times NaN is not zero.
fn masked_matmul(b: &mut Builder, dot: RaggedDot, [lhs, rhs]: [Value; 2], mask: Value) -> Value {
    let operands = [(lhs, 2), (rhs, 1)].map(|(operand, axis)| {
        let zeros = b.like(operand, 0.0);
        masked(b, mask, axis, operand, zeros)
    });
    matmul(b, dot, operands)
}

/// Selects between two batches of matrices by a mask that runs along the batch and `axis`.
fn masked(b: &mut Builder, mask: Value, axis: usize, on_true: Value, on_false: Value) -> Value {
    let mask = b.broadcast(mask, &b.dims(on_true), &[0, axis]);
    b.select(mask, on_true, on_false)
}
