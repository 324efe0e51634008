//! A card's timeline.
//!
//! A one-thread kernel, a *stamp*, appends a label and the card's time to a log in its memory. In a graph, one stamp
//! lies between each thunk and the next. The host reads the log only when tracing ends, so it never waits for an
//! execution. It relates the card's timer to its own clock at both ends, which also corrects for their drift.

use std::cell::Cell;

use ferrox_program::Thunk;
use ferrox_runtime::Result;
use ferrox_runtime::timeline::{HostClock, MOST_READINGS, Span, Spans, SubjectId, Tag, Tracer};
use rustc_hash::FxHashMap;

use crate::clock::{Brackets, CALIBRATIONS, load_clock_kernels, mean_overhead};
use crate::driver::code::{Grid, Image};
use crate::driver::graph::{Chain, Graph};
use crate::driver::stream::Stream;
use crate::gpu::Gpu;
use crate::memory::Block;

/// The clocks are compared this many times, and the quickest comparison counts. The first pays for loading the kernel.
const COMPARISONS: usize = 8;

thread_local! {
    /// The span that this thread is issuing, unless another stream has taken it over.
    static ISSUING: Cell<Option<Tag>> = const { Cell::new(None) };
}

/// What a stamp marks. It is the low two bits of the label.
#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Start,
    /// The end of the span with the same tag.
    End,
    /// In a graph, the start of a run of thunks.
    Run,
    /// In a graph, the end of a thunk that started at the last `Run` or `Step`.
    Step,
}

/// A card's log is made when it is first traced and then kept, because graphs hold its address.
pub struct Log {
    gpu: &'static Gpu,
    stamp: Grid,
    memory: Block,
    room: usize,
    _image: Image,
}

/// Adds a program's stamps to its graphs.
pub struct GraphStamps {
    pub log: &'static Log,
    pub program: SubjectId,
}

pub struct GpuTracer {
    log: &'static Log,
    /// For stamps that measure the clocks themselves.
    trials: Log,
    clock: HostClock,
    first_reading: Reading,
    /// The nanoseconds between two stamps with nothing between them.
    overhead: f64,
}

/// One moment by both clocks, in nanoseconds.
#[derive(Clone, Copy, Default)]
struct Reading {
    card: u64,
    host: u64,
}

/// The context must be active for all its methods.
impl Log {
    pub fn of(gpu: &'static Gpu) -> Result<&'static Self> {
        gpu.log.get_or_try_init(|| Self::new(gpu, MOST_READINGS))
    }

    fn new(gpu: &'static Gpu, room: usize) -> Result<Self> {
        let image = load_clock_kernels()?;
        let (stamp, memory) = (Grid::new(image.function("stamp")?, 1, 1), Block::new(gpu, 8 + 16 * room)?);
        let log = Self { gpu, stamp, memory, room, _image: image };
        log.clear().map(|()| log)
    }

    fn clear(&self) -> Result<()> {
        self.gpu.transfers.upload(&self.gpu.stream, &[0; 8], self.memory.address())
    }

    fn arguments(&self, label: u64) -> [u64; 3] {
        [self.memory.address(), self.room as u64, label]
    }

    fn stamp(&self, stream: &Stream, label: u64) -> Result<()> {
        self.stamp.launch(stream, &self.arguments(label))
    }

    fn add_stamp(&self, chain: &mut Chain, label: u64) -> Result<()> {
        chain.kernel(&self.stamp, &self.arguments(label)).map(drop)
    }

    /// Waits for the compute stream. Gives the label and the time of each stamp, and whether any found no room.
    fn read(&self) -> Result<(Vec<[u64; 2]>, bool)> {
        let words =
            |offset, count| self.gpu.transfers.download_words(&self.gpu.stream, self.memory.address() + offset, count);
        let count = words(0, 1)?[0] as usize;
        Ok((words(8, 2 * count.min(self.room))?.as_chunks().0.to_vec(), count > self.room))
    }

    fn overhead(&self) -> Result<f64> {
        let mut graph = Graph::new()?;
        let mut chain = graph.chain();
        (0..=CALIBRATIONS).try_for_each(|_| self.add_stamp(&mut chain, 0))?;
        let mut graph = graph.instantiate()?;
        self.clear()?;
        graph.launch(&self.gpu.stream)?;
        Ok(mean_overhead(self.read()?.0.windows(2).map(|pair| pair[1][1].saturating_sub(pair[0][1])).collect()))
    }

    /// A stamp on an idle stream is taken to be halfway between its launch and the end of the wait for it.
    fn compare_clocks(&self, clock: &HostClock) -> Result<Reading> {
        self.clear()?;
        let round_trip = |_| {
            self.gpu.stream.synchronize()?;
            let before = clock.now();
            self.stamp(&self.gpu.stream, 0)?;
            self.gpu.stream.synchronize().map(|()| before..clock.now())
        };
        let trips = (0..COMPARISONS).map(round_trip).collect::<Result<Vec<_>>>()?;
        let quickest = self.read()?.0.into_iter().zip(trips).min_by_key(|(_, trip)| trip.end - trip.start);
        Ok(quickest.map(|([_, card], trip)| Reading { card, host: trip.start.midpoint(trip.end) }).unwrap_or_default())
    }
}

impl Brackets for GraphStamps {
    fn around(
        &self,
        chain: &mut Chain,
        thunk: &Thunk,
        follows_another: bool,
        add: &mut dyn FnMut(&mut Chain) -> Result<()>,
    ) -> Result<()> {
        let tag = self.program.tag(thunk);
        if !follows_another {
            self.log.add_stamp(chain, label(tag, Mark::Run))?;
        }
        add(chain)?;
        self.log.add_stamp(chain, label(tag, Mark::Step))
    }
}

impl GpuTracer {
    pub fn start(gpu: &'static Gpu) -> Result<Self> {
        let _active = gpu.context.activate()?;
        let (log, trials, clock) = (Log::of(gpu)?, Log::new(gpu, CALIBRATIONS + 1)?, HostClock::start());
        let (overhead, first_reading) = (trials.overhead()?, trials.compare_clocks(&clock)?);
        log.clear().map(|()| Self { log, trials, clock, first_reading, overhead })
    }
}

impl Tracer for GpuTracer {
    fn span(&self, tag: Tag, issue: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let gpu = self.log.gpu;
        // Each stamp activates by itself, because `issue` may call foreign code.
        let stamp = |mark| gpu.context.activate().and_then(|_active| self.log.stamp(&gpu.stream, label(tag, mark)));
        stamp(Mark::Start)?;
        let outer = ISSUING.replace(tag.thunk.map(|_| tag));
        let issued = issue();
        let was_taken_over = ISSUING.replace(outer).is_none() && tag.thunk.is_some();
        issued.and_then(|()| if was_taken_over { Ok(()) } else { stamp(Mark::End) })
    }

