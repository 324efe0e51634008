//! Walks through the live tiles of a block's segment, from the last to the first, by the list in [`Role::Tiles`].

use ferrox_ir::Role;
use ferrox_kernel_ir::{Binary, Comparison, Reg, Type, Variable};

use crate::block::Block;

#[derive(Clone, Copy)]
pub struct Tile {
    /// Negative once the segment has no more.
    pub number: Reg,
    pub is_masked: Reg,
}

/// One of the op's two lists. An entry is loaded well before it is [read](List::read), so that nothing waits for it.
#[derive(Clone, Copy)]
pub struct List {
    input: Option<usize>,
    /// Whether the current head may follow the list.
    is_followed: Reg,
}

pub struct LiveTiles {
    list: List,
    first: Reg,
    /// The tile that was taken last, and the list's entry for it.
    latest: Variable,
    entry: Variable,
}

impl List {
    pub fn new(block: &mut Block, role: Role) -> Self {
        let input = block.find(role);
        let is_followed = match block.find(Role::SkipsTiles) {
            Some(flag) => {
                let flag = block.load(flag, &[]);
                block.b.compare_with(Comparison::Ne, flag, 0)
            }
            None => block.b.truth(input.is_some()),
        };
        Self { input, is_followed }
    }

    /// The entry for what comes before `tile` in `row`.
    pub fn load(self, block: &mut Block, row: Reg, tile: Reg) -> Reg {
        self.input.map_or(tile, |input| block.load(input, &[row, tile]))
    }

    /// The live tile before `tile`, given its `entry`.
    pub fn read(self, block: &mut Block, tile: Reg, entry: Reg) -> Tile {
        let b = &mut block.b;
        let (listed, before) = (b.binary_with(Binary::ShiftRight, entry, 1), b.binary_with(Binary::Sub, tile, 1));
        let (bit, always) = (b.binary_with(Binary::And, entry, 1), b.truth(true));
        let is_masked = b.compare_with(Comparison::Ne, bit, 0);
        Tile {
            number: b.select(self.is_followed, listed, before),
            is_masked: b.select(self.is_followed, is_masked, always),
        }
    }
}

impl LiveTiles {
    pub fn new(block: &mut Block) -> Self {
        let (op, list) = (block.op, List::new(block, Role::Tiles));
        let first = block.b.binary_with(Binary::Mul, block.segment, op.tiling.segment as i64);
        let end = block.b.binary_with(Binary::Add, first, op.tiling.segment as i64);
        let end = block.b.binary_with(Binary::Min, end, op.tiles()[1] as i64);
        let entry = list.load(block, block.row_tile, end);
        Self { list, first, latest: block.b.variable(end), entry: block.b.variable(entry) }
    }

    pub fn peek(&self, block: &mut Block) -> Tile {
        let (latest, entry) = (block.b.get(self.latest), block.b.get(self.entry));
        let (tile, b) = (self.list.read(block, latest, entry), &mut block.b);
        let (is_before, none) = (b.compare(Comparison::Lt, tile.number, self.first), b.int(Type::I32, -1));
        Tile { number: b.select(is_before, none, tile.number), ..tile }
    }

    /// Moves past what [`Self::peek`] gave.
    pub fn take(&self, block: &mut Block, tile: Tile) {
        let number = block.b.binary_with(Binary::Max, tile.number, 0);
        let entry = self.list.load(block, block.row_tile, number);
        block.b.set(self.latest, number);
        block.b.set(self.entry, entry);
    }

    pub fn for_each(block: &mut Block, body: impl FnOnce(&mut Block, Tile)) {
        let tiles = Self::new(block);
        block.b.begin_loop();
        let tile = tiles.peek(block);
        let is_done = block.b.compare_with(Comparison::Lt, tile.number, 0);
        block.b.break_if(is_done);
        tiles.take(block, tile);
        body(block, tile);
        block.b.end_loop();
    }
}
