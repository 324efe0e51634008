//! Records the matmuls that a device computes, so that a user can see which ran, how, and with what shapes.

use std::sync::Arc;

use ferrox_runtime as runtime;
use ferrox_runtime::trace::{self, LOG_GEMM};
use parking_lot::Mutex;

use crate::{Device, Result, Shape};

/// A device has one log, so what is extracted from it is handed to each of its open traces.
static OPEN: Mutex<Vec<(runtime::Device, Calls)>> = Mutex::new(Vec::new());

type Calls = Arc<Mutex<Vec<trace::GemmCall>>>;

/// A batch of matmuls, computed by the device's library or by a generated kernel.
///
/// In a ragged dot, only the right operand or only the result has a matrix for each group. The other batches are 1.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GemmCall {
    /// `blas_lt` for the library, on every back end, or `generated` for a kernel that uses the tensor cores.
    pub kind: &'static str,
    /// `[batch, m, k]`, or `[batch, k, m]` if it is transposed.
    pub lhs: Shape,
    /// `[batch, k, n]`, or `[batch, n, k]` if it is transposed.
    pub rhs: Shape,
    /// `[batch, m, n]`.
    pub result: Shape,
    /// Whether the left operand is transposed.
    pub transpose_lhs: bool,
    /// Whether the right operand is transposed.
    pub transpose_rhs: bool,
}

impl Device {
    /// Calls `work`, and lists in order the matmuls of the executions that any thread starts meanwhile on this device.
    /// A matmul in a loop is listed each time it runs. One that has become a multiplication and a reduction, or is part
    /// of fused attention, is not listed.
    ///
    /// It waits for the device before and after `work`.
    pub fn api_trace<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Vec<GemmCall>)> {
        let trace = OpenTrace::start(self);
        let value = work();
        Ok((value, trace.finish()?))
    }
}

/// Keeps a device's logging on while it lives.
pub struct OpenTrace {
    device: runtime::Device,
    calls: Calls,
}

impl OpenTrace {
    /// Waits for the device, so that earlier executions are left out.
    pub fn start(device: &Device) -> Self {
        let trace = Self { device: device.inner.clone(), calls: Calls::default() };
        trace.collect();
        let mut open = OPEN.lock();
        open.push((trace.device.clone(), trace.calls.clone()));
        trace.device.api_trace().set_mode(LOG_GEMM);
        drop(open);
        trace
    }

    /// Waits for the device, and gives the calls.
    pub fn finish(self) -> Result<Vec<GemmCall>> {
        self.collect();
        self.calls.lock().iter().map(GemmCall::new).collect()
    }

    fn collect(&self) {
        // A failure belongs to the execution that caused it, and reaches the caller through that one's results.
        let _ = self.device.synchronize();
        let open = OPEN.lock();
        let calls = self.device.api_trace().extract();
        open.iter().filter(|(device, _)| *device == self.device).for_each(|(_, log)| log.lock().extend(&calls));
    }
}

impl Drop for OpenTrace {
    fn drop(&mut self) {
        let mut open = OPEN.lock();
        open.retain(|(_, calls)| !Arc::ptr_eq(calls, &self.calls));
        if !open.iter().any(|(device, _)| *device == self.device) {
            self.device.api_trace().set_mode(0);
        }
    }
}

impl GemmCall {
    fn new(&trace::GemmCall { kind, gemm, .. }: &trace::GemmCall) -> Result<Self> {
        let [lhs, rhs, result] = gemm.matrices().map(|ty| Shape::new(ty.element, &ty.dims));
        Ok(Self {
            kind: kind.name(),
            lhs: lhs?,
            rhs: rhs?,
            result: result?,
            transpose_lhs: gemm.transpose_lhs,
            transpose_rhs: gemm.transpose_rhs,
        })
    }
}
