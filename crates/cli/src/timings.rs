//! The times of the compiler's `tracing` spans.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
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
        let mut rows = spans.iter().map(|span| (&*span.name, span.length)).chain([("total", self.start.elapsed())]);
        rows.try_for_each(|(name, length)| writeln!(out, "{name:<24} {:>9.2} ms", length.as_secs_f64() * 1e3))
    }
}

impl Subscriber for Timings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span() && *metadata.level() <= Level::INFO
    }

    fn new_span(&self, attributes: &Attributes<'_>) -> Id {
        let mut name = attributes.metadata().name().to_owned();
        attributes.record(&mut |_: &Field, value: &dyn std::fmt::Debug| {
            name = format!("{name} {}", format!("{value:?}").trim_matches('"'));
        });
        let mut spans = self.spans.lock();
        spans.push(Span { name, start: Instant::now(), length: Duration::ZERO });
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
