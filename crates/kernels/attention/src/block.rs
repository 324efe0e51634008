//! A block's place in the op, and its arrays in global memory.

use ferrox_device_model::Target;
use ferrox_ir::{Attention, AttentionInput, ElementType, Matrix, Role, row_major_strides};
use ferrox_kernel_ir::{Access, Address, Array, Binary, Builder, Comparison, MmaInput, Reg, Storage, Type, Variable};
use ferrox_tile::{Accumulator, Coordinate, Layout, divide, offset};

use crate::tiling::AttentionTiling;

pub struct Block<'a> {
    pub b: Builder,
    pub op: &'a Attention,
    pub tiling: AttentionTiling,
    pub format: MmaInput,
    pub inputs: Vec<Input<'a>>,
    results: Vec<Array>,
    coordinates: Vec<Reg>,
    pub first_row: Coordinate,
    /// That of a tile of scores.
    pub layout: Layout,
    /// The thread's two rows, which may be beyond the last.
    rows: [Reg; 2],
    /// The first of the thread's columns in a tile, with its range and as a register.
    pub first_column: Coordinate,
    pub lane_column: Reg,
}

#[derive(Clone, Copy)]
pub struct Input<'a> {
    array: Array,
    /// The index of the block's part.
    start: Reg,
    pub layout: &'a AttentionInput,
    /// How many of the operand's elements each of the array's is.
    packing: usize,
}

impl Input<'_> {
    /// Along the first or second axis after the batch, of `rank`.
    pub fn stride(&self, axis: usize, rank: usize) -> usize {
        self.layout.strides[self.layout.strides.len() - rank + axis] / self.packing
    }

    /// The start of the block's part, moved by some indices, each with its stride.
    pub fn address(&self, b: &mut Builder, moves: &[(Reg, usize)]) -> Address {
        Address { array: self.array, index: offset(b, self.start, moves), offset: 0 }
    }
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
        let ((coordinates, first_row), mut terms) = (locate(&mut b, op, tiling, target), op.terms());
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
            let strides = layout.strides.iter().map(|stride| stride / packing);
            let batch: Vec<_> = coordinates.iter().copied().zip(strides).collect();
            let first = b.int(Type::I32, (layout.offset / packing) as i64);
            Input { array: b.buffer(storage, Access::Read), start: offset(&mut b, first, &batch), layout, packing }
        };
        let inputs = op.inputs.iter().map(declare).collect();
        let storages =
            op.result_types().map(|ty| if ty.element == ElementType::F32 { Storage::F32 } else { Storage::I32 });
        let results = storages.map(|storage| b.buffer(storage, Access::ReadWrite)).collect();

        let layout = Layout::accumulator(tiling.warpgroups, tiling.columns);
        let [row, first_column] = layout.corner(&mut b);
        let (lane_column, row) = (first_column.register(&mut b), first_row.plus(&mut b, row).register(&mut b));
        let rows = [0, 1].map(|own| b.binary_with(Binary::Add, row, layout.rows()[own] as i64));
        Self { b, op, tiling, format, inputs, results, coordinates, first_row, layout, rows, first_column, lane_column }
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
        let first_span = self.first_row.in_units_of(&mut self.b, Attention::SPAN);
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
            let address = input.address(&mut self.b, &[(index, input.stride(0, 1))]);
            self.b.load(address, 1)[0]
        })
    }

    /// A zeroed accumulator, for a weighted sum of the rows of `matrix`.
    pub fn accumulator(&mut self, matrix: Matrix) -> Accumulator {
        let (columns, zero) = (self.op.features(matrix).next_multiple_of(16), self.float(0.0));
        Accumulator::from_fn(&Layout::accumulator(self.tiling.warpgroups, columns), |_| self.b.variable(zero))
    }

    pub fn values(&mut self, variables: &[Variable]) -> Vec<Reg> {
        variables.iter().map(|&variable| self.b.get(variable)).collect()
    }

    /// Writes one of the op's outputs: its accumulator, times a factor for each of the thread's rows.
    pub fn store_output(&mut self, result: usize, accumulator: &Accumulator, factors: [Reg; 2]) {
        let (output, array) = (&self.op.outputs[result], self.results[result]);
        let (sums, packing) = (accumulator.get(&mut self.b), 4 / output.element.bytes());
        let mut strides = row_major_strides(&self.op.output_type(output).dims);
        strides.iter_mut().for_each(|stride| *stride /= packing);
        let (row_stride, features) = (strides.remove(output.row_axis), self.op.features(output.summed()));
        let (start, narrow) =
            (self.first_column.in_units_of(&mut self.b, packing), (packing > 1).then_some(self.format));
        self.for_own_rows(start, &strides, row_stride, |block, row, index| {
            let scaled = sums.map(|sum, at| block.b.mul(sum, factors[at.row]));
            scaled.store_row(&mut block.b, (row, features), Address { array, index, offset: 0 }, narrow);
        });
    }

    /// Writes the results that follow O. The four threads of a row agree on them.
    pub fn store_statistics(&mut self, statistics: [[Reg; 2]; 2]) {
        let (zero, strides) = (self.int(0), row_major_strides(&[&self.op.batch[..], &[self.op.queries]].concat()));
        let is_first = self.first_column.is_below(&mut self.b, 0, 1);
        self.b.begin_if();
        self.for_own_rows(zero, &strides, 1, |block, row, index| {
            for (&array, values) in block.results[1..].iter().zip(statistics) {
                block.b.store(Address { array, index, offset: 0 }, &[values[row]]);
            }
        });
        self.b.end_if(is_first);
    }

    /// Runs `body` for each of the thread's rows that exists, with its index in an array of these strides.
    fn for_own_rows(&mut self, start: Reg, strides: &[usize], row_stride: usize, body: impl Fn(&mut Self, usize, Reg)) {
        let batch: Vec<_> = self.coordinates.iter().copied().zip(strides.iter().copied()).collect();
        let start = offset(&mut self.b, start, &batch);
        for (own, row) in self.rows.into_iter().enumerate() {
            let exists = self.b.compare_with(Comparison::Lt, row, self.op.rows_and_columns()[0] as i64);
            self.b.begin_if();
            let index = offset(&mut self.b, start, &[(row, row_stride)]);
            body(self, own, index);
            self.b.end_if(exists);
        }
    }
}

/// The block's index in the batch, and its first row.
///
/// Under a causal mask the last queries and the first keys have the most work, so they go first. That order spans as
/// many heads as have room for their columns in the cache.
fn locate(b: &mut Builder, op: &Attention, tiling: AttentionTiling, target: &Target) -> (Vec<Reg>, Coordinate) {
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
    (coordinates, Coordinate::new(tile, tiles, tiling.rows()))
}
