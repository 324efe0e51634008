//! Records when a device does each piece of work, by the host's calendar clock, for `jax.profiler`.
//!
//! A [profile](crate::profile) isolates one execution and waits for it. A timeline covers all that a device does for a
//! while, for any thread, and leaves that work to run ahead and to overlap as it usually does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use ferrox_device_model::Target;
use ferrox_ir::Space;
use ferrox_program::{Program, Thunk};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::executor::Module;
use crate::memory::Bindings;
use crate::profile::Timer;
use crate::{Device, Error, Result};

/// A timeline keeps no more than this many readings of a clock, and so no more spans. JAX leaves any events beyond a
/// million out of the trace that it writes for Perfetto.
pub const MOST_READINGS: usize = 1 << 20;

/// Names a [`Subject`] in this process. A program keeps its own for as long as it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubjectId(pub u32);

/// What some work was done for.
#[derive(Clone)]
pub enum Subject {
    Program(Arc<Program>),
    /// A copy outside any program.
    Copy {
        from: Space,
        to: Space,
        bytes: usize,
    },
}

/// Names a piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag {
    pub subject: SubjectId,
    /// The id of a thunk, or `None` for the whole of the subject.
    pub thunk: Option<u32>,
}

/// Times are in nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub tag: Tag,
    pub start: u64,
    pub end: u64,
}

#[derive(Default)]
pub struct Spans {
    pub kept: Vec<Span>,
    /// Whether later work was left out, for lack of room.
    pub is_truncated: bool,
}

/// A back end's means of timing work without waiting for it. Any thread may use it.
pub trait Tracer: Send + Sync {
    /// Notes when the work that `issue` issues starts and ends.
    fn span(&self, tag: Tag, issue: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// Gives the spans of the work that has been issued, once that is done.
    fn finish(&self) -> Result<Spans>;
}

/// What a device did while it was traced.
pub struct Timeline {
    pub device: Target,
    pub subjects: FxHashMap<SubjectId, Subject>,
    pub spans: Spans,
}

/// A timeline that is being recorded. To drop it is to stop.
#[must_use]
pub struct Tracing {
    device: Device,
    draft: Arc<Draft>,
}

pub(crate) struct Draft {
    tracer: Box<dyn Tracer>,
    /// For copies beside the stream, for which their threads wait.
    host: HostTracer,
    subjects: Mutex<FxHashMap<SubjectId, Subject>>,
}

impl SubjectId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    pub fn tag(self, thunk: &Thunk) -> Tag {
        Tag { subject: self, thunk: Some(thunk.info.id as u32) }
    }
}

impl Tracing {
    pub fn start(device: &Device) -> Result<Self> {
        let mut current = device.draft().lock();
        if current.is_some() {
            return Err(Error::invalid_argument("the device is already being traced"));
        }
        let (tracer, host) = (device.executor().tracer()?, HostTracer::start());
        let draft = Arc::new(Draft { tracer, host, subjects: Mutex::default() });
        *current = Some(draft.clone());
        Ok(Self { device: device.clone(), draft })
    }

    /// Waits for the work that has been submitted, so that the timeline has all of it.
    pub fn finish(self) -> Result<Timeline> {
        self.device.drain();
        let (mut spans, copies) = (self.draft.tracer.finish()?, self.draft.host.finish()?);
        spans.kept.extend(copies.kept);
        spans.is_truncated |= copies.is_truncated;
        let subjects = std::mem::take(&mut *self.draft.subjects.lock());
        Ok(Timeline { device: self.device.target().clone(), subjects, spans })
    }
}

impl Drop for Tracing {
    fn drop(&mut self) {
        *self.device.draft().lock() = None;
    }
}

impl Draft {
    /// Times all the work that `issue` issues for a subject.
    pub fn whole(&self, id: SubjectId, subject: Subject, issue: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.tracer.span(self.add(id, subject), issue)
    }

    /// Times a copy that is over when `copy` returns.
    pub fn beside_stream(&self, subject: Subject, copy: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.host.span(self.add(SubjectId::new(), subject), copy)
    }

    fn add(&self, id: SubjectId, subject: Subject) -> Tag {
        let mut subjects = self.subjects.lock();
        if subjects.len() < MOST_READINGS {
            subjects.insert(id, subject);
        }
        Tag { subject: id, thunk: None }
    }
}

/// Adds each thunk of one execution to a timeline.
pub(crate) struct TracedRun<'a> {
    pub draft: &'a Draft,
    pub module: &'a dyn Module,
    pub program: SubjectId,
}

impl Timer for TracedRun<'_> {
    fn time(&self, thunk: &Thunk, issue: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.draft.tracer.span(self.program.tag(thunk), issue)
    }

    fn replay(&self, thunks: &[Thunk], bindings: &Bindings) -> Result<usize> {
        self.module.replay_traced(thunks, bindings, self.program)
    }

    fn allows_overlap(&self) -> bool {
        true
    }
}

/// The calendar clock, made steady: it follows no adjustment that the system makes after its start.
#[derive(Clone, Copy)]
pub struct HostClock {
    origin: Instant,
    nanoseconds_at_origin: u64,
}

impl HostClock {
    pub fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { origin: Instant::now(), nanoseconds_at_origin: since_epoch.as_nanos() as u64 }
    }

    pub fn now(&self) -> u64 {
        self.nanoseconds_at_origin + self.origin.elapsed().as_nanos() as u64
    }
}

/// For a back end whose work is done when it has been issued.
pub(crate) struct HostTracer {
    clock: HostClock,
    spans: Mutex<Spans>,
}

impl HostTracer {
    pub fn start() -> Self {
        Self { clock: HostClock::start(), spans: Mutex::default() }
    }
}

impl Tracer for HostTracer {
    fn span(&self, tag: Tag, issue: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let start = self.clock.now();
        issue()?;
        let (end, mut spans) = (self.clock.now(), self.spans.lock());
        if 2 * spans.kept.len() < MOST_READINGS {
            spans.kept.push(Span { tag, start, end });
        } else {
            spans.is_truncated = true;
        }
        Ok(())
    }

    fn finish(&self) -> Result<Spans> {
        Ok(std::mem::take(&mut self.spans.lock()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_timeline_keeps_its_start_and_the_work_goes_on() {
        let (tracer, mut done) = (HostTracer::start(), 0);
        for step in 0..MOST_READINGS as u32 / 2 + 3 {
            let tag = Tag { subject: SubjectId(0), thunk: Some(step) };
            let mut work = || {
                done += 1;
                Ok(())
            };
            tracer.span(tag, &mut work).unwrap();
        }
        let Spans { kept, is_truncated } = tracer.finish().unwrap();
        assert_eq!((kept.len(), done, is_truncated), (MOST_READINGS / 2, MOST_READINGS / 2 + 3, true));
        assert_eq!(kept[0].tag.thunk, Some(0));
    }
}
