//! A block's tiles in shared memory: its rows, which stay, and two stages through which the columns pass by turns.

use ferrox_ir::{Matrix, Role};
use ferrox_kernel_ir::{
    Address, Array, Binary, Comparison, Lhs, PANEL_WORDS, Reg, STEP_WORDS, SharedTile, Storage, Variable, WARPGROUP,
    WARPGROUP_ROWS,
};

use crate::block::{Block, divide, offset};
use crate::tiling::{STAGES, streamed};

pub struct Pipeline {
    row_tiles: Vec<RowTile>,
    streams: Vec<Stream>,
    /// The tiles of columns that the block takes.
    pub range: [Reg; 2],
    /// The stage that holds the current tile.
    stage: Variable,
}

/// The rows of one factor, and the matrix of columns that they are multiplied with.
struct RowTile {
    tile: SharedTile,
    partner: Matrix,
}

struct Stream {
    role: Role,
    array: Array,
    shape: [usize; 2],
    /// Whether each stage holds the tile before its own, and the first zeros.
    lags: bool,
}

impl Pipeline {
    /// Starts to copy the rows, and the first columns.
    pub fn start(block: &mut Block, lagging: Option<Role>) -> Self {
        let (op, tiling) = (block.op, block.tiling);
        let (zero, always) = (block.int(0), block.b.truth(true));
        // The shuffle tells the assembler that a warp's threads agree, so that descriptors stay in uniform registers.
        let thread = block.b.thread();
        let warpgroup = divide(&mut block.b, thread, WARPGROUP).0;
        let warpgroup = block.b.shuffle_from(warpgroup, zero);
        let own_rows = block.b.binary_with(Binary::Mul, warpgroup, (WARPGROUP_ROWS * PANEL_WORDS) as i64);
        let hold = |[matrix, partner]: [Matrix; 2]| {
            let shape = tiling.tile_shape(op, Role::Matrix(matrix), tiling.rows());
            let array = block.b.shared(Storage::I32, (shape[0] * shape[1]) as u32);
            let (to, first) = (Address { array, index: zero, offset: 0 }, block.first_row);
            copy_matrix(block, Role::Matrix(matrix), to, shape, (first, op.rows_and_columns()[0]), always);
            let start = Address { index: own_rows, ..to };
            RowTile { tile: SharedTile { start, height: shape[0], rows_are_k: false }, partner }
        };
        let row_tiles = op.factors().into_iter().map(hold).collect();
        let declare = |role| {
            let shape = tiling.tile_shape(op, role, tiling.columns);
            let storage = if shape[0] == 1 { Storage::F32 } else { Storage::I32 };
            let array = block.b.shared(storage, (STAGES * shape[0] * shape[1]) as u32);
            Stream { role, array, shape, lags: lagging == Some(role) }
        };
        let streams = streamed(op).into_iter().map(declare).collect();
        let pipeline = Self { row_tiles, streams, range: block.live_tiles(), stage: block.b.variable(zero) };
        pipeline.fill(block, zero, pipeline.range[0], true);
        pipeline
    }

    /// Waits for the current stage. Every thread has then done with the one before.
    pub fn await_stage(&self, block: &mut Block) -> Reg {
        block.b.await_copies(0);
        block.b.barrier();
        block.b.get(self.stage)
    }

    /// Starts to copy the next tile to the other stage, and makes that current.
    pub fn advance(&self, block: &mut Block, stage: Reg, tile: Reg) {
        let (other, next) = (block.b.binary_with(Binary::Xor, stage, 1), block.b.binary_with(Binary::Add, tile, 1));
        self.fill(block, other, next, false);
        block.b.set(self.stage, other);
    }

    /// Starts the matmuls of rows and columns: the scores, and perhaps their gradients.
    pub fn start_scores(&self, block: &mut Block, stage: Reg) -> Vec<Vec<Variable>> {
        let start = |rows: &RowTile| {
            let tiles = [rows.tile, self.tile(block, Role::Matrix(rows.partner), stage)];
            let steps = block.op.features(rows.partner).div_ceil(STEP_WORDS * block.format.per_fragment());
            block.b.start_matmul([block.format; 2], steps, tiles, block.tiling.columns)
        };
        self.row_tiles.iter().map(start).collect()
    }

    /// Starts to add the stage's part of `matrix`, by [packed](Block::pack) weights, to `accumulators`.
    pub fn start_accumulating(
        &self,
        block: &mut Block,
        stage: Reg,
        matrix: Matrix,
        weights: Vec<Reg>,
        accumulators: &[Variable],
    ) {
        let role = block.op.summed_role(matrix);
        let tile = SharedTile { rows_are_k: role == Role::Matrix(matrix), ..self.tile(block, role, stage) };
        block.b.start_accumulation([block.format; 2], weights.len() / 4, (Lhs::Registers(weights), tile), accumulators);
    }

