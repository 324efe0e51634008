//! Transfers between the host and the card, in chunks that pass through pinned memory.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrox_runtime::Result;
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::driver::context::Context;
use crate::driver::memory::Pinned;
use crate::driver::stream::Stream;

/// A transfer up to this size can wait in a busy stream, since it holds little pinned memory meanwhile.
const SMALL_BYTES: usize = 64 << 10;
const MOST_SMALL_IN_FLIGHT: usize = 64;
/// The least share of a thread in a copy on the host. One core alone is several times slower than the bus.
const PIECE_BYTES: usize = 512 << 10;
/// A huge page. The system clears a new page when it is first written, and threads that share one wait for each other.
const CHUNK_BYTES: usize = 2 << 20;
/// About so many threads share a transfer, each with one chunk in flight.
const MOST_THREADS: usize = 16;

pub struct Transfers {
    context: Arc<Context>,
    small: Stages,
    /// These are never lent to a stream that is waiting for a kernel, so each is soon free again.
    chunks: Stages,
}

/// Pinned buffers of one size, made as they are needed and used in turn.
struct Stages {
    bytes: usize,
    /// How many copies may be in flight before the next waits.
    depth: usize,
    spare: Mutex<VecDeque<Pinned>>,
}

/// The context must be active for all its methods.
impl Transfers {
    pub fn new(context: Arc<Context>) -> Self {
        let stages = |bytes, depth| Stages { bytes, depth, spare: Mutex::default() };
        Self { context, small: stages(SMALL_BYTES, MOST_SMALL_IN_FLIGHT), chunks: stages(CHUNK_BYTES, MOST_THREADS) }
    }

    pub fn warm(&self) -> Result<()> {
        [&self.small, &self.chunks].into_iter().try_for_each(|stages| stages.with_one(|_| Ok(())))
    }

    /// Whether [`Self::upload`] would return at once, however busy the stream.
    pub fn can_enqueue(&self, bytes: usize) -> bool {
        bytes <= SMALL_BYTES && self.small.has_one_free()
    }

    /// Copies behind the work that `stream` has. It returns when `source` is no longer needed.
    pub fn upload(&self, stream: &Stream, source: &[u8], destination: u64) -> Result<()> {
        if source.len() <= SMALL_BYTES {
            return self.small.upload(stream, source, destination);
        }
        stream.synchronize()?;
        self.upload_in_chunks(stream, source, destination)
    }

    /// Copies behind the work that `stream` has.
    pub fn download(&self, stream: &Stream, source: u64, destination: &mut [u8]) -> Result<()> {
        if destination.len() <= SMALL_BYTES {
            return self.small.download(stream, source, destination);
        }
        stream.synchronize()?;
        self.download_in_chunks(stream, source, destination)
    }

    pub fn download_words(&self, stream: &Stream, source: u64, count: usize) -> Result<Vec<u64>> {
        let mut bytes = vec![0; count * size_of::<u64>()];
        self.download(stream, source, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect())
    }

    /// For a stream that has nothing but copies.
    pub fn upload_in_chunks(&self, stream: &Stream, source: &[u8], destination: u64) -> Result<()> {
        let chunks = source.chunks(chunk_bytes(source.len()));
        self.share_out(chunks, destination, |chunk, address| self.chunks.upload(stream, chunk, address))
    }

    /// For a stream that has nothing but copies.
    pub fn download_in_chunks(&self, stream: &Stream, source: u64, destination: &mut [u8]) -> Result<()> {
        let chunks = destination.chunks_mut(chunk_bytes(destination.len()));
        self.share_out(chunks, source, |chunk, address| self.chunks.download(stream, address, chunk))
    }

    /// Calls `copy` with each chunk, and its address in an array at `start` on the card.
    fn share_out<Chunk: AsRef<[u8]> + Send>(
        &self,
        mut chunks: impl ExactSizeIterator<Item = Chunk>,
        start: u64,
        copy: impl Fn(Chunk, u64) -> Result<()> + Sync,
    ) -> Result<()> {
        if chunks.len() <= 1 {
            return chunks.try_for_each(|chunk| copy(chunk, start));
        }
        let chunks: Vec<_> = chunks.collect();
        let (stride, share) = (chunks[0].as_ref().len(), chunks.len().div_ceil(MOST_THREADS));
        chunks.into_par_iter().enumerate().with_min_len(share).try_for_each(|(index, chunk)| {
            let _active = self.context.activate()?;
            copy(chunk, start + (index * stride) as u64)
        })
    }
}

fn chunk_bytes(total: usize) -> usize {
    (total / MOST_THREADS).next_power_of_two().clamp(PIECE_BYTES, CHUNK_BYTES)
}

impl Stages {
    fn upload(&self, stream: &Stream, source: &[u8], destination: u64) -> Result<()> {
        self.with_one(|stage| {
            stage.contents()?[..source.len()].copy_from_slice(source);
            stage.start_upload(stream, destination, source.len())
        })
    }

    fn download(&self, stream: &Stream, source: u64, destination: &mut [u8]) -> Result<()> {
        self.with_one(|stage| {
            // Its last copy may have been in another stream.
            stage.contents()?;
            stage.start_download(stream, source, destination.len())?;
            destination.copy_from_slice(&stage.contents()?[..destination.len()]);
            Ok(())
        })
    }

    fn has_one_free(&self) -> bool {
        let spare = self.spare.lock();
        spare.len() < self.depth || spare[0].is_idle()
    }

    fn with_one(&self, work: impl FnOnce(&mut Pinned) -> Result<()>) -> Result<()> {
        let mut spare = self.spare.lock();
        let is_full = spare.len() >= self.depth;
        let oldest = spare.pop_front_if(|oldest| is_full || oldest.is_idle());
        drop(spare);
        let mut stage = oldest.map_or_else(|| Pinned::new(self.bytes), Ok)?;
        let outcome = work(&mut stage);
        self.spare.lock().push_back(stage);
        outcome
    }
}

pub fn copy_on_host(source: &[u8], destination: &mut [u8]) {
    if source.len() <= 2 * PIECE_BYTES {
        return destination.copy_from_slice(source);
    }
    let bytes = chunk_bytes(source.len());
    let pieces = destination.par_chunks_mut(bytes).zip(source.par_chunks(bytes));
    pieces.for_each(|(destination, source)| destination.copy_from_slice(source));
}
