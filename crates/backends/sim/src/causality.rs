//! Finds data races among specialised warps, by which accesses happen before which, whatever order the warps ran in.
//!
//! Memory is accessed by **agents**, each of which counts its own time. A warp has three: its threads, its asynchronous
//! copies and its matmuls. A barrier object is the agent of the tensor copies that it counts, and its time is its phase.
//! Each warp has a [`VectorClock`], which says how far it knows each agent to have got. An arrival leaves the warp's
//! clock at a barrier object, and a wait picks up all that were left there.
//!
//! Warps and barrier objects are numbered through the whole cluster here.

use std::cell::{Cell, RefCell};

use ferrox_kernel_ir::{Kernel, WARP, WARPGROUP};

use crate::races::History;

/// For each agent, the latest time of which something is known. Times start at one.
#[derive(Clone)]
pub(crate) struct VectorClock {
    /// Its accesses are over, so that the memory may be overwritten.
    finished: Vec<u32>,
    /// What it wrote may be loaded.
    visible: Vec<u32>,
    /// A `FenceTiles` has followed what it wrote.
    fenced: Vec<u32>,
}

/// The agents of a warp.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    Threads,
    Copies,
    Matmuls,
}

const UNITS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Agent {
    Warp(usize, Unit),
    Barrier(usize),
}

/// How much an arrival tells those who wait for it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Release {
    /// That the warp's reads, and all the accesses that it knows of, are over.
    Reads,
    /// That, and what its copies write.
    Copies,
    /// That its reads are over, and all that it has written or can see. The warp's lanes also meet.
    Everything,
}

#[derive(Clone)]
struct Warp {
    clock: VectorClock,
    /// The time that each unit's next access has.
    now: [u32; UNITS],
    /// The time at which each group of copies was made.
    groups: Vec<u32>,
    /// Each thread knows that its own copies have landed up to this time.
    awaited_copies: u32,
    latest_copy: u32,
}

/// An access, or a list of reads.
#[derive(Clone, Copy, PartialEq)]
struct Event {
    agent: Agent,
    time: u32,
    /// The mark of the read before this one, or zero.
    earlier: u64,
}

/// A [`History`] holds *marks*: the number of an event, and below it the lane that made the access.
const LANE_BITS: u32 = 6;
/// Stands for a lane where several made the access, or the warp as a whole did.
const WHOLE_WARP: usize = WARP;

/// What an access needs to know of an earlier one.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Finished,
    Visible,
    Fenced,
}

/// Describes the earlier access in a race.
type Checked = Result<(), String>;

pub(crate) struct Causality {
    warps_in_block: usize,
    barriers_in_block: usize,
    first_block: u32,
    /// The place in the cluster of the block whose threads are running.
    pub rank: usize,
    warps: Vec<Warp>,
    events: RefCell<Vec<Event>>,
    /// The number of `events[0]`. Lower numbers are those of earlier clusters.
    first_event: u64,
}

impl VectorClock {
    fn new(agents: usize) -> Self {
        Self { finished: vec![0; agents], visible: vec![0; agents], fenced: vec![0; agents] }
    }

    fn join(&mut self, other: &Self) {
        join(&mut self.finished, &other.finished);
        join(&mut self.visible, &other.visible);
        join(&mut self.fenced, &other.fenced);
    }
}

fn join(times: &mut [u32], others: &[u32]) {
    times.iter_mut().zip(others).for_each(|(time, &other)| *time = other.max(*time));
}

fn slot(warp: usize, unit: Unit) -> usize {
    UNITS * warp + unit as usize
}

/// Synchronisation.
impl Causality {
    pub fn new(kernel: &Kernel, barriers_in_block: usize) -> Self {
        let (warps_in_block, events) = (kernel.threads as usize / WARP, RefCell::default());
        Self { warps_in_block, barriers_in_block, first_block: 0, rank: 0, warps: Vec::new(), events, first_event: 1 }
    }

    pub fn begin_cluster(&mut self, first_block: u32, blocks: usize) {
        self.first_block = first_block;
        self.first_event += self.events.take().len() as u64;
        let clock = VectorClock::new(blocks * (UNITS * self.warps_in_block + self.barriers_in_block));
        let warp = Warp { clock, now: [1; UNITS], groups: Vec::new(), awaited_copies: 0, latest_copy: 0 };
        self.warps = vec![warp; blocks * self.warps_in_block];
    }

