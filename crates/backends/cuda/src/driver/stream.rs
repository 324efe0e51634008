//! Streams and events.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUevent_st, CUresult, CUstream, CUstream_flags, CUstream_st};
use ferrox_runtime::Result;

use super::context::waits_block;
use super::{Handle, check, cuda, log_failure, status};
use crate::shutdown;

/// A stream that does not wait for the default one.
pub struct Stream(Handle<CUstream_st>);

pub struct Event(Handle<CUevent_st>);

/// A number in the host's memory that a stream sets. It is never freed.
pub struct Counter(&'static AtomicU64);

impl Stream {
    pub fn new() -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes one handle.
        Handle::from_call(|handle| unsafe { cuda!(cuStreamCreate(handle, flags)) }).map(Self)
    }

    /// One whose kernels get a multiprocessor before those of other streams do.
    pub fn urgent() -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes one handle, and clamps the priority to its range.
        Handle::from_call(|handle| unsafe { cuda!(cuStreamCreateWithPriority(handle, flags, i32::MIN)) }).map(Self)
    }

    pub fn raw(&self) -> CUstream {
        self.0.0
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cuda!(cuEventRecord(event.0.0, self.raw())) }
    }

    /// Has later work wait for what `event` now marks.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cuda!(cuStreamWaitEvent(self.raw(), event.0.0, 0)) }
    }

    pub fn set(&self, counter: &Counter, value: u64) -> Result<()> {
        // SAFETY: the handle is live, and the card sees pinned memory at its address on the host.
        unsafe { cuda!(cuStreamWriteValue64_v2(self.raw(), counter.0.as_ptr() as u64, value, 0)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        let query = || if_finished(unsafe { status!(cuStreamQuery(self.raw())) }?, "cuStreamQuery");
        Ok(shutdown::guarded(query)?.is_some())
    }

    /// Waits for the work so far, and not for what other threads add meanwhile.
    pub fn catch_up(&self) -> Result<()> {
        let end = Event::new()?;
        self.record(&end).and_then(|()| end.wait())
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

impl Counter {
    pub fn new() -> Result<Self> {
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the driver writes one pointer.
        let memory = Handle::from_call(|pointer| unsafe { cuda!(cuMemHostAlloc(pointer, size_of::<u64>(), flags)) })?;
        // SAFETY: the memory is aligned, and is never freed or used otherwise.
        let counter = unsafe { AtomicU64::from_ptr(memory.0.cast()) };
        counter.store(0, Ordering::Release);
        Ok(Self(counter))
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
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
        // Whatever the context's flags say, a wait for an event spins unless the event says otherwise.
        let flags = flags as u32 | if waits_block() { CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 } else { 0 };
        // SAFETY: the driver writes one handle.
        Handle::from_call(|handle| unsafe { cuda!(cuEventCreate(handle, flags)) }).map(Self)
    }

    pub fn poll(&self) -> Option<Result<()>> {
        // SAFETY: the handle is live.
        shutdown::guarded(|| if_finished(unsafe { status!(cuEventQuery(self.0.0)) }?, "cuEventQuery")).transpose()
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { cuda!(cuEventSynchronize(self.0.0)) }
    }

    /// Both events must have timing, and be done.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // `cudarc` declares only the second version of this function, which drivers before 12.8 lack.
        // SAFETY: the two versions have one type, both handles are live, and it writes one float.
        shutdown::guarded(|| unsafe {
            let status = status!(cuEventElapsedTime as cuEventElapsedTime_v2(&mut milliseconds, start.0.0, self.0.0));
            check(status?, "cuEventElapsedTime")
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and the driver defers this while the event is pending.
        log_failure(unsafe { cuda!(cuEventDestroy_v2(self.0.0)) });
    }
}

/// `None` if the status of a query says that work is still under way.
fn if_finished(status: u32, function: &str) -> Result<Option<()>> {
    if status == CUresult::CUDA_ERROR_NOT_READY as u32 { Ok(None) } else { check(status, function).map(Some) }
}
