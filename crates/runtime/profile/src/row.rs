//! One row of a profile: a thunk's time and calls, with what it computes and where in the source it came from.

use std::sync::Arc;

use ferrox_ir::{Callee, Location};
use ferrox_program::{Program, Thunk, ThunkKind};
use ferrox_runtime::profile::Timing;
use serde_json::{Value, json};

/// A kernel, copy or library call, with all its calls in one execution.
pub struct Row {
    /// The thunk's id.
    pub id: usize,
    pub kind: &'static str,
    pub name: String,
    pub location: Option<Arc<Location>>,
    pub timing: Timing,
    /// For one call, as are the bytes and flops.
    pub predicted_seconds: Option<f64>,
    pub bytes: f64,
    pub flops: Option<f64>,
    /// A generated kernel's blocks, and the threads in each.
    pub launch: Option<(u32, u32)>,
}

impl Row {
    pub(crate) fn new(program: &Program, thunk: &Thunk, timing: Timing) -> Self {
        let info = &thunk.info;
        let slice_bytes = || thunk.slices().iter().map(|slice| slice.bytes as f64).sum();
        let row = Self {
            id: info.id,
            kind: "library",
            name: info.annotation.clone(),
            location: info.location.clone(),
            timing,
            predicted_seconds: info.predicted_seconds,
            bytes: info.predicted_bytes.unwrap_or_else(slice_bytes),
            flops: thunk.gemms().iter().map(|gemm| 2.0 * gemm.multiply_adds()).reduce(|a, b| a + b),
            launch: None,
        };
        match &thunk.kind {
            ThunkKind::Kernel(launch) => {
                Self { kind: "kernel", launch: Some((launch.blocks, program.kernels[launch.kernel].ir.threads)), ..row }
            }
            ThunkKind::Call { callee: callee @ Callee::Gemm(_), .. } => {
                Self { kind: "gemm", name: callee.to_string(), ..row }
            }
            ThunkKind::Call { callee: callee @ Callee::Transfer(transfer), .. } => {
                Self { kind: "copy", name: callee.to_string(), bytes: transfer.moved().bytes() as f64, ..row }
            }
            ThunkKind::Call { callee, .. } => Self { name: callee.to_string(), ..row },
            ThunkKind::Copy { .. } => Self { kind: "copy", ..row },
            _ => row,
        }
    }

    pub fn mean_seconds(&self) -> f64 {
        self.timing.seconds / self.timing.calls as f64
    }

    /// In bytes a second. `None` if the time was too short to measure.
    pub fn bandwidth(&self) -> Option<f64> {
        Some(self.bytes / self.mean_seconds()).filter(|rate| rate.is_finite())
    }

    /// The file and line, if they are known.
    pub fn source(&self) -> Option<String> {
        let location = self.location.as_ref().filter(|location| !location.file.is_empty())?;
        Some(format!("{}:{}", location.file, location.line))
    }

    /// JAX's name stack, if there is one.
    pub fn scope(&self) -> Option<&str> {
        self.location.as_ref().map(|location| &*location.name).filter(|name| !name.is_empty())
    }

    pub(crate) fn to_json(&self, bandwidth_limit: Option<f64>) -> Value {
        json!({
            "id": self.id,
            "kind": self.kind,
            "name": self.name,
            "calls": self.timing.calls,
            "total": self.timing.seconds,
            "mean": self.mean_seconds(),
            "predicted": self.predicted_seconds,
            "bytes": self.bytes,
            "flops": self.flops,
            "bandwidth": self.bandwidth(),
            "bandwidth_share": self.bandwidth().zip(bandwidth_limit).map(|(rate, limit)| rate / limit),
            "blocks": self.launch.map(|(blocks, _)| blocks),
            "threads": self.launch.map(|(_, threads)| threads),
            "source": self.source(),
            "scope": self.scope(),
        })
    }
}