    pub fn empty_clock(&self) -> VectorClock {
        VectorClock::new(self.warps[0].clock.finished.len())
    }

    /// Adds to `to` what an arrival of `warp` tells.
    pub fn release(&mut self, warp: usize, release: Release, to: &mut VectorClock) {
        let Warp { clock, now, awaited_copies, .. } = &mut self.warps[warp];
        let [threads, copies] = [Unit::Threads, Unit::Copies].map(|unit| slot(warp, unit));
        let time = now[Unit::Threads as usize];
        now[Unit::Threads as usize] += 1;
        if release == Release::Everything {
            for times in [&mut clock.finished, &mut clock.visible] {
                (times[threads], times[copies]) = (time, times[copies].max(*awaited_copies));
            }
            return to.join(clock);
        }
        join(&mut to.finished, &clock.finished);
        to.finished[threads] = time;
        if release == Release::Copies {
            [to.finished[copies], to.visible[copies]] = [now[Unit::Copies as usize]; 2];
            now[Unit::Copies as usize] += 1;
        }
    }

    /// Tells `warp` that `phases` phases of `barrier` have ended, with `released`. Returns the time of its wait.
    pub fn acquire(&mut self, warp: usize, barrier: usize, phases: u32, released: &VectorClock) -> u32 {
        let index = self.index(Agent::Barrier(barrier));
        let Warp { clock, now, .. } = &mut self.warps[warp];
        clock.join(released);
        clock.finished[index] = phases;
        now[Unit::Threads as usize]
    }

    /// How many phases of `barrier` are sure to have ended before what `warp` does next.
    pub fn known_phases(&self, warp: usize, barrier: usize) -> u32 {
        self.warps[warp].clock.finished[self.index(Agent::Barrier(barrier))]
    }

    /// Whether `clock` comes after what the threads of `warp` did at `time`.
    pub fn follows(clock: &VectorClock, warp: usize, time: u32) -> bool {
        clock.finished[slot(warp, Unit::Threads)] >= time
    }

    pub fn fence(&mut self, warp: usize) {
        let Warp { clock, now, awaited_copies, .. } = &mut self.warps[warp];
        join(&mut clock.fenced, &clock.visible);
        clock.fenced[slot(warp, Unit::Threads)] = now[Unit::Threads as usize];
        now[Unit::Threads as usize] += 1;
        let copies = &mut clock.fenced[slot(warp, Unit::Copies)];
        *copies = (*copies).max(*awaited_copies);
    }

    pub fn started_copy(&mut self, warp: usize) {
        let warp = &mut self.warps[warp];
        warp.latest_copy = warp.now[Unit::Copies as usize];
    }

    pub fn group_copies(&mut self, warp: usize) {
        let Warp { now, groups, .. } = &mut self.warps[warp];
        groups.push(now[Unit::Copies as usize]);
        now[Unit::Copies as usize] += 1;
    }

    pub fn await_copies(&mut self, warp: usize, unfinished: usize) {
        let Warp { groups, awaited_copies, .. } = &mut self.warps[warp];
        *awaited_copies = groups.drain(..groups.len().saturating_sub(unfinished)).fold(*awaited_copies, u32::max);
    }

    /// The lanes of `warp` meet, and it starts an [addition](ferrox_kernel_ir::Addend), which counts as a copy.
    pub fn started_addition(&mut self, warp: usize) {
        self.release(warp, Release::Everything, &mut self.empty_clock());
        self.started_copy(warp);
    }

    pub fn await_additions(&mut self, warp: usize) {
        let Warp { clock, now, .. } = &mut self.warps[warp];
        clock.finished[slot(warp, Unit::Copies)] = now[Unit::Copies as usize];
        now[Unit::Copies as usize] += 1;
    }

    pub fn started_matmul(&mut self, warp: usize) {
        self.warps[warp].now[Unit::Matmuls as usize] += 1;
    }

