//! A block's tiles in shared memory. The rows of each head and the tiles of columns each pass through a ring of stages.
//!
//! A producer warp fills them, running as far ahead as the rings allow. But every warp of a block has the same number of
//! registers, so that warp would leave two warpgroups only 168 each. Where they need more, the first of them also
//! starts the copies, while the tensor cores compute its scores.

use ferrox_ir::{Attention, Matrix, Role};
use ferrox_kernel_ir::{Address, Array, Binary, Comparison, Lhs, PANEL_WORDS, Reg, STEP_WORDS, SharedTile, Storage};
use ferrox_kernel_ir::{Type, Variable, WARP, WARPGROUP, WARPGROUP_ROWS, WarpStatement};
use ferrox_tile::{Accumulator, Copier, Cursor, RegisterTile, Ring, StridedMatrix};
use ferrox_tile::{divide, group_index, offset, warp_index};

use crate::block::Block;
use crate::footprint::{held, row_stages, streamed, tile_shape, warpgroups};
use crate::live::LiveTiles;

/// Tiles of several inputs, which are copied and released together.
struct Stages {
    ring: Ring,
    /// The rows or the columns of scores that a stage is for.
    length: usize,
    tiles: Vec<(Role, Array)>,
}

pub struct Pipeline {
    rows: Stages,
    columns: Stages,
}

/// The state of whoever copies one head's columns.
struct Feeder {
    tiles: LiveTiles,
    /// The tile that was copied last.
    latest: Variable,
    has_ended: Variable,
}

/// What the warpgroups that multiply see of the pipeline, during one head.
pub struct Operands<'p> {
    pipeline: &'p Pipeline,
    row_stage: Reg,
    cursor: &'p Cursor,
    feeder: Option<(Feeder, Cursor)>,
}

impl Stages {
    fn new(block: &mut Block, roles: Vec<Role>, stages: usize, length: usize) -> Self {
        let (op, has_statistics) = (block.op, roles.contains(&Role::RowMax));
        let filling = if block.has_tma { 1 + WARP * usize::from(has_statistics) } else { copying_threads(block) };
        let declare = |role| {
            let [height, words] = tile_shape(op, role, length);
            let storage = if height == 1 { Storage::F32 } else { Storage::I32 };
            (role, block.b.shared(storage, (stages * height * words) as u32))
        };
        let tiles = roles.into_iter().map(declare).collect();
        Self { ring: Ring::new(&mut block.b, stages, [filling, warpgroups(op) * WARPGROUP / WARP]), length, tiles }
    }

    fn tile(&self, block: &mut Block, role: Role, stage: Reg) -> SharedTile {
        let &(_, array) = self.tiles.iter().find(|(own, _)| *own == role).expect("the input has a tile");
        let [height, words] = tile_shape(block.op, role, self.length);
        let index = block.b.binary_with(Binary::Mul, stage, (height * words) as i64);
        SharedTile { start: Address { array, index, offset: 0 }, height, rows_are_k: false }
    }

    /// Fills the next stage with the tile that `number` gives for each input. A negative one is all zeros.
    fn fill(&self, block: &mut Block, cursor: &Cursor, number: impl Fn(Role) -> Reg) {
        let turn = cursor.take(&mut block.b);
        self.ring.await_empty(&mut block.b, turn);
        let (full, shape) = (self.ring.full(turn.stage), |role| tile_shape(block.op, role, self.length));
        let (statistics, matrices): (Vec<_>, Vec<_>) =
            self.tiles.iter().map(|&(role, _)| (role, shape(role))).partition(|(_, [height, _])| *height == 1);
        let mut copier = Copier::Threads(copying_threads(block));
        if block.has_tma {
            let bytes = matrices.iter().map(|(_, [height, words])| 4 * height * words).sum::<usize>();
            block.b.warp(WarpStatement::ArriveExpecting(full, bytes as u32));
            copier = Copier::Tensor(full);
        }
        for &(role, shape) in matrices.iter().chain(&statistics) {
            let (to, first) = (
                self.tile(block, role, turn.stage),
                block.b.binary_with(Binary::Mul, number(role), self.length as i64),
            );
            match shape {
                [1, length] => copy_statistic(block, role, first, to.start, length),
                _ => copy_matrix(block, role, copier, first, (to, shape)),
            }
        }
        if !block.has_tma || !statistics.is_empty() {
            block.b.warp(WarpStatement::ArriveAfterCopies(full));
        }
    }

