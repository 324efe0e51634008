//! Sends each large convolution to an [`implicit`] GEMM or to the library, as whichever of three routines it means: the
//! forward one, or the gradient of the input or of the kernel. [`layout`] keeps the features last in between.
//!
//! JAX writes the gradients of a convolution as convolutions with dilated inputs or huge kernels, which the library's
//! forward routine runs slowly. Those that the library does not take are decomposed into generated kernels.
//!
//! ```text
//! convolution dy, reverse(w), input dilation 2      =>      convolution-input-gradient w, dy, stride 2
//! ```
//!
//! Along each spatial axis a convolution relates its arrays by `input * spacing = output * stride + kernel * dilation -
//! low`, and the library by `input = output * stride + kernel * dilation - low`. So any array whose factor is 1 can
//! play the library's input, and the other two then play its kernel and its output in either order.

mod array;
mod implicit;
mod layout;

use ferrox_device_model::Target;
use ferrox_ir::{Builder, Convolution, Correlation, Dims, ElementType, Graph, Library, Op, PadAxis};
use ferrox_ir::{Callee, ComputedArray, Precision, Value, WindowAxis, rewrite_graph};
use ferrox_kernel_ir::VECTOR_BYTES;
use itertools::{Itertools, chain};
use smallvec::smallvec;

use self::array::Array;
use self::layout::Sinking;
use crate::Context;

/// With fewer multiplications a generated kernel ends within a few launches' time, and saves loading the library.
const LEAST_WORK: f64 = (1 << 22) as f64;
const LEAST_CPU_WORK: f64 = (1 << 16) as f64;
const MOST_OVERHANGING_TAPS: usize = 7;

const INPUT: usize = 0;
const KERNEL: usize = 1;
const OUTPUT: usize = 2;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&|_, node| matches!(node.op, Op::Convolution(_))) {
        return graph.clone();
    }
    let mut sinking = Sinking::default();
    rewrite_graph(graph, |b, node, operands| {
        let Op::Convolution(spec) = &node.op else {
            let sunk = sinking.through(b, &node.op, operands);
            return sunk.unwrap_or_else(|| b.push(node.op.with_bodies(|body| run(body, cx)), operands));
        };
        let (spec, operands, order) = sinking.reach_convolution(b, spec, operands);
        let plain = b.op(Op::Convolution(Box::new(spec.clone())), &operands);
        let arranged = arranged(b, &spec, &operands, &b.dims(plain), cx.target);
        let result = match arranged.filter(|_| cx.allows("arrange a convolution", node)) {
            Some((result, computed)) => {
                // A kernel's gradient next meets arrays in the program's own layout.
                if computed != ComputedArray::Kernel {
                    sinking.start(b, result);
                }
                let cast = Op::Convert(spec.result);
                let sunk = (b.element(result) != spec.result).then(|| sinking.through(b, &cast, &[result])).flatten();
                sunk.map_or_else(|| b.convert(result, spec.result), |results| results[0])
            }
            None => plain,
        };
        smallvec![sinking.transposed(b, result, &order)]
    })
}

