//! The statements on tiles, and those of specialised warps.

use super::{Builder, Variable};
use crate::{Address, Lhs, MmaInput, Reg, SharedTile, Specialisation, Statement, TensorMap, TileMatmul};
use crate::{TileStatement, WarpStatement};

impl Builder {
    /// Allows the statements on tiles. See [`crate::Kernel::resident_blocks`].
    pub fn use_tiles(&mut self, resident_blocks: u32) {
        (self.kernel.resident_blocks, self.kernel.is_short_running) = (Some(resident_blocks), false);
    }

    /// Allows the statements of specialised warps too. Unless [`Self::use_tiles`] has said otherwise, the block has a
    /// multiprocessor to itself.
    pub fn specialise(&mut self, cluster: u32) {
        self.use_tiles(self.kernel.resident_blocks.unwrap_or(1));
        self.specialisation().cluster = cluster;
    }

    /// Declares `count` barrier objects, and returns the index of the first.
    pub fn barrier_objects(&mut self, count: usize, arrivals: usize) -> u32 {
        let barriers = &mut self.specialisation().barriers;
        barriers.extend(vec![arrivals as u32; count]);
        (barriers.len() - count) as u32
    }

    /// Declares a tensor map unless there is such a one, and returns its index.
    pub fn tensor_map(&mut self, map: TensorMap) -> u32 {
        let maps = &mut self.specialisation().tensor_maps;
        let index = maps.iter().position(|&other| other == map).unwrap_or(maps.len());
        maps.extend((index == maps.len()).then_some(map));
        index as u32
    }

    pub fn warp(&mut self, statement: WarpStatement) {
        self.emit(Statement::Warp(statement));
    }

    fn specialisation(&mut self) -> &mut Specialisation {
        self.kernel.specialisation.get_or_insert_default()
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

    /// Starts the matmul of two tiles, and returns its accumulator, which has `columns` columns.
    pub fn start_matmul(
        &mut self,
        formats: [MmaInput; 2],
        steps: usize,
        [lhs, rhs]: [SharedTile; 2],
        columns: usize,
    ) -> Vec<Variable> {
        let accumulator: Vec<_> =
            (0..columns / 2).map(|_| self.register(formats[0].accumulator(), self.depth())).collect();
        let variables = accumulator.iter().copied().map(Variable).collect();
        self.multiply(TileMatmul { formats, steps, accumulator, accumulates: false, lhs: Lhs::Shared(lhs), rhs });
        variables
    }

    /// Starts to add the matmul of `lhs` and `rhs` to `accumulator`.
    pub fn start_accumulation(
        &mut self,
        formats: [MmaInput; 2],
        steps: usize,
        (lhs, rhs): (Lhs, SharedTile),
        accumulator: &[Variable],
    ) {
        let accumulator = accumulator.iter().map(|variable| variable.0).collect();
        self.multiply(TileMatmul { formats, steps, accumulator, accumulates: true, lhs, rhs });
    }

    pub fn await_matmuls(&mut self, unfinished: usize) {
        self.emit(Statement::Tile(TileStatement::AwaitMatmuls(unfinished)));
    }

    fn multiply(&mut self, matmul: TileMatmul) {
        self.emit(Statement::Tile(TileStatement::Multiply(Box::new(matmul))));
    }
}
