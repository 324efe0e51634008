//! Encodes programs as protocol buffers, and decodes them.
//!
//! What changes often (kernels, callees and targets) travels as bytes that serde's derive macros write.
//! So these messages hold only within one build, which the [saved format](crate::saved) checks.

mod program;
mod thunk;

use ferrox_ir::TensorType;
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::program::Program;
pub use self::thunk::{Kind, MAX_DEPTH, Sequential, Thunk};

/// A message that describes no program.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

type Result<T> = std::result::Result<T, Malformed>;

#[derive(Clone, PartialEq, Message)]
pub struct Type {
    #[prost(bytes, tag = 1)]
    element: Vec<u8>,
    #[prost(uint64, repeated, tag = 2)]
    dims: Vec<u64>,
}

impl From<&TensorType> for Type {
    fn from(ty: &TensorType) -> Self {
        Self { element: pack(&ty.element), dims: ty.dims.iter().map(|&size| size as u64).collect() }
    }
}

impl TryFrom<Type> for TensorType {
    type Error = Malformed;

    fn try_from(Type { element, dims }: Type) -> Result<Self> {
        let dims = dims.into_iter().map(|size| size as usize).collect();
        let ty = Self { element: unpack(&element, "an element type")?, dims };
        ty.excess().map_or(Ok(ty), |excess| Err(Malformed(excess)))
    }
}

fn pack(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain data can be written to memory")
}

fn unpack<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| Malformed(format!("{what} cannot be decoded")))
}
