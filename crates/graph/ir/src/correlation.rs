//! Describes a convolution, or one of its two gradients, in the fixed layout in which a library call takes it.

use std::fmt;

use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use crate::{Dims, ElementType, Precision, Signature, TensorType, WindowAxis};

/// Three arrays whose features lie last: an input `[batch, sizes.., groups * inputs]`, a kernel
/// `[groups * outputs, taps.., inputs]` and an output `[batch, positions.., groups * outputs]`.
///
/// The forward convolution adds `input[i] * kernel[k]` to `output[o]`, for a set of index triples `(i, k, o)` that the
/// window defines. Its two gradients sum over the same triples. So the routine takes any two of the arrays, in the
/// order above, and computes the third: each of its elements is the sum of the products of the other two.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Correlation {
    /// Which of the three arrays is the result.
    pub computed: ComputedArray,
    /// f16, bf16, f32 or f64. The accumulator is at least f32.
    pub element: ElementType,
    pub precision: Precision,
    pub batch: usize,
    pub groups: usize,
    /// Features in each group.
    pub inputs: usize,
    pub outputs: usize,
    /// One to three.
    pub sizes: Dims,
    /// No padding is negative or interior.
    pub window: Vec<WindowAxis>,
}

/// The array that a [`Correlation`] computes: the input's gradient (cuDNN's backward data), the kernel's gradient
/// (backward filter) or the output (forward). Each variant's number is its array's position among the three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ComputedArray {
    Input,
    Kernel,
    Output,
}

impl Correlation {
    pub fn name(&self) -> &'static str {
        match self.computed {
            ComputedArray::Input => "convolution-input-gradient",
            ComputedArray::Kernel => "convolution-kernel-gradient",
            ComputedArray::Output => "convolution",
        }
    }

    /// Of the input, the kernel and the output.
    pub fn dims(&self) -> [Dims; 3] {
        let [inputs, outputs] = [self.inputs, self.outputs].map(|features| features.saturating_mul(self.groups));
        let positions = self.window.iter().zip(&self.sizes).map(|(axis, &size)| axis.positions(size));
        [
            chain!([self.batch], self.sizes.iter().copied(), [inputs]).collect(),
            chain!([outputs], self.window.iter().map(|axis| axis.size), [self.inputs]).collect(),
            chain!([self.batch], positions, [outputs]).collect(),
        ]
    }

    pub(crate) fn signature(&self) -> Option<Signature> {
        use ElementType::*;
        let is_plain = |&WindowAxis { stride, dilation, padding, .. }: &WindowAxis| {
            stride.min(dilation) > 0 && padding.low.min(padding.high) >= 0 && padding.interior == 0
        };
        let is_sound = matches!(self.element, F16 | Bf16 | F32 | F64)
            && (1..=3).contains(&self.sizes.len())
            && self.window.len() == self.sizes.len()
            && self.window.iter().all(is_plain);
        is_sound.then(|| {
            let mut operands = self.dims().map(|dims| TensorType { element: self.element, dims }).to_vec();
            let results = vec![operands.remove(self.computed as usize)];
            Signature { operands, results }
        })
    }
}

impl fmt::Display for Correlation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let along = |text: fn(&WindowAxis) -> String| self.window.iter().map(text).join("x");
        write!(
            f,
            "{} {}x{}x{}x{} by {} to {} {} {}, stride {}, dilation {}, padding {}",
            self.name(),
            self.batch,
            self.sizes.iter().format("x"),
            self.groups,
            self.inputs,
            along(|axis| axis.size.to_string()),
            self.outputs,
            self.element,
            self.precision.name(),
            along(|axis| axis.stride.to_string()),
            along(|axis| axis.dilation.to_string()),
            along(|axis| format!("{}_{}", axis.padding.low, axis.padding.high)),
        )
    }
}