    /// A statistic of the columns, for each of the thread's scores.
    pub fn statistic(&self, block: &mut Block, role: Role, stage: Reg) -> Vec<Reg> {
        let start = self.tile(block, role, stage).start;
        let index = block.b.add(start.index, block.lane_column);
        let pairs = (0..block.tiling.columns as i32)
            .step_by(8)
            .map(|offset| block.b.load(Address { index, offset, ..start }, 2));
        pairs.flat_map(|pair| [pair[0], pair[1], pair[0], pair[1]]).collect()
    }

    fn tile(&self, block: &mut Block, role: Role, stage: Reg) -> SharedTile {
        let stream = self.streams.iter().find(|stream| stream.role == role).expect("the role is streamed");
        let index = block.b.binary_with(Binary::Mul, stage, (stream.shape[0] * stream.shape[1]) as i64);
        SharedTile {
            start: Address { array: stream.array, index, offset: 0 },
            height: stream.shape[0],
            rows_are_k: false,
        }
    }

    fn fill(&self, block: &mut Block, stage: Reg, tile: Reg, is_first: bool) {
        for streams in self.streams.chunk_by(|a, b| a.lags == b.lags) {
            let lags = streams[0].lags;
            let tile = block.b.binary_with(Binary::Sub, tile, i64::from(lags && !is_first));
            let (is_needed, has_data) =
                (block.b.compare(Comparison::Lt, tile, self.range[1]), block.b.truth(!(lags && is_first)));
            let columns =
                (block.b.binary_with(Binary::Mul, tile, block.tiling.columns as i64), block.op.rows_and_columns()[1]);
            block.b.begin_if();
            for &Stream { role, shape, .. } in streams {
                let to = self.tile(block, role, stage).start;
                match role {
                    Role::Matrix(_) | Role::Transposed(_) => copy_matrix(block, role, to, shape, columns, has_data),
                    _ => copy_statistic(block, role, to, columns),
                }
            }
            block.b.end_if(is_needed);
        }
        block.b.group_copies();
    }
}

/// Copies the tile that starts at the `first` of `length` queries or keys, with zeros for what the matrix lacks.
fn copy_matrix(
    block: &mut Block,
    role: Role,
    to: Address,
    [height, words]: [usize; 2],
    (first, length): (Reg, usize),
    has_data: Reg,
) {
    let (input, thread) = (block.input(role), block.b.thread());
    // Eight threads take each row of a panel.
    let (row, piece) = divide(&mut block.b, thread, 8);
    let (word, stride) = (block.b.binary_with(Binary::Mul, piece, 4), input.stride(0, 2));
    let row_in_group = divide(&mut block.b, row, 8).1;
    let swizzled = block.b.xor(piece, row_in_group);
    let target = offset(&mut block.b, to.index, &[(row, PANEL_WORDS), (swizzled, 4)]);
    // Each limit is how many rows or words exist, if not all do.
    let (source, checked_row, row_limit, word_limit) = match role {
        Role::Transposed(matrix) => {
            let source = block.index(input, &[(row, stride), (word, 1), (first, 1)]);
            (source, row, Some(block.op.features(matrix)).filter(|&features| features < height), words)
        }
        Role::Matrix(matrix) => {
            let source = block.index(input, &[(row, stride), (word, 1), (first, stride)]);
            let word_limit = block.op.features(matrix) / block.format.per_fragment();
            (source, block.b.add(row, first), Some(length).filter(|length| length % height != 0), word_limit)
        }
        _ => unreachable!("{role:?} is not a matrix"),
    };
    let tile = SharedTile { start: to, height, rows_are_k: false };
    for rows_before in (0..height).step_by(block.tiling.threads() / 8) {
        for words_before in (0..words).step_by(PANEL_WORDS) {
            let mut valid = has_data;
            let row_check = row_limit.map(|limit| (checked_row, limit as i64 - rows_before as i64));
            let word_check =
                (word_limit < words_before + PANEL_WORDS).then_some((word, word_limit as i64 - words_before as i64));
            for (index, limit) in row_check.into_iter().chain(word_check) {
                let exists = block.b.compare_with(Comparison::Lt, index, limit);
                valid = block.b.and(valid, exists);
            }
            let from =
                Address { array: input.array, index: source, offset: (rows_before * stride + words_before) as i32 };
            let to = Address { index: target, offset: tile.position(rows_before, words_before) as i32, ..to };
            block.b.start_copy(to, from, 4, valid);
        }
    }
}

fn copy_statistic(block: &mut Block, role: Role, to: Address, (first, length): (Reg, usize)) {
    let (input, thread) = (block.input(role), block.b.thread());
    let column = block.b.add(first, thread);
    let from = Address { array: input.array, index: block.index(input, &[(column, input.stride(0, 1))]), offset: 0 };
    let to = Address { index: block.b.add(to.index, thread), ..to };
    let exists = block.b.compare_with(Comparison::Lt, column, length as i64);
    let has_column = block.b.compare_with(Comparison::Lt, thread, block.tiling.columns as i64);
    block.b.when(has_column, |b| b.start_copy(to, from, 1, exists));
}
