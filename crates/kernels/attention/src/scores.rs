//! The op's regions, evaluated on a thread's scores in one tile.

use ferrox_ir::{Attention, ElementType, Graph, Term, TermSource};
use ferrox_kernel_ir::{Address, Binary, Builder, Comparison, Reg, VECTOR_BYTES};
use ferrox_tile::{Element, RegisterTile, divide, offset};

use crate::block::Block;
use crate::footprint::reads_score;
use crate::live::Tile;

/// The terms of one tile. Those of masks are loaded only in a branch that needs them.
pub struct Terms {
    tile: Tile,
    loaded: Vec<Option<Loaded>>,
}

#[derive(Clone)]
enum Loaded {
    /// For each of the thread's rows, the words, shifted so that its first column is bit zero.
    Bits([Vec<Reg>; 2]),
    Elements(RegisterTile),
    Rows([Reg; 2]),
    /// The index of the thread's first column.
    Columns(Reg),
    Uniform(Reg),
}

impl Terms {
    pub fn load(block: &mut Block, tile: Tile) -> Self {
        let terms = block.op.typed_terms();
        let loaded = terms.map(|term| (!term.0.is_of_mask).then(|| load(block, term, tile.number))).collect();
        Self { tile, loaded }
    }

    /// The logits, which outside the matrix of scores are minus infinity.
    pub fn logits(&self, block: &mut Block, scores: &RegisterTile) -> RegisterTile {
        let logits = self.apply(block, &block.op.logits, scores, scores);
        self.fill_outside(block, logits, f64::NEG_INFINITY)
    }

    /// Applies any other region. Outside the matrix scores are zero, where a function may not be finite.
    pub fn weigh(
        &self,
        block: &mut Block,
        region: &Graph,
        numbers: &RegisterTile,
        scores: &RegisterTile,
    ) -> RegisterTile {
        let weighed = self.apply(block, region, numbers, scores);
        if reads_score(region) { self.fill_outside(block, weighed, 0.0) } else { weighed }
    }

    /// Rows beyond the last matter only to a sum over the rows.
    fn fill_outside(&self, block: &mut Block, mut values: RegisterTile, filler: f64) -> RegisterTile {
        let (op, filler) = (block.op, block.float(filler));
        let ([rows, columns], [height, width], b) = (op.rows_and_columns(), op.tiling.tile, &mut block.b);
        if !columns.is_multiple_of(width) {
            let is_last = b.compare_with(Comparison::Eq, self.tile.number, (columns / width) as i64);
            values = values.map_when(b, is_last, |b, value, at| {
                let exists = block.first_column.is_below(b, at.column, columns % width);
                b.select(exists, value, filler)
            });
        }
        if !rows.is_multiple_of(height) && op.outputs.iter().any(|output| op.is_across(output)) {
            let is_last = b.compare_with(Comparison::Eq, block.row_tile, (rows / height) as i64);
            values = values.map_when(b, is_last, |b, value, at| {
                let exists = b.compare_with(Comparison::Lt, block.rows[at.row], rows as i64);
                b.select(exists, value, filler)
            });
        }
        values
    }

    /// A region that only masks costs nothing in a tile that is not masked.
    fn apply(&self, block: &mut Block, region: &Graph, numbers: &RegisterTile, scores: &RegisterTile) -> RegisterTile {
        let (op, uses) = (block.op, region.use_counts());
        let evaluate = |block: &mut Block, is_unmasked: bool| {
            let complete = |(term @ (Term { source, .. }, element, _), loaded): (_, &Option<Loaded>)| match loaded {
                _ if source == TermSource::IsUnmasked => Loaded::Uniform(block.b.truth(is_unmasked)),
                Some(loaded) => loaded.clone(),
                None if is_unmasked => Loaded::Uniform(ferrox_elementwise::constant(&mut block.b, element, 0)),
                None => load(block, term, self.tile.number),
            };
            let terms: Vec<_> = op.typed_terms().zip(&self.loaded).map(complete).collect();
            numbers.map(|number, at| {
                let mut arguments = vec![number, scores[at]];
                arguments.extend(terms.iter().map(|term| term.at(&mut block.b, at)));
                ferrox_elementwise::apply(&mut block.b, region, &arguments)[0]
            })
        };
        let mut terms = op.terms.iter().zip(&region.parameters()[2..]);
        if !terms.any(|(term, &parameter)| term.source == TermSource::IsUnmasked && uses[parameter] > 0) {
            return evaluate(block, false);
        }
        let variables = numbers.map(|number, _| block.b.variable(number));
        let assign = |block: &mut Block, is_unmasked| {
            let values = evaluate(block, is_unmasked);
            for at in numbers.layout.elements().filter(|&at| values[at] != numbers[at]) {
                block.b.set(variables[at], values[at]);
            }
        };
        block.b.begin_if();
        assign(block, false);
        let then = block.b.begin_else();
        assign(block, true);
        block.b.end_else(self.tile.is_masked, then);
        variables.get(&mut block.b)
    }
}

