//! Tiles of matrices in shared memory: the asynchronous copies that fill them, and the products that read them.
//!
//! A **warpgroup** is 128 neighbouring threads. It holds a matrix of 64 rows in registers: in each of its warps, thread
//! `4g + c` has rows `g` and `g + 8` of that warp's 16. These statements need sm_80, and overlap products only on sm_90.

use serde::{Deserialize, Serialize};

use crate::{Address, MmaInput, Reg};

pub const WARPGROUP: usize = 128;
/// The rows of a warpgroup's matrices.
pub const WARPGROUP_ROWS: usize = 64;
/// The 32-bit words in each row of a panel.
pub const PANEL_WORDS: usize = 32;
/// How many words of each row one step of a product consumes.
pub const STEP_WORDS: usize = 8;

/// A matrix of [fragments](crate::Expr::Fragment) in a shared I32 array, cut into panels that lie one after another. See [`SharedTile::position`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SharedTile {
    /// A multiple of 256 words, which is the same in all threads.
    pub start: Address,
    /// The rows from the start of one panel to that of the next: a multiple of 8.
    pub height: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lhs {
    /// Four I32 for each step: word `c` of the thread's two rows, and then word `c + 4` of both.
    Registers(Vec<Reg>),
    /// The rows of each warpgroup in turn.
    Shared(SharedTile),
}

/// `sums (+)= lhs × rhs`, in each warpgroup.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TileProduct {
    pub format: MmaInput,
    pub steps: usize,
    /// Four F32 for every 8 columns, of which there are a multiple of 16: columns `2c` and `2c + 1` of the thread's
    /// first row, and then of its second.
    pub sums: Vec<Reg>,
    pub accumulates: bool,
    pub lhs: Lhs,
    pub rhs: SharedTile,
    /// Whether the tile's rows are summed over, which only 16-bit formats allow. Otherwise each makes one column.
    pub sums_rows: bool,
}

/// All of a block's threads must reach each of these but `Copy`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TileStatement {
    /// Starts to copy one or four aligned words from a read-only buffer to shared memory. Where `valid` does not hold
    /// it reads nothing, and writes zeros.
    Copy { to: Address, from: Address, words: usize, valid: Reg },
    /// Makes a group of the copies since the last group.
    GroupCopies,
    /// Waits until no more than this many of the thread's latest groups are unfinished.
    AwaitCopies(usize),
    /// Starts a product. Until it is awaited its sums may not be touched, nor its tiles written.
    Multiply(Box<TileProduct>),
    /// Waits until no more than this many of the latest products are unfinished.
    AwaitProducts(usize),
}

impl SharedTile {
    /// How far a word is from the start. Each row permutes its 16-byte pieces, so that a column spans all banks.
    pub fn position(&self, row: usize, word: usize) -> usize {
        (word / PANEL_WORDS * self.height + row) * PANEL_WORDS + ((word % PANEL_WORDS) ^ (row % 8 * 4))
    }
}

impl TileProduct {
    pub fn columns(&self) -> usize {
        2 * self.sums.len()
    }
}

impl TileStatement {
    pub fn operands(&self) -> Vec<Reg> {
        match self {
            Self::Copy { to, from, valid, .. } => vec![to.index, from.index, *valid],
            Self::Multiply(product) => match &product.lhs {
                Lhs::Registers(words) => [&words[..], &[product.rhs.start.index]].concat(),
                Lhs::Shared(tile) => vec![tile.start.index, product.rhs.start.index],
            },
            Self::GroupCopies | Self::AwaitCopies(_) | Self::AwaitProducts(_) => Vec::new(),
        }
    }
}
