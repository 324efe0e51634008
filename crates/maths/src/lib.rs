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
//! The greatest error in ulps, rounded up, that a search of 400,000 arguments found on the simulator. The tests hold
//! the code to this table. The f64 column is the distance from libm's result, which has an error of its own.
//!
//! The simulator rounds the special functions correctly. A GPU's add up to 2 ulps to `rsqrt`, `exponential`, `exp2`,
//! `logistic` and `tanh`; elsewhere a correction step removes most of their error.
//!
//! | Op | f32, special functions | f32 | f64 |
//! |---|---|---|---|
//! | divide | 1.0 | 0.5 | 0 |
//! | sqrt | 0.5 | 0.5 | 0 |
//! | rsqrt | 0.5 | 1.3 | 1 |
//! | cbrt | 0.8 | 0.8 | 1 |
//! | exponential | 1.1 | 0.9 | 1 |
//! | exp2 | 0.8 | 0.9 | 1 |
//! | exponential-minus-one | 1.1 | 1.1 | 1 |
//! | log | 0.9 | 0.9 | 1 |
//! | log2 | 1.0 | 1.0 | 1 |
//! | log-plus-one | 1.5 | 1.5 | 1 |
//! | power | 0.9 | 0.9 | 1 |
//! | logistic | 1.5 | 1.5 | 2 |
//! | tanh | 1.5 | 1.1 | 2 |
//! | erf | 1.0 | 1.0 | 1 |
//! | sine | 1.5 | 1.5 | 1 |
//! | cosine | 1.5 | 1.5 | 1 |
//! | tan | 2.0 | 2.0 | 2 |
//! | atan2 | 1.6 | 1.6 | 2 |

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
