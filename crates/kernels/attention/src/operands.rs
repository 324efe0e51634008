//! A block's tiles in shared memory: its rows, which stay, and the columns, which pass through a double buffer. A third
//! stage was measured to gain nothing.

use ferrox_ir::{Matrix, Role};
use ferrox_kernel_ir::{Address, Binary, Lhs, PANEL_WORDS, Reg, STEP_WORDS, SharedTile, Storage};
use ferrox_kernel_ir::{WARPGROUP, WARPGROUP_ROWS};
use ferrox_tile::{Accumulator, Coordinate, DoubleBuffer, RegisterTile, Stream, StridedMatrix, group_index};

use crate::block::Block;
use crate::tiling::streamed;

pub struct Operands {
    /// The warpgroup's rows of each factor, and the matrix of columns that they are multiplied with.
    rows: Vec<(SharedTile, Matrix)>,
    pub columns: DoubleBuffer,
    /// The tiles of columns that the block takes.
    pub range: [Reg; 2],
}

impl Operands {
    /// Starts to copy the rows, and the first columns.
    pub fn start(block: &mut Block, lagging: Option<Role>) -> Self {
        let (op, tiling, zero, always) = (block.op, block.tiling, block.int(0), block.b.truth(true));
        let warpgroup = group_index(&mut block.b, WARPGROUP);
        let own_rows = block.b.binary_with(Binary::Mul, warpgroup, (WARPGROUP_ROWS * PANEL_WORDS) as i64);
        let hold = |[matrix, partner]: [Matrix; 2]| {
            let [height, words] = tiling.tile_shape(op, Role::Matrix(matrix), tiling.rows());
            let (source, b) = (source(block, Role::Matrix(matrix), op.rows_and_columns()[0]), &mut block.b);
            let start = Address { array: b.shared(Storage::I32, (height * words) as u32), index: zero, offset: 0 };
            let (tile, first) =
                (SharedTile { start, height, rows_are_k: false }, [block.first_row, Coordinate::zero(b)]);
            source.copy(b, first, (tile, words), always);
            (SharedTile { start: Address { index: own_rows, ..start }, ..tile }, partner)
        };
        let (rows, range) = (op.factors().into_iter().map(hold).collect(), block.live_tiles());
        let stream = |role| Stream {
            source: source(block, role, op.rows_and_columns()[1]),
            shape: tiling.tile_shape(op, role, tiling.columns),
            axis: if matches!(role, Role::Matrix(_)) { 0 } else { 1 },
            lags: lagging == Some(role),
        };
        let streams = streamed(op).into_iter().map(stream).collect();
        Self { rows, columns: DoubleBuffer::start(&mut block.b, streams, range), range }
    }

    /// Starts the matmuls of rows and columns: the scores, and perhaps their gradients.
    pub fn start_scores(&self, block: &mut Block, stage: Reg) -> Vec<Accumulator> {
        let start = |&(rows, partner): &(SharedTile, Matrix)| {
            let tiles = [rows, self.tile(block, Role::Matrix(partner), stage)];
            let steps = block.op.features(partner).div_ceil(STEP_WORDS * block.format.per_fragment());
            let registers = block.b.start_matmul([block.format; 2], steps, tiles, block.tiling.columns);
            Accumulator { layout: block.layout.clone(), registers }
        };
        self.rows.iter().map(start).collect()
    }

    /// Starts to add the stage's part of `matrix` to `sums`, by weights that are [fragments](RegisterTile::fragments).
    pub fn start_summing(&self, block: &mut Block, stage: Reg, matrix: Matrix, weights: Vec<Reg>, sums: &Accumulator) {
        let role = block.op.summed_role(matrix);
        let tile = SharedTile { rows_are_k: role == Role::Matrix(matrix), ..self.tile(block, role, stage) };
        let (steps, operands) = (weights.len() / 4, (Lhs::Registers(weights), tile));
        block.b.start_accumulation([block.format; 2], steps, operands, &sums.registers);
    }

    /// A statistic of the columns, for each of the thread's scores.
    pub fn statistic(&self, block: &mut Block, role: Role, stage: Reg) -> RegisterTile {
        let start = self.tile(block, role, stage).start;
        let index = block.b.add(start.index, block.lane_column);
        let pair = |column: usize| Address { index, offset: column as i32, ..start };
        RegisterTile::load(&mut block.b, &block.layout, 2, |_, _, column| pair(column))
    }

    fn tile(&self, block: &mut Block, role: Role, stage: Reg) -> SharedTile {
        let stream = streamed(block.op).iter().position(|&other| other == role).expect("the role is streamed");
        self.columns.tile(&mut block.b, stream, stage)
    }
}

/// The block's part of an input that has `length` queries or keys.
fn source(block: &mut Block, role: Role, length: usize) -> StridedMatrix {
    let (op, input) = (block.op, block.input(role));
    let (shape, strides) = match role {
        Role::Matrix(matrix) => ([length, op.features(matrix) / block.format.per_fragment()], [input.stride(0, 2), 1]),
        // Its rows are padded to whole tiles.
        Role::Transposed(matrix) => {
            ([op.features(matrix), length.next_multiple_of(block.tiling.columns)], [input.stride(0, 2), 1])
        }
        _ => ([1, length], [0, input.stride(0, 1)]),
    };
    StridedMatrix { start: input.address(&mut block.b, &[]), shape, strides }
}
