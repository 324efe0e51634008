//! Decides, from a matmul's sizes and types, whether it becomes a library call, a generated kernel or a reduction.

use ferrox_device_model::Target;
use ferrox_fusion::{MOST_PROLOGUE_ROWS, mma_input, suits_registers};
use ferrox_ir::{Builder, Dot, ElementType, Library, Precision};

use super::{Factor, accumulator, bytes};

// Work is counted in multiply-adds.

/// With less work in each matrix of the batch, a matmul is a reduction on any device.
const LEAST_MATMUL_WORK: usize = 1 << 12;
/// On a GPU, the work of the whole batch from which tensor cores, and above which the library, replace a reduction.
const LEAST_TENSOR_CORE_WORK: usize = 1 << 16;
const LEAST_LIBRARY_WORK: usize = 1 << 21;
/// An M or N up to this is treated as a matrix times a vector, which never goes to a GPU's library.
const VECTOR_SIDE: usize = 2;
/// On a GPU, a K up to this stays a reduction.
const SHORT_K: usize = 8;
/// Sums of up to this many products of bytes cannot overflow 32 bits.
const MOST_EXACT_BYTE_K: usize = 1 << 15;
/// Under this, the launch takes as long as the matmul, so that a generated kernel cannot repay its assembly.
const MOST_UNASSEMBLED_SECONDS: f64 = 50e-6;

/// The tile that a direct kernel's split of K assumes for each block, along the shorter and the longer side of the result.
const TILE: [usize; 2] = [32, 64];
/// A split of K aims for this many blocks on each processor.
const BLOCKS_PER_PROCESSOR: usize = 2;
/// Up to here a block's own warps share out K in less time than the second kernel of a split takes.
const MOST_UNSPLIT_K_BYTES: usize = 6 << 10;
const LEAST_PIECE_BYTES: usize = 1 << 10;
const FEWEST_PIECES: usize = 3;
/// A split prefers pieces whose length is a multiple of this, and which need no padding.
const PREFERRED_PIECE_MULTIPLE: usize = 32;
/// Failing that, it pads them to a multiple of this.
const PIECE_MULTIPLE: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Library,
    /// A kernel for the tensor cores, with the K dimension split into `pieces` of this `length`. They may cover more
    /// than K, or less.
    Generated {
        pieces: usize,
        length: usize,
    },
}

/// A matmul as the choice of its form sees it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The types in which tensor cores or a library would take the operands.
    pub elements: [ElementType; 2],
    pub result: ElementType,
    pub precision: Precision,
    /// Whether it multiplies 8-bit integers, as the CPU's library can.
    has_bytes: bool,
    /// Whether it multiplies an array by its own transpose.
    pub is_symmetric: bool,
    /// For each operand, whether neighbours in memory are along K.
    pub k_is_minor: [bool; 2],
    pub neighbours: Neighbours,
}

/// What lies around a matmul in its graph.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Neighbours {
    /// Whether it is the program's only op.
    pub is_alone: bool,
    /// Whether an op that an epilogue could compute reads the result.
    pub has_epilogue: bool,
    /// Whether its left operand is computed from another matmul.
    pub follows_matmul: bool,
    /// Whether an operand is widened from 8 bits or fewer, which a library would need stored.
    pub has_narrow_source: bool,
    /// Whether each operand is the windows of a convolution's input, which a library would need stored too.
    pub reads_windows: [bool; 2],
}

impl Shape {
    pub fn new(b: &Builder, [lhs, rhs]: [&Factor; 2], dot: &Dot, neighbours: Neighbours, target: &Target) -> Self {
        let [batch, m, n, k] = Factor::sizes(b, [lhs, rhs]);
        let mut elements = operand_types([lhs, rhs].map(|factor| b.element(factor.value)), dot.result, k, target);
        // A small matmul widens 8-bit floats in its registers.
        if elements[0].is_float() && elements[0].bytes() == 1 && suits_registers([batch, m, n, k], 2) {
            elements = [ElementType::Bf16; 2];
        }
        let has_bytes = bytes::are_integers(b, [lhs, rhs], dot);
        Self {
            batch,
            m,
            n,
            k,
            elements,
            result: dot.result,
            precision: dot.precision,
            has_bytes,
            is_symmetric: lhs == rhs,
            k_is_minor: [lhs, rhs].map(|factor| factor.contracts_minor_axis(b)),
            neighbours,
        }
    }

    /// The type of the accumulators.
    pub fn sums(&self) -> ElementType {
        sums(self.elements[0])
    }

    pub fn rounded(&self) -> ElementType {
        rounded(self.elements[0], self.result)
    }

    /// The kernel that loads its operands straight to registers. If it has few results, K is split to fill the device.
    fn direct(&self, target: &Target) -> Form {
        let tiles = self.batch * self.m.min(self.n).div_ceil(TILE[0]) * self.m.max(self.n).div_ceil(TILE[1]);
        let bytes = self.k * self.elements[0].bytes();
        // The next matmul's prologue may sum the pieces of a few rows, in each of its blocks, so fewer pieces are
        // better. But a block takes twice as many columns of 8-bit weights.
        let has_few_rows = self.m.min(self.n) <= MOST_PROLOGUE_ROWS && !self.neighbours.has_narrow_source;
        let blocks = if has_few_rows { 1 } else { BLOCKS_PER_PROCESSOR };
        let wanted = (blocks * target.processors / tiles).min(bytes / LEAST_PIECE_BYTES);
        if bytes <= MOST_UNSPLIT_K_BYTES || wanted < FEWEST_PIECES {
            return Form::Generated { pieces: 1, length: self.k };
        }
        let fitting = (wanted.div_ceil(2)..=wanted)
            .rev()
            .find(|&pieces| self.k.is_multiple_of(PREFERRED_PIECE_MULTIPLE * pieces));
        let pieces = fitting.unwrap_or(wanted);
        Form::Generated { pieces, length: self.k.div_ceil(pieces).next_multiple_of(PIECE_MULTIPLE) }
    }

