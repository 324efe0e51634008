//! Exports a profile's calls in the order in which they ran, as a Chrome trace or an HTML page.

use serde_json::{Value, json};

use crate::Profile;
use crate::memory::Memory;

const PAGE: &str = include_str!("page.html");
const PAGE_DATA: &str = "PROFILE_DATA";
/// Anything shorter between two calls is an error of measurement.
const SHORTEST_GAP_NS: u64 = 500;

/// Whole nanoseconds, so that no rounding makes two steps overlap.
struct Step {
    /// `None` for calls that were counted, but whose places were not kept.
    row: Option<usize>,
    start: u64,
    end: u64,
}

impl Profile {
    /// JSON in Chrome's trace event format, which Perfetto opens.
    pub fn trace(&self) -> String {
        let memory = Memory::of(&self.program);
        let mut events = vec![
            json!({ "ph": "M", "pid": 1, "name": "process_name", "args": { "name": self.device } }),
            json!({ "ph": "M", "pid": 1, "tid": 1, "name": "thread_name", "args": { "name": self.program.name } }),
        ];
        for Step { row, start, end } in self.steps() {
            let (ts, dur) = (start as f64 / 1e3, (end - start) as f64 / 1e3);
            let row = row.map(|row| &self.rows[row]);
            let (name, category) = row.map_or(("later iterations", "loop"), |row| (&row.name, row.kind));
            let args = row.map_or(json!({}), |row| row.to_json(self.bandwidth_limit));
            events.push(
                json!({ "ph": "X", "pid": 1, "tid": 1, "name": name, "cat": category, "ts": ts, "dur": dur, "args": args }),
            );
            events.extend(row.map(|row| {
                let bytes = memory.fixed_bytes + memory.temporaries[&row.id];
                json!({ "ph": "C", "pid": 1, "name": "live memory", "ts": ts, "args": { "bytes": bytes } })
            }));
        }
        json!({ "displayTimeUnit": "ns", "traceEvents": events }).to_string()
    }

    /// One HTML page that needs nothing else.
    pub fn page(&self) -> String {
        let memory = Memory::of(&self.program);
        let data = json!({
            "title": self.headline(),
            "remarks": self.program.stored_scores().chain(self.program.slow_grids()).collect::<Vec<_>>(),
            "rows": self.rows_as_json(),
            "steps": self.steps().iter().map(|step| json!([step.row, step.start, step.end])).collect::<Value>(),
            "temporaries": self.rows.iter().map(|row| memory.temporaries[&row.id]).collect::<Value>(),
            "fixedBytes": memory.fixed_bytes,
            "arenaBytes": memory.arena_bytes,
        });
        // Without this character, no name can end the element that holds the data.
        PAGE.replacen(PAGE_DATA, &data.to_string().replace('<', "\\u003c"), 1)
    }

    fn steps(&self) -> Vec<Step> {
        let nanoseconds = |seconds: f64| (seconds * 1e9).round() as u64;
        let spans = self.rows.iter().enumerate().flat_map(|(index, row)| {
            row.timing.spans.iter().map(move |span| (nanoseconds(span.start), nanoseconds(span.seconds), Some(index)))
        });
        let mut spans: Vec<_> = spans.collect();
        spans.sort_unstable();
        let has_gaps = self.rows.iter().any(|row| row.timing.calls > row.timing.spans.len() as u64);
        let (mut steps, mut now) = (Vec::new(), 0);
        for (start, length, row) in spans.into_iter().chain([(nanoseconds(self.seconds()), 0, None)]) {
            if has_gaps && start > now + SHORTEST_GAP_NS {
                steps.push(Step { row: None, start: now, end: start });
                now = start;
            }
            steps.extend(row.map(|_| Step { row, start: now, end: now + length }));
            now += length;
        }
        steps
    }
}
