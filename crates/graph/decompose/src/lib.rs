//! Rewrites high-level ops into the core ops that kernels are made of.
//!
//! The compiler runs [`decompose`] as a graph pass before fusion. Convolutions, scatters, windowed reductions, top-k,
//! Fourier transforms, linear algebra, random bits and complex numbers all become core ops or library calls, so the
//! kernel generators need to know only a small set of ops: see [`is_core`]. For example, max pooling becomes an
//! ordinary reduction of a view:
//!
//! ```text
//! before:  y: f32[4]   = reduce-window x: f32[8], size 2, stride 2, by max
//! after:   w: f32[4,2] = windows x, size 2, stride 2
//!          y: f32[4]   = reduce w, along axis 1, by max
//! ```
//!
//! Each family of ops is first expanded into core ops, which may still hold complex numbers; those are then split into
//! real arrays. The expansions rely on fusion: a view, pad, gather or iota in them is not meant to be stored.

mod bitcast;
mod complex;
mod convolution;
mod fft;
pub mod grid;
mod limits;
mod linalg;
mod ragged;
mod random;
mod reduce;
mod routine;
mod scatter;
mod selection;
mod shorthand;
mod top_k;
mod window;

use std::sync::Arc;

use ferrox_ir::{
    BinaryOp, Builder, Convolution, Dot, ElementType, Graph, Libraries, Literal, Node, Op, RaggedDot, TensorType,
    UnaryOp,
};
use ferrox_ir::{Value, Values, rewrite_graph};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

/// A test of a ragged dot, and of the types of its left and right operands.
pub type RaggedDotTest<'a> = &'a dyn Fn(&RaggedDot, [&TensorType; 2]) -> bool;

/// The same for a convolution, and the elements of its input and its kernel.
pub type ConvolutionTest<'a> = &'a dyn Fn(&Convolution, [ElementType; 2]) -> bool;

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Whether few threads run the result, as on a CPU or within one block, so that work done in order beats a sort.
    pub few_threads: bool,
    /// Those whose routines may be called.
    pub libraries: Libraries,
    /// Whether those are NVIDIA's, which have other rules and costs than the host's.
    pub nvidia_libraries: bool,
    /// The shared memory that a kernel has for the lines of a Fourier transform. With none, there is no such kernel.
    pub transform_bytes: usize,
    /// Which convolutions have a matmul that reads the windows of their input where they lie.
    pub reads_windows: Option<ConvolutionTest<'a>>,
    /// Which ragged dots the target has a kernel for, so that they stay as they are. `None` keeps none. It is not asked
    /// about complex numbers or empty arrays.
    pub keeps_ragged_dot: Option<RaggedDotTest<'a>>,
}

/// Names an op that has no core form, its types and its location.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

/// An equivalent graph in which every node [`is_core`].
///
/// A complex parameter or result, or array sent or received, becomes a real array with one more axis of size 2.
pub fn decompose(graph: &Graph, options: &Options) -> Result<Graph, Unsupported> {
    limits::check(graph, options)?;
    let expanded = expand_graph(graph, &[], options);
    // Expansions make matmuls and views of their own.
    limits::check(&expanded, options)?;
    Ok(if expanded.any_node(&touches_complex) { complex::split(&expanded) } else { expanded })
}

/// Whether `node`, its regions aside, is one that [`decompose`] may leave in a graph.
pub fn is_core(graph: &Graph, node: &Node) -> bool {
    !touches_complex(graph, node)
        && match node.op {
            Op::Bitcast(element) => element.bits() == graph.ty(node.operands[0]).element.bits(),
            Op::Unary(UnaryOp::Real | UnaryOp::Imag)
            | Op::Binary(BinaryOp::Complex)
            | Op::ReduceWindow { .. }
            | Op::SelectAndScatter { .. }
            | Op::Scatter { .. }
            | Op::TopK(_)
            | Op::Convolution(_)
            | Op::Fft { .. }
            | Op::Cholesky { .. }
            | Op::TriangularSolve(_)
            | Op::Linalg(_)
            | Op::RngBits { .. }
            | Op::Fusion(_) => false,
            _ => node.op.gemm().is_none_or(|gemm| gemm.ragged.is_some()),
        }
}

