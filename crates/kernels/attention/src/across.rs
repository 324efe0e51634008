//! dQ from a kernel whose rows are keys, so that the scores are computed once for all three gradients.
//!
//! dQ is a sum across the rows, which lie in different threads. So the warpgroups leave each tile's gradients of the
//! scores in shared memory, and each multiplies the transpose of all of them with its [share](Share) of the keys. If other
//! blocks have keys too, each warp then adds its part to a sum in global memory, in its turn: after the block with the
//! last live tile of keys before its own.

use ferrox_ir::{Attention, Matrix, Role};
use ferrox_kernel_ir::{Access, Addend, Address, Array, Binary, Builder, Comparison, PANEL_WORDS, Reg, Sequence};
use ferrox_kernel_ir::{
    SharedTile, Slot, Step, Storage, Turn, Type, Variable, WARP, WARPGROUP, WARPGROUP_ROWS, WarpStatement,
};
use ferrox_tile::{Accumulator, Cursor, Layout, RegisterTile, Ring};
use ferrox_tile::{divide, group_index, offset, store_fragments, warp_index};

use crate::backward::late_scale;
use crate::block::Block;
use crate::footprint::warpgroups;
use crate::live::{List, Tile};
use crate::outputs::Place;
use crate::pipeline::Operands;

/// The threads of a block that clears flags.
const CLEARING_THREADS: usize = 256;

/// A warpgroup's part of a tile of dQ: 64 queries, and some features.
#[derive(Clone, Copy)]
pub struct Share {
    /// The position of dQ among the op's outputs.
    result: usize,
    pub features: usize,
    /// How many warpgroups share out the features of the same queries.
    sharers: usize,
    is_by_turns: bool,
}

/// The memory through which dQ passes.
pub struct Exchange {
    share: Share,
    ring: Ring,
    gradients: Array,
    /// For a sum by turns: each warp's addend, and the flags.
    turns: Option<(Array, Array)>,
}

/// dQ during one head.
pub struct Across<'h> {
    exchange: &'h Exchange,
    /// The warp's next stage to write, and to read.
    cursors: &'h [Cursor; 2],
    operands: &'h Operands<'h>,
    order: List,
    /// The tile whose gradients were stored last, and that whose turn has not ended. Each is negative if there is none.
    stored: Variable,
    unended: Variable,
}

/// The tile whose dQ is to be computed, which may be negative, and its entry in [`Role::TransposedTiles`].
#[derive(Clone, Copy)]
pub struct Due {
    tile: Reg,
    entry: Reg,
}

impl Share {
    /// `None` if the op has no such dQ. Its features are zero if the warpgroups cannot share out a tile.
    pub fn of(op: &Attention) -> Option<Self> {
        let result = op.outputs.iter().position(|output| op.is_across(output))?;
        let (groups, all) = (op.tiling.tile[1] / WARPGROUP_ROWS, op.padded_key_features());
        let sharers = warpgroups(op).checked_div(groups).filter(|&sharers| sharers * groups == warpgroups(op));
        // A share starts with a panel of the keys.
        let sharers = sharers.filter(|&sharers| sharers == 1 || all.is_multiple_of(sharers * 2 * PANEL_WORDS));
        let (features, is_by_turns) =
            (sharers.map_or(0, |sharers| all / sharers), op.is_summed_by_turns(&op.outputs[result]));
        Some(Self { result, features, sharers: sharers.unwrap_or(1), is_by_turns })
    }

    /// Those of the gradients of the scores, and of the addends.
    pub fn shared_words(self, op: &Attention) -> [usize; 2] {
        let [rows, columns] = op.tiling.tile;
        [stages(op) * rows * columns / 2, usize::from(self.is_by_turns) * rows * self.features]
    }
}

fn stages(op: &Attention) -> usize {
    1 + usize::from(op.tiling.lags)
}

fn warps(op: &Attention) -> usize {
    warpgroups(op) * WARPGROUP / WARP
}

