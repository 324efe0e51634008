//! Records the matmuls that a device hands to its GEMM library, so that a user can see which ran, and with what shapes.

use std::sync::Arc;

use ferrox_runtime as runtime;
use ferrox_runtime::trace::{self, LOG_GEMM};
use parking_lot::Mutex;

use crate::{Device, ElementType, Result, Shape};

/// A device has one log, so what is extracted from it is handed to each of its open traces.
static OPEN: Mutex<Vec<(runtime::Device, Calls)>> = Mutex::new(Vec::new());

type Calls = Arc<Mutex<Vec<trace::GemmCall>>>;

/// A batch of matmuls, made by one call to the device's library.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GemmCall {
    /// The library's interface: `blas_lt`, on every back end.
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
    /// Calls `work`, and lists in order the library matmuls of the executions that any thread starts meanwhile on
    /// this device. A matmul in a loop is listed each time it runs; one in a generated kernel is not a library call.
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
        let matrices = |element: ElementType, rows, columns, transposed| match transposed {
            false => Shape::new(element, &[gemm.batch, rows, columns]),
            true => Shape::new(element, &[gemm.batch, columns, rows]),
        };
        Ok(Self {
            kind: kind.name(),
            lhs: matrices(gemm.operands, gemm.m, gemm.k, gemm.transpose_lhs)?,
            rhs: matrices(gemm.operands, gemm.k, gemm.n, gemm.transpose_rhs)?,
            result: matrices(gemm.result, gemm.m, gemm.n, false)?,
            transpose_lhs: gemm.transpose_lhs,
            transpose_rhs: gemm.transpose_rhs,
        })
    }
}
