//! The op's regions, evaluated on a thread's scores in one tile.

use std::collections::HashMap;

use ferrox_ir::{ElementType, Graph, Role};
use ferrox_kernel_ir::{Address, Binary, Comparison, Reg, Type, Variable};

use crate::block::{Block, Input, offset, position};
use crate::tiling::reads_score;

/// The words of each truth-valued term, for both of the thread's rows. They are read a tile ahead.
pub struct Masks(Vec<[Vec<Variable>; 2]>);

pub struct Terms {
    tile: Reg,
    terms: Vec<Term>,
}

enum Term {
    Bits([Vec<Reg>; 2]),
    /// One for each score.
    Elements(Vec<Reg>),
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
    pub fn logits(&self, block: &mut Block, scores: &[Reg]) -> Vec<Reg> {
        let logits = self.apply(block, &block.op.logits, scores, scores);
        self.fill_missing_columns(block, logits, f64::NEG_INFINITY)
    }

    /// Applies `weights` or `gradient`. Beyond the last column scores are zero, where a function may not be finite.
    pub fn weigh(&self, block: &mut Block, region: &Graph, numbers: &[Reg], scores: &[Reg]) -> Vec<Reg> {
        let weighed = self.apply(block, region, numbers, scores);
        if reads_score(region) { self.fill_missing_columns(block, weighed, 0.0) } else { weighed }
    }

    fn fill_missing_columns(&self, block: &mut Block, values: Vec<Reg>, filler: f64) -> Vec<Reg> {
        let (length, width) = (block.op.rows_and_columns()[1], block.tiling.columns);
        if length.is_multiple_of(width) {
            return values;
        }
        let (is_last, filler) =
            (block.b.compare_with(Comparison::Eq, self.tile, (length / width) as i64), block.float(filler));
        replace_when(block, is_last, &values, |block, index| match (length % width) as i64 - position(index).1 as i64 {
            ..=0 => filler,
            7.. => values[index],
            room => {
                let exists = block.b.compare_with(Comparison::Lt, block.lane_column, room);
                block.b.select(exists, values[index], filler)
            }
        })
    }

    /// A region that only masks is skipped by a thread whose masks all hold, as they do in most tiles.
    fn apply(&self, block: &mut Block, region: &Graph, numbers: &[Reg], scores: &[Reg]) -> Vec<Reg> {
        let is_logits = std::ptr::eq(region, &*block.op.logits);
        let evaluate = |block: &mut Block, index: usize, unmasked: bool| {
            let mut arguments = vec![numbers[index], scores[index]];
            arguments.extend(self.terms.iter().map(|term| match term {
                Term::Bits(_) if unmasked => block.b.truth(true),
                Term::Bits(words) => bit(block, words, index, is_logits),
                Term::Elements(elements) => elements[index],
            }));
            ferrox_elementwise::apply(&mut block.b, region, &arguments)[0]
        };
        if region.results() == &region.parameters()[..1] || evaluate(block, 0, true) != numbers[0] {
            return (0..numbers.len()).map(|index| evaluate(block, index, false)).collect();
        }
        let (uses, all) = (region.use_counts(), block.b.int(Type::I32, -1));
        let mut common = all;
        for (term, &parameter) in self.terms.iter().zip(&region.parameters()[2..]) {
            if let (Term::Bits(words), 1..) = (term, uses[parameter]) {
                common = words.iter().flatten().fold(common, |common, &word| block.b.and(common, word));
            }
        }
        let is_masked = block.b.compare(Comparison::Ne, common, all);
        replace_when(block, is_masked, numbers, |block, index| evaluate(block, index, false))
    }
}

fn replace_when(
    block: &mut Block,
    condition: Reg,
    values: &[Reg],
    replacement: impl Fn(&mut Block, usize) -> Reg,
) -> Vec<Reg> {
    let variables: Vec<_> = values.iter().map(|&value| block.b.variable(value)).collect();
    block.b.begin_if();
    for (index, &variable) in variables.iter().enumerate() {
        let value = replacement(block, index);
        block.b.set(variable, value);
    }
    block.b.end_if(condition);
    block.values(&variables)
}

/// The logits test a bit in a way of their own. Otherwise the assembler would share the tests with the other regions,
/// and so do them in every tile.
fn bit(block: &mut Block, words: &[Vec<Reg>; 2], index: usize, is_logits: bool) -> Reg {
    let (half, column) = position(index);
    let (shift, distance, place) = match is_logits {
        true => (Binary::ShiftRightUnsigned, block.lane_column, column % 32),
        false => (Binary::ShiftLeft, block.b.binary_with(Binary::Xor, block.lane_column, 6), column % 32 + 6),
    };
    let own = block.b.binary(shift, words[half][column / 32], distance);
    let bit = block.b.binary_with(Binary::And, own, 1 << place);
    block.b.compare_with(Comparison::Ne, bit, 0)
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
            let index = block.index(input, &[(row, input.stride(0, 2)), (tile, words)]);
            block.b.load(Address { array: input.array, index, offset: 0 }, words).to_vec()
        })
    };
    masks.map(load).collect()
}

fn load_elements(block: &mut Block, input: Input, element: ElementType, tile: Reg) -> Vec<Reg> {
    let (length, width) = (block.op.rows_and_columns()[1], block.tiling.columns);
    let (stride, rows, is_ragged) = (input.stride(1, 2), block.clamped_rows(), !length.is_multiple_of(width));
    let mut others = input.layout.strides.iter().rev().skip(1).chain([&input.layout.offset]);
    let count = if stride == 1 && length % 2 == 0 && others.all(|distance| distance % 2 == 0) { 2 } else { 1 };
    let first = offset(&mut block.b, block.lane_column, &[(tile, width)]);
    let mut loaded = HashMap::new();
    let load = |index: usize| {
        let (half, column) = position(index);
        let (mut start, mut distance) = (first, column - column % count);
        if is_ragged && distance + 6 >= length % width {
            start = block.b.binary_with(Binary::Add, first, std::mem::take(&mut distance) as i64);
            start = block.b.binary_with(Binary::Min, start, (length - count) as i64);
        }
        let index = block.index(input, &[(rows[half], input.stride(0, 2)), (start, stride)]);
        let address = Address { array: input.array, index, offset: (distance * stride) as i32 };
        let value = loaded.entry(address).or_insert_with(|| block.b.load(address, count))[column % count];
        ferrox_elementwise::from_storage(&mut block.b, element, value)
    };
    (0..width / 2).map(load).collect()
}
