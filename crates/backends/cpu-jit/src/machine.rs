//! What the two code generators produce.

/// The alignment of code and of scratch memory, which is the size of the widest vector.
pub const ALIGNMENT: usize = 64;

/// A position-independent function, which may be placed at any multiple of [`ALIGNMENT`].
pub struct MachineCode {
    pub bytes: Vec<u8>,
    pub scratch_bytes: usize,
}
