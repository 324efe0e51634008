//! A block's place in the op, and its arrays in global memory.

use ferrox_device_model::Target;
use ferrox_ir::{Attention, AttentionInput, ElementType, Matrix, Role, row_major_strides};
use ferrox_kernel_ir::{
    Access, Address, Array, Binary, Builder, Comparison, MmaInput, Reg, Storage, Type, Unary, Variable, WARP,
};

use crate::tiling::AttentionTiling;

pub struct Block<'a> {
    pub b: Builder,
    pub op: &'a Attention,
    pub tiling: AttentionTiling,
    pub format: MmaInput,
    pub inputs: Vec<Input<'a>>,
    results: Vec<Array>,
    coordinates: Vec<Reg>,
    pub first_row: Reg,
    /// The thread's two rows, which may be beyond the last.
    rows: [Reg; 2],
    /// The first of the thread's columns in a tile.
    pub lane_column: Reg,
}

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub array: Array,
    pub layout: &'a AttentionInput,
    /// How many of the operand's elements each of the array's is.
    packing: usize,
}

impl Input<'_> {
    /// Along the first or second axis after the batch, of `rank`.
    pub fn stride(&self, axis: usize, rank: usize) -> usize {
        self.layout.strides[self.layout.strides.len() - rank + axis] / self.packing
    }
}

/// The position in a tile of a thread's `index`th score: which of its rows, and how far from its first column.
pub fn position(index: usize) -> (usize, usize) {
    (index / 2 % 2, index / 4 * 8 + index % 2)
}

impl<'a> Block<'a> {
    pub fn new(op: &'a Attention, tiling: AttentionTiling, target: &Target) -> Self {
        let name = match op.outputs[0].gradient_of {
            None => "attention_kernel",
            Some(Matrix::Query) => "attention_query_gradient_kernel",
            Some(_) => "attention_key_value_gradient_kernel",
        };
        let mut b = Builder::new(name, tiling.threads() as u32, target.has_special_functions());
        b.use_tiles(tiling.residents as u32);
        let format = match op.element {
            ElementType::Bf16 => MmaInput::Bf16,
            ElementType::F16 => MmaInput::F16,
            _ => MmaInput::Tf32,
        };
        let mut terms = op.terms();
        let declare = |layout: &'a AttentionInput| {
            let (storage, packing) = match layout.role {
                Role::Matrix(_) | Role::Transposed(_) => (Storage::I32, format.per_fragment()),
                Role::RowMax | Role::LogSum | Role::Correction => (Storage::F32, 1),
                Role::Term => (
                    terms
                        .next()
                        .filter(|&term| term != ElementType::Bool)
                        .map_or(Storage::I32, ferrox_elementwise::storage),
                    1,
                ),
                Role::Start | Role::End => (Storage::I32, 1),
            };
            Input { array: b.buffer(storage, Access::Read), layout, packing }
        };
        let inputs = op.inputs.iter().map(declare).collect();
        let storages =
            op.result_types().map(|ty| if ty.element == ElementType::F32 { Storage::F32 } else { Storage::I32 });
        let results = storages.map(|storage| b.buffer(storage, Access::ReadWrite)).collect();