    pub fn await_matmuls(&mut self, warp: usize, unfinished: usize) {
        let Warp { clock, now, .. } = &mut self.warps[warp];
        let started = now[Unit::Matmuls as usize] as usize - 1;
        let finished = &mut clock.finished[slot(warp, Unit::Matmuls)];
        *finished = (*finished).max(started.saturating_sub(unfinished) as u32);
    }

    /// Whether some warp has waited for the last of the copies that `warp` started.
    pub fn copies_have_landed(&self, warp: usize) -> bool {
        let known = self.warps.iter().map(|other| other.clock.finished[slot(warp, Unit::Copies)]);
        known.fold(self.warps[warp].awaited_copies, u32::max) >= self.warps[warp].latest_copy
    }

    /// Whether some warp has waited for `phases` phases of `barrier`.
    pub fn is_awaited(&self, barrier: usize, phases: u32) -> bool {
        (0..self.warps.len()).any(|warp| self.known_phases(warp, barrier) >= phases)
    }

    pub fn warp_name(&self, warp: usize) -> String {
        self.name("warp", warp, self.warps_in_block)
    }

    pub fn barrier_name(&self, barrier: usize) -> String {
        self.name("barrier object", barrier, self.barriers_in_block)
    }

    fn name(&self, noun: &str, index: usize, in_block: usize) -> String {
        match self.warps.len() == self.warps_in_block {
            true => format!("{noun} {index}"),
            false => format!("{noun} {} of block {}", index % in_block, self.first_block as usize + index / in_block),
        }
    }

    fn index(&self, agent: Agent) -> usize {
        match agent {
            Agent::Warp(warp, unit) => slot(warp, unit),
            Agent::Barrier(barrier) => UNITS * self.warps.len() + barrier,
        }
    }
}

/// Accesses, by the threads of the running block.
impl Causality {
    pub fn read(&self, history: &History, thread: usize) -> Checked {
        let (warp, lane) = self.locate(thread);
        self.check(history.write.get(), Need::Visible, "wrote", warp, lane)?;
        let (mark, mut event) = (history.read.get(), self.now(warp, Unit::Threads));
        history.read.set(match self.event(mark) {
            // An earlier cluster's read already races with every write to come.
            None if mark != 0 => mark,
            Some(last) if (last.agent, last.time) == (event.agent, event.time) => {
                with_lane(mark, if lane_of(mark) == lane { lane } else { WHOLE_WARP })
            }
            last => {
                let superseded = last.filter(|last| last.agent == event.agent && lane_of(mark) == lane);
                event.earlier = superseded.map_or(mark, |last| last.earlier);
                self.mark(event, lane)
            }
        });
        Ok(())
    }

    pub fn write(&self, history: &History, thread: usize, unit: Unit) -> Checked {
        let (warp, lane) = self.locate(thread);
        self.check_overwrite([history.write.get(), history.read.take()], warp, lane)?;
        history.write.set(self.mark(self.now(warp, unit), lane));
        Ok(())
    }

    /// Checks a word that an addition of `warp` reads.
    pub fn read_addend(&self, history: &History, warp: usize) -> Checked {
        self.check(history.write.get(), Need::Fenced, "wrote", warp, WHOLE_WARP)?;
        history.read.set(self.mark(Event { earlier: history.read.get(), ..self.now(warp, Unit::Copies) }, WHOLE_WARP));
        Ok(())
    }

    /// Gives a check for each word that the warpgroup of `thread` multiplies. Neighbouring words mostly have the same
    /// history, so it remembers the last.
    pub fn matmul_reader(&self, thread: usize) -> impl Fn(&History) -> Checked {
        let first = self.locate(thread).0;
        let (checked_write, last_read) = (Cell::new(0), Cell::new(None::<[u64; 2]>));
        move |history| {
            let mut warps = first..first + WARPGROUP / WARP;
            let (write, before) = (with_lane(history.write.get(), 0), history.read.get());
            if checked_write.replace(write) != write {
                let mark = history.write.get();
                warps.clone().try_for_each(|warp| self.check(mark, Need::Fenced, "wrote", warp, WHOLE_WARP))?;
            }
            let after = match last_read.get() {
                Some([last, after]) if last == before => after,
                _ => warps.by_ref().fold(before, |earlier, warp| {
                    self.mark(Event { earlier, ..self.now(warp, Unit::Matmuls) }, WHOLE_WARP)
                }),
            };
            last_read.set(Some([before, after]));
            history.read.set(after);
            Ok(())
        }
    }

