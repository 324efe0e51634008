//! Transfers between the host and the card, pipelined through pinned memory.

use std::collections::VecDeque;

use ferrox_runtime::Result;
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::driver::memory::Pinned;
use crate::driver::stream::Stream;

/// A thread's share of a copy on the host. One core alone is several times slower than the bus.
const PIECE_BYTES: usize = 512 << 10;

pub struct Transfers {
    small: Stages,
    large: Stages,
}

/// Pinned buffers of one size, made as they are needed and used in turn.
struct Stages {
    bytes: usize,
    /// How many copies may be in flight before the next waits.
    depth: usize,
    spare: Mutex<VecDeque<Pinned>>,
}

impl Default for Transfers {
    fn default() -> Self {
        let stages = |bytes, depth| Stages { bytes, depth, spare: Mutex::default() };
        Self { small: stages(64 << 10, 64), large: stages(4 << 20, 4) }
    }
}

impl Transfers {
    pub fn warm(&self) -> Result<()> {
        [&self.small, &self.large].into_iter().try_for_each(|stages| stages.take().map(|stage| stages.put(stage)))
    }

    pub fn upload(&self, stream: &Stream, source: &[u8], destination: u64) -> Result<()> {
        let stages = self.stages_for(source.len());
        for (chunk, address) in source.chunks(stages.bytes).zip((destination..).step_by(stages.bytes)) {
            let mut stage = stages.take()?;
            copy_on_host(chunk, &mut stage.contents()?[..chunk.len()]);
            stage.start_upload(stream, address, chunk.len())?;
            stages.put(stage);
        }
        Ok(())
    }

    pub fn download(&self, stream: &Stream, source: u64, destination: &mut [u8]) -> Result<()> {
        let stages = self.stages_for(destination.len());
        let finish = |(mut stage, chunk): (Pinned, &mut [u8])| {
            copy_on_host(&stage.contents()?[..chunk.len()], chunk);
            stages.put(stage);
            Ok(())
        };
        let mut in_flight = VecDeque::new();
        for (chunk, address) in destination.chunks_mut(stages.bytes).zip((source..).step_by(stages.bytes)) {
            if in_flight.len() == stages.depth {
                in_flight.pop_front().map_or(Ok(()), finish)?;
            }
            let mut stage = stages.take()?;
            stage.start_download(stream, address, chunk.len())?;
            in_flight.push_back((stage, chunk));
        }
        in_flight.into_iter().try_for_each(finish)
    }

    pub fn download_words(&self, stream: &Stream, source: u64, count: usize) -> Result<Vec<u64>> {
        let mut bytes = vec![0; count * size_of::<u64>()];
        self.download(stream, source, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect())
    }

    fn stages_for(&self, bytes: usize) -> &Stages {
        if bytes <= self.small.bytes { &self.small } else { &self.large }
    }
}

impl Stages {
    fn take(&self) -> Result<Pinned> {
        let mut spare = self.spare.lock();
        let is_full = spare.len() >= self.depth;
        let oldest = spare.pop_front_if(|oldest| is_full || oldest.is_idle());
        drop(spare);
        oldest.map_or_else(|| Pinned::new(self.bytes), Ok)
    }

    fn put(&self, stage: Pinned) {
        self.spare.lock().push_back(stage);
    }
}

pub fn copy_on_host(source: &[u8], destination: &mut [u8]) {
    if source.len() <= 2 * PIECE_BYTES {
        return destination.copy_from_slice(source);
    }
    let pieces = destination.par_chunks_mut(PIECE_BYTES).zip(source.par_chunks(PIECE_BYTES));
    pieces.for_each(|(destination, source)| destination.copy_from_slice(source));
}