    fn finish(&self) -> Result<Spans> {
        let _active = self.log.gpu.context.activate()?;
        let (stamps, is_truncated) = self.log.read()?;
        let readings = [self.first_reading, self.trials.compare_clocks(&self.clock)?];
        Ok(Spans { kept: spans(&stamps, readings, self.overhead), is_truncated })
    }
}

/// Calls `issue`, which issues the current thunk's work to another stream. If the card is being traced, the thunk is
/// timed there. The context must be active.
pub fn timed_in(gpu: &Gpu, stream: &Stream, issue: impl FnOnce() -> Result<()>) -> Result<()> {
    let Some((log, tag)) = gpu.log.get().zip(ISSUING.take()) else { return issue() };
    log.stamp(stream, label(tag, Mark::Start))?;
    issue()?;
    log.stamp(stream, label(tag, Mark::End))
}

/// The subject is the high half. Below it is the thunk's id plus one, or zero.
fn label(Tag { subject, thunk }: Tag, mark: Mark) -> u64 {
    u64::from(subject.0) << 32 | u64::from(thunk.map_or(0, |id| id + 1) << 2) | mark as u64
}

fn unlabel(label: u64) -> (Tag, Mark) {
    let tag = Tag { subject: SubjectId((label >> 32) as u32), thunk: (label as u32 >> 2).checked_sub(1) };
    (tag, [Mark::Start, Mark::End, Mark::Run, Mark::Step][label as usize % 4])
}

fn spans(stamps: &[[u64; 2]], [first, last]: [Reading; 2], overhead: f64) -> Vec<Span> {
    let rate = match last.card.saturating_sub(first.card) {
        0 => 1.0,
        elapsed => last.host.saturating_sub(first.host) as f64 / elapsed as f64,
    };
    let on_host = |card: u64| first.host + (card.saturating_sub(first.card) as f64 * rate).round() as u64;
    let (mut starts, mut last_in_graph) = (FxHashMap::default(), None);
    let span = |&[label, time]: &[u64; 2]| {
        let ((tag, mark), end) = (unlabel(label), on_host(time));
        let start = match mark {
            Mark::Start => starts.insert(tag, end).and(None),
            Mark::End => starts.remove(&tag),
            Mark::Run => last_in_graph.replace(end).and(None),
            Mark::Step => last_in_graph.replace(end),
        }?;
        Some(Span { tag, start: end.min(start + overhead as u64), end })
    };
    stamps.iter().filter_map(span).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stamps_pair_up_across_streams_and_take_the_hosts_time() {
        let tag = |thunk| Tag { subject: SubjectId(7), thunk };
        let stamps = [
            (None, Mark::Start, 0),
            (Some(0), Mark::Start, 10),
            (Some(1), Mark::Run, 20),
            // The transfer starts in its own stream, and ends between two kernels of the graph.
            (Some(0), Mark::Start, 30),
            (Some(1), Mark::Step, 50),
            (Some(0), Mark::End, 60),
            (Some(2), Mark::Step, 90),
            (Some(3), Mark::Step, 91),
            (None, Mark::End, 100),
        ];
        let stamps = stamps.map(|(thunk, mark, time)| [label(tag(thunk), mark), 1000 + time]);
        let readings = [Reading { card: 1000, host: 5000 }, Reading { card: 1100, host: 5200 }];
        let expected =
            [(Some(1), 44, 100), (Some(0), 64, 120), (Some(2), 104, 180), (Some(3), 182, 182), (None, 4, 200)];
        let span = |(thunk, start, end): (_, u64, u64)| Span { tag: tag(thunk), start: 5000 + start, end: 5000 + end };
        assert_eq!(spans(&stamps, readings, 4.0), expected.map(span));
    }
}