/// The result of the library or of an implicit GEMM, perhaps in another type, and which of a layer's arrays it is.
fn arranged(
    b: &mut Builder,
    spec: &Convolution,
    operands: &[Value],
    result_dims: &[usize],
    target: &Target,
) -> Option<(Value, ComputedArray)> {
    let (mut element, precision) = library_type(spec, [b.element(operands[INPUT]), b.element(operands[KERNEL])])?;
    let mut arrays = Array::all(spec, [&b.dims(operands[INPUT]), &b.dims(operands[KERNEL]), result_dims]);
    if !is_worthwhile(spec, &arrays, target) {
        return None;
    }
    if !target.has_nvidia_libraries() && element.bits() == 16
        || element == ElementType::Bf16 && !target.libraries_take_bf16()
    {
        element = ElementType::F32;
    }
    let (roles, window) = assign_roles(spec, &mut arrays);
    let [input, kernel, output] = arrays.get_disjoint_mut(roles).expect("each array has one part");
    let computed = [ComputedArray::Input, ComputedArray::Kernel, ComputedArray::Output]
        [roles.iter().position(|&array| array == OUTPUT)?];

    // Each part is named by the two of the three kinds of axis that it has, and shares one with each other part.
    let [batch, inputs, outputs] = [KERNEL, OUTPUT, INPUT].map(|part| roles[part]);
    let groups = spec.feature_groups * spec.batch_groups;
    input.arrange(groups, batch, inputs, false);
    kernel.arrange(groups, outputs, inputs, true);
    output.arrange(groups, batch, outputs, false);
    // The CPU reads the kernel again for each way in which a window overhangs the input. Padding can cost less.
    let is_small = |axis: &WindowAxis| axis.size <= MOST_OVERHANGING_TAPS;
    let padding = match target.has_nvidia_libraries() {
        true if computed == ComputedArray::Kernel => LibraryPadding::EqualEnds,
        true => LibraryPadding::Any,
        false if window.iter().all(is_small) && input.count() > 2.0 * kernel.count() => LibraryPadding::Any,
        false => LibraryPadding::None,
    };
    let window = share_padding(input, output, window, padding);
    if groups == 1 && target.has_nvidia_libraries() {
        // Tensor cores read the features of one place in whole vectors.
        let (unit, last) = (VECTOR_BYTES / element.bytes(), window.len() + 1);
        [(&mut *input, last), (&mut *output, last)].into_iter().for_each(|(array, axis)| array.round_up(axis, unit));
        [0, last].into_iter().for_each(|axis| kernel.round_up(axis, unit));
    }

    let correlation = Correlation {
        computed,
        element,
        precision,
        batch: input.dims[0],
        groups,
        inputs: kernel.dims[window.len() + 1],
        outputs: kernel.dims[0] / groups,
        sizes: input.spatial().into(),
        window,
    };
    // The library's ready-made engines take a depthwise filter many times longer than its memory traffic does.
    let is_generated = match computed {
        _ if !target.has_nvidia_libraries() => true,
        ComputedArray::Kernel => spec.batch_groups > 1 && spec.input_layout[0] == spec.window.len() + 1,
        _ => spec.batch_groups == 1,
    };
    if correlation.inputs.max(correlation.outputs) == 1 && is_generated || !is_within_library_limits(&correlation) {
        return None;
    }
    let is_implicit = implicit::is_best(&correlation, target);
    if !is_implicit && !target.libraries.contains(Library::Convolution) {
        return None;
    }
    let arguments = roles.into_iter().filter(|&array| array != OUTPUT).map(|array| {
        let converted = b.convert(operands[array], element);
        arrays[array].apply(b, converted)
    });
    let arguments = arguments.collect_vec();
    let result = match is_implicit {
        true => implicit::push(b, &correlation, [arguments[0], arguments[1]]),
        false => b.op(Op::Call(Box::new(Callee::Convolution(correlation))), &arguments),
    };
    Some((arrays[OUTPUT].undo(b, result), computed))
}

/// The library has one type for all three arrays. TF32 holds any narrower float exactly.
fn library_type(spec: &Convolution, [input, kernel]: [ElementType; 2]) -> Option<(ElementType, Precision)> {
    let all = [input, kernel, spec.result];
    let element = match all {
        _ if !all.iter().all(|element| element.is_float()) => return None,
        _ if all.contains(&ElementType::F64) => return Some((ElementType::F64, Precision::Highest)),
        _ if all.iter().all_equal() && input.bits() == 16 => input,
        _ => ElementType::F32,
    };
    Some((element, if input.bits().max(kernel.bits()) < 32 { Precision::Default } else { spec.precision }))
}

/// Where windows do not overlap, the decomposition is a plain matmul, which the GEMM library does best.
fn is_worthwhile(spec: &Convolution, [input, kernel, output]: &[Array; 3], target: &Target) -> bool {
    let sizes = input.spatial_sizes().into_iter().zip(output.spatial_sizes());
    let overlaps = spec.window.iter().zip(sizes).any(|(axis, (size, positions))| {
        axis.size > 1 && (axis.padding.interior > 0 || positions > 1 && positions.saturating_mul(axis.size) > size)
    });
    let work = output.count() * kernel.count() / kernel.dims[kernel.layout[0]] as f64;
    // A filter over one or two features fuses with its neighbours, and would leave tensor cores nearly idle.
    let is_filter =
        kernel.dims[kernel.layout[0]].max(kernel.dims[kernel.layout[1]].min(input.dims[input.layout[0]])) <= 2;
    let is_bounded = |axis: &WindowAxis| {
        let PadAxis { low, high, interior } = axis.padding;
        let counts = [axis.stride, axis.dilation, interior].map(|count| count as u64);
        chain!(counts, [low, high].map(i64::unsigned_abs)).all(|count| count < 1 << 16)
    };
    (1..=3).contains(&spec.window.len())
        && overlaps
        && work >= if target.has_nvidia_libraries() { LEAST_WORK } else { LEAST_CPU_WORK }
        && !is_filter
        && [input, kernel, output].iter().all(|array| (1.0..f64::from(i32::MAX)).contains(&array.count()))
        && spec.window.iter().all(is_bounded)
}

