//! The fields of a kernel that serde cannot be left to encode and decode by itself.

use std::cell::Cell;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// The deepest nesting of statements that is decoded. A kernel has a few levels for each of a program's nested regions.
const MAX_DEPTH: usize = 2048;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Decodes the body of a loop or a branch. It bounds the recursion, so that no file can overflow the stack.
pub fn nested<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let outer = DEPTH.get();
    if outer == MAX_DEPTH {
        return Err(D::Error::custom("statements are nested too deeply"));
    }
    DEPTH.set(outer + 1);
    let statements = Vec::deserialize(deserializer);
    DEPTH.set(outer);
    statements
}

/// Encodes a `PrimaryMap` as the plain list of its values.
pub mod as_list {
    use cranelift_entity::{EntityRef, PrimaryMap};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer, K: EntityRef, V: Serialize>(
        map: &PrimaryMap<K, V>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(map.values())
    }

    pub fn deserialize<'de, D: Deserializer<'de>, K: EntityRef, V: Deserialize<'de>>(
        deserializer: D,
    ) -> Result<PrimaryMap<K, V>, D::Error> {
        Vec::deserialize(deserializer).map(PrimaryMap::from_iter)
    }
}