    /// Gives a check for each word of a tensor copy that `warp` starts, which ends the `phases`th phase of `barrier`.
    pub fn tensor_writer(&self, warp: usize, barrier: usize, phases: u32) -> impl Fn(&History) -> Checked {
        let mark = self.mark(Event { agent: Agent::Barrier(barrier), time: phases, earlier: 0 }, WHOLE_WARP);
        let checked = Cell::new([0; 2]);
        move |history| {
            let before = [history.write.replace(mark), history.read.take()];
            if checked.replace(before) == before { Ok(()) } else { self.check_overwrite(before, warp, WHOLE_WARP) }
        }
    }

    fn check_overwrite(&self, [write, mut read]: [u64; 2], warp: usize, lane: usize) -> Checked {
        while read != 0 {
            self.check(read, Need::Finished, "read", warp, lane)?;
            read = self.event(read).map_or(0, |event| event.earlier);
        }
        self.check(write, Need::Finished, "wrote", warp, lane)
    }

    /// Checks that the access with `mark` comes before what `lane` of `warp` does next.
    fn check(&self, mark: u64, need: Need, verb: &str, warp: usize, lane: usize) -> Checked {
        let Some(Event { agent, time, .. }) = self.event(mark) else {
            return if mark == 0 { Ok(()) } else { Err(format!("which another block {verb}")) };
        };
        let (Warp { clock, awaited_copies, .. }, index) = (&self.warps[warp], self.index(agent));
        let is_tensor_copy = matches!(agent, Agent::Barrier(_));
        let known = if need == Need::Finished || is_tensor_copy { &clock.finished } else { &clock.visible };
        let is_own = lane != WHOLE_WARP
            && lane == lane_of(mark)
            && (agent == Agent::Warp(warp, Unit::Threads)
                || agent == Agent::Warp(warp, Unit::Copies) && time <= *awaited_copies);
        let lack = if time > known[index] && !is_own {
            format!("and {} has not waited for that", self.warp_name(warp))
        } else if need == Need::Fenced && !is_tensor_copy && time > clock.fenced[index] {
            "with no FenceTiles since".into()
        } else {
            return Ok(());
        };
        let lanes = if lane_of(mark) == WHOLE_WARP { "lanes".into() } else { format!("lane {}", lane_of(mark)) };
        let author = match agent {
            Agent::Warp(other, Unit::Threads) => format!("{lanes} of {}", self.warp_name(other)),
            Agent::Warp(other, Unit::Copies) => format!("a copy by {lanes} of {}", self.warp_name(other)),
            Agent::Warp(other, Unit::Matmuls) => format!("matmul {} of {}", time - 1, self.warp_name(other)),
            Agent::Barrier(barrier) => format!("a tensor copy in phase {} of {}", time - 1, self.barrier_name(barrier)),
        };
        Err(format!("which {author} {verb}, {lack}"))
    }

    /// A thread's warp and lane.
    fn locate(&self, thread: usize) -> (usize, usize) {
        (self.rank * self.warps_in_block + thread / WARP, thread % WARP)
    }

    fn now(&self, warp: usize, unit: Unit) -> Event {
        Event { agent: Agent::Warp(warp, unit), time: self.warps[warp].now[unit as usize], earlier: 0 }
    }

    fn mark(&self, event: Event, lane: usize) -> u64 {
        let mut events = self.events.borrow_mut();
        if events.last() != Some(&event) {
            events.push(event);
        }
        with_lane((self.first_event + events.len() as u64 - 1) << LANE_BITS, lane)
    }

    /// Nothing, if there was no access or it was an earlier cluster's.
    fn event(&self, mark: u64) -> Option<Event> {
        (mark >> LANE_BITS).checked_sub(self.first_event).map(|index| self.events.borrow()[index as usize])
    }
}

fn lane_of(mark: u64) -> usize {
    mark as usize % (1 << LANE_BITS)
}

fn with_lane(mark: u64, lane: usize) -> u64 {
    mark >> LANE_BITS << LANE_BITS | lane as u64
}
