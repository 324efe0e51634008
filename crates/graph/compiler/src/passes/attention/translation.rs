//! Carries the arrays that a site names in the old graph over to the graph that the pass is building.

use ferrox_ir::Value;

use super::axes::Array;

/// Gives the new graph's value for one of the old.
pub type Translation<'a> = &'a dyn Fn(Value) -> Value;

pub fn translated(array: &Array, translate: Translation) -> Array {
    Array { value: translate(array.value), order: array.order.clone() }
}
