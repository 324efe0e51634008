//! The messages of XLA's `xplane.proto`, with only the fields that Ferrox writes.

use std::collections::BTreeMap;

use prost::{Message, Oneof};

#[derive(Message)]
pub struct Space {
    #[prost(message, repeated, tag = 1)]
    pub planes: Vec<Plane>,
}

/// One device.
#[derive(Message)]
pub struct Plane {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(message, repeated, tag = 3)]
    pub lines: Vec<Line>,
    #[prost(btree_map = "uint64, message", tag = 4)]
    pub event_names: BTreeMap<u64, Name>,
    #[prost(btree_map = "uint64, message", tag = 5)]
    pub stat_names: BTreeMap<u64, Name>,
    #[prost(message, repeated, tag = 6)]
    pub stats: Vec<Stat>,
}

/// The metadata of an event or of a stat, which start alike.
#[derive(Message, PartialEq)]
pub struct Name {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(string, tag = 2)]
    pub text: String,
}

/// One row of the timeline.
#[derive(Message)]
pub struct Line {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(string, tag = 2)]
    pub name: String,
    /// Since the Unix epoch.
    #[prost(uint64, tag = 3)]
    pub start_nanoseconds: u64,
    /// Each is an [`Event`], encoded at once because it then takes a tenth of the memory.
    #[prost(bytes = "vec", repeated, tag = 4)]
    pub events: Vec<Vec<u8>>,
}

#[derive(Message)]
pub struct Event {
    #[prost(uint64, tag = 1)]
    pub name: u64,
    /// From the start of its line. It is one of several alternatives, so even zero is written.
    #[prost(uint64, optional, tag = 2)]
    pub offset_picoseconds: Option<u64>,
    #[prost(uint64, tag = 3)]
    pub picoseconds: u64,
    #[prost(message, repeated, tag = 4)]
    pub stats: Vec<Stat>,
}

#[derive(Message)]
pub struct Stat {
    #[prost(uint64, tag = 1)]
    pub name: u64,
    #[prost(oneof = "Value", tags = "3, 5, 7")]
    pub value: Option<Value>,
}

#[derive(Oneof)]
pub enum Value {
    #[prost(uint64, tag = 3)]
    Number(u64),
    #[prost(string, tag = 5)]
    Text(String),
    /// A text that is kept once, among the names of stats.
    #[prost(uint64, tag = 7)]
    SharedText(u64),
}