/// What must run before the op's kernel. Each warp has a flag for each tile of queries.
pub fn clearing_flags(op: &Attention) -> Sequence {
    if !Share::of(op).is_some_and(|share| share.is_by_turns) {
        return Sequence::default();
    }
    let blocks = (op.heads() * op.tiles()[1] * warps(op)).div_ceil(CLEARING_THREADS);
    let mut b = Builder::new("attention_flags_kernel", CLEARING_THREADS as u32, false);
    let (array, zero, thread, block) =
        (b.buffer(Storage::I32, Access::ReadWrite), b.int(Type::I32, 0), b.thread(), b.block());
    let index = offset(&mut b, thread, &[(block, CLEARING_THREADS)]);
    b.store(Address { array, index, offset: 0 }, &[zero]);
    let step =
        Step { kernel: b.finish().into(), blocks: blocks as u32, buffers: vec![Slot::Scratch(0)], scalars: Vec::new() };
    Sequence { steps: vec![step], scratch_bytes: vec![4 * blocks * CLEARING_THREADS] }
}

impl Exchange {
    pub fn new(block: &mut Block) -> Option<Self> {
        let (op, b) = (block.op, &mut block.b);
        let share = Share::of(op)?;
        let [gradients, addends] = share.shared_words(op).map(|words| words as u32);
        let turns =
            share.is_by_turns.then(|| (b.shared(Storage::F32, addends), b.buffer(Storage::I32, Access::ReadWrite)));
        let ring = Ring::new(b, stages(op), [warps(op); 2]);
        Some(Self { share, ring, gradients: b.shared(Storage::I32, gradients), turns })
    }

    pub fn cursors(&self, block: &mut Block) -> [Cursor; 2] {
        [(); 2].map(|()| self.ring.cursor(&mut block.b))
    }

    fn tile(&self, block: &mut Block, stage: Reg) -> SharedTile {
        let [rows, columns] = block.op.tiling.tile;
        let index = block.b.binary_with(Binary::Mul, stage, (rows * columns / 2) as i64);
        SharedTile { start: Address { array: self.gradients, index, offset: 0 }, height: rows, rows_are_k: true }
    }
}

impl<'h> Across<'h> {
    pub fn new(block: &mut Block, exchange: &'h Exchange, cursors: &'h [Cursor; 2], operands: &'h Operands) -> Self {
        let (order, none) = (List::new(block, Role::TransposedTiles), block.b.int(Type::I32, -1));
        let [stored, unended] = [(); 2].map(|()| block.b.variable(none));
        let across = Self { exchange, cursors, operands, order, stored, unended };
        if block.op.tiling.lags {
            let zeros = vec![block.int(0); block.op.tiling.tile[1] / 4];
            across.store_gradients(block, &zeros);
        }
        across
    }

    /// Says whose dQ is computed with `tile`: its own, or if the kernel lags that of the tile before.
    pub fn due(&self, block: &mut Block, tile: Tile) -> Due {
        let earlier = block.b.get(self.stored);
        block.b.set(self.stored, tile.number);
        self.look_up(block, if block.op.tiling.lags { earlier } else { tile.number })
    }

    /// `start_others` starts `count` matmuls, which hide the exchange. They are not awaited.
    pub fn add_tile(
        &self,
        block: &mut Block,
        gradients: &[Reg],
        due: Due,
        (count, start_others): (usize, impl FnOnce(&mut Block)),
    ) {
        if block.op.tiling.lags {
            let product = self.start_product(block);
            start_others(block);
            self.store_gradients(block, gradients);
            self.finish(block, product, due, count);
        } else {
            self.store_gradients(block, gradients);
            start_others(block);
            let product = self.start_product(block);
            self.finish(block, product, due, 0);
        }
    }

