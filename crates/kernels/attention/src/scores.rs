//! The op's regions, evaluated on a thread's scores in one tile.

use ferrox_ir::{ElementType, Graph, Role};
use ferrox_kernel_ir::{Address, Binary, Builder, Comparison, Reg, Type, Variable};
use ferrox_tile::{Element, RegisterTile, offset};

use crate::block::{Block, Input};
use crate::tiling::reads_score;

/// The words of each truth-valued term, for both of the thread's rows. They are read a tile ahead.
pub struct Masks(Vec<[Vec<Variable>; 2]>);

pub struct Terms {
    tile: Reg,
    terms: Vec<Term>,
}

enum Term {
    Bits([Vec<Reg>; 2]),
    Elements(RegisterTile),
}

impl Masks {
    pub fn new(block: &mut Block, tile: Reg) -> Self {
        let masks = load_masks(block, tile).into_iter();
        Self(
            masks
                .map(|rows| rows.map(|words| words.into_iter().map(|word| block.b.variable(word)).collect()))
                .collect(),
        )
    }

    /// Reads the words for the tile after `tile`.
    pub fn advance(&self, block: &mut Block, tile: Reg) {
        let next = block.b.binary_with(Binary::Add, tile, 1);
        for (&variable, word) in
            self.0.iter().flatten().flatten().zip(load_masks(block, next).into_iter().flatten().flatten())
        {
            block.b.set(variable, word);
        }
    }
}

impl Terms {
    pub fn load(block: &mut Block, masks: &Masks, tile: Reg) -> Self {
        let (inputs, mut masks) = (term_inputs(block), masks.0.iter());
        let load = |(input, element)| match element {
            ElementType::Bool => {
                Term::Bits(masks.next().expect("each has its words").each_ref().map(|words| block.values(words)))
            }
            _ => Term::Elements(load_elements(block, input, element, tile)),
        };
        Self { tile, terms: inputs.into_iter().map(load).collect() }
    }

    /// The logits, which beyond the last column are minus infinity.
    pub fn logits(&self, block: &mut Block, scores: &RegisterTile) -> RegisterTile {
        let logits = self.apply(block, &block.op.logits, scores, scores);
        self.fill_missing_columns(block, logits, f64::NEG_INFINITY)
    }

    /// Applies `weights` or `gradient`. Beyond the last column scores are zero, where a function may not be finite.
    pub fn weigh(
        &self,
        block: &mut Block,
        region: &Graph,
        numbers: &RegisterTile,
        scores: &RegisterTile,
    ) -> RegisterTile {
        let weighed = self.apply(block, region, numbers, scores);
        if reads_score(region) { self.fill_missing_columns(block, weighed, 0.0) } else { weighed }
    }

    fn fill_missing_columns(&self, block: &mut Block, values: RegisterTile, filler: f64) -> RegisterTile {
        let (length, width) = (block.op.rows_and_columns()[1], block.tiling.columns);
        if length.is_multiple_of(width) {
            return values;
        }
        let (is_last, filler) =
            (block.b.compare_with(Comparison::Eq, self.tile, (length / width) as i64), block.float(filler));
        values.map_when(&mut block.b, is_last, |b, value, at| {
            let exists = block.first_column.is_below(b, at.column, length % width);
            b.select(exists, value, filler)
        })
    }

