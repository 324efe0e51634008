//! Counts the bytes that are in use on a device, and enforces its memory limit.

use std::cmp::Reverse;
use std::fmt::Write as _;
use std::sync::Arc;

use bytesize::ByteSize;
use itertools::Itertools;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Holder;
use crate::{Error, ErrorKind, Result};

/// How many kinds of buffer a report lists.
const LISTED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryStats {
    pub bytes_in_use: usize,
    pub peak_bytes_in_use: usize,
    pub bytes_limit: usize,
}

pub struct Account {
    device: String,
    capacity: usize,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    limit: usize,
    live: usize,
    /// The part of `live` that the statistics leave out, since no program decides it.
    workspaces: usize,
    peak: usize,
    entries: FxHashMap<u64, (usize, Holder)>,
    next_entry: u64,
}

/// Bytes that count as live until this is dropped. Each allocation keeps its own.
pub struct Charge {
    account: Arc<Account>,
    entry: u64,
    bytes: usize,
}

impl Account {
    pub fn new(device: &str, capacity: usize) -> Arc<Self> {
        let ledger = Mutex::new(Ledger { limit: capacity, ..Ledger::default() });
        Arc::new(Self { device: device.into(), capacity, ledger })
    }

    /// The device's whole memory.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The most that the device may hold, whether live or idle.
    pub fn limit(&self) -> usize {
        self.ledger.lock().limit
    }

    pub fn set_limit(&self, bytes: usize) {
        self.ledger.lock().limit = bytes.min(self.capacity);
    }

    /// How much more may be live.
    pub fn room(&self) -> usize {
        self.ledger.lock().room()
    }

    pub fn stats(&self) -> MemoryStats {
        let Ledger { limit, live, workspaces, peak, .. } = *self.ledger.lock();
        MemoryStats { bytes_in_use: live - workspaces, peak_bytes_in_use: peak, bytes_limit: limit }
    }

    /// Calls `take` for the memory, unless that would pass the limit. A refused request leaves no mark.
    pub fn admit<T>(
        self: &Arc<Self>,
        bytes: usize,
        holder: Holder,
        take: impl FnOnce(Charge) -> Result<T>,
    ) -> Result<T> {
        let mut ledger = self.ledger.lock();
        if bytes > ledger.room() {
            let bound = if ledger.limit < self.capacity { "FERROX_MEMORY_LIMIT is" } else { "the device has" };
            return Err(Error::new(ErrorKind::OutOfMemory, format!("{bound} {}", exactly(ledger.limit))));
        }
        let entry = ledger.open(bytes, holder);
        let (in_use, peak) = (ledger.live - ledger.workspaces, ledger.peak);
        drop(ledger);
        let taken = take(Charge { account: self.clone(), entry, bytes })?;
        if in_use > peak {
            let mut ledger = self.ledger.lock();
            ledger.peak = ledger.peak.max(in_use);
        }
        Ok(taken)
    }

    /// Adds to a lack of memory what was asked for, and what stands in its way.
    #[cold]
    pub fn explain(&self, cause: Error, bytes: usize, holder: &Holder) -> Error {
        if cause.kind() != ErrorKind::OutOfMemory {
            return cause;
        }
        let ledger = self.ledger.lock();
        let (device, requested, live) = (&self.device, exactly(bytes), exactly(ledger.live));
        let mut report = format!("out of memory on {device}: {requested} were requested with {live} live; {cause}");
        let _ = write!(report, "\nThe request:\n  {}: {holder}", ByteSize(bytes as u64));
        // A leak shows as many buffers from one line.
        let held = ledger.entries.values().filter(|(bytes, _)| *bytes > 0);
        let kinds = held.counts_by(|(bytes, holder)| (holder.to_string(), *bytes));
        let largest = kinds.iter().k_smallest_by_key(LISTED, |&(kind, count)| (Reverse(kind.1 * count), kind));
        if !kinds.is_empty() {
            let _ = write!(report, "\nThe largest of the live buffers, {} in all:", kinds.values().sum::<usize>());
        }
        for ((holder, bytes), &count) in largest {
            let times = if count > 1 { format!("{count} x ") } else { String::new() };
            let _ = write!(report, "\n  {times}{}: {holder}", ByteSize(*bytes as u64));
        }
        Error::new(ErrorKind::OutOfMemory, report)
    }
}

impl Ledger {
    fn room(&self) -> usize {
        self.limit.saturating_sub(self.live)
    }

    fn open(&mut self, bytes: usize, holder: Holder) -> u64 {
        self.live += bytes;
        self.workspaces += if holder.is_for_a_library() { bytes } else { 0 };
        self.next_entry += 1;
        self.entries.insert(self.next_entry, (bytes, holder));
        self.next_entry
    }

    fn close(&mut self, entry: u64) {
        let Some((bytes, holder)) = self.entries.remove(&entry) else { return };
        self.live -= bytes;
        self.workspaces -= if holder.is_for_a_library() { bytes } else { 0 };
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn account(&self) -> &Account {
        &self.account
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.ledger.lock().close(self.entry);
    }
}

fn exactly(bytes: usize) -> String {
    format!("{bytes} bytes ({})", ByteSize(bytes as u64))
}
