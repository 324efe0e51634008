//! The tile layer: the parts of which pipelined tensor-core kernels are made. It is a library over the kernel IR's
//! [`Builder`](ferrox_kernel_ir::Builder), with no passes of its own, and it knows nothing of the graph.
//!
//! | Module | Its job |
//! | --- | --- |
//! | `coordinate` | Positions in a matrix that are known at run time, with their alignment and range |
//! | `layout` | Which thread holds which elements of a tile, and in which register |
//! | `registers` | Tiles in registers: elementwise ops, reductions along rows, fragments and stores |
//! | `shared` | How threads fill a tile in shared memory, with copies or with computed values |
//! | [`direct`] | A warp's matmul, whose operands go straight to registers |
//! | `strided` | A matrix in global memory, which the TMA or some threads copy to such tiles |
//! | `ring` | A ring of stages that producer warps fill and consumer warps empty |
//! | `order` | Which block takes which tiles |
//! | [`gemm`] | A matmul made of these, whose prologues and epilogue its caller supplies |
//!
//! What each card's tensor cores can do is in [`ferrox_device_model::TensorCores`].

mod coordinate;
pub mod direct;
pub mod gemm;
mod layout;
mod order;
mod registers;
mod ring;
mod shared;
mod strided;

pub use coordinate::{Coordinate, divide, offset};
pub use layout::{Digit, Element, Layout, group_index, warp_index};
pub use registers::{Accumulator, RegisterTile, pack};
pub use ring::{Cursor, Ring};
pub use shared::store_fragments;
pub use strided::{Copier, StridedMatrix};