    /// Computes the dQ that lags behind the last tile.
    pub fn drain(&self, block: &mut Block) {
        if block.op.tiling.lags {
            let last = block.b.get(self.stored);
            let (due, product) = (self.look_up(block, last), self.start_product(block));
            self.finish(block, product, due, 0);
        }
    }

    /// Lets the next block add to the sum that this warp added to last.
    pub fn end_turn(&self, block: &mut Block) {
        let (none, nothing) = (block.b.int(Type::I32, -1), block.int(0));
        self.change_turn(block, none, nothing);
    }

    /// The same, and then waits until the sum for `tile` has had the turn of that `number`, if neither is absent.
    fn change_turn(&self, block: &mut Block, tile: Reg, number: Reg) {
        let Some((_, flags)) = self.exchange.turns else { return };
        let (op, warp, zero) = (block.op, warp_index(&mut block.b), block.int(0));
        let own = (block.b.get(self.unended), block.b.binary_with(Binary::Add, block.row_tile, 1));
        let [ended, awaited] = [own, (tile, number)].map(|(tile, number)| {
            let (b, moves) = (&mut block.b, [(block.head, op.tiles()[1] * warps(op)), (tile, warps(op))]);
            let (flag, is_absent) = (
                Address { array: flags, index: offset(b, warp, &moves), offset: 0 },
                b.compare(Comparison::Lt, tile, zero),
            );
            Turn { flag, number: b.select(is_absent, zero, number) }
        });
        block.b.warp(WarpStatement::ChangeTurn { ended, awaited });
        block.b.set(self.unended, tile);
    }

    fn look_up(&self, block: &mut Block, tile: Reg) -> Due {
        let clamped = block.b.binary_with(Binary::Max, tile, 0);
        Due { tile, entry: self.order.load(block, clamped, block.row_tile) }
    }

    fn store_gradients(&self, block: &mut Block, fragments: &[Reg]) {
        let (ring, turn) = (self.exchange.ring, self.cursors[0].take(&mut block.b));
        ring.await_empty(&mut block.b, turn);
        let tile = self.exchange.tile(block, turn.stage);
        store_fragments(&mut block.b, tile, block.lane_row, fragments);
        block.b.warp(WarpStatement::FenceTiles);
        block.b.warp(WarpStatement::Arrive(ring.full(turn.stage)));
    }

    /// Which 64 queries of a tile the thread's warpgroup has, and which share of their features.
    fn place(&self, block: &mut Block) -> (Reg, Reg) {
        let warpgroup = group_index(&mut block.b, WARPGROUP);
        divide(&mut block.b, warpgroup, self.exchange.share.sharers)
    }

    /// Gives the accumulator, and the stage that it reads.
    fn start_product(&self, block: &mut Block) -> (Accumulator, Reg) {
        let (turn, features) = (self.cursors[1].take(&mut block.b), self.exchange.share.features);
        self.exchange.ring.await_full(&mut block.b, turn);
        let (mut gradients, (queries, share)) = (self.exchange.tile(block, turn.stage), self.place(block));
        let (mut keys, b) = (SharedTile { rows_are_k: true, ..self.operands.rows(block, Matrix::Key) }, &mut block.b);
        gradients.start.index = offset(b, gradients.start.index, &[(queries, gradients.position(0, PANEL_WORDS))]);
        keys.start.index = offset(b, keys.start.index, &[(share, keys.height * features / 2)]);
        let registers = b.start_matmul([block.format; 2], keys.height / 16, [gradients, keys], features);
        (Accumulator { layout: Layout::accumulator(1, features), registers }, turn.stage)
    }

