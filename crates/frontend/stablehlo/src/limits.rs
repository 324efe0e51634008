//! What the readers refuse, so that no input can exhaust the stack, the memory or the user's patience.
//!
//! `docs/compatibility.md` lists these, with the IR's limits on an array's rank and size.

/// How deeply regions, types and attributes may nest. The front ends recurse on them.
pub const MAX_NESTING: usize = 100;
/// How deeply calls and regions may nest, together.
pub const MAX_DEPTH: usize = 300;
/// How many operations, operands and results a program may have once its calls are inlined.
pub const MAX_SIZE: usize = 1 << 24;
/// How many types a tuple may hold, with those of the tuples inside it.
pub const MAX_TUPLE: usize = 1 << 16;
/// How many arrays a list of arguments or results may flatten to.
pub const MAX_VALUES: usize = 1 << 20;
/// How many devices a program may be partitioned over.
pub const MAX_DEVICES: usize = 1 << 12;
/// How many bytes the attributes of a foreign call may take, once repeated values are written out.
pub const MAX_ATTRIBUTE_BYTES: usize = 1 << 28;
/// How many integers an attribute may list. The longest has a pair for each device.
pub const MAX_INTEGERS: usize = 2 * MAX_DEVICES;
