//! Why a kernel could not be compiled.

use std::fmt::Display;

use ferrox_kernel_ir::Kernel;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A kernel that is not for a CPU, or a processor that is too old.
    #[error("{0}")]
    Unsupported(String),
    #[error("no memory for code: {0}")]
    OutOfMemory(String),
    #[error("code generation failed: {0}")]
    Internal(String),
}

impl Error {
    pub(crate) fn needs_gpu(kernel: &Kernel, what: impl Display) -> Self {
        Self::Unsupported(format!("kernel {}: {what} needs a GPU", kernel.name))
    }

    pub(crate) fn internal(cause: impl std::fmt::Debug) -> Self {
        Self::Internal(format!("{cause:?}"))
    }
}
