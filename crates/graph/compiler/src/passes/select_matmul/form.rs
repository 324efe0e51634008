//! Decides, from a matmul's sizes and types, whether it becomes a library call, a generated kernel or a reduction.

use ferrox_device_model::Target;
use ferrox_ir::{Builder, Dot, ElementType, Library, Precision};

use super::{Factor, accumulator, bytes};

// Work is counted in multiply-adds.

/// With less work in each matrix of the batch, a matmul is a reduction on any device.
const LEAST_MATMUL_WORK: usize = 1 << 12;
/// On a GPU, the work of the whole batch from which tensor cores, and above which the library, replace a reduction.
const LEAST_TENSOR_CORE_WORK: usize = 1 << 16;
const LEAST_LIBRARY_WORK: usize = 1 << 21;
/// The work, times the bytes of an element, that fits in the time that the library spends on starting and ending.
const MOST_GENERATED_WORK_BYTES: usize = 1 << 30;
/// An M or N up to this is treated as a matrix times a vector, which never goes to a GPU's library.
const VECTOR_SIDE: usize = 2;
/// On a GPU, a K up to this stays a reduction.
const SHORT_K: usize = 8;
/// With an M or N up to this, a matmul only streams its other operand. With up to twice as many, the small operand
/// must stay in the cache, so K or the long side must be at most `CACHED_LENGTH`.
const SKINNY_SIDE: usize = 16;
const CACHED_LENGTH: usize = 512;

/// The tile that a split of K assumes for each block, along the shorter and the longer side of the result.
const TILE: [usize; 2] = [32, 64];
/// A split of K aims for this many blocks on each processor.
const BLOCKS_PER_PROCESSOR: usize = 2;
/// Up to here a block's own warps share out K in less time than the second kernel of a split takes.
const MOST_UNSPLIT_K_BYTES: usize = 6 << 10;
const LEAST_PIECE_BYTES: usize = 1 << 10;
const FEWEST_PIECES: usize = 3;
/// A split prefers pieces whose length is a multiple of this, and which need no padding.
const PREFERRED_PIECE_MULTIPLE: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Library,
    Generated,
}

/// A matmul as the choice of its form sees it.
pub(super) struct Shape {
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    /// The type in which tensor cores or a library would take the operands.
    pub element: ElementType,
    result: ElementType,
    precision: Precision,
    /// Whether it multiplies 8-bit integers, as the CPU's library can.
    has_bytes: bool,
}

impl Shape {
    pub fn new(b: &Builder, lhs: &Factor, rhs: &Factor, dot: &Dot) -> Self {
        let [batch, m, n, k] = [
            lhs.count(b, &lhs.batch),
            lhs.count(b, &lhs.free),
            rhs.count(b, &rhs.free),
            lhs.count(b, &lhs.contracting),
        ];
        let (left, right) = (b.element(lhs.value), b.element(rhs.value));
        let element = match left {
            _ if left != right || dot.result == ElementType::F64 => accumulator(left, right, dot.result),
            _ if left.is_float() && left.bits() < 16 => ElementType::Bf16,
            _ => left,
        };
        let has_bytes = bytes::are_integers(b, [lhs, rhs], dot);
        Self { batch, m, n, k, element, result: dot.result, precision: dot.precision, has_bytes }
    }

    /// How many pieces to split the K dimension into, so that a matmul with few results fills the device.
    pub fn pieces(&self, target: &Target) -> usize {
        let tiles = self.batch * self.m.min(self.n).div_ceil(TILE[0]) * self.m.max(self.n).div_ceil(TILE[1]);
        let bytes = self.k * self.element.bytes();
        let wanted = (BLOCKS_PER_PROCESSOR * target.processors / tiles).min(bytes / LEAST_PIECE_BYTES);
        if bytes <= MOST_UNSPLIT_K_BYTES || wanted < FEWEST_PIECES {
            return 1;
        }
        let fitting = (wanted.div_ceil(2)..=wanted)
            .rev()
            .find(|&pieces| self.k.is_multiple_of(PREFERRED_PIECE_MULTIPLE * pieces));
        fitting.unwrap_or(wanted)
    }
}

/// `None` for a reduction.
pub fn choose(shape: &Shape, prefers_library: bool, target: &Target) -> Option<Form> {
    let &Shape { batch, m, n, k, element, .. } = shape;
    let each = m.saturating_mul(n).saturating_mul(k);
    // A reduction streams bytes against a vector faster than the library packs them.
    let has_host_kernel = shape.has_bytes && !target.has_warps() && m.min(n) > 1;
    if !(element.is_float() && shape.result.is_float() || has_host_kernel) || each < LEAST_MATMUL_WORK {
        return None;
    }
    let has_library = target.libraries.contains(Library::Gemm) && batch.max(m).max(n).max(k) <= i32::MAX as usize;
    if !target.has_warps() {
        return (has_library && m.max(n) > 1 && k > 1).then_some(Form::Library);
    }
    // A reduction streams a matrix against a vector as fast as anything, and ends small matmuls within the time of a
    // launch. It also keeps all the bits of an f32, which tensor cores do not.
    let (all, is_narrow) = (each.saturating_mul(batch), element.bytes() == 2);
    let suits_library = m.min(n) > VECTOR_SIDE && k > SHORT_K && all > LEAST_LIBRARY_WORK;
    let suits_tensor_cores = match element {
        _ if !target.has_tensor_cores() => false,
        ElementType::F32 => suits_library && shape.precision == Precision::Default,
        _ => is_narrow && k > SHORT_K && all >= LEAST_TENSOR_CORE_WORK,
    };
    let is_skinny = m.min(n) <= SKINNY_SIDE || (m.min(n) <= 2 * SKINNY_SIDE && k.min(m.max(n)) <= CACHED_LENGTH);
    let is_small = is_skinny || all.saturating_mul(element.bytes()) <= MOST_GENERATED_WORK_BYTES;
    match suits_library && has_library {
        true if prefers_library || !suits_tensor_cores || !is_small => Some(Form::Library),
        _ => suits_tensor_cores.then_some(Form::Generated),
    }
}
