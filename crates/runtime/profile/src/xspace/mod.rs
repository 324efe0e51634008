//! Writes devices' timelines as an XSpace, the format in which `jax.profiler` gathers a trace for Perfetto and XProf.
//!
//! XProf finds things by their names: a GPU's plane, a stream's line, and the stats that it makes its tables of.

mod messages;

use std::collections::{BTreeMap, HashMap};

use ferrox_device_model::{Architecture, Target};
use ferrox_ir::{Callee, Space};
use ferrox_program::{Program, Thunk, ThunkKind};
use ferrox_runtime::profile::Timing;
use ferrox_runtime::timeline::{Span, Subject, Tag, Timeline};
use prost::Message;

use self::messages::{Event, Line, Name, Plane, Stat, Value};
use crate::row::Row;

/// The rows of a device, in the order in which they are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Track {
    Programs,
    Compute,
    Collectives,
    MemcpyH2D,
    MemcpyD2H,
}

/// The encoded XSpace of the timelines, each of which comes with its device's number in this process.
pub fn xspace(timelines: &[(usize, Timeline)]) -> Vec<u8> {
    let planes = timelines.iter().map(|(number, timeline)| plane(*number, timeline)).collect();
    messages::Space { planes }.encode_to_vec()
}

fn plane(number: usize, timeline: &Timeline) -> Plane {
    let mut names = Names::default();
    let mut kinds = describe(timeline, &mut names);
    let mut spans: Vec<&Span> = timeline.spans.kept.iter().collect();
    spans.sort_by_key(|span| span.start);
    let origin = spans.first().map_or(0, |span| span.start);

    let mut tracks = BTreeMap::<Track, Vec<Vec<u8>>>::new();
    let mut add = |track, event: &mut Event, start: u64, end: u64| {
        (event.offset_picoseconds, event.picoseconds) = (Some(1000 * (start - origin)), 1000 * (end - start));
        tracks.entry(track).or_default().push(event.encode_to_vec());
    };
    for span in &spans {
        if let Some((track, event)) = kinds.get_mut(&span.tag) {
            add(*track, event, span.start, span.end);
        }
    }
    if let Some(end) = spans.iter().map(|span| span.end).max().filter(|_| timeline.spans.is_truncated) {
        add(Track::Programs, &mut names.event("The trace is full, and later work is left out", Vec::new()), end, end);
    }

    let line = |(track, events): (Track, _)| {
        let name =
            if track == Track::Programs { "Programs".into() } else { format!("Stream #{}({track:?})", track as u64) };
        Line { id: track as u64, name, start_nanoseconds: origin, events }
    };
    Plane {
        id: number as u64,
        // XProf makes its tables for no other kind of device, so the CPU passes for a GPU too.
        name: format!("/device:GPU:{number}"),
        lines: tracks.into_iter().map(line).collect(),
        stats: names.of_device(&timeline.device),
        event_names: names.events.into_metadata(),
        stat_names: names.stats.into_metadata(),
    }
}

/// The track and the event, less its times, of each piece of work that a span may stand for.
fn describe(timeline: &Timeline, names: &mut Names) -> HashMap<Tag, (Track, Event)> {
    let mut kinds = HashMap::new();
    for (&id, subject) in &timeline.subjects {
        let whole = match *subject {
            Subject::Copy { from, to, bytes } => names.of_copy(from, to, bytes),
            Subject::Program(ref program) => {
                program.root.for_all(&mut |thunk| drop(kinds.insert(id.tag(thunk), names.of_thunk(program, thunk))));
                (Track::Programs, names.event(&program.name, Vec::new()))
            }
        };
        kinds.insert(Tag { subject: id, thunk: None }, whole);
    }
    kinds
}

#[derive(Default)]
struct Names {
    events: Interner,
    stats: Interner,
}

