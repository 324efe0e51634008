//! The rules for asynchronous copies and tile matmuls.

use super::{Checked, Verifier, require};
use crate::{Array, Lhs, MmaInput, SharedTile, TileMatmul, TileStatement, Type, WARPGROUP};

/// The largest N of PTX's `wgmma.mma_async`.
const MOST_COLUMNS: usize = 256;

impl Verifier<'_> {
    pub(super) fn tile_statement(&mut self, statement: &TileStatement) -> Checked {
        require!(self.kernel.resident_blocks.is_some(), "a tile statement needs a kernel with resident blocks");
        match *statement {
            TileStatement::Copy { to, from, words, valid } => {
                let sizes = [self.storage(to)?.bytes(), self.storage(from)?.bytes()];
                let copies_words = sizes[0] == 4 && sizes[1] <= 4 && matches!(words, 1 | 4);
                require!(copies_words, "it does not copy one or four 32-bit words");
                require!(matches!(to.array, Array::Shared(_)), "{to} is not in shared memory");
                require!(!self.is_writable(from.array), "{from} is not in a read-only buffer");
                self.read_as(&[valid], Type::Pred)
            }
            TileStatement::Multiply(ref matmul) => self.matmul(matmul),
            TileStatement::GroupCopies | TileStatement::AwaitCopies(_) | TileStatement::AwaitMatmuls(_) => Ok(()),
        }
    }

    fn matmul(&mut self, matmul: &TileMatmul) -> Checked {
        let TileMatmul { formats: [format, other], steps, accumulator: accumulators, accumulates, lhs, rhs } = matmul;
        // Warps with other roles may follow the last warpgroup.
        if self.kernel.specialisation.is_none() || (self.kernel.threads as usize) < WARPGROUP {
            self.threads_in_groups_of(WARPGROUP)?;
        }
        let columns = matmul.columns();
        let has_shape = *steps > 0 && (1..=MOST_COLUMNS).contains(&columns) && columns.is_multiple_of(16);
        require!(has_shape, "no matmul has {steps} steps and {columns} columns");
        require!(format.goes_with(*other), "no matmul takes {format:?} and {other:?}");
        match lhs {
            Lhs::Shared(tile) => self.tile(tile, *format)?,
            Lhs::Registers(words) => {
                let count = words.len();
                require!(steps.checked_mul(4) == Some(count), "{steps} steps take four registers each, not {count}");
                self.read_as(words, Type::I32)?;
            }
        }
        self.tile(rhs, *format)?;
        if *accumulates {
            self.read_as(accumulators, format.accumulator())?;
        }
        accumulators.iter().try_for_each(|&accumulator| self.assign(accumulator, format.accumulator()))
    }

    fn tile(&self, &SharedTile { start, height, rows_are_k }: &SharedTile, format: MmaInput) -> Checked {
        require!(!rows_are_k || format.bytes() == 2, "a {format:?} tile cannot have its K dimension along the rows");
        require!(height.is_multiple_of(8), "a tile's height is {height}, not a multiple of 8");
        self.shared_word(start)
    }
}
