//! The statements on tiles.

use super::{Builder, Variable};
use crate::{Address, Lhs, MmaInput, Reg, SharedTile, Statement, TileMatmul, TileStatement, Type};

impl Builder {
    /// Allows the statements on tiles. See [`crate::Kernel::resident_blocks`].
    pub fn use_tiles(&mut self, resident_blocks: u32) {
        (self.kernel.resident_blocks, self.kernel.is_short_running) = (Some(resident_blocks), false);
    }

    pub fn start_copy(&mut self, to: Address, from: Address, words: usize, valid: Reg) {
        self.emit(Statement::Tile(TileStatement::Copy { to, from, words, valid }));
    }

    pub fn group_copies(&mut self) {
        self.emit(Statement::Tile(TileStatement::GroupCopies));
    }

    pub fn await_copies(&mut self, unfinished: usize) {
        self.emit(Statement::Tile(TileStatement::AwaitCopies(unfinished)));
    }

    /// Starts the matmul of an M × K tile and a `columns` × K tile, and returns its accumulator.
    pub fn start_matmul(
        &mut self,
        format: MmaInput,
        steps: usize,
        tiles: [SharedTile; 2],
        columns: usize,
    ) -> Vec<Variable> {
        let accumulator: Vec<_> = (0..columns / 2).map(|_| self.register(Type::F32, self.depth())).collect();
        let (variables, [lhs, rhs]) = (accumulator.iter().copied().map(Variable).collect(), tiles);
        self.multiply(TileMatmul {
            format,
            steps,
            sums: accumulator,
            accumulates: false,
            lhs: Lhs::Shared(lhs),
            rhs,
            rhs_is_k_by_n: false,
        });
        variables
    }

    /// Starts to add the matmul of the fragments `lhs` and the tile `rhs` to `accumulator`.
    pub fn start_accumulation(
        &mut self,
        format: MmaInput,
        accumulator: &[Variable],
        lhs: Vec<Reg>,
        rhs: SharedTile,
        rhs_is_k_by_n: bool,
    ) {
        let (steps, sums) = (lhs.len() / 4, accumulator.iter().map(|variable| variable.0).collect());
        self.multiply(TileMatmul {
            format,
            steps,
            sums,
            accumulates: true,
            lhs: Lhs::Registers(lhs),
            rhs,
            rhs_is_k_by_n,
        });
    }

    pub fn await_matmuls(&mut self, unfinished: usize) {
        self.emit(Statement::Tile(TileStatement::AwaitMatmuls(unfinished)));
    }

    fn multiply(&mut self, matmul: TileMatmul) {
        self.emit(Statement::Tile(TileStatement::Multiply(Box::new(matmul))));
    }
}