    /// `later` matmuls have been started since the product.
    fn finish(&self, block: &mut Block, (product, stage): (Accumulator, Reg), due: Due, later: usize) {
        let (op, none) = (block.op, block.b.int(Type::I32, -1));
        let exists = if op.tiling.lags { block.b.compare(Comparison::Lt, none, due.tile) } else { block.b.truth(true) };
        let before = self.order.read(block, block.row_tile, due.entry).number;
        let (is_first, awaited) =
            (block.b.compare(Comparison::Le, before, none), block.b.binary_with(Binary::Add, before, 1));
        self.change_turn(block, due.tile, awaited);
        block.b.await_matmuls(later);
        block.b.warp(WarpStatement::Arrive(self.exchange.ring.empty(stage)));
        let (product, factor) = (product.get(&mut block.b), late_scale(op, &op.outputs[self.exchange.share.result]));
        block.b.begin_if();
        match self.exchange.turns {
            Some((addends, _)) => self.add(block, &product, factor, addends, (due.tile, is_first)),
            None => self.store(block, &product, factor, due.tile),
        }
        block.b.end_if(exists);
    }

    fn store(&self, block: &mut Block, product: &RegisterTile, factor: f64, tile: Reg) {
        let (op, Share { result, features, .. }, (queries, share)) = (block.op, self.exchange.share, self.place(block));
        let (factor, b) = (block.float(factor), &mut block.b);
        let own = divide(b, block.lane_row, WARPGROUP_ROWS).1;
        let row = offset(b, own, &[(queries, WARPGROUP_ROWS), (tile, op.tiling.tile[1])]);
        let rows = [0, 1].map(|own| b.binary_with(Binary::Add, row, product.layout.rows()[own] as i64));
        let first_column = b.binary_with(Binary::Mul, share, features as i64);
        for (number, first) in (0..op.key_features).step_by(features).enumerate() {
            let place =
                Place { rows, length: op.queries, first_column, columns: features.min(op.key_features - first) };
            // Shares that are whole need only one copy of the code.
            let comparison = if op.key_features.is_multiple_of(features) { Comparison::Le } else { Comparison::Eq };
            if number == 0 || comparison == Comparison::Eq {
                let number = block.int(number);
                let is_own = block.b.compare(comparison, number, share);
                block.b.begin_if();
                block.store_tile(result, product, [factor; 2], &place);
                block.b.end_if(is_own);
            }
        }
    }

    /// A warp's addend is a row of [pieces](Attention::PIECE), in each of which the threads' pairs lie in their order.
    fn add(
        &self,
        block: &mut Block,
        product: &RegisterTile,
        factor: f64,
        addends: Array,
        (tile, is_first): (Reg, Reg),
    ) {
        let (op, Share { result, features, .. }, (queries, share)) = (block.op, self.exchange.share, self.place(block));
        let ([height, _], all, b) = (Attention::PIECE, op.padded_key_features(), &mut block.b);
        let (warp, thread, length) = (warp_index(b), b.thread(), height * features);
        let from = Address { array: addends, index: b.binary_with(Binary::Mul, warp, length as i64), offset: 0 };
        let (lane, scale) = (divide(b, thread, WARP).1, b.float(Type::F32, factor));
        let (index, scaled) = (
            offset(b, from.index, &[(lane, 2)]),
            product.map(|sum, _| if factor == 1.0 { sum } else { b.mul(sum, scale) }),
        );
        for (position, pair) in scaled.registers.chunks(2).enumerate() {
            b.store(Address { index, offset: (2 * WARP * position) as i32, ..from }, pair);
        }
        b.warp(WarpStatement::FenceTiles);
        let (own, zero) = (divide(b, warp, WARPGROUP / WARP).1, b.int(Type::I64, 0));
        let (of_tile, of_head) = (op.tiling.tile[1] * all, op.tiles()[1] * op.tiling.tile[1] * all);
        let moves = [
            (share, length),
            (own, height * all),
            (queries, WARPGROUP_ROWS * all),
            (block.head, of_head),
            (tile, of_tile),
        ];
        let moves = moves.map(|(index, stride)| (b.convert(index, Type::I64, true), stride));
        let to = Address { array: block.results[result], index: offset(b, zero, &moves), offset: 0 };
        b.warp(WarpStatement::Add(Addend { from, to, length: length as u32, is_first }));
    }
}
