//! Timing thunks on the card itself.
//!
//! Two one-thread kernels, before and after each thunk, read the card's timer and keep the sums in its memory. They
//! are nodes of the graph like any other, so the host causes no gap, and a loop runs to its end without the host.
//! What the pair measures around nothing is taken off, which leaves the time that the thunk adds to a graph.

use ferrox_program::{Program, Thunk};
use ferrox_runtime::Result;
use ferrox_runtime::profile::{SPANS_PER_THUNK, Span, Timing, Timings, is_timed};
use rustc_hash::FxHashMap;

use crate::driver::code::{self, Grid, Image};
use crate::driver::graph::{Chain, Graph, Instance};
use crate::gpu::Gpu;
use crate::memory::Block;

/// The state and each tally, which `clock.ptx` describes, have a slot of this many u64.
const SLOT_WORDS: usize = 2 + 3 * SPANS_PER_THUNK;
const STATE_SLOT: usize = 0;
const EMPTY_SLOT: usize = 1;

/// How many intervals around nothing are measured. A tally must keep them all.
pub const CALIBRATIONS: usize = SPANS_PER_THUNK;

/// Puts the nodes that time a thunk around its own, in a graph.
pub trait Brackets {
    /// `add` adds the thunk's nodes. It `follows_another` if the chain ends with the brackets of a thunk.
    fn around(
        &self,
        chain: &mut Chain,
        thunk: &Thunk,
        follows_another: bool,
        add: &mut dyn FnMut(&mut Chain) -> Result<()>,
    ) -> Result<()>;
}

pub fn load_clock_kernels() -> Result<Image> {
    Image::load(&code::assemble(include_str!("ptx/clock.ptx"))?)
}

/// The kernels and the tallies for one program. Its methods expect an active context.
pub struct Clock {
    gpu: &'static Gpu,
    /// Intervals around nothing. Before the image, since it refers to its kernels.
    calibration: Option<Instance>,
    begin: Grid,
    end: Grid,
    /// By the thunk's id.
    slots: FxHashMap<usize, usize>,
    memory: Block,
    bytes: usize,
    _image: Image,
}

impl Clock {
    pub fn new(gpu: &'static Gpu, program: &Program) -> Result<Self> {
        let image = load_clock_kernels()?;
        let single = |name| image.function(name).map(|function| Grid::new(function, 1, 1));
        let (begin, end) = (single("begin_interval")?, single("end_interval")?);
        let (mut slots, mut count) = (FxHashMap::default(), EMPTY_SLOT + 1);
        program.root.for_all(&mut |thunk| {
            if is_timed(thunk) {
                slots.insert(thunk.info.id, count);
                count += 1;
            }
        });
        let bytes = count * SLOT_WORDS * size_of::<u64>();
        let memory = Block::new(gpu, bytes)?;
        let mut clock = Self { gpu, calibration: None, begin, end, slots, memory, bytes, _image: image };
        let mut graph = Graph::new()?;
        let mut chain = graph.chain();
        (0..CALIBRATIONS).try_for_each(|_| clock.bracket(&mut chain, EMPTY_SLOT, |_| Ok(())))?;
        clock.calibration = Some(graph.instantiate()?);
        Ok(clock)
    }

    pub fn reset(&self) -> Result<()> {
        self.gpu.transfers.upload(&self.gpu.stream, &vec![0; self.bytes], self.memory.address())
    }

    /// For a thunk that no graph holds. Any time for which the card waits for the host counts too.
    pub fn time_in_stream(&self, thunk: &Thunk, issue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.begin.launch(&self.gpu.stream, &[self.address(STATE_SLOT)])?;
        issue()?;
        self.end.launch(&self.gpu.stream, &self.end_arguments(self.slots[&thunk.info.id]))
    }

    /// Waits for the work, and gives what has been measured since the reset.
    pub fn read(&mut self) -> Result<Timings> {
        self.calibration.iter_mut().try_for_each(|graph| graph.launch(&self.gpu.stream))?;
        let words = self.gpu.transfers.download_words(&self.gpu.stream, self.memory.address(), self.bytes / 8)?;
        let tallies = words.as_chunks().0;
        let overhead = overhead(&tallies[EMPTY_SLOT]);
        let timings = self.slots.iter().map(|(&id, &slot)| (id, timing(&tallies[slot], overhead)));
        Ok(timings.filter(|(_, timing)| timing.calls > 0).collect())
    }

    fn bracket(&self, chain: &mut Chain, slot: usize, add: impl FnOnce(&mut Chain) -> Result<()>) -> Result<()> {
        chain.kernel(&self.begin, &[self.address(STATE_SLOT)])?;
        add(chain)?;
        chain.kernel(&self.end, &self.end_arguments(slot)).map(drop)
    }

    fn end_arguments(&self, slot: usize) -> [u64; 3] {
        [self.address(STATE_SLOT), self.address(slot), SPANS_PER_THUNK as u64]
    }

    fn address(&self, slot: usize) -> u64 {
        self.memory.address() + (slot * SLOT_WORDS * size_of::<u64>()) as u64
    }
}

impl Brackets for Clock {
    fn around(
        &self,
        chain: &mut Chain,
        thunk: &Thunk,
        _: bool,
        add: &mut dyn FnMut(&mut Chain) -> Result<()>,
    ) -> Result<()> {
        self.bracket(chain, self.slots[&thunk.info.id], add)
    }
}

fn overhead(empty: &[u64; SLOT_WORDS]) -> f64 {
    mean_overhead(empty[2..].as_chunks().0.iter().map(|&[_, _, length]| length).collect())
}

/// In nanoseconds, from the `lengths` of intervals around nothing. A mean, because before Hopper the timer ticks only
/// once a microsecond; the longest are left out, because they may hold an interruption.
pub fn mean_overhead(mut lengths: Vec<u64>) -> f64 {
    lengths.sort_unstable();
    lengths.truncate(CALIBRATIONS * 7 / 8);
    lengths.iter().sum::<u64>() as f64 / lengths.len().max(1) as f64
}

fn timing(tally: &[u64; SLOT_WORDS], overhead: f64) -> Timing {
    let seconds = |nanoseconds: u64, intervals: u64| (nanoseconds as f64 - overhead * intervals as f64).max(0.0) / 1e9;
    let span = |&[clock, steps, length]: &[u64; 3]| Span { start: seconds(clock, steps), seconds: seconds(length, 1) };
    let [calls, total, spans @ ..] = tally;
    let spans = spans.as_chunks().0.iter().take(*calls as usize).map(span).collect();
    Timing { calls: *calls, seconds: seconds(*total, *calls), spans }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_of_measuring_is_taken_off() {
        let mut empty = [1000; SLOT_WORDS];
        empty[4] = 90_000;
        let mut tally = [0; SLOT_WORDS];
        tally[..8].copy_from_slice(&[2, 7000, 0, 0, 3000, 9000, 2, 4000]);
        let Timing { calls, seconds, spans } = timing(&tally, overhead(&empty));
        assert_eq!((calls, seconds), (2, 5e-6));
        assert_eq!(
            spans.iter().map(|span| (span.start, span.seconds)).collect::<Vec<_>>(),
            [(0.0, 2e-6), (7e-6, 3e-6)]
        );
    }
}
