//! The few ops that cannot be expanded. They are found beforehand, so that no expansion can fail.

use ferrox_ir::{Graph, Library, Linalg, MAX_RANK, Node, Op, TensorType, WindowAxis};
use itertools::Itertools;

use crate::shorthand::product;
use crate::window::cumulative_axis;
use crate::{Options, Unsupported, is_core, types_around};

/// No memory holds as many elements, and it leaves room below the IR's own limit for padding.
const MAX_ELEMENTS: f64 = (1u64 << 52) as f64;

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
    if is_core(graph, node) {
        return None;
    }
    let any = |test: fn(&TensorType) -> bool| types_around(graph, node).any(test);
    let operand = || graph.ty(node.operands[0]);
    let windowed = match &node.op {
        Op::Bitcast(_) if any(|ty| ty.element.bits() == 6) => return Some("a 6-bit float cannot be cut into pieces"),
        Op::TopK(_) if operand().dims.last() > Some(&(i32::MAX as usize)) => return Some("its indices do not fit s32"),
        Op::Linalg(Linalg::Eig { .. }) if !options.libraries.contains(Library::Solver) => {
            return Some("it needs cuSOLVER: install nvidia-cusolver, or list its directory in FERROX_LIBRARY_PATH");
        }
        Op::Linalg(Linalg::Eig { .. } | Linalg::Permutation { .. })
            if operand().dims.split_last().is_some_and(|(_, rest)| product(rest) > i32::MAX as usize)
                || operand().element.is_integer() && operand().count() > i32::MAX as usize =>
        {
            return Some("its indices do not fit s32");
        }
        Op::Fft { lengths, .. } if lengths.iter().any(|&n| n > 1 << 32) => return Some("it is too long"),
        Op::ReduceWindow { window, .. } if cumulative_axis(window, &operand().dims).is_some() => 0.0,
        Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => view_bound(window, &operand().dims),
        Op::Convolution(spec) => {
            let sizes = operand().sizes_of(&spec.input_layout);
            view_bound(&spec.window, &sizes[2..]) * (sizes[0] * sizes[1]) as f64
        }
        _ => 0.0,
    };
    if any(|ty| 2 * ty.rank() > MAX_RANK) {
        Some("it has too many axes")
    } else {
        (windowed > MAX_ELEMENTS || any(|ty| ty.count() as f64 > MAX_ELEMENTS)).then_some("it spans too many elements")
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
