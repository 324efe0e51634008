//! Leaves a convolution to an *implicit GEMM*: a generated matmul whose operand is a view of the input's windows.
//!
//! Unlike the library's call, that takes in the ops after it. Its operands are stored first, with their features last, since
//! each element is read once for every tap.

use ferrox_device_model::Target;
use ferrox_ir::{
    Builder, ComputedArray, Convolution, Correlation, Dims, ElementType, Library, Op, PadAxis, Value, WindowAxis,
};
use itertools::chain;

use crate::passes::select_matmul::has_convolution_kernel;

/// With at most this many inputs or outputs in a group, the implicit GEMM beats cuDNN. The limit comes from timing both,
/// forward and backward, on a dozen layers on Hopper. With more features cuDNN's lead is up to a half.
const MOST_FEATURES: usize = 32;
/// The same for sequences in TF32, whose kernel gradient cuDNN computes more slowly than an image's.
const MOST_FEATURES_IN_SEQUENCE: usize = 64;
/// Groups with fewer features than this leave most of a tile empty.
const LEAST_FEATURES_IN_GROUP: usize = 16;

/// Whether the target has an implicit GEMM for the correlation, and no library that is expected to be faster.
pub fn is_best(correlation: &Correlation, target: &Target) -> bool {
    let Correlation { element, precision, groups, inputs, outputs, .. } = *correlation;
    let is_sequence =
        element == ElementType::F32 && correlation.window.iter().filter(|axis| axis.size > 1).count() == 1;
    let (features, most) = (inputs.min(outputs), if is_sequence { MOST_FEATURES_IN_SEQUENCE } else { MOST_FEATURES });
    let is_faster = target.has_asynchronous_tensor_cores()
        && features <= most
        && (groups == 1 || features >= LEAST_FEATURES_IN_GROUP);
    has_convolution_kernel([element; 2], element, precision, target)
        && (is_faster || !target.libraries.contains(Library::Convolution))
}

/// The result of the correlation, from the two arrays that the library would be given.
pub fn push(b: &mut Builder, correlation: &Correlation, arrays: [Value; 2]) -> Value {
    let &Correlation { computed, element, precision, groups, inputs, outputs, ref window, .. } = correlation;
    let (last, dims) = (window.len() + 1, correlation.dims());
    let [features_last, features_first]: [Dims; 2] =
        [[0, last], [last, 0]].map(|named| chain!(named, 1..last).collect());
    let mut spec = Convolution {
        input_layout: features_last.clone(),
        kernel_layout: features_last.clone(),
        output_layout: features_last,
        window: window.clone(),
        feature_groups: groups,
        batch_groups: 1,
        precision,
        result: element,
    };
    let mut operands = arrays;
    for (axis, place) in spec.window.iter_mut().zip(1..) {
        let (WindowAxis { size, stride, dilation, padding }, [input, _, output]) =
            (*axis, dims.each_ref().map(|dims| dims[place]));
        let [reach, spanned] = [(size - 1) * dilation, (output - 1) * stride].map(|length| length as i64);
        *axis = match computed {
            ComputedArray::Output => *axis,
            ComputedArray::Input => {
                let padding = PadAxis {
                    low: reach - padding.low,
                    high: input as i64 + padding.low - spanned - 1,
                    interior: stride - 1,
                };
                WindowAxis { stride: 1, padding, ..*axis }
            }
            ComputedArray::Kernel => {
                let padding = PadAxis { high: reach + spanned + 1 - padding.low - input as i64, ..padding };
                WindowAxis { size: output, stride: dilation, dilation: stride, padding }
            }
        };
    }
    match computed {
        ComputedArray::Output => {}
        // The kernel's two kinds of feature change places, within each group.
        ComputedArray::Input => {
            let taps = &dims[1][1..last];
            let reversed = b.op(Op::Reverse((1..last).collect()), &[arrays[0]]);
            let grouped = b.reshape(reversed, &[groups, outputs, taps.iter().product(), inputs]);
            let exchanged = b.transpose(grouped, &[0, 3, 2, 1]);
            operands = [arrays[1], b.reshape(exchanged, &[&[groups * inputs], taps, &[outputs]].concat())];
        }
        // The batch is summed as features are, and the output plays the kernel.
        ComputedArray::Kernel => {
            (spec.feature_groups, spec.batch_groups) = (1, groups);
            [spec.input_layout, spec.kernel_layout, spec.output_layout] = [(); 3].map(|()| features_first.clone());
        }
    }
    // The tensor cores truncate an f32 that is copied to them, so it is rounded as it is stored.
    let is_tf32 = element == ElementType::F32;
    let mut stored = operands.map(|operand| {
        let rounded = if is_tf32 {
            b.op(Op::ReducePrecision { exponent_bits: 8, mantissa_bits: 10 }, &[operand])
        } else {
            operand
        };
        b.op(Op::Barrier, &[rounded])
    });
    if is_tf32 && computed != ComputedArray::Kernel {
        stored[0] = ferrox_fusion::truncated_to_tf32(b, stored[0]);
    }
    b.op(Op::Convolution(Box::new(spec)), &stored)
}