        let (coordinates, first_row) = locate(&mut b, op, tiling, target);
        let thread = b.thread();
        let (warp, lane) = divide(&mut b, thread, WARP);
        let (lane_row, quarter) = divide(&mut b, lane, 4);
        let row = offset(&mut b, first_row, &[(warp, 16), (lane_row, 1)]);
        let (rows, lane_column) = ([row, b.binary_with(Binary::Add, row, 8)], b.binary_with(Binary::Mul, quarter, 2));
        Self { b, op, tiling, format, inputs, results, coordinates, first_row, rows, lane_column }
    }

    pub fn int(&mut self, value: usize) -> Reg {
        self.b.int(Type::I32, value as i64)
    }

    pub fn float(&mut self, value: f64) -> Reg {
        self.b.float(Type::F32, value)
    }

    pub fn input(&self, role: Role) -> Input<'a> {
        *self.inputs.iter().find(|input| input.layout.role == role).expect("the op has every input that it needs")
    }

    /// The index of the block's part of `input`, moved by some indices, each with its stride.
    pub fn index(&mut self, input: Input, moves: &[(Reg, usize)]) -> Reg {
        let strides = input.layout.strides.iter().map(|stride| stride / input.packing);
        let batch: Vec<_> = self.coordinates.iter().copied().zip(strides).collect();
        let start = self.int(input.layout.offset / input.packing);
        offset(&mut self.b, start, &[&batch, moves].concat())
    }

    /// The thread's rows, where the last stands in for those beyond it.
    pub fn clamped_rows(&mut self) -> [Reg; 2] {
        let length = self.op.rows_and_columns()[0];
        match length.is_multiple_of(self.tiling.rows()) {
            true => self.rows,
            false => self.rows.map(|row| self.b.binary_with(Binary::Min, row, length as i64 - 1)),
        }
    }

    /// The first tile of columns that the block needs, and the one after the last.
    pub fn live_tiles(&mut self) -> [Reg; 2] {
        let ([rows, columns], width) = (self.op.rows_and_columns(), self.tiling.columns);
        let all = self.int(columns.div_ceil(width));
        if !self.inputs.iter().any(|input| input.layout.role == Role::Start) {
            return [self.int(0), all];
        }
        let first_span = divide(&mut self.b, self.first_row, Attention::SPAN).0;
        let bounds = [(Role::Start, Binary::Min, 0), (Role::End, Binary::Max, width - 1)];
        let [start, end] = bounds.map(|(role, widest, rounding)| {
            let mut bound = None;
            for span in 0..self.tiling.rows() / Attention::SPAN {
                let span = self.b.binary_with(Binary::Add, first_span, span as i64);
                let span = self.b.binary_with(Binary::Min, span, rows.div_ceil(Attention::SPAN) as i64 - 1);
                let [own] = self.load_each(role, [span]);
                bound = Some(bound.map_or(own, |other| self.b.binary(widest, own, other)));
            }
            let rounding = self.int(rounding);
            let column = offset(&mut self.b, rounding, &[(bound.expect("a block has rows"), Attention::SPAN)]);
            divide(&mut self.b, column, width).0
        });
        [start, self.b.min(end, all)]
    }

    /// Elements of an input that has one axis after the batch.
    pub fn load_each<const N: usize>(&mut self, role: Role, indices: [Reg; N]) -> [Reg; N] {
        let input = self.input(role);
        indices.map(|index| {
            let index = self.index(input, &[(index, input.stride(0, 1))]);
            self.b.load(Address { array: input.array, index, offset: 0 }, 1)[0]
        })
    }

    /// Zeroed accumulators, for a weighted sum of the rows of `matrix`.
    pub fn accumulators(&mut self, matrix: Matrix) -> Vec<Variable> {
        let zero = self.float(0.0);
        (0..self.op.features(matrix).next_multiple_of(16) / 2).map(|_| self.b.variable(zero)).collect()
    }

    pub fn values(&mut self, variables: &[Variable]) -> Vec<Reg> {
        variables.iter().map(|&variable| self.b.get(variable)).collect()
    }

    /// Rounds a tile of weights to the fragments of a matmul's A operand.
    pub fn pack(&mut self, weights: &[Reg]) -> Vec<Reg> {
        let (b, format) = (&mut self.b, self.format);
        match format {
            MmaInput::Tf32 => {
                let reordered = weights.chunks(4).flat_map(|four| [four[0], four[2], four[1], four[3]]);
                reordered.map(|weight| b.fragment(format, &[weight])).collect()
            }
            MmaInput::Bf16 => weights.chunks(2).map(|pair| b.fragment(format, pair)).collect(),
            _ => {
                let halves: Vec<_> = weights.iter().map(|&weight| b.unary(Unary::EncodeF16, weight)).collect();
                halves.chunks(2).map(|pair| b.fragment(format, pair)).collect()
            }
        }
    }

    /// Writes one of the op's outputs: its accumulators, times a factor for each of the thread's rows.
    pub fn store_output(&mut self, result: usize, accumulators: &[Variable], factors: [Reg; 2]) {
        let (output, array) = (&self.op.outputs[result], self.results[result]);
        let (accumulators, packing) = (self.values(accumulators), 4 / output.element.bytes());
        let mut strides = row_major_strides(&self.op.output_type(output).dims);
        strides.iter_mut().for_each(|stride| *stride /= packing);
        let (row_stride, features) = (strides.remove(output.row_axis), self.op.features(output.summed()));
        let start = divide(&mut self.b, self.lane_column, packing).0;
        self.for_own_rows(start, &strides, row_stride, |block, half, index| {
            for (eighth, four) in accumulators.chunks(4).take(features / 8).enumerate() {
                let pair = [0, 1].map(|column| block.b.mul(four[2 * half + column], factors[half]));
                let words = if packing == 1 { pair.to_vec() } else { block.pack(&pair) };
                block.b.store(Address { array, index, offset: (8 * eighth / packing) as i32 }, &words);
            }
        });
    }

    /// Writes the results that follow O. The four threads of a row agree on them.
    pub fn store_statistics(&mut self, statistics: [[Reg; 2]; 2]) {
        let (zero, strides) = (self.int(0), row_major_strides(&[&self.op.batch[..], &[self.op.queries]].concat()));
        let is_first = self.b.compare(Comparison::Eq, self.lane_column, zero);
        self.b.begin_if();
        self.for_own_rows(zero, &strides, 1, |block, half, index| {
            for (&array, values) in block.results[1..].iter().zip(statistics) {
                block.b.store(Address { array, index, offset: 0 }, &[values[half]]);
            }
        });
        self.b.end_if(is_first);
    }

    /// Runs `body` for each of the thread's rows that exists, with its index in an array of these strides.
    fn for_own_rows(&mut self, start: Reg, strides: &[usize], row_stride: usize, body: impl Fn(&mut Self, usize, Reg)) {
        let batch: Vec<_> = self.coordinates.iter().copied().zip(strides.iter().copied()).collect();
        let start = offset(&mut self.b, start, &batch);
        for (half, row) in self.rows.into_iter().enumerate() {
            let exists = self.b.compare_with(Comparison::Lt, row, self.op.rows_and_columns()[0] as i64);
            self.b.begin_if();
            let index = offset(&mut self.b, start, &[(row, row_stride)]);
            body(self, half, index);
            self.b.end_if(exists);
        }
    }
}

