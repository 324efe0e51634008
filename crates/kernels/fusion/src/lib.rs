//! Index algebra, schedules and their costs, and the emission of kernels.
//!
//! Every fused kernel has one shape. Its outputs are cut into a common number of *rows*, and some threads, the
//! row's *lanes*, share the *columns* of each. A reduction with a result or a few in each row is *staged*: the lanes
//! compute it together before anything that uses it. Every other op is evaluated on demand, at whichever index its
//! user asks for, so views and gathers cost only index arithmetic. An elementwise kernel has one lane and one column.
//!
//! A group with a matmul for the tensor cores is cut into tiles instead. Its other ops are evaluated in the same way.
//!
//! [`plan`] surveys a group of ops under each plausible number of rows, schedules it and predicts its time. The fuser
//! asks that of every merge it considers, and [`emit`] then follows the same plan.

mod access;
mod cost;
mod emit;
mod group;
mod index;
mod plan;
mod roots;
mod schedule;
mod survey;
mod tiling;

pub use cost::Estimate;
pub use emit::{
    FusedKernel, IN_REGISTERS, REPLICATED, Sharing, emit, emit_slices, is_updated_in_place, slices_in_block,
};
pub use group::{Group, UNROLLED, in_place_targets, is_fusible, strip_reshapes, update_chain, updated_parameter};
pub use plan::{MOST_BUFFERS, Plan, plan};
pub use roots::{Seeds, roots};