fn is_within_library_limits(correlation: &Correlation) -> bool {
    let fits = |dims: &Dims| (1.0..f64::from(i32::MAX)).contains(&dims.iter().map(|&size| size as f64).product());
    correlation.dims().iter().all(fits)
}

/// Chooses which arrays become the library's input, kernel and output, and returns them with the window that then
/// relates them. The window's high padding is not yet set.
fn assign_roles(spec: &Convolution, arrays: &mut [Array; 3]) -> ([usize; 3], Vec<WindowAxis>) {
    let sizes = arrays.each_ref().map(Array::spatial_sizes);
    // The factor of an axis of one element is free.
    let factors = |array: usize, factor: fn(&WindowAxis) -> usize| {
        spec.window.iter().zip(&sizes[array]).map(|(axis, &size)| if size > 1 { factor(axis) } else { 1 }).collect()
    };
    let mut factors: [Dims; 3] = [
        factors(INPUT, |axis| axis.padding.interior + 1),
        factors(KERNEL, |axis| axis.dilation),
        factors(OUTPUT, |axis| axis.stride),
    ];
    // The library wants a small kernel. Where the two are of similar size, a feature axis that lies before the batch
    // axis is the sign of a kernel gradient.
    let [taps, positions] = [KERNEL, OUTPUT].map(|array| sizes[array].iter().product::<usize>());
    let is_swapped = spec.input_layout[1] < spec.input_layout[0];
    let is_kernel_gradient = if is_swapped { 16 * taps > positions } else { taps > 16 * positions };
    let (small, large) = if is_kernel_gradient { (OUTPUT, KERNEL) } else { (KERNEL, OUTPUT) };

    let is_dense = |factors: &Dims| factors.iter().all(|&factor| factor == 1);
    let is_transposed = !is_dense(&factors[INPUT]) && is_dense(&factors[large]);
    let roles = if is_transposed { [large, small, INPUT] } else { [INPUT, small, large] };
    if is_transposed {
        arrays[small].reverse();
    } else {
        arrays[INPUT].spread(&std::mem::take(&mut factors[INPUT]));
    }
    let window = spec.window.iter().enumerate().map(|(index, axis)| {
        let (size, dilation) = (sizes[small][index], factors[small][index]);
        let low = if is_transposed { ((size - 1) * dilation) as i64 - axis.padding.low } else { axis.padding.low };
        WindowAxis {
            size,
            stride: factors[roles[OUTPUT]][index],
            dilation,
            padding: PadAxis { low, ..PadAxis::default() },
        }
    });
    (roles, window.collect())
}

/// The padding that is left to the library.
#[derive(Clone, Copy)]
enum LibraryPadding {
    None,
    /// Some of cuDNN's engines for the kernel's gradient accept ends that differ, and then give a wrong result.
    EqualEnds,
    Any,
}

/// The library pads each end by less than the window's span. More than that, or cutting, is done to its input.
fn share_padding(
    input: &mut Array,
    output: &Array,
    mut window: Vec<WindowAxis>,
    padding: LibraryPadding,
) -> Vec<WindowAxis> {
    let mut outside = vec![PadAxis::default(); input.dims.len()];
    for (index, axis) in window.iter_mut().enumerate() {
        let (reach, low) = (((axis.size - 1) * axis.dilation) as i64, axis.padding.low);
        let spanned = ((output.spatial()[index] - 1) * axis.stride + 1) as i64 + reach;
        // Any high padding in a range of one stride gives the output its size. The most engines take equal ends.
        let least = spanned - low - input.spatial()[index] as i64;
        let high = low.clamp(0, reach).clamp(least, least + axis.stride as i64 - 1);
        let most = match padding {
            LibraryPadding::None => 0,
            LibraryPadding::EqualEnds => low.min(high).clamp(0, reach),
            LibraryPadding::Any => reach,
        };
        axis.padding = PadAxis { low: low.clamp(0, most), high: high.clamp(0, most), interior: 0 };
        outside[index + 1] = PadAxis { low: low - axis.padding.low, high: high - axis.padding.high, interior: 0 };
    }
    input.pad(outside);
    window
}
