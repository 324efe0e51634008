//! Prints a profile as a table of text.

use std::fmt::{self, Formatter};
use std::path::Path;

use crate::{Profile, Row};

const HEADINGS: [&str; 10] =
    ["id", "share", "total", "calls", "mean", "predicted", "GB/s", "of limit", "name", "source"];
/// The columns before this one hold numbers.
const FIRST_TEXT_COLUMN: usize = 8;
const LONGEST_NAME: usize = 48;

/// A precision, as in `{:.20}`, limits the number of rows.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.headline()))?;
        let (shown, rest) = self.rows.split_at(f.precision().unwrap_or(usize::MAX).min(self.rows.len()));
        let cells = shown.iter().map(|row| self.cells(row));
        let lines: Vec<_> = [HEADINGS.map(String::from)].into_iter().chain(cells).collect();
        let widths: [usize; HEADINGS.len()] =
            std::array::from_fn(|column| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0));
        for line in &lines {
            let padded = line.iter().zip(widths).enumerate().map(|(column, (cell, width))| match column {
                ..FIRST_TEXT_COLUMN => format!("{cell:>width$}"),
                _ => format!("{cell:width$}"),
            });
            writeln!(f, "{}", padded.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        if !rest.is_empty() {
            writeln!(f, "and {} more, {} in all", rest.len(), time(rest.iter().map(|row| row.timing.seconds).sum()))?;
        }
        let mut remarks = self.program.stored_scores().chain(self.program.slow_grids());
        remarks.try_for_each(|line| writeln!(f, "{}", printable(&line)))
    }
}

impl Profile {
    pub(crate) fn headline(&self) -> String {
        let calls: u64 = self.rows.iter().map(|row| row.timing.calls).sum();
        let calls = if calls == 1 { "1 call".into() } else { format!("{calls} calls") };
        let limit = self.bandwidth_limit.map(|limit| format!("; memory bandwidth {:.0} GB/s", limit / 1e9));
        let (name, device) = (&self.program.name, &self.device);
        format!("{name} on {device}: {} in {calls}{}", time(self.seconds()), limit.unwrap_or_default())
    }

    fn cells(&self, row: &Row) -> [String; HEADINGS.len()] {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let of_limit = row.bandwidth().zip(self.bandwidth_limit).map(|(rate, limit)| rate / limit);
        let file_name = |source: String| Some(printable(Path::new(&source).file_name()?.to_str()?));
        [
            row.id.to_string(),
            format!("{:.1}%", 100.0 * row.timing.seconds / self.seconds().max(f64::MIN_POSITIVE)),
            time(row.timing.seconds),
            row.timing.calls.to_string(),
            time(row.mean_seconds()),
            or_dash(row.predicted_seconds.map(time)),
            or_dash(row.bandwidth().map(|rate| format!("{:.1}", rate / 1e9))),
            or_dash(of_limit.map(|share| format!("{:.0}%", 100.0 * share))),
            shortened(&printable(&row.name)),
            or_dash(row.source().and_then(file_name)),
        ]
    }
}

fn time(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} us", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.3} s"),
    }
}

/// A name must not break a line, or steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

fn shortened(name: &str) -> String {
    if name.chars().count() <= LONGEST_NAME { name.into() } else { format!("{name:.*}...", LONGEST_NAME - 3) }
}
