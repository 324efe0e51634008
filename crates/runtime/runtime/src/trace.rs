//! Logs the matmuls that a device computes, for the API trace.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ferrox_ir::Gemm;
use ferrox_program::{Thunk, ThunkKind};
use parking_lot::Mutex;

/// The bit of the logging mode that has GEMMs recorded.
pub const LOG_GEMM: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GemmKind {
    Plain = 0,
    StridedBatched = 1,
    Batched = 2,
    /// Every GEMM thunk has this kind, on any back end, so that traces can be compared.
    BlasLt = 3,
    /// A matmul on the tensor cores, in a kernel that Ferrox has generated.
    Generated = 4,
}

impl GemmKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::StridedBatched => "strided_batched",
            Self::Batched => "batched",
            Self::BlasLt => "blas_lt",
            Self::Generated => "generated",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GemmCall {
    pub kind: GemmKind,
    pub flags: u32,
    pub lhs_bytes: usize,
    pub rhs_bytes: usize,
    /// The shapes and types.
    pub gemm: Gemm,
}

impl From<&Gemm> for GemmCall {
    fn from(gemm: &Gemm) -> Self {
        let [lhs_bytes, rhs_bytes, _] = gemm.bytes();
        Self { kind: GemmKind::BlasLt, flags: 0, lhs_bytes, rhs_bytes, gemm: *gemm }
    }
}

#[derive(Default)]
pub struct ApiTrace {
    mode: AtomicU64,
    calls: Mutex<Vec<GemmCall>>,
}

impl ApiTrace {
    /// Sets the mask of what is recorded. An execution keeps the mode under which it was submitted.
    pub fn set_mode(&self, mode: u64) {
        self.mode.store(mode, Relaxed);
    }

    pub fn mode(&self) -> u64 {
        self.mode.load(Relaxed)
    }

    /// Appends `call` if the mode asks for it.
    pub fn record(&self, call: GemmCall) {
        if self.records_gemms() {
            self.calls.lock().push(call);
        }
    }

    /// Takes the calls out of the log, in order.
    pub fn extract(&self) -> Vec<GemmCall> {
        std::mem::take(&mut self.calls.lock())
    }

    pub(crate) fn records_gemms(&self) -> bool {
        self.mode() & LOG_GEMM != 0
    }

    /// Appends the GEMMs of a thunk, without its children's.
    pub(crate) fn record_thunk(&self, thunk: &Thunk) {
        self.calls.lock().extend(own_calls(thunk));
    }

    /// Appends the GEMMs of thunks that were replayed, and have none behind a branch.
    pub(crate) fn record_replay(&self, thunks: &[Thunk]) {
        let calls = calls_of(thunks);
        self.calls.lock().extend(calls);
    }
}

fn own_calls(thunk: &Thunk) -> impl Iterator<Item = GemmCall> {
    let kind = if matches!(thunk.kind, ThunkKind::Kernel(_)) { GemmKind::Generated } else { GemmKind::BlasLt };
    thunk.gemms().iter().map(move |gemm| GemmCall { kind, ..gemm.into() })
}

fn calls_of(thunks: &[Thunk]) -> Vec<GemmCall> {
    let calls = |thunk: &Thunk| match &thunk.kind {
        ThunkKind::Sequential(body) => calls_of(&body.thunks),
        ThunkKind::Repeat { count, body } => calls_of(&body.thunks).repeat(*count as usize),
        _ => own_calls(thunk).collect(),
    };
    thunks.iter().flat_map(calls).collect()
}
