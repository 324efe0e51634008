//! Elementwise ops and maths functions, written once in the kernel IR.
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