impl Names {
    fn of_thunk(&mut self, program: &Program, thunk: &Thunk) -> (Track, Event) {
        let row = Row::new(program, thunk, Timing::default());
        let space = |slice: &ferrox_program::Slice| program.allocations[slice.allocation].space;
        let (track, mut event) = match &thunk.kind {
            ThunkKind::Copy { source, .. } => self.of_copy(Space::Device, Space::Device, source.bytes),
            ThunkKind::Call { callee: Callee::Transfer(transfer), operands, results } => {
                let from = operands.get(transfer.source()).map_or(Space::Host, space);
                self.of_copy(from, space(&results[0]), transfer.moved().bytes())
            }
            kind => {
                let is_collective = matches!(kind.callee(), Some(Callee::Collective(_)));
                let details = self.text("kernel_details", &kernel_details(program, thunk));
                (if is_collective { Track::Collectives } else { Track::Compute }, self.event(&row.name, vec![details]))
            }
        };
        // XProf takes what ends in a colon for JAX's name stack.
        let scope = row.scope().map_or_else(|| format!("{}/{}", program.name, thunk.info.annotation), Into::into);
        event.stats.extend([
            self.text("tf_op", &format!("{scope}:")),
            self.text("program", &program.name),
            self.number("thunk", row.id as u64),
            self.number("bytes_accessed", row.bytes as u64),
        ]);
        event.stats.extend(row.flops.map(|flops| self.number("flops", flops as u64)));
        event.stats.extend(row.source().map(|source| self.text("source", &source)));
        (track, event)
    }

    fn of_copy(&mut self, from: Space, to: Space, bytes: usize) -> (Track, Event) {
        let (track, name) = match (from, to) {
            (Space::Device, Space::Device) => (Track::Compute, "MemcpyD2D"),
            (Space::Host, Space::Device) => (Track::MemcpyH2D, "MemcpyH2D"),
            (Space::Device, Space::Host) => (Track::MemcpyD2H, "MemcpyD2H"),
            (Space::Host, Space::Host) => (Track::MemcpyD2H, "MemcpyH2H"),
        };
        let details = self.text("memcpy_details", &format!("size:{bytes}"));
        (track, self.event(name, vec![details]))
    }

    fn of_device(&mut self, device: &Target) -> Vec<Stat> {
        let mut stats = vec![
            self.stat("gpu_device_name", Value::Text(device.name.clone())),
            self.number("clock_rate", (device.clock_hz / 1e3) as u64),
            self.number("core_count", device.processors as u64),
            self.number("memory_bandwidth", device.bandwidth as u64),
        ];
        if let Architecture::Gpu(capability) = device.architecture {
            stats.push(self.stat("device_vendor", Value::Text("Nvidia".into())));
            stats.push(self.number("compute_cap_major", capability.major.into()));
            stats.push(self.number("compute_cap_minor", capability.minor.into()));
        }
        stats
    }

    fn event(&mut self, name: &str, stats: Vec<Stat>) -> Event {
        Event { name: self.events.id(name), stats, ..Event::default() }
    }

    fn text(&mut self, name: &str, text: &str) -> Stat {
        let text = Value::SharedText(self.stats.id(text));
        self.stat(name, text)
    }

    fn number(&mut self, name: &str, number: u64) -> Stat {
        self.stat(name, Value::Number(number))
    }

    fn stat(&mut self, name: &str, value: Value) -> Stat {
        Stat { name: self.stats.id(name), value: Some(value) }
    }
}

/// XProf counts as a kernel any event that has this stat. How a library launches its kernels is not known.
fn kernel_details(program: &Program, thunk: &Thunk) -> String {
    let ThunkKind::Kernel(launch) = &thunk.kind else { return "library".into() };
    let kernel = &program.kernels[launch.kernel].ir;
    let shared = if kernel.resident_blocks.is_some() { "dynamic_shared" } else { "static_shared" };
    format!("{shared}:{} grid:{},1,1 block:{},1,1", kernel.shared_bytes(), launch.blocks, kernel.threads)
}

/// Numbers distinct texts from 1.
#[derive(Default)]
struct Interner(HashMap<String, u64>);

impl Interner {
    fn id(&mut self, text: &str) -> u64 {
        let next = self.0.len() as u64 + 1;
        *self.0.entry(text.into()).or_insert(next)
    }

    fn into_metadata(self) -> BTreeMap<u64, Name> {
        self.0.into_iter().map(|(text, id)| (id, Name { id, text })).collect()
    }
}
