//! The times of the compiler's `tracing` spans.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use parking_lot::Mutex;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

#[derive(Clone)]
pub struct Timings {
    start: Instant,
    /// A span's id is its position here, plus one.
    spans: Arc<Mutex<Vec<Span>>>,
}

struct Span {
    name: String,
    /// Whether it is a step within a stage, or beside it. There may be many of one name, on several threads.
    is_detail: bool,
    start: Instant,
    length: Duration,
}

impl Timings {
    /// Collects from every thread, for the rest of the process.
    pub fn start() -> Result<Self> {
        let timings = Self { start: Instant::now(), spans: Arc::default() };
        tracing::subscriber::set_global_default(timings.clone())?;
        Ok(timings)
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let spans = self.spans.lock();
        let named = spans.iter().into_group_map_by(|span| &span.name);
        for Span { name, is_detail, .. } in spans.iter().unique_by(|span| &span.name) {
            let (all, indent) = (&named[name], if *is_detail { "  " } else { "" });
            let times = if all.len() > 1 { format!(" in {} parts", all.len()) } else { String::new() };
            writeln!(out, "{}{times}", row(&format!("{indent}{name}"), covered(all)))?;
        }
        writeln!(out, "{}", row("total", self.start.elapsed()))
    }
}

fn row(name: &str, length: Duration) -> String {
    format!("{name:<24} {:>9.2} ms", length.as_secs_f64() * 1e3)
}

/// For how long any of `spans`, which are in the order of their starts, was open.
fn covered(spans: &[&Span]) -> Duration {
    let (mut total, mut reached) = (Duration::ZERO, spans[0].start);
    for span in spans {
        let end = span.start + span.length;
        total += end.saturating_duration_since(reached.max(span.start));
        reached = reached.max(end);
    }
    total
}

impl Subscriber for Timings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span() && *metadata.level() <= Level::DEBUG
    }

    fn new_span(&self, attributes: &Attributes<'_>) -> Id {
        let mut name = attributes.metadata().name().to_owned();
        let is_detail = *attributes.metadata().level() > Level::INFO;
        attributes.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if field.name() == "name" {
                name = format!("{name} {}", format!("{value:?}").trim_matches('"'));
            }
        });
        let mut spans = self.spans.lock();
        spans.push(Span { name, is_detail, start: Instant::now(), length: Duration::ZERO });
        Id::from_u64(spans.len() as u64)
    }

    fn exit(&self, id: &Id) {
        let span = &mut self.spans.lock()[id.into_u64() as usize - 1];
        span.length = span.start.elapsed();
    }

    fn enter(&self, _: &Id) {}

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, _: &Event<'_>) {}
}
