//! Whether a product goes to the library, to a generated kernel or to a reduction, by its sizes and types.

use ferrox_device_model::Target;
use ferrox_ir::{Builder, Dot, ElementType, Library, Precision};

use super::{Factor, accumulator};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Library,
    Generated,
}

/// A product as the choice of its form sees it.
pub(super) struct Shape {
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    /// The type in which tensor cores or a library would take the operands.
    pub element: ElementType,
    result: ElementType,
    precision: Precision,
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
        Self { batch, m, n, k, element, result: dot.result, precision: dot.precision }
    }

    /// How many pieces the depth should be cut into, so that a product with few results fills the device.
    pub fn pieces(&self, target: &Target) -> usize {
        /// Up to here a block's own warps share out the depth in less time than a second kernel takes.
        const DEEPEST_BYTES: usize = 6 << 10;
        const SHALLOWEST_BYTES: usize = 1 << 10;
        let tiles = self.batch * self.m.min(self.n).div_ceil(32) * self.m.max(self.n).div_ceil(64);
        let bytes = self.k * self.element.bytes();
        let wanted = (2 * target.processors / tiles).min(bytes / SHALLOWEST_BYTES);
        if bytes <= DEEPEST_BYTES || wanted < 3 {
            return 1;
        }
        let fitting = (wanted.div_ceil(2)..=wanted).rev().find(|&pieces| self.k.is_multiple_of(32 * pieces));
        fitting.unwrap_or(wanted)
    }
}

/// `None` for a reduction.
pub fn choose(shape: &Shape, prefers_library: bool, target: &Target) -> Option<Form> {
    /// Multiply-adds, times the bytes of an element, in the time that the library spends on starting and ending.
    const MOST_GENERATED: usize = 1 << 30;
    let &Shape { batch, m, n, k, element, .. } = shape;
    let each = m.saturating_mul(n).saturating_mul(k);
    if !element.is_float() || !shape.result.is_float() || each < 1 << 12 {
        return None;
    }
    let has_library = target.libraries.contains(Library::Gemm) && batch.max(m).max(n).max(k) <= i32::MAX as usize;
    if !target.is_gpu() {
        return (has_library && m.max(n) > 1 && k > 1).then_some(Form::Library);
    }
    // A reduction streams a matrix against a vector as fast as anything, and ends small products within the time of a
    // launch. It also keeps all the bits of an f32, which tensor cores do not.
    let (all, is_narrow) = (each.saturating_mul(batch), element.bytes() == 2);
    let suits_library = m.min(n) > 2 && k > 8 && all > 1 << 21;
    let suits_tensor_cores = match element {
        _ if !target.has_tensor_cores() => false,
        ElementType::F32 => suits_library && shape.precision == Precision::Default,
        _ => is_narrow && k > 8 && all >= 1 << 16,
    };
    // With few lines on one side, a product only streams the other. With more, the short side must stay in the cache.
    let is_skinny = m.min(n) <= 16 || (m.min(n) <= 32 && k.min(m.max(n)) <= 512);
    let is_small = is_skinny || all.saturating_mul(element.bytes()) <= MOST_GENERATED;
    match suits_library && has_library {
        true if prefers_library || !suits_tensor_cores || !is_small => Some(Form::Library),
        _ => suits_tensor_cores.then_some(Form::Generated),
    }
}
