//! Prints the IR as text, for dumps, tests and error messages.

use std::fmt::{self, Formatter};

use itertools::Itertools;

use crate::{Callee, FirstRow, Graph, Module, Monoid, Node, NodeId, Op, PadAxis, WindowAxis};

impl fmt::Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "module {:?} {}", self.name, self.main)
    }
}

/// The alternate form, `{:#}`, adds source locations.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_graph(f, self, 0)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_graph(f, self, 0)
    }
}

impl Graph {
    /// A node as an error should name it: its op, its types and the user's source line.
    pub fn describe(&self, id: NodeId) -> String {
        let node = self.node(id);
        let operands = node.operands.iter().map(|&value| self.ty(value)).format(", ");
        let results = node.results().map(|value| self.ty(value)).format(", ");
        let place = node.location.as_ref().map(|location| format!(" at {location}")).unwrap_or_default();
        format!("{}({operands}) -> {results}{place}", node.op.name())
    }
}

fn write_graph(f: &mut Formatter<'_>, graph: &Graph, indent: usize) -> fmt::Result {
    let parameters = graph.parameters().iter().map(|&value| format!("{value}: {}", graph.ty(value)));
    writeln!(f, "({}) {{", parameters.format(", "))?;
    for (_, node) in graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Parameter(..))) {
        write_node(f, graph, node, indent + 2)?;
    }
    write!(f, "{:indent$}  return {}\n{:indent$}}}", "", graph.results().iter().format(", "), "")
}

fn write_node(f: &mut Formatter<'_>, graph: &Graph, node: &Node, indent: usize) -> fmt::Result {
    let results = node.results().map(|value| format!("{value}: {}", graph.ty(value)));
    write!(f, "{:indent$}{} = {}", "", results.format(", "), node.op.name())?;
    for part in [node.operands.iter().join(", "), attributes(&node.op)].iter().filter(|part| !part.is_empty()) {
        write!(f, " {part}")?;
    }
    for region in node.op.regions() {
        match Monoid::of(region)
            .filter(|_| !node.op.is_control_flow() && !matches!(node.op, Op::Fusion(_) | Op::Batch { .. }))
        {
            Some(monoid) => write!(f, " by {}", monoid.op.name())?,
            None => f.write_str(" ").and_then(|()| write_graph(f, region, indent))?,
        }
    }
    if let Op::Grid(grid) = &node.op {
        f.write_str(" ").and_then(|()| write_graph(f, &grid.body, indent))?;
    }
    match &node.location {
        Some(location) if f.alternate() => writeln!(f, "  // {:?}", location.to_string()),
        _ => writeln!(f),
    }
}

/// Whatever the types of the results do not already show.
fn attributes(op: &Op) -> String {
    let padding = |axis: &PadAxis| format!("{}_{}_{}", axis.low, axis.high, axis.interior);
    let window = |axes: &[WindowAxis]| {
        let text = |a: &WindowAxis| format!("{}*{}:{} pad {}", a.size, a.dilation, a.stride, padding(&a.padding));
        format!("window=[{}]", axes.iter().map(text).format(", "))
    };
    match op {
        Op::Constant(literal) => format!("{literal:?}"),
        Op::Iota { axis, .. } | Op::Concatenate(axis) | Op::Sort { axis, .. } => format!("axis={axis}"),
        Op::Compare { direction, total_order } => {
            format!("{}{}", direction.name(), if *total_order { " total" } else { "" })
        }
        Op::ReducePrecision { exponent_bits, mantissa_bits } => format!("e{exponent_bits}m{mantissa_bits}"),
        Op::Broadcast { axes, .. } | Op::Transpose(axes) | Op::Reverse(axes) | Op::Reduce { axes, .. } => {
            format!("axes={axes:?}")
        }
        Op::Slice(axes) => {
            format!("[{}]", axes.iter().map(|a| format!("{}:{}:{}", a.start, a.limit, a.stride)).format(", "))
        }
        Op::Pad(axes) => format!("[{}]", axes.iter().map(padding).format(", ")),
        Op::Windows(axes) | Op::ReduceWindow { window: axes, .. } | Op::SelectAndScatter { window: axes, .. } => {
            window(axes)
        }
        Op::Place { space, is_there } => format!("{} {}", if *is_there { "in" } else { "to" }, space.name()),
        Op::Part(part) => format!("offset={} step={}", part.offset, part.step),
        Op::Gather { indexing, sizes } => format!("{indexing:?} sizes={sizes:?}"),
        Op::Scatter { indexing, unique, .. } => format!("{indexing:?} unique={unique}"),
        Op::Dot(dot) => format!(
            "batch={:?}x{:?} contracting={:?}x{:?} {}",
            dot.lhs_batch,
            dot.rhs_batch,
            dot.lhs_contracting,
            dot.rhs_contracting,
            dot.precision.name()
        ),
        Op::RaggedDot(dot) => format!("{} {}", dot.ragged.name(), dot.precision.name()),
        Op::Convolution(conv) => format!(
            "{:?}x{:?}->{:?} {} groups={}x{} {}",
            conv.input_layout,
            conv.kernel_layout,
            conv.output_layout,
            window(&conv.window),
            conv.feature_groups,
            conv.batch_groups,
            conv.precision.name()
        ),
        Op::Attention(op) => op.to_string(),
        Op::Dft(radices) => format!("radices={radices:?}"),
        Op::Fft { kind, lengths } => format!("{} {lengths:?}", kind.name()),
        Op::Repeat { count, .. } => format!("count={count}"),
        Op::Stencil { steps, tile, .. } => format!("steps={steps} tile={tile:?}"),
        Op::Slices { slicing, .. } => format!("grid={:?} threads={}", slicing.counts, slicing.threads),
        Op::Grid(grid) => format!("cells={:?} written={:?}", grid.counts, grid.written),
        Op::Access(access) => format!("{:?} array={}", access.kind, access.array),
        Op::Cholesky { lower } => format!("lower={lower}"),
        Op::TriangularSolve(solve) => format!("{solve:?}"),
        Op::Linalg(op) => format!("{op:?}"),
        Op::Call(callee) => match &**callee {
            Callee::Gemm(gemm) => format!("{} {}", gemm.layout(), gemm.precision.name()),
            Callee::Collective(collective) => format!("{:?}", collective.groups),
            Callee::Foreign(foreign) => format!("{:?}", foreign.name),
            Callee::Transfer(transfer) => match transfer.rows().map(|rows| rows.first) {
                Some(FirstRow::Known { row, step }) => format!("row={row} step={step}"),
                _ => String::new(),
            },
            callee => format!("{callee:?}"),
        },
        Op::RngBits { algorithm, .. } => algorithm.name().into(),
        Op::Send { channel } | Op::Recv { channel, .. } => format!("channel={channel}"),
        _ => String::new(),
    }
}
