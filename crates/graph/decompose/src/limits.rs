//! Rejects the few ops that cannot be expanded or computed, such as those with too many elements. They are found here
//! so that no later pass can fail on them.

use ferrox_ir::{Graph, Library, Linalg, MAX_RANK, Node, Op, TensorType, WindowAxis};
use itertools::Itertools;

use crate::shorthand::product;
use crate::window::cumulative_axis;
use crate::{Options, Unsupported, fft, is_core, types_around};

/// No memory holds as many elements, and it leaves room below the IR's own limit for padding.
const MAX_ELEMENTS: f64 = (1u64 << 52) as f64;
/// A matmul may become a reduction over an array of all its terms.
const MAX_TERMS: f64 = (1u64 << 54) as f64;

pub(crate) fn check(graph: &Graph, options: &Options) -> Result<(), Unsupported> {
    for (_, node) in graph.nodes() {
        if let Some(reason) = obstacle(graph, node, options) {
            let operands = graph.types(&node.operands).iter().join(", ");
            let place = node.location.as_ref().map(|location| format!(" at {location}")).unwrap_or_default();
            return Err(Unsupported(format!("{}({operands}){place}: {reason}", node.op.name())));
        }
        node.op.regions().into_iter().try_for_each(|region| check(region, options))?;
    }
    Ok(())
}

fn obstacle(graph: &Graph, node: &Node, options: &Options) -> Option<&'static str> {
    let any = |test: fn(&TensorType) -> bool| types_around(graph, node).any(test);
    let operand = || graph.ty(node.operands[0]);
    let windowed = match &node.op {
        Op::Dot(dot) => {
            let k = product(&operand().sizes_of(&dot.lhs_contracting));
            if k as f64 * graph.ty(node.result()).count() as f64 > MAX_TERMS {
                return Some("it has more than the limit of 2^54 multiply-adds");
            }
            0.0
        }
        Op::Cholesky { .. } | Op::TriangularSolve(_) | Op::Linalg(_)
            if any(|ty| ty.dims.iter().any(|&size| size > i32::MAX as usize)) =>
        {
            return Some("its indices do not fit s32");
        }
        Op::Bitcast(_) if any(|ty| ty.element.bits() == 6) => return Some("a 6-bit float cannot be cut into pieces"),
        Op::TopK(_) if operand().dims.last() > Some(&(i32::MAX as usize)) => return Some("its indices do not fit s32"),
        Op::Linalg(Linalg::Eig { .. }) if !options.libraries.contains(Library::Solver) => {
            return Some("it needs cuSOLVER: install nvidia-cusolver, or list its directory in FERROX_LIBRARY_PATH");
        }
        Op::Linalg(Linalg::Eig { .. } | Linalg::Schur | Linalg::Permutation { .. })
            if operand().dims.split_last().is_some_and(|(_, rest)| product(rest) > i32::MAX as usize)
                || operand().element.is_integer() && operand().count() > i32::MAX as usize =>
        {
            return Some("its indices do not fit s32");
        }
        Op::Fft { lengths, .. } if lengths.iter().any(|&n| n > 1 << 32) => {
            return Some("it is longer than the limit of 2^32");
        }
        Op::Fft { lengths, .. }
            if (lengths.len() > 3 || !options.libraries.contains(Library::Fft))
                && lengths.iter().any(|&n| fft::chirp_length(n) > 1 << 24) =>
        {
            return Some("without cuFFT, a length's factors above 127 may not exceed the limit of 2^24");
        }
        Op::ReduceWindow { window, .. } if cumulative_axis(window, &operand().dims).is_some() => 0.0,
        Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => view_bound(window, &operand().dims),
        Op::Convolution(spec) => {
            let sizes = operand().sizes_of(&spec.input_layout);
            view_bound(&spec.window, &sizes[2..]) * (sizes[0] * sizes[1]) as f64
        }
        _ => 0.0,
    };
    if any(|ty| 2 * ty.rank() > MAX_RANK) && !is_core(graph, node) {
        Some("it has more than the limit of 64 axes")
    } else {
        (windowed > MAX_ELEMENTS || any(|ty| ty.count() as f64 > MAX_ELEMENTS))
            .then_some("it spans more than the limit of 2^52 elements")
    }
}

/// A bound on the size of the views that slide `window` over `dims`.
fn view_bound(window: &[WindowAxis], dims: &[usize]) -> f64 {
    let along = |(axis, &size): (&WindowAxis, &usize)| {
        let margins = (axis.padding.low as f64).abs() + (axis.padding.high as f64).abs();
        let padded = size.max(1) as f64 * (axis.padding.interior as f64 + 1.0) + margins + (axis.stride - 1) as f64;
        padded * (axis.size.max(1) as f64 * axis.dilation as f64 / axis.stride as f64).ceil()
    };
    window.iter().zip(dims).map(along).product()
}
