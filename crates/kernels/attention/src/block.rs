//! A block's place in the op, and its inputs in global memory.

use ferrox_device_model::Target;
use ferrox_ir::{Attention, AttentionInput, AttentionPart, ElementType, Matrix, Role, TermSource};
use ferrox_kernel_ir::{Access, Address, Array, Binary, Builder, MmaInput, Reg, Storage, Type};
use ferrox_tile::{Accumulator, Coordinate, Layout, divide, offset};

use crate::footprint::{threads, warpgroups};
use crate::tiling::{has_tma, runs_together};

pub struct Block<'a> {
    pub b: Builder,
    pub op: &'a Attention,
    pub format: MmaInput,
    pub has_tma: bool,
    pub inputs: Vec<Array>,
    pub results: Vec<Array>,
    /// Which run of heads, tile of rows and segment of columns the block has.
    pub run: Reg,
    pub row_tile: Reg,
    pub segment: Reg,
    /// The current head, counted through the whole batch.
    pub head: Reg,
    /// That of a tile of scores.
    pub layout: Layout,
    /// The first of the thread's rows in a tile, and its two rows in the op, which may be beyond the last.
    pub lane_row: Reg,
    pub rows: [Reg; 2],
    /// The first of the thread's columns in a tile, with its range and as a register.
    pub first_column: Coordinate,
    pub lane_column: Reg,
}

impl<'a> Block<'a> {
    pub fn new(op: &'a Attention, target: &Target) -> Self {
        let mut b = Builder::new(name(op), threads(op) as u32, target.has_special_functions());
        b.use_tiles(op.tiling.residents as u32);
        b.specialise(1);
        let format = match op.element {
            ElementType::Bf16 => MmaInput::Bf16,
            ElementType::F16 => MmaInput::F16,
            _ => MmaInput::Tf32,
        };
        let storage = |(position, input): (usize, &AttentionInput)| match input.role {
            Role::RowMax | Role::LogSum | Role::Correction => Storage::F32,
            _ => match op.typed_terms().find(|(_, _, input)| *input == Some(position)) {
                Some((term, element, _)) if term.source != TermSource::Bits => ferrox_elementwise::storage(element),
                _ => Storage::I32,
            },
        };
        let inputs = op.inputs.iter().enumerate().map(|input| b.buffer(storage(input), Access::Read)).collect();
        let storages =
            op.result_types().map(|ty| if ty.element == ElementType::F32 { Storage::F32 } else { Storage::I32 });
        let results = storages.map(|storage| b.buffer(storage, Access::ReadWrite)).collect();

        let ([run, row_tile, segment], layout) =
            (locate(&mut b, op, target), Layout::accumulator(warpgroups(op), op.tiling.tile[1]));
        let [lane_row, first_column] = layout.corner(&mut b);
        let [lane_row, lane_column] = [lane_row, first_column].map(|coordinate| coordinate.register(&mut b));
        let row = offset(&mut b, lane_row, &[(row_tile, op.tiling.tile[0])]);
        let rows = [0, 1].map(|own| b.binary_with(Binary::Add, row, layout.rows()[own] as i64));
        let has_tma = has_tma(target);
        let head = run;
        Self {
            b,
            op,
            format,
            has_tma,
            inputs,
            results,
            run,
            row_tile,
            segment,
            head,
            layout,
            lane_row,
            rows,
            first_column,
            lane_column,
        }
    }

    pub fn for_each_head(&mut self, body: impl FnOnce(&mut Self)) {
        let length = self.op.tiling.run;
        if length == 1 {
            return body(self);
        }
        let first = self.b.binary_with(Binary::Mul, self.run, length as i64);
        let end = self.b.binary_with(Binary::Add, first, length as i64);
        let end = self.b.binary_with(Binary::Min, end, self.op.heads() as i64);
        let counter;
        (counter, self.head) = self.b.begin_range(first, end);
        body(self);
        self.b.end_range(counter, 1);
    }

    pub fn int(&mut self, value: usize) -> Reg {
        self.b.int(Type::I32, value as i64)
    }

