//! Kernels that are algorithms of their own, such as sorting, rather than fusions.

mod attention;
mod sort;

pub use attention::{attention, attention_fits};
pub use sort::sort;