    /// A program of one short matmul has nothing to fuse, and the library needs no assembly for a new shape. But the
    /// library has no good kernel for a batch of narrow matrices, and computes both halves of a symmetric result.
    fn is_not_worth_assembling(&self, target: &Target) -> bool {
        let is_narrow_batch = self.batch > 1 && self.m.min(self.n) <= TILE[0];
        let is_short = self.library_seconds(target).is_none_or(|seconds| seconds < MOST_UNASSEMBLED_SECONDS);
        self.neighbours.is_alone && is_short && !is_narrow_batch && !self.is_symmetric
    }

    /// The pipelined kernel, or the library if there is one and that is predicted to be faster.
    fn large(&self, has_library: bool, target: &Target) -> Option<Form> {
        let Some((pieces, seconds)) = self.pipelined(target) else { return has_library.then_some(Form::Library) };
        let saved = if pieces == 1 { self.fusing_seconds(target) } else { 0.0 };
        // The library uses instructions of other cards that the pipelined kernel does not.
        let can_keep_up = target.has_asynchronous_tensor_cores();
        let wins =
            can_keep_up && (self.neighbours.has_narrow_source || Some(seconds - saved) <= self.library_seconds(target));
        Some(if has_library && !wins {
            Form::Library
        } else {
            Form::Generated { pieces, length: self.piece_length(pieces) }
        })
    }
}

/// The types in which a target multiplies operands of these types.
pub fn operand_types(elements: [ElementType; 2], result: ElementType, k: usize, target: &Target) -> [ElementType; 2] {
    let [left, right] = elements;
    let is_taken = match (target.tensor_cores(), mma_input(left), mma_input(right)) {
        (Some(tensor_cores), Some(first), Some(second)) if first.bytes() == 1 && first.goes_with(second) => {
            // Integer sums wrap at 32 bits, which a narrower result does not show.
            let sums_suffice = k <= MOST_EXACT_BYTE_K || result.is_integer() && result.bits() <= 32;
            if left.is_float() { tensor_cores.takes_fp8 && result != ElementType::F64 } else { sums_suffice }
        }
        _ => false,
    };
    let fits_bf16 = |element: ElementType| element == ElementType::Bf16 || element.is_float() && element.bits() < 16;
    match left {
        _ if is_taken => elements,
        _ if result != ElementType::F64 && fits_bf16(left) && fits_bf16(right) => [ElementType::Bf16; 2],
        _ if left != right || result == ElementType::F64 || left.is_integer() && target.has_warps() => {
            [accumulator(left, right, result); 2]
        }
        _ => elements,
    }
}

/// The type in which the tensor cores sum the products of `operand`.
fn sums(operand: ElementType) -> ElementType {
    if operand.is_float() { ElementType::F32 } else { ElementType::I32 }
}

/// The type that a generated matmul gives: the program's own if the kernel can round to that.
pub fn rounded(operand: ElementType, result: ElementType) -> ElementType {
    if operand.is_float() && matches!(result, ElementType::Bf16 | ElementType::F16) { result } else { sums(operand) }
}

/// Whether generated kernels multiply operands of these types, and give a result of at least the precision asked for.
pub fn has_instructions(
    elements: [ElementType; 2],
    result: ElementType,
    precision: Precision,
    target: &Target,
) -> bool {
    let is_exact_enough = match elements[0] {
        ElementType::F32 => precision == Precision::Default && result.is_float(),
        element => !element.is_float() || result.is_float(),
    };
    target.has_tensor_cores() && mma_input(elements[0]).is_some() && is_exact_enough
}

/// `None` for a reduction.
pub fn choose(shape: &Shape, target: &Target) -> Option<Form> {
    let &Shape { batch, m, n, k, elements: [element, _], .. } = shape;
    let (each, is_float) = (m.saturating_mul(n).saturating_mul(k), element.is_float() && shape.result.is_float());
    if each < LEAST_MATMUL_WORK {
        return None;
    }
    let has_library = target.libraries.contains(Library::Gemm) && batch.max(m).max(n).max(k) <= i32::MAX as usize;
    if !target.has_warps() {
        // A reduction streams bytes against a vector faster than the library packs them.
        let has_kernel = is_float || shape.has_bytes && m.min(n) > 1;
        return (has_library && has_kernel && m.max(n) > 1 && k > 1).then_some(Form::Library);
    }
    // A reduction streams a matrix against a vector as fast as anything, and ends small matmuls within the time of a
    // launch. It also keeps all the bits of an f32, which tensor cores do not.
    let all = each.saturating_mul(batch);
    let is_large = m.min(n) > VECTOR_SIDE && k > SHORT_K && all > LEAST_LIBRARY_WORK;
    let suits_library = is_large && has_library && is_float && element.bytes() > 1;
    let suits_tensor_cores = has_instructions(shape.elements, shape.result, shape.precision, target)
        && if element.bytes() == 2 { k > SHORT_K && all >= LEAST_TENSOR_CORE_WORK } else { is_large };
    let suits_library = suits_library && !(suits_tensor_cores && shape.neighbours.reads_windows.contains(&true));
    match suits_tensor_cores {
        _ if suits_library && (shape.is_not_worth_assembling(target) || !suits_tensor_cores) => Some(Form::Library),
        true if suits_registers([batch, m, n, k], element.bytes()) => Some(shape.direct(target)),
        true => shape.large(suits_library, target),
        false => None,
    }
}