    fn await_full(&self, block: &mut Block, cursor: &Cursor) -> Reg {
        let turn = cursor.take(&mut block.b);
        self.ring.await_full(&mut block.b, turn);
        if !block.has_tma {
            block.b.warp(WarpStatement::FenceTiles);
        }
        turn.stage
    }
}

impl Pipeline {
    pub fn new(block: &mut Block) -> Self {
        let (op, [rows, columns]) = (block.op, block.op.tiling.tile);
        Self {
            rows: Stages::new(block, held(op), row_stages(op), rows),
            columns: Stages::new(block, streamed(op), op.tiling.stages, columns),
        }
    }

    /// Writes the producer, if there is one, and has `consume` write what the other warps do.
    pub fn run(&self, block: &mut Block, consume: impl FnOnce(&mut Block, &Heads)) {
        let cursors = |block: &mut Block| [&self.rows, &self.columns].map(|stages| stages.ring.cursor(&mut block.b));
        if !block.op.tiling.has_producer {
            let cursors = cursors(block);
            return consume(block, &Heads { pipeline: self, cursors });
        }
        let warp = warp_index(&mut block.b);
        let multiplies = block.b.compare_with(Comparison::Lt, warp, (warpgroups(block.op) * WARPGROUP / WARP) as i64);
        block.b.begin_if();
        let heads = Heads { pipeline: self, cursors: cursors(block) };
        consume(block, &heads);
        let (then, [rows, columns]) = (block.b.begin_else(), cursors(block));
        block.for_each_head(|block| {
            let (feeder, row_tile) = (Feeder::new(block), block.row_tile);
            self.rows.fill(block, &rows, |_| row_tile);
            block.b.begin_loop();
            let has_ended = feeder.has_ended(block);
            block.b.break_if(has_ended);
            feeder.feed(block, &self.columns, &columns);
            block.b.end_loop();
        });
        block.b.end_else(multiplies, then);
    }
}

/// The consumers' places in the two rings.
pub struct Heads<'p> {
    pipeline: &'p Pipeline,
    cursors: [Cursor; 2],
}

impl Heads<'_> {
    /// `body` must have awaited all its matmuls when it ends.
    pub fn for_each(&self, block: &mut Block, body: impl FnOnce(&mut Block, &Operands)) {
        let (Pipeline { rows, columns }, tiling) = (self.pipeline, block.op.tiling);
        block.for_each_head(|block| {
            let feeder = (!tiling.has_producer).then(|| (Feeder::new(block), columns.ring.cursor(&mut block.b)));
            let (row_stage, row_tile) = (block.int(0), block.row_tile);
            let mut operands = Operands { pipeline: self.pipeline, row_stage, cursor: &self.cursors[1], feeder };
            if !tiling.has_producer {
                let copies = is_copying_warp(block);
                block.b.begin_if();
                let cursor = rows.ring.cursor(&mut block.b);
                rows.fill(block, &cursor, |_| row_tile);
                block.b.end_if(copies);
                // One stage is in use, and one is left to a warpgroup that is behind the first.
                (0..tiling.stages.max(3) - 2).for_each(|_| operands.feed(block));
            }
            let row_stage = rows.await_full(block, &self.cursors[0]);
            operands.row_stage = if tiling.run > 1 { row_stage } else { operands.row_stage };
            body(block, &operands);
            if tiling.run > 1 {
                block.b.warp(WarpStatement::Arrive(rows.ring.empty(row_stage)));
            }
        });
    }
}

impl Feeder {
    fn new(block: &mut Block) -> Self {
        let (none, no) = (block.b.int(Type::I32, -1), block.b.truth(false));
        Self { tiles: LiveTiles::new(block), latest: block.b.variable(none), has_ended: block.b.variable(no) }
    }

