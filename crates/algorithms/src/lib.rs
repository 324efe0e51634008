//! Kernels that are algorithms of their own, such as sorting, rather than fusions.

mod sort;

pub use sort::sort;