impl Loaded {
    fn at(&self, b: &mut Builder, at: Element) -> Reg {
        match self {
            Self::Bits(words) => {
                let bit = b.binary_with(Binary::And, words[at.row][at.column / 32], 1 << (at.column % 32));
                b.compare_with(Comparison::Ne, bit, 0)
            }
            Self::Elements(elements) => elements[at],
            Self::Rows(rows) => rows[at.row],
            Self::Columns(first) => b.binary_with(Binary::Add, *first, at.column as i64),
            Self::Uniform(value) => *value,
        }
    }
}

fn load(block: &mut Block, (term, element, input): (Term, ElementType, Option<usize>), tile: Reg) -> Loaded {
    let first = offset(&mut block.b, block.lane_column, &[(tile, block.op.tiling.tile[1])]);
    let stored = match (term.source, input) {
        (TermSource::Bits, Some(input)) => return Loaded::Bits(load_bits(block, input, first)),
        (TermSource::Interleaved, Some(input)) => load_interleaved(block, input, element, tile),
        (TermSource::Diagonals, Some(input)) => load_diagonals(block, input, first),
        (_, Some(input)) => load_elements(block, input, first),
        (TermSource::Row, _) => return Loaded::Rows(block.rows),
        _ => return Loaded::Columns(first),
    };
    Loaded::Elements(stored.map(|value, _| ferrox_elementwise::from_storage(&mut block.b, element, value)))
}

fn load_bits(block: &mut Block, input: usize, first_column: Reg) -> [Vec<Reg>; 2] {
    let ((word, bit), count) = (divide(&mut block.b, first_column, 32), block.op.tiling.tile[1].div_ceil(32));
    block.clamped_rows().map(|row| {
        let address = block.address(input, &[row, word]);
        let words = block.b.load(address, count);
        words.into_iter().map(|word| block.b.binary(Binary::ShiftRightUnsigned, word, bit)).collect()
    })
}

fn load_interleaved(block: &mut Block, input: usize, element: ElementType, tile: Reg) -> RegisterTile {
    let (count, zero) = ((VECTOR_BYTES / element.bytes()).min(8), block.int(0));
    let moves = [(block.lane_column, Attention::interleaved(2) / 2), (tile, block.op.tiling.tile[1])];
    let first = offset(&mut block.b, zero, &moves);
    let starts = block.clamped_rows().map(|row| block.address(input, &[row, first]));
    let mut vectors = std::collections::HashMap::new();
    RegisterTile::from_fn(&block.layout, |at| {
        let place = Attention::interleaved(at.column);
        let address = Address { offset: (place - place % count) as i32, ..starts[at.row] };
        vectors.entry(address).or_insert_with(|| block.b.load(address, count))[place % count]
    })
}

/// A thread's two rows are eight apart, as its pairs of columns are, so they share most of their loads.
fn load_diagonals(block: &mut Block, input: usize, first: Reg) -> RegisterTile {
    let ([rows, columns], [height, width], below) =
        (block.op.rows_and_columns(), block.op.tiling.tile, block.layout.rows());
    let (is_ragged, zero) = (!rows.is_multiple_of(height) || !columns.is_multiple_of(width), block.int(0));
    let (start, b) = (block.address(input, &[zero]), &mut block.b);
    let ahead = b.sub(first, block.rows[1]);
    let least = b.binary_with(Binary::Add, ahead, rows as i64 - 1);
    RegisterTile::load(b, &block.layout, 1, |b, row, column| {
        let (mut diagonal, mut beyond) = (least, column + below[1] - below[row]);
        if is_ragged {
            diagonal = b.binary_with(Binary::Add, least, std::mem::take(&mut beyond) as i64);
            diagonal = b.binary_with(Binary::MinUnsigned, diagonal, (rows + columns - 2) as i64);
        }
        Address { index: b.add(start.index, diagonal), offset: beyond as i32, ..start }
    })
}

fn load_elements(block: &mut Block, input: usize, first: Reg) -> RegisterTile {
    let (length, width, layout) = (block.op.rows_and_columns()[1], block.op.tiling.tile[1], &block.op.inputs[input]);
    let (stride, is_ragged, zero) = (block.strides(input)[1], !length.is_multiple_of(width), block.int(0));
    let mut others = layout.strides.iter().rev().skip(1).chain([&layout.offset]);
    let count = if stride == 1 && length % 2 == 0 && others.all(|distance| distance % 2 == 0) { 2 } else { 1 };
    let rows = block.clamped_rows().map(|row| block.address(input, &[row, zero]));
    RegisterTile::load(&mut block.b, &block.layout, count, |b, row, mut distance| {
        let mut start = first;
        if is_ragged && distance + block.first_column.greatest >= length % width {
            start = b.binary_with(Binary::Add, first, std::mem::take(&mut distance) as i64);
            start = b.binary_with(Binary::Min, start, (length - count) as i64);
        }
        Address {
            index: offset(b, rows[row].index, &[(start, stride)]),
            offset: (distance * stride) as i32,
            ..rows[row]
        }
    })
}
