//! The graph passes, each in a module of its name. [`crate::PASSES`] gives their order. `scans` is entered
//! through [`loops::shorten`], which then tries the shortened loops as kernels.
//!
//! A pass is a function from a graph and a [`crate::Context`] to a new graph. Most rebuild theirs with
//! [`ferrox_ir::rewrite_graph`], and ask [`crate::Context::allows`] before each rewrite. `form_fma` is a short example.

pub mod align;
pub mod attention;
pub mod batch;
pub mod caches;
pub mod convolutions;
pub mod decompose;
pub mod flatten_branches;
pub mod form_fma;
pub mod fuse;
pub mod grids;
pub mod library_slices;
pub mod loop_starts;
pub mod loops;
pub mod merge_dots;
pub mod merge_scatters;
mod monoids;
pub mod narrow_types;
pub mod offload;
pub mod overlap;
pub mod rolls;
pub mod rotate;
pub mod scans;
pub mod select_matmul;
pub mod simplify;
pub mod split_epilogues;
pub mod split_reductions;
pub mod split_softmax;
pub mod stencils;
pub mod sum_matmuls;
pub mod unroll;
pub mod updates;