    /// A region that only masks is skipped by a thread whose masks all hold, as they do in most tiles.
    fn apply(&self, block: &mut Block, region: &Graph, numbers: &RegisterTile, scores: &RegisterTile) -> RegisterTile {
        let is_logits = std::ptr::eq(region, &*block.op.logits);
        let evaluate = |b: &mut Builder, at: Element, unmasked: bool| {
            let mut arguments = vec![numbers[at], scores[at]];
            arguments.extend(self.terms.iter().map(|term| match term {
                Term::Bits(_) if unmasked => b.truth(true),
                Term::Bits(words) => bit(b, &words[at.row], (block.lane_column, at.column), is_logits),
                Term::Elements(elements) => elements[at],
            }));
            ferrox_elementwise::apply(b, region, &arguments)[0]
        };
        let first = Element::default();
        if region.results() == &region.parameters()[..1] || evaluate(&mut block.b, first, true) != numbers[first] {
            return numbers.map(|_, at| evaluate(&mut block.b, at, false));
        }
        let (uses, all) = (region.use_counts(), block.b.int(Type::I32, -1));
        let mut common = all;
        for (term, &parameter) in self.terms.iter().zip(&region.parameters()[2..]) {
            if let (Term::Bits(words), 1..) = (term, uses[parameter]) {
                common = words.iter().flatten().fold(common, |common, &word| block.b.and(common, word));
            }
        }
        let is_masked = block.b.compare(Comparison::Ne, common, all);
        numbers.map_when(&mut block.b, is_masked, |b, _, at| evaluate(b, at, false))
    }
}

/// The logits test a bit in a way of their own. Otherwise the assembler would share the tests with the other regions,
/// and so do them in every tile.
fn bit(b: &mut Builder, words: &[Reg], (first, beyond): (Reg, usize), is_logits: bool) -> Reg {
    let (shift, distance, place) = match is_logits {
        true => (Binary::ShiftRightUnsigned, first, beyond % 32),
        false => (Binary::ShiftLeft, b.binary_with(Binary::Xor, first, 6), beyond % 32 + 6),
    };
    let own = b.binary(shift, words[beyond / 32], distance);
    let bit = b.binary_with(Binary::And, own, 1 << place);
    b.compare_with(Comparison::Ne, bit, 0)
}

fn term_inputs<'a>(block: &Block<'a>) -> Vec<(Input<'a>, ElementType)> {
    block.inputs.iter().copied().filter(|input| input.layout.role == Role::Term).zip(block.op.terms()).collect()
}

fn load_masks(block: &mut Block, tile: Reg) -> Vec<[Vec<Reg>; 2]> {
    let (words, tiles) = (block.tiling.columns / 32, block.op.rows_and_columns()[1].div_ceil(block.tiling.columns));
    let (tile, rows) = (block.b.binary_with(Binary::Min, tile, tiles as i64 - 1), block.clamped_rows());
    let masks = term_inputs(block).into_iter().filter(|(_, element)| *element == ElementType::Bool);
    let load = |(input, _): (Input, _)| {
        rows.map(|row| {
            let address = input.address(&mut block.b, &[(row, input.stride(0, 2)), (tile, words)]);
            block.b.load(address, words).to_vec()
        })
    };
    masks.map(load).collect()
}

fn load_elements(block: &mut Block, input: Input, element: ElementType, tile: Reg) -> RegisterTile {
    let (length, width) = (block.op.rows_and_columns()[1], block.tiling.columns);
    let (stride, rows, is_ragged) = (input.stride(1, 2), block.clamped_rows(), !length.is_multiple_of(width));
    let mut others = input.layout.strides.iter().rev().skip(1).chain([&input.layout.offset]);
    let count = if stride == 1 && length % 2 == 0 && others.all(|distance| distance % 2 == 0) { 2 } else { 1 };
    let b = &mut block.b;
    let first = offset(b, block.lane_column, &[(tile, width)]);
    let stored = RegisterTile::load(b, &block.layout, count, |b, row, mut distance| {
        let mut start = first;
        if is_ragged && distance + block.first_column.greatest >= length % width {
            start = b.binary_with(Binary::Add, first, std::mem::take(&mut distance) as i64);
            start = b.binary_with(Binary::Min, start, (length - count) as i64);
        }
        let address = input.address(b, &[(rows[row], input.stride(0, 2)), (start, stride)]);
        Address { offset: (distance * stride) as i32, ..address }
    });
    stored.map(|value, _| ferrox_elementwise::from_storage(b, element, value))
}
