//! Bounds the memory that computing a value for all steps at once takes.
//!
//! A user may have written the loop, as with `lax.map`, precisely so that only one step's arrays exist at a time.

use std::collections::BTreeSet;

use ferrox_fusion::strip_reshapes;
use ferrox_ir::{Node, Op, Value};
use rustc_hash::FxHashSet;

use super::form::Scan;

/// New stacks may take this fraction of what the loop holds anyway.
const HELD_BYTES_PER_SPARE_BYTE: usize = 3;
/// They may also take this much, which no device misses.
const FREE_BYTES: usize = 64 << 20;

/// The memory that new stacks may take. The intermediates of one stack may briefly take as much again.
pub fn spare_bytes(scan: &Scan) -> usize {
    let held = scan.body.parameters().iter().map(|&value| scan.body.ty(value).bytes()).fold(0, usize::saturating_add);
    held / HELD_BYTES_PER_SPARE_BYTE + FREE_BYTES
}

/// A library reads its operands from memory, even one that is only a broadcast, so each of their stacks must fit.
pub fn has_small_operands(scan: &Scan, matmul: &Node) -> bool {
    matmul.operands.iter().map(|&operand| strip_reshapes(scan.body, operand)).all(|operand| {
        scan.invariant.contains(operand)
            || scan.inputs.contains_key(&operand)
            || scan.stacked_bytes(operand) <= spare_bytes(scan)
    })
}

/// Whether the stacks that lie between those that exist (`is_stacked`) and that of `root` fit in the spare memory.
///
/// Fusion has yet to choose what it stores, so this takes every op but a view to be stored, until its last reader.
pub fn has_small_intermediates(scan: &Scan, root: Value, is_stacked: impl Fn(Value) -> bool) -> bool {
    let body = scan.body;
    let is_given = |value: Value| {
        let is_carry = matches!(body.producer(value).op, Op::Parameter(..));
        is_carry || scan.invariant.contains(value) || scan.inputs.contains_key(&value) || is_stacked(value)
    };
    // The computed array that a chain of views shows.
    let computed = |mut value: Value| {
        while !is_given(value) && body.producer(value).op.is_view() {
            value = body.producer(value).operands[0];
        }
        (!is_given(value)).then_some(value)
    };

    // Going from the root backwards, an array is live from its last reader to the node that makes it.
    let (mut pending, mut live) = (BTreeSet::from([body.producer_id(root)]), FxHashSet::default());
    let spare_bytes = spare_bytes(scan);
    while let Some(id) = pending.pop_last() {
        let node = body.node(id);
        node.results().for_each(|result| _ = live.remove(&result));
        for operand in node.operands.iter().filter_map(|&operand| computed(operand)) {
            live.insert(operand);
            pending.insert(body.producer_id(operand));
        }
        if live.iter().map(|&value| scan.stacked_bytes(value)).fold(0, usize::saturating_add) > spare_bytes {
            return false;
        }
    }
    true
}
