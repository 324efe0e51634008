//! Writes entries on a background thread, which the process waits for as it exits.

#![expect(unsafe_code, reason = "calls the C library")]

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use crate::Store;

/// A disk that is further behind loses entries.
const MOST_WAITING: usize = 4096;
/// How long a slow disk may hold up the exit.
const PATIENCE: Duration = Duration::from_secs(3);
/// Encoding a program recurses into its loops. Only the pages that are touched cost memory.
const STACK_BYTES: usize = 256 << 20;

static WRITER: OnceLock<Writer> = OnceLock::new();
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

struct Writer {
    jobs: SyncSender<Job>,
    /// A forked child inherits the count of jobs, but not the thread.
    process: u32,
}

type Writing = dyn FnOnce(&Store) -> io::Result<()> + Send;

/// It counts as unfinished until it is dropped.
struct Job(Option<Box<Writing>>);

impl Drop for Job {
    fn drop(&mut self) {
        UNFINISHED.fetch_sub(1, SeqCst);
    }
}

/// Runs `write` in the background, if there is a store. After one failure, as on a full disk, nothing more is written.
pub fn write_later(write: impl FnOnce(&Store) -> io::Result<()> + Send + 'static) {
    let Some(store) = crate::current() else { return };
    let writer = WRITER.get_or_init(|| Writer::start(store));
    UNFINISHED.fetch_add(1, SeqCst);
    let _ = writer.jobs.try_send(Job(Some(Box::new(write))));
}

impl Writer {
    fn start(store: &'static Store) -> Self {
        let (jobs, queue) = sync_channel(MOST_WAITING);
        // Without a thread there is no receiver, and each job is dropped as it is sent.
        let _ = thread::Builder::new().name("ferrox-cache".into()).stack_size(STACK_BYTES).spawn(|| work(store, queue));
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(wait_for_jobs) };
        Self { jobs, process: process::id() }
    }
}

fn work(store: &Store, queue: Receiver<Job>) {
    for mut job in queue {
        if let Some(Err(error)) = job.0.take().map(|write| write(store)) {
            return tracing::warn!(%error, folder = %store.folder().display(), "the cache cannot be written");
        }
    }
}

extern "C" fn wait_for_jobs() {
    let (start, has_thread) = (Instant::now(), WRITER.get().is_some_and(|writer| writer.process == process::id()));
    while has_thread && UNFINISHED.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(1));
    }
}