    pub fn float(&mut self, value: f64) -> Reg {
        self.b.float(Type::F32, value)
    }

    /// The position among the inputs of the one with `role`.
    pub fn find(&self, role: Role) -> Option<usize> {
        self.op.inputs.iter().position(|input| input.role == role)
    }

    pub fn input(&self, role: Role) -> usize {
        self.find(role).expect("the op has every input that it needs")
    }

    /// The current head's index along each axis of the batch.
    pub fn coordinates(&mut self) -> Vec<Reg> {
        let (mut rest, mut coordinates) = (self.head, vec![self.head; self.op.batch.len()]);
        for (axis, &size) in self.op.batch.iter().enumerate().skip(1).rev() {
            (rest, coordinates[axis]) = divide(&mut self.b, rest, size);
        }
        coordinates.iter_mut().take(1).for_each(|first| *first = rest);
        coordinates
    }

    /// Where the current head's part of an input starts, in units of `unit` elements.
    pub fn start(&mut self, input: usize, unit: usize) -> Reg {
        let AttentionInput { offset: first, strides, .. } = &self.op.inputs[input];
        let moves: Vec<_> = self.coordinates().into_iter().zip(strides.iter().map(|stride| stride / unit)).collect();
        let first = self.int(first / unit);
        offset(&mut self.b, first, &moves)
    }

    /// The strides of an input's axes after the batch.
    pub fn strides(&self, input: usize) -> &'a [usize] {
        &self.op.inputs[input].strides[self.op.batch.len()..]
    }

    /// An element of the current head's part of an input.
    pub fn address(&mut self, input: usize, indices: &[Reg]) -> Address {
        let moves: Vec<_> = indices.iter().copied().zip(self.strides(input).iter().copied()).collect();
        let start = self.start(input, 1);
        Address { array: self.inputs[input], index: offset(&mut self.b, start, &moves), offset: 0 }
    }

    pub fn load(&mut self, input: usize, indices: &[Reg]) -> Reg {
        let address = self.address(input, indices);
        self.b.load(address, 1)[0]
    }

    /// The thread's rows, where the last stands in for those beyond it.
    pub fn clamped_rows(&mut self) -> [Reg; 2] {
        let length = self.op.rows_and_columns()[0];
        match length.is_multiple_of(self.op.tiling.tile[0]) {
            true => self.rows,
            false => self.rows.map(|row| self.b.binary_with(Binary::Min, row, length as i64 - 1)),
        }
    }

    /// A zeroed accumulator for the block's rows.
    pub fn accumulator(&mut self, columns: usize) -> Accumulator {
        let (layout, zero) = (Layout::accumulator(warpgroups(self.op), columns.next_multiple_of(16)), self.float(0.0));
        Accumulator::from_fn(&layout, |_| self.b.variable(zero))
    }
}

fn name(op: &Attention) -> &'static str {
    let has = |matrix| op.outputs.iter().any(|output| output.part == AttentionPart::Gradient(matrix));
    match (has(Matrix::Query), has(Matrix::Key) || has(Matrix::Value)) {
        _ if op.is_forward() => "attention_kernel",
        (true, true) => "attention_gradient_kernel",
        (true, false) => "attention_query_gradient_kernel",
        (false, true) => "attention_key_value_gradient_kernel",
        (false, false) => "attention_score_gradient_kernel",
    }
}

/// The block's run, its tile of rows and its segment.
///
/// Under a causal mask the last queries and the first keys have the most work, so they go first.
fn locate(b: &mut Builder, op: &Attention, target: &Target) -> [Reg; 3] {
    let (together, tiles) = (runs_together(op, target), op.tiles()[0]);
    let block = b.block();
    let (rest, member) = divide(b, block, together);
    let (rest, segment) = divide(b, rest, op.segments());
    let (group, mut tile) = divide(b, rest, tiles);
    if !op.rows_are_keys {
        let last = b.int(Type::I32, tiles as i64 - 1);
        tile = b.sub(last, tile);
    }
    [offset(b, member, &[(group, together)]), tile, segment]
}
