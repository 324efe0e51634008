//! Convolution as one product of the kernel with a view of the input's windows.

use ferrox_ir::{Builder, Convolution, Dims, Dot, Op, Value, WindowAxis};
use itertools::{Itertools, chain};

use crate::shorthand::{Shorthand, inverse_permutation};

pub(crate) fn expand(b: &mut Builder, spec: &Convolution, input: Value, kernel: Value) -> Value {
    let (input, kernel) = (b.transpose(input, &spec.input_layout), b.transpose(kernel, &spec.kernel_layout));
    let (input_dims, kernel_dims) = (b.dims(input), b.dims(kernel));
    let (spatial, groups) = (spec.window.len(), spec.feature_groups * spec.batch_groups);
    let zero = b.zero(b.element(input));
    let patches = b.windows(input, zero, &[&[WindowAxis::sliding(1); 2], &spec.window[..]].concat());

    // Both operands get an axis of groups: `[group, batch, feature, position.., tap..]` for the patches, whose first
    // three axes are in another order if the groups are of features, and `[group, output, feature, tap..]`.
    let (batch, features) = (input_dims[0] / spec.batch_groups, kernel_dims[1]);
    let positions: Dims = b.dims(patches)[2..2 + spatial].into();
    let (leading, group_axis) =
        if spec.batch_groups > 1 { ([groups, batch, features], 0) } else { ([batch, groups, features], 1) };
    let patches = b.reshape(patches, &[&leading[..], &positions, &kernel_dims[2..]].concat());
    let kernel = b.split_axis(kernel, 0, &[groups, kernel_dims[0] / groups]);

    // Summing in the order in which the kernel lies in memory saves a library from needing a copy of it.
    let summed = (1..2 + spatial).sorted_by_key(|&axis| spec.kernel_layout[axis]).collect_vec();
    let dot = Dot {
        lhs_batch: [group_axis][..].into(),
        rhs_batch: [0][..].into(),
        lhs_contracting: summed.iter().map(|&axis| if axis == 1 { 2 } else { 1 + spatial + axis }).collect(),
        rhs_contracting: summed.iter().map(|&axis| 1 + axis).collect(),
        precision: spec.precision,
        result: spec.result,
    };
    let result = b.op(Op::Dot(Box::new(dot)), &[patches, kernel]);
    let result = b.transpose(result, &chain!([1, 0, 2 + spatial], 2..2 + spatial).collect_vec());
    let result = b.reshape(result, &[&[batch, kernel_dims[0]], &positions[..]].concat());
    b.transpose(result, &inverse_permutation(&spec.output_layout))
}
