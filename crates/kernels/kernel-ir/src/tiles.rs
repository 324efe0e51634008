//! Tiles of matrices in shared memory: the asynchronous copies that fill them, and the matmuls that read them.
//!
//! A **warpgroup** is 128 neighbouring threads. It holds a matrix of 64 rows in registers: in each of its warps, thread
//! `4g + c` has rows `g` and `g + 8` of that warp's 16. These statements need sm_80. Only on sm_90 is a matmul really
//! asynchronous.

use serde::{Deserialize, Serialize};

use crate::{Address, MmaInput, Reg};

pub const WARPGROUP: usize = 128;
/// The rows of a warpgroup's matrices.
pub const WARPGROUP_ROWS: usize = 64;
/// The 32-bit words in each row of a panel.
pub const PANEL_WORDS: usize = 32;
/// How many words of the K dimension one step of a matmul consumes.
pub const STEP_WORDS: usize = 8;

/// A matrix of [fragments](crate::Expr::Fragment) in a shared I32 array. Its columns are cut into *panels* of
/// [`PANEL_WORDS`], which lie one after another. [`SharedTile::position`] gives the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SharedTile {
    /// It must be at a multiple of 256 words, unless it [skips steps](Self::skipping), and be the same in all threads.
    pub start: Address,
    /// The rows from the start of one panel to that of the next: a multiple of 8.
    pub height: usize,
    /// Whether a matmul finds its K dimension along the rows, which only 16-bit formats allow. Otherwise each row is a
    /// row or a column of the result, and its words run along K.
    pub rows_are_k: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lhs {
    /// Four I32 for each step: word `c` of the thread's two rows, and then word `c + 4` of both.
    Registers(Vec<Reg>),
    /// The warpgroup's own 64 rows.
    Shared(SharedTile),
}

/// A matmul by a warpgroup: `accumulator = lhs × rhs`, or `accumulator += lhs × rhs` if it `accumulates`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TileMatmul {
    /// Those of `lhs` and `rhs`.
    pub formats: [MmaInput; 2],
    /// The length of the K dimension, in steps of [`STEP_WORDS`].
    pub steps: usize,
    /// Its columns are a multiple of 16. A thread has four registers for every 8 of them: columns `2c` and `2c + 1` of
    /// its first row, and then of its second.
    pub accumulator: Vec<Reg>,
    pub accumulates: bool,
    pub lhs: Lhs,
    pub rhs: SharedTile,
}

/// All the threads of a warpgroup must reach each of these statements, except for `Copy`. In a kernel without
/// [specialised warps](crate::Specialisation), all those of the block must.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TileStatement {
    /// Starts to copy one or four aligned words from a read-only buffer to shared memory. Where `valid` does not hold
    /// it reads nothing, and writes zeros. `from` counts the buffer's own elements, which are a word at most.
    Copy { to: Address, from: Address, words: usize, valid: Reg },
    /// Makes a group of the copies since the last group.
    GroupCopies,
    /// Waits until no more than this many of the thread's latest groups are unfinished.
    AwaitCopies(usize),
    /// Starts a matmul. Until it is awaited its tiles may not be written, and its accumulator may be touched only by
    /// later matmuls that accumulate into the whole of it.
    Multiply(Box<TileMatmul>),
    /// Waits until no more than this many of the latest matmuls are unfinished.
    AwaitMatmuls(usize),
}

impl SharedTile {
    /// The same tile for a matmul that leaves out its first `steps` along K. It must then end within the first panel.
    pub fn skipping(mut self, steps: usize) -> Self {
        self.start.offset += (steps * STEP_WORDS * if self.rows_are_k { 2 * PANEL_WORDS } else { 1 }) as i32;
        self
    }

    /// The words of each row that are skipped.
    pub fn skipped_words(&self) -> usize {
        self.start.offset as usize % PANEL_WORDS
    }

    /// How many words from the tile's start an element lies. This is the 128-byte swizzle: each row permutes its 16-byte
    /// pieces, so that reading a column has no bank conflicts.
    pub fn position(&self, row: usize, word: usize) -> usize {
        (word / PANEL_WORDS * self.height + row) * PANEL_WORDS + ((word % PANEL_WORDS) ^ (row % 8 * 4))
    }
}

impl TileMatmul {
    pub fn columns(&self) -> usize {
        2 * self.accumulator.len()
    }
}

impl TileStatement {
    pub fn operands(&self) -> Vec<Reg> {
        match self {
            Self::Copy { to, from, valid, .. } => vec![to.index, from.index, *valid],
            Self::Multiply(matmul) => match &matmul.lhs {
                Lhs::Registers(words) => [&words[..], &[matmul.rhs.start.index]].concat(),
                Lhs::Shared(tile) => vec![tile.start.index, matmul.rhs.start.index],
            },
            Self::GroupCopies | Self::AwaitCopies(_) | Self::AwaitMatmuls(_) => Vec::new(),
        }
    }
}
