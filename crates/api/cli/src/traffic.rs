//! What a partitioned program's collectives move, and how long a device is predicted to wait for them.
//!
//! The thunks are replayed on paper, with one clock for the compute stream and one for the stream of collectives. The
//! links are those of machines with eight H100s. Their figures are NVIDIA's, and Ferrox has not measured them.

use std::collections::VecDeque;

use ferrox::unstable::Joins;
use ferrox_ir::{Callee, Collective, Exchange};
use ferrox_program::{Program, Thunk, ThunkKind};
use itertools::Itertools;

const CARDS_IN_MACHINE: usize = 8;
/// The bytes that a card receives in a second: over NVLink, and through its own network adapter of 400 Gbit/s.
const NVLINK_BANDWIDTH: f64 = 450e9;
const NETWORK_BANDWIDTH: f64 = 50e9;
/// The share of a link's rate that NCCL is taken to reach, and that of the tensor cores' for a thunk with no
/// prediction.
const EFFICIENCY: f64 = 0.8;
/// What the shortest collective is taken to last, within a machine and between machines.
const LATENCIES: [f64; 2] = [10e-6, 30e-6];

/// The times of a sequence of thunks, in seconds.
#[derive(Clone, Copy, Default)]
struct Times {
    computing: f64,
    waiting: f64,
}

struct Replay<'a> {
    program: &'a Program,
    lines: Vec<String>,
    bytes: f64,
    /// The time of all collectives, whether or not kernels hide it.
    seconds: f64,
}

pub fn describe(program: &Program) -> String {
    let mut replay = Replay { program, lines: Vec::new(), bytes: 0.0, seconds: 0.0 };
    let Times { computing, waiting } = replay.sequence(&program.root.thunks, 1.0);
    let listed = format!("each device receives {:.0} bytes\n{}", replay.bytes, replay.lines.concat());
    if !program.target.has_streams() {
        return listed;
    }
    let [computing, exchanging, waiting] = [computing, replay.seconds, waiting].map(|seconds| seconds * 1e3);
    format!(
        "{listed}predicted: {computing:.3} ms of kernels, and {exchanging:.3} ms of collectives, \
         of which {waiting:.3} ms are not overlapped\n"
    )
}

impl Replay<'_> {
    /// For one of the `runs` of a sequence. Each branch and each `while` is taken to run once.
    fn sequence(&mut self, thunks: &[Thunk], runs: f64) -> Times {
        let (mut joins, mut times, mut ends) = (Joins::default(), Times::default(), VecDeque::<f64>::new());
        joins.add(&self.program.kernels, thunks);
        for thunk in thunks {
            times.join(&mut ends, joins.before(thunk).unwrap_or(usize::MAX));
            match &thunk.kind {
                ThunkKind::Call { callee: Callee::Collective(collective), .. } => {
                    let start = ends.back().map_or(times.now(), |&end| end.max(times.now()));
                    ends.push_back(start + self.collective(thunk, collective, runs));
                }
                ThunkKind::Call { callee, .. } if callee.is_asynchronous() => {
                    ends.push_back(ends.back().copied().unwrap_or(0.0))
                }
                _ if thunk.children().is_empty() => times.computing += self.seconds_of(thunk),
                kind => {
                    let count = if let ThunkKind::Repeat { count, .. } = kind { *count as f64 } else { 1.0 };
                    for child in thunk.children() {
                        let Times { computing, waiting } = self.sequence(&child.thunks, runs * count);
                        times.computing += count * computing;
                        times.waiting += count * waiting;
                    }
                }
            }
        }
        times.join(&mut ends, 0);
        times
    }

    /// Lists the collective, and gives its time.
    fn collective(&mut self, thunk: &Thunk, collective: &Collective, runs: f64) -> f64 {
        let (bytes, size) = (received_bytes(collective), collective.group_size());
        let machines = collective.groups[0].iter().map(|device| device / CARDS_IN_MACHINE).unique().count();
        // A ring crosses between two machines through the adapters of all its cards there. Other exchanges use each
        // card's own.
        let is_ring = !matches!(collective.exchange, Exchange::AllToAll | Exchange::Fetch(_));
        let network = NETWORK_BANDWIDTH * if is_ring { (size / machines) as f64 } else { 1.0 };
        let bandwidth = if machines > 1 { network.min(NVLINK_BANDWIDTH) } else { NVLINK_BANDWIDTH };
        let seconds = LATENCIES[usize::from(machines > 1)] + bytes / (EFFICIENCY * bandwidth);
        (self.bytes, self.seconds) = (self.bytes + runs * bytes, self.seconds + runs * seconds);
        let (name, times) =
            (collective.exchange.name(), if runs == 1.0 { String::new() } else { format!(", {runs} times") });
        self.lines.push(format!("  thunk {:03}: {name} among {size}, {bytes:.0} bytes{times}\n", thunk.info.id));
        seconds
    }

    fn seconds_of(&self, thunk: &Thunk) -> f64 {
        let target = &self.program.target;
        thunk.info.predicted_seconds.unwrap_or_else(|| {
            let multiplying = thunk.gemms().iter().filter_map(|gemm| {
                Some(gemm.multiply_adds() / (EFFICIENCY * target.tensor_core_rate(gemm.operands[0].bytes())?))
            });
            let streaming =
                thunk.slices().iter().map(|slice| slice.bytes as f64).sum::<f64>() / target.streaming_bandwidth();
            target.launch_seconds + streaming.max(multiplying.sum())
        })
    }
}

impl Times {
    fn now(self) -> f64 {
        self.computing + self.waiting
    }

    /// Waits for the calls that have these `ends`, but for the `left` latest.
    fn join(&mut self, ends: &mut VecDeque<f64>, left: usize) {
        let end = ends.drain(..ends.len().saturating_sub(left)).fold(0.0, f64::max);
        self.waiting += (end - self.now()).max(0.0);
    }
}

/// What one device receives, if reductions and gathers go round a ring.
fn received_bytes(collective: &Collective) -> f64 {
    let piece: f64 = collective.pieces.iter().map(|(element, count)| (element.bytes() * count) as f64).sum();
    let size = collective.group_size() as f64;
    match collective.exchange {
        Exchange::AllReduce(_) => 2.0 * piece * (size - 1.0) / size,
        Exchange::Fetch(_) => piece,
        Exchange::ReduceScatter(_) | Exchange::AllGather | Exchange::AllToAll => piece * (size - 1.0),
    }
}
