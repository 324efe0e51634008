//! The generator of fused kernels: it takes a group of core ops and a target, and gives one kernel in the kernel IR.
//!
//! [`plan()`] says whether one kernel can compute a [`Group`], and predicts its time. The fuser asks that of every
//! merge that it considers. [`emit()`] plans a finished fusion in the same way, and writes its code. [`emit_slices`]
//! writes a kernel that runs a whole loop, and [`emit_stencil`] one that takes several steps of a [`Stencil`].
//!
//! # Rows, lanes and columns
//!
//! A kernel's outputs are cut into a common number of *rows*, and some threads, the row's *lanes*, share the *columns*
//! of each. A reduction with a result or a few in each row is *staged*: the lanes compute it together before anything
//! that uses it. Every other op is evaluated on demand, at whichever index its user asks for, so views and gathers
//! cost only index arithmetic.
//!
//! For example, a softmax of a `[4096, 512]` array has 4,096 rows of 512 columns. Its first stage is the row maximum,
//! its second the sum of exponentials, and a last pass over the row stores the quotients. An elementwise kernel has a
//! row for each element, with one lane and no columns.
//!
//! A group with a matmul for the tensor cores is cut into tiles instead. The ops in front of the matmul, and those of
//! its epilogue, are evaluated on demand in the same way, but for a *prologue*: a few rows that need a reduction, such
//! as a norm, and that each block computes once into shared memory. A small matmul loads its operands straight to
//! registers, and a large one is the pipelined GEMM of `ferrox-tile`, for which this crate supplies the operands and
//! the epilogue.
//!
//! # The modules, in the order of the work
//!
//! | Module | Its job |
//! | --- | --- |
//! | `index`, `access` | Index algebra, and which elements of its operands each op reads |
//! | `group`, `roots` | What can be fused, and the fuser's first choice of the values that are stored |
//! | `survey` | Counts the instructions, loads and stores of a group, for one number of rows |
//! | `schedule`, `requests`, `cost` | Gives rows and columns to threads, and predicts the time |
//! | `tiling` | The same for small matmuls |
//! | `stencil` | The same for several steps of a stencil loop |
//! | `plan` | Tries each plausible number of rows, and keeps the fastest |
//! | `emit` | Writes the kernel |
//!
//! # Extending it
//!
//! - **A schedule** is a rule in `schedule/gpu.rs`, or a candidate in `schedule/cpu.rs`. If it needs a new field of
//!   `Schedule`, follow that in `emit/rows`, price it in `cost.rs`, and let `schedule/random.rs` draw it. Make each
//!   choice through the [`Chooser`](ferrox_device_model::Chooser), so that the `random_schedules` test covers it.
//! - **A fusible op** that is not elementwise goes in [`is_fusible`]. Say in `access.rs` what it reads, and then follow
//!   those reads twice: in `Walker::compute`, which counts them, and in `Emitter::element`, which emits them.
//! - **An elementwise op** needs nothing here; see `ferrox-elementwise`.
//! - **A kernel template**, for an op that does not fuse, is a crate of its own; see `ferrox-sort`.

mod access;
mod cost;
mod emit;
mod group;
mod index;
mod plan;
mod requests;
mod roots;
mod schedule;
mod stencil;
mod survey;
mod tiling;

pub use access::{StridedView, strided_views};
pub use cost::{Estimate, LEAST_STRIDED_BYTES};
pub use emit::{
    FusedKernel, IN_REGISTERS, MOST_LINE_WORDS, REPLICATED, Sharing, emit, emit_slices, emit_stencil, has_spread_loop,
    is_log, is_updated_in_place, slices_in_block, try_slices,
};
pub use group::{Group, UNROLLED, in_place_targets, is_fusible, strip_reshapes, update_chain, updated_parameter};
pub use plan::{MOST_BUFFERS, Plan, is_pipelined, plan, streamed_operand, suits_registers};
pub use roots::{Seeds, roots};
pub use stencil::Stencil;
pub use survey::{Copied, MOST_PROLOGUE_ROWS, MOST_SEGMENTS, is_symmetric, mma_input, staged, truncated_to_tf32};
