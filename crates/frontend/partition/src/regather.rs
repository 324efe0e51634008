//! Gathers an array again, where keeping it whole since its last use would take much memory.
//!
//! A fully sharded model uses each weight in its forward pass and in its backward pass. Equal ops are one node, so each
//! weight would be gathered once, and the whole model would lie on every device in between.

use ferrox_ir::{Builder, Op, Value};
use rustc_hash::FxHashMap;

/// An array is kept until so many bytes of others have been gathered. That is small beside a card's memory, and spares
/// a small model the second gather, which adds half to its traffic.
const KEPT_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Regathering {
    /// All that has been gathered so far.
    bytes: usize,
    /// For each part, what stood for it in its last gather, and `bytes` after its last use.
    sources: FxHashMap<Value, (Value, usize)>,
}

impl Regathering {
    /// What to gather for a use of `part`, which becomes so many `bytes`. A barrier makes the gather a new one.
    pub fn source(&mut self, b: &mut Builder, part: Value, bytes: usize) -> Value {
        let (source, is_new) = match self.sources.get(&part) {
            Some(&(source, then)) if self.bytes - then < KEPT_BYTES => (source, false),
            Some(_) => (b.op(Op::Barrier, &[part]), true),
            None => (part, true),
        };
        self.bytes = self.bytes.saturating_add(if is_new { bytes } else { 0 });
        self.sources.insert(part, (source, self.bytes));
        source
    }
}
