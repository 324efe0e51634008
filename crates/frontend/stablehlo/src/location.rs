//! Reduces MLIR's nested locations to a name stack and one frame.

use std::sync::Arc;

use ferrox_ir::Location;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::limits::MAX_NESTING;
use crate::tree::LocationId;

pub enum Source<S> {
    Unknown,
    File { file: S, line: u32, column: u32 },
    Named { name: S, inner: LocationId },
    Call { callee: LocationId, caller: LocationId },
    Fused(SmallVec<[LocationId; 2]>),
}

impl<S: AsRef<str>> Source<S> {
    pub fn borrowed(&self) -> Source<&str> {
        match *self {
            Self::Unknown => Source::Unknown,
            Self::File { ref file, line, column } => Source::File { file: file.as_ref(), line, column },
            Self::Named { ref name, inner } => Source::Named { name: name.as_ref(), inner },
            Self::Call { callee, caller } => Source::Call { callee, caller },
            Self::Fused(ref parts) => Source::Fused(parts.clone()),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Summary<'a> {
    name: &'a str,
    frame: Option<(&'a str, u32, u32)>,
}

/// Resolves the `wanted` ones of `count` locations. Equal results share one allocation, as do equal strings.
pub fn resolve<'a>(
    count: usize,
    wanted: impl IntoIterator<Item = LocationId>,
    source: impl Fn(LocationId) -> Source<&'a str>,
) -> Vec<Option<Arc<Location>>> {
    let mut summaries = Summaries { source, known: vec![None; count] };
    let mut strings: FxHashMap<&str, Arc<str>> = FxHashMap::default();
    let mut share = |text: &'a str| strings.entry(text).or_insert_with(|| text.into()).clone();
    let mut distinct = FxHashMap::default();
    let mut locations = vec![None; count];
    for id in wanted {
        if locations[id].is_some() {
            continue;
        }
        let summary = summaries.of(id, 0);
        if summary != Summary::default() {
            let (file, line, column) = summary.frame.unwrap_or_default();
            let make = || Arc::new(Location { name: share(summary.name), file: share(file), line, column });
            locations[id] = Some(distinct.entry(summary).or_insert_with(make).clone());
        }
    }
    locations
}

struct Summaries<'a, F> {
    source: F,
    known: Vec<Option<Summary<'a>>>,
}

impl<'a, F: Fn(LocationId) -> Source<&'a str>> Summaries<'a, F> {
    /// A location that is cyclic, too deep or out of range is unknown: no program is refused for its locations.
    fn of(&mut self, id: LocationId, depth: usize) -> Summary<'a> {
        match self.known.get(id) {
            Some(Some(summary)) => return *summary,
            Some(None) if depth < MAX_NESTING => self.known[id] = Some(Summary::default()),
            _ => return Summary::default(),
        }
        let summary = match (self.source)(id) {
            Source::Unknown => Summary::default(),
            Source::File { file, line, column } => Summary { name: "", frame: Some((file, line, column)) },
            // JAX wraps a name stack in the name of its primitive and a colon.
            Source::Named { name, inner } if name.ends_with(':') => self.of(inner, depth + 1),
            Source::Named { name, inner } => Summary { name, ..self.of(inner, depth + 1) },
            // The names within a traceback are those of Python functions.
            Source::Call { callee, caller } => {
                let frame = self.of(callee, depth + 1).frame.or_else(|| self.of(caller, depth + 1).frame);
                Summary { name: "", frame }
            }
            Source::Fused(parts) => parts.into_iter().fold(Summary::default(), |first, part| {
                let next = self.of(part, depth + 1);
                let name = if first.name.is_empty() { next.name } else { first.name };
                Summary { name, frame: first.frame.or(next.frame) }
            }),
        };
        self.known[id] = Some(summary);
        summary
    }
}
