//! Elementwise ops, from addition to `erf`, written once in the kernel IR for every back end.
//!
//! [`lower()`] takes one op and the registers of its operands, appends its code to a kernel, and gives the register of
//! the result. [`apply`] does the same for a whole region of scalars, such as a reduction's body or a comparator.
//!
//! # Adding an op
//!
//! 1. Add it to `UnaryOp` or `BinaryOp` in `ferrox-ir`, and evaluate it in `ferrox-interp`.
//! 2. Give it an arm in `float.rs` or `integer.rs`. The code is written with `Term`, a register with arithmetic
//!    operators. An approximation of more than a few lines goes in `functions/`.
//! 3. Give it a cost in the device model's `costs.rs`.
//! 4. Add a case to `tests/simulated`, and for an approximation a row to the table of errors.
//!
//! # Register forms
//!
//! | Element | Register |
//! |---|---|
//! | bool | `Pred` |
//! | integers up to 32 bits | `I32`, extended by the element's own signedness |
//! | 64-bit integers | `I64` |
//! | f32, f64 | `F32`, `F64` |
//! | bf16 | an `F32` that is exactly a bfloat16 |
//! | f16 and narrower floats | the encoding, in an `I32` |
//!
//! Every op rounds or wraps to its element type, so no result depends on what is fused with what. Floats narrower
//! than f32 are computed in f32. Complex numbers are split into their parts before they get here.
//!
//! # Accuracy
//!
//! `docs/compatibility.md` tabulates each function's greatest error, and the tests hold the code to that table.

mod convert;
mod encoding;
mod float;
mod form;
mod functions;
mod integer;
mod lower;
mod term;

pub use form::{constant, from_storage, storage, to_storage};
pub use lower::{apply, lower};
