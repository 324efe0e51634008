//! The graph IR, in which a program is a graph of ops on whole arrays with static shapes.
//!
//! `ferrox-stablehlo` reads programs into this form, the passes of `ferrox-compiler` rewrite it, and the kernel
//! generators and `ferrox-interp` consume it. This crate has the types, the ops ([`Op`]), their typing rules, source
//! locations, the verifier and the printer. It depends on no other crate of Ferrox.
//!
//! A [`Graph`] is immutable and in topological order. A pass makes a new one through a [`Builder`], which infers
//! types and interns nodes, so an ill-typed or duplicate node never arises. Regions capture nothing: what a loop
//! or a branch reads from outside is one of its operands.

mod attention;
mod attributes;
mod axes;
mod batching;
mod builder;
mod callee;
mod collective;
mod correlation;
pub mod factors;
mod float;
mod foreign;
mod format;
pub mod formula;
mod gemm;
mod graph;
mod grid;
mod infer;
mod interval;
mod literal;
mod location;
mod monoid;
mod op;
mod print;
mod ragged;
mod regroup;
mod rewrite;
mod routine;
mod sharding;
mod shorthand;
mod slicing;
mod transfer;
mod types;
mod verify;

pub use attention::{Attention, AttentionInput, AttentionOutput, AttentionPart, AttentionTiling};
pub use attention::{Matrix, Role, Scale, Term, TermSource};
pub use attributes::*;
pub use axes::{inverse_permutation, other_axes, row_major_strides};
pub use batching::{Batching, after_batch_axis, with_batch_axis};
pub use builder::{Builder, region};
pub use callee::{Alias, Callee, Libraries, Library, Signature};
pub use collective::{Collective, Exchange, are_groups};
pub use correlation::{ComputedArray, Correlation};
pub use float::{FloatFormat, NonFinite};
pub use foreign::{Convention, Foreign, ForeignAttribute, ForeignAttributes};
pub use format::{Format, Formats, Layout, Space};
pub use gemm::Gemm;
pub use graph::{Donation, Graph, Module, Node, NodeId, Region, Value, Values};
pub use grid::{Access, AccessKind, AccessOperands, Counted, End, Grid};
pub use infer::TypeError;
pub use interval::Interval;
pub use literal::Literal;
pub use location::Location;
pub use monoid::Monoid;
pub use op::Op;
pub use ragged::{Ragged, RaggedDot};
pub use regroup::regroup;
pub use rewrite::{rewrite, rewrite_graph};
pub use routine::{Fft, Method, Solver, root_of_unity};
pub use sharding::{Manual, MeshAxis, PartitionSpec, Partitioning, Sharding};
pub use slicing::Slicing;
pub use transfer::{FirstRow, Rows, Transfer};
pub use types::{Dims, ElementKind, ElementType, MAX_ELEMENTS, MAX_RANK, TensorType};
pub use verify::verify;