/// The block's index in the batch, and its first row.
///
/// Under a causal mask the last queries and the first keys have the most work, so they go first. That order spans as
/// many heads as have room for their columns in the cache.
fn locate(b: &mut Builder, op: &Attention, tiling: AttentionTiling, target: &Target) -> (Vec<Reg>, Reg) {
    let ([rows, columns], heads) = (op.rows_and_columns(), op.batch.iter().product::<usize>());
    let head_bytes = columns * (op.key_features + op.value_features) * op.element.bytes();
    let room = (target.last_level_cache_bytes / 2 / head_bytes).clamp(1, heads);
    let together = (1..=room).rfind(|&count| heads.is_multiple_of(count)).unwrap_or(1);
    let (tiles, block) = (rows.div_ceil(tiling.rows()), b.block());
    let (rest, member) = divide(b, block, together);
    let (group, mut tile) = divide(b, rest, tiles);
    if !op.rows_are_keys() {
        let last = b.int(Type::I32, tiles as i64 - 1);
        tile = b.sub(last, tile);
    }
    let mut head = offset(b, member, &[(group, together)]);
    let mut coordinates = vec![head; op.batch.len()];
    for (coordinate, &size) in coordinates.iter_mut().zip(&op.batch).rev() {
        (head, *coordinate) = divide(b, head, size);
    }
    (coordinates, b.binary_with(Binary::Mul, tile, tiling.rows() as i64))
}

/// The quotient and the remainder of a number that is not negative.
pub fn divide(b: &mut Builder, number: Reg, divisor: usize) -> (Reg, Reg) {
    let bits = divisor.next_power_of_two().ilog2() as i64;
    if divisor.is_power_of_two() {
        return (
            b.binary_with(Binary::ShiftRightUnsigned, number, bits),
            b.binary_with(Binary::And, number, divisor as i64 - 1),
        );
    }
    let scaled = b.binary_with(Binary::MulHighUnsigned, number, (1 << (31 + bits)) / divisor as i64 + 1);
    let quotient = b.binary_with(Binary::ShiftRightUnsigned, scaled, bits - 1);
    let multiple = b.binary_with(Binary::Mul, quotient, divisor as i64);
    (quotient, b.sub(number, multiple))
}

/// `start`, plus each index times its stride.
pub fn offset(b: &mut Builder, start: Reg, moves: &[(Reg, usize)]) -> Reg {
    moves.iter().filter(|(_, stride)| *stride != 0).fold(start, |sum, &(index, stride)| {
        let distance = b.binary_with(Binary::Mul, index, stride as i64);
        b.add(sum, distance)
    })
}
