//! Streams and events.

use std::time::Duration;

use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUevent_st, CUresult, CUstream, CUstream_flags, CUstream_st};
use ferrox_runtime::{Error, Result};

use super::{Handle, check, cuda, log_failure};
use crate::shutdown;

/// A stream that does not wait for the default one.
pub struct Stream(Handle<CUstream_st>);

pub struct Event(Handle<CUevent_st>);

impl Stream {
    pub fn new() -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes one handle.
        Handle::from_call(|handle| unsafe { cuda!(cuStreamCreate(handle, flags)) }).map(Self)
    }

    pub fn raw(&self) -> CUstream {
        self.0.0
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cuda!(cuEventRecord(event.0.0, self.raw())) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { cuda!(cuStreamSynchronize(self.raw())) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and the driver lets its work finish.
        log_failure(unsafe { cuda!(cuStreamDestroy_v2(self.raw())) });
    }
}

impl Event {
    pub fn new() -> Result<Self> {
        Self::with_flags(CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub fn with_timing() -> Result<Self> {
        Self::with_flags(CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(flags: CUevent_flags) -> Result<Self> {
        // SAFETY: the driver writes one handle.
        Handle::from_call(|handle| unsafe { cuda!(cuEventCreate(handle, flags as u32)) }).map(Self)
    }

    pub fn poll(&self) -> Option<Result<()>> {
        // SAFETY: the handle is live.
        let query = || match unsafe { sys::cuEventQuery(self.0.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(None),
            status => check(status, "cuEventQuery").map(Some),
        };
        shutdown::guarded(query).transpose()
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { cuda!(cuEventSynchronize(self.0.0)) }
    }

    /// Both events must have timing, and be done.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        // `cudarc` binds only the second version of this function, which drivers before 12.8 lack.
        type Elapsed = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
        let mut milliseconds = 0.0;
        // SAFETY: that is the function's type, both handles are live, and it writes one float.
        let status = unsafe {
            let elapsed = sys::culib().get::<Elapsed>(b"cuEventElapsedTime");
            elapsed.map_err(|error| Error::unavailable(error.to_string()))?(&mut milliseconds, start.0.0, self.0.0)
        };
        check(status, "cuEventElapsedTime")?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and the driver defers this while the event is pending.
        log_failure(unsafe { cuda!(cuEventDestroy_v2(self.0.0)) });
    }
}
