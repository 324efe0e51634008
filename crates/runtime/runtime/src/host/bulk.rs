//! Handles large blocks of host memory: it asks for huge pages, and shares a large copy among threads, since one core
//! cannot saturate the memory's bandwidth.

#![expect(unsafe_code, reason = "copies raw memory")]

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::{slice, thread};

use parking_lot::Mutex;

/// A huge page, on x86-64 and on aarch64 with pages of 4 KiB.
const HUGE_PAGE: usize = 2 << 20;
/// A thread takes as long to start as a hundredth of this takes to copy.
const BYTES_PER_THREAD: usize = 16 << 20;
/// More would only wait for the memory.
const MOST_THREADS: usize = 8;

/// Asks for huge pages within a new block, which are first touched at a fraction of the cost.
pub(super) fn prefer_huge_pages(start: *mut u8, bytes: usize) {
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    #[cfg(target_os = "linux")]
    if whole > 0 {
        // SAFETY: this advice changes neither the contents of memory nor who may use it.
        unsafe { libc::madvise(start.wrapping_add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

/// The C library keeps freed blocks of up to 32 MiB, until it is told to give their pages back.
pub(super) fn trim_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The threads are its own, since a transfer must not wait for the kernels that occupy the pool.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub(super) unsafe fn copy(source: *const u8, destination: *mut u8, bytes: usize) {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    // SAFETY: the caller's promise.
    let (source, destination): (&[MaybeUninit<u8>], &mut [_]) =
        unsafe { (slice::from_raw_parts(source.cast(), bytes), slice::from_raw_parts_mut(destination.cast(), bytes)) };
    let wanted = (source.len() / BYTES_PER_THREAD).min(MOST_THREADS);
    if wanted < 2 {
        return destination.copy_from_slice(source);
    }
    // Long pieces let the C library write past the cache.
    let threads = wanted.min(*CORES);
    let piece = source.len().div_ceil(threads);
    let pieces = Mutex::new(destination.chunks_mut(piece).zip(source.chunks(piece)));
    let next = || pieces.lock().next();
    let work = || std::iter::from_fn(next).for_each(|(to, from)| to.copy_from_slice(from));
    thread::scope(|scope| {
        // The others do the share of a thread that cannot be started.
        (1..threads).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
}