    fn has_ended(&self, block: &mut Block) -> Reg {
        if lagging(block.op).is_some() {
            return block.b.get(self.has_ended);
        }
        let next = self.tiles.peek(block).number;
        block.b.compare_with(Comparison::Lt, next, 0)
    }

    fn feed(&self, block: &mut Block, stages: &Stages, cursor: &Cursor) {
        let (tile, latest, lagging) = (self.tiles.peek(block), block.b.get(self.latest), lagging(block.op));
        self.tiles.take(block, tile);
        stages.fill(block, cursor, |role| if lagging == Some(role) { latest } else { tile.number });
        let has_ended = block.b.compare_with(Comparison::Lt, tile.number, 0);
        block.b.set(self.latest, tile.number);
        block.b.set(self.has_ended, has_ended);
    }
}

impl Operands<'_> {
    pub fn await_stage(&self, block: &mut Block) -> Reg {
        self.pipeline.columns.await_full(block, self.cursor)
    }

    pub fn release(&self, block: &mut Block, stage: Reg) {
        block.b.warp(WarpStatement::Arrive(self.pipeline.columns.ring.empty(stage)));
    }

    /// Starts the matmuls of rows and columns: the scores, and perhaps their gradients.
    pub fn start_scores(&self, block: &mut Block, stage: Reg) -> Vec<Accumulator> {
        let (op, warpgroup) = (block.op, group_index(&mut block.b, WARPGROUP));
        let start = |[matrix, partner]: [Matrix; 2]| {
            let mut rows = self.rows(block, matrix);
            rows.start.index = offset(&mut block.b, rows.start.index, &[(warpgroup, WARPGROUP_ROWS * PANEL_WORDS)]);
            let tiles = [rows, self.pipeline.columns.tile(block, Role::Matrix(partner), stage)];
            let steps = op.features(partner).div_ceil(STEP_WORDS * block.format.per_fragment());
            let registers = block.b.start_matmul([block.format; 2], steps, tiles, op.tiling.tile[1]);
            Accumulator { layout: block.layout.clone(), registers }
        };
        let scores = op.factors().into_iter().map(start).collect();
        self.feed(block);
        scores
    }

    /// Starts to add a stage's tile to `sums`, by weights that are [fragments](RegisterTile::fragments).
    pub fn start_summing(&self, block: &mut Block, stage: Reg, role: Role, weights: Vec<Reg>, sums: &Accumulator) {
        let rows_are_k = matches!(role, Role::Matrix(_));
        let tile = SharedTile { rows_are_k, ..self.pipeline.columns.tile(block, role, stage) };
        let (steps, operands) = (weights.len() / 4, (Lhs::Registers(weights), tile));
        block.b.start_accumulation([block.format; 2], steps, operands, &sums.registers);
    }

    /// All the block's rows of a matrix.
    pub fn rows(&self, block: &mut Block, matrix: Matrix) -> SharedTile {
        self.pipeline.rows.tile(block, Role::Matrix(matrix), self.row_stage)
    }

    /// A statistic of the columns, for each of the thread's scores.
    pub fn statistic(&self, block: &mut Block, role: Role, stage: Reg) -> RegisterTile {
        let start = self.pipeline.columns.tile(block, role, stage).start;
        let index = block.b.add(start.index, block.lane_column);
        let pair = |column: usize| Address { index, offset: column as i32, ..start };
        RegisterTile::load(&mut block.b, &block.layout, 2, |_, _, column| pair(column))
    }

    /// Where there is no producer, starts to fill one more stage.
    fn feed(&self, block: &mut Block) {
        let Some((feeder, cursor)) = &self.feeder else { return };
        let copies = is_copying_warp(block);
        block.b.begin_if();
        let (has_ended, always) = (feeder.has_ended(block), block.b.truth(true));
        let goes_on = block.b.xor(has_ended, always);
        block.b.begin_if();
        feeder.feed(block, &self.pipeline.columns, cursor);
        block.b.end_if(goes_on);
        block.b.end_if(copies);
    }
}