fn types_around<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = &'a TensorType> {
    node.operands.iter().copied().chain(node.results()).map(|value| graph.ty(value))
}

fn touches_complex(graph: &Graph, node: &Node) -> bool {
    types_around(graph, node).any(|ty| ty.element.is_complex())
}

/// If the graph is a loop's body, `invariants` are the parameters that are the same in every iteration.
fn expand_graph(graph: &Graph, invariants: &[Value], options: &Options) -> Graph {
    let mut is_invariant: FxHashSet<Value> = invariants.iter().copied().collect();
    rewrite_graph(graph, |builder, node, operands| {
        let (mut op, is_loop) = (node.op.clone(), node.op.is_loop());
        for region in op.regions_mut() {
            let invariants = if is_loop { &region.parameters()[node.results().len()..] } else { &[] };
            *region = Arc::new(expand_graph(region, invariants, options));
        }
        if !invariants.is_empty() && node.operands.iter().all(|operand| is_invariant.contains(operand)) {
            is_invariant.extend(node.results());
        }
        let results = node.results().map(|result| graph.ty(result));
        if results.clone().all(|ty| ty.count() == 0) && !op.has_effects() {
            return results.map(|ty| builder.filled(Literal::integer(ty.element, 0), &ty.dims)).collect();
        }
        if let Op::Scatter { indexing, unique, body } = &op {
            let are_reused = is_invariant.contains(&node.operands[operands.len() / 2]);
            let indices = scatter::Indices { are_unique: *unique, are_reused };
            return scatter::expand(builder, indexing, indices, body, operands, options);
        }
        expand(builder, op, operands, options)
    })
}

/// Some result of `op` has elements, and its regions are already expanded.
fn expand(b: &mut Builder, op: Op, operands: &[Value], options: &Options) -> Values {
    match op {
        Op::Reduce { axes, body } => reduce::expand(b, &axes, &body, operands),
        Op::ReduceWindow { window, body } => window::reduce_window(b, &window, &body, operands, options),
        Op::SelectAndScatter { window, select, scatter } => {
            smallvec![window::select_and_scatter(b, &window, &select, &scatter, operands)]
        }
        Op::RaggedDot(dot) => smallvec![ragged::expand(b, dot, operands, options)],
        Op::TopK(k) => top_k::expand(b, k, operands[0], options),
        Op::Convolution(spec) => smallvec![convolution::expand(b, &spec, operands[0], operands[1], options)],
        Op::Fft { kind, lengths } => smallvec![fft::expand(b, kind, &lengths, operands[0], options)],
        Op::Cholesky { lower } => smallvec![linalg::cholesky(b, lower, operands[0], options)],
        Op::TriangularSolve(solve) => smallvec![linalg::triangular_solve(b, &solve, operands[0], operands[1], options)],
        Op::Linalg(op) => linalg::expand(b, op, operands, options),
        Op::RngBits { algorithm, ty } => random::bits(b, algorithm, operands[0], &ty),
        Op::Bitcast(element) if !element.is_complex() && !b.element(operands[0]).is_complex() => {
            smallvec![bitcast::expand(b, operands[0], element)]
        }
        Op::Unary(UnaryOp::Real) if !b.element(operands[0]).is_complex() => operands.into(),
        Op::Unary(UnaryOp::Imag) if !b.element(operands[0]).is_complex() => smallvec![b.like(operands[0], 0.0)],
        Op::Fusion(body) => b.inline(&body, operands),
        _ if let Some(&ferrox_ir::Gemm { transpose_lhs, transpose_rhs, precision, result, ragged: None, .. }) =
            op.gemm() =>
        {
            b.push(Op::Dot(Box::new(Dot::of_matrices([transpose_lhs, transpose_rhs], precision, result))), operands)
        }
        op => b.push(op, operands),
    }
}