/// If the forward kernel lags, each stage has the values of the tile before its keys', and one more stage follows.
fn lagging(op: &Attention) -> Option<Role> {
    op.summed_role(&op.outputs[0]).filter(|_| op.is_forward() && op.tiling.lags)
}

fn copying_threads(block: &Block) -> usize {
    if block.has_tma || block.op.tiling.has_producer { WARP } else { WARPGROUP }
}

fn is_copying_warp(block: &mut Block) -> Reg {
    let (threads, warp) = (copying_threads(block), warp_index(&mut block.b));
    block.b.compare_with(Comparison::Lt, warp, (threads / WARP) as i64)
}

/// Starts to copy the queries or keys from `first` on.
fn copy_matrix(block: &mut Block, role: Role, copier: Copier, first: Reg, (to, shape): (SharedTile, [usize; 2])) {
    let (Role::Matrix(matrix) | Role::Transposed(matrix)) = role else { unreachable!("{role:?} is no matrix") };
    let (op, input, zero) = (block.op, block.input(role), block.int(0));
    let length = if matches!(matrix, Matrix::Query | Matrix::Cotangent) { op.queries } else { op.keys };
    let mut source = StridedMatrix {
        buffer: block.inputs[input],
        origin: block.start(input, Attention::PAGE_UNIT / op.element.bytes()),
        format: block.format,
        shape: [length, op.features(matrix)],
        row_bytes: block.strides(input)[0] * op.element.bytes(),
    };
    if role == Role::Transposed(matrix) {
        source.shape = [op.features(matrix), length.next_multiple_of(shape[1])];
        return source.copy(&mut block.b, copier, [zero, first], to, shape);
    }
    let paging = op.inputs.iter().enumerate().find_map(|(pages, input)| match input.role {
        Role::Pages(own, rows) if own == matrix => Some((pages, rows)),
        _ => None,
    });
    let Some((pages, rows)) = paging else { return source.copy(&mut block.b, copier, [first, zero], to, shape) };
    let part = if rows == length { shape[0] } else { rows.min(shape[0]) };
    let locate = |below: usize| {
        let row = block.b.binary_with(Binary::Add, first, below as i64);
        if rows == length {
            return (below, row, block.load(pages, &[zero]));
        }
        let (b, past) = (&mut block.b, rows as i64);
        let (exists, (page, within)) =
            (b.compare_with(Comparison::LtUnsigned, row, length as i64), divide(b, row, rows));
        let past = b.int(Type::I32, past);
        let (page, row) = (b.select(exists, page, zero), b.select(exists, within, past));
        (below, row, block.load(pages, &[page]))
    };
    for (below, row, distance) in (0..shape[0]).step_by(part).map(locate).collect::<Vec<_>>() {
        let page =
            StridedMatrix { origin: block.b.add(source.origin, distance), shape: [rows, source.shape[1]], ..source };
        let start = Address { offset: to.position(below, 0) as i32, ..to.start };
        page.copy(&mut block.b, copier, [row, zero], SharedTile { start, ..to }, [part, shape[1]]);
    }
}

/// Each thread takes single words, so they need no alignment.
fn copy_statistic(block: &mut Block, role: Role, first: Reg, to: Address, length: usize) {
    let (threads, thread) = (copying_threads(block), block.b.thread());
    let own = divide(&mut block.b, thread, threads).1;
    let takes_part =
        if length < threads { block.b.compare_with(Comparison::Lt, own, length as i64) } else { block.b.truth(true) };
    for beyond in (0..length).step_by(threads) {
        let column = block.b.binary_with(Binary::Add, own, beyond as i64);
        let (query, index) = (block.b.add(first, column), block.b.add(to.index, column));
        let exists = block.b.compare_with(Comparison::Lt, query, block.op.queries as i64);
        let from = block.address(block.input(role), &[query]);
        block.b.when(takes_part, |b| b.start_copy(Address { index, ..to }, from, 1, exists));
    }
}
