//! How a consumer turns a stage's [raw](super::raw) elements into its A operand.
//!
//! The scales of quantised weights come from global memory. Each step loads those of the next, and keeps them in
//! registers, so that no conversion waits for a load.

use ferrox_kernel_ir::{Binary, Builder, Reg, Type, Variable, WARPGROUP_ROWS};
use itertools::{Itertools, iproduct};
use num_integer::Integer;

use super::raw::Boxes;
use super::{Block, Client, Patch};
use crate::order::Work;
use crate::{Coordinate, Layout};

/// A consumer's state for one tile.
pub(super) struct Conversion<'a> {
    block: &'a Block<'a>,
    boxes: Boxes,
    work: Work,
    layout: Layout,
    /// The thread's first line in the tile, and its first position along K in a stage.
    corner: [Coordinate; 2],
    /// The positions along K in a stage that share their scales.
    group: usize,
    /// Each of the thread's lines with the start of each such group, and the current step's scales for all of those.
    places: Vec<[usize; 2]>,
    scales: Vec<Variable>,
}

impl<'a> Conversion<'a> {
    /// Loads the scales of the first step. `first_row` is the consumer's, in the tile.
    pub fn new(
        client: &mut impl Client,
        block: &'a Block<'a>,
        boxes: Boxes,
        work: Work,
        first_row: Coordinate,
    ) -> Self {
        let (gemm, b) = (block.gemm, client.builder());
        let layout = block.tiling.with_lines(gemm, Layout::left_operand(gemm.formats[0].per_fragment()));
        let ([row, k], group) = (layout.corner(b), boxes.raw.group.gcd(&gemm.stage_k()));
        let places = iproduct!(0..block.tiling.row_blocks, (0..gemm.stage_k()).step_by(group), layout.rows());
        let places = places.map(|(row_block, k, row)| [row_block * WARPGROUP_ROWS + row, k]).collect();
        let (corner, zero) = ([first_row.plus(b, row), k], b.int(Type::I32, 0));
        let conversion = Self { block, boxes, work, layout, corner, group, places, scales: Vec::new() };
        let scales = conversion.load_scales(client, zero).into_iter().map(|scale| client.builder().variable(scale));
        Self { scales: scales.collect(), ..conversion }
    }

    pub fn steps(&self) -> usize {
        self.block.gemm.k.div_ceil(self.block.gemm.stage_k())
    }

    fn first_k(&self, step: Reg) -> Coordinate {
        Coordinate::new(step, self.steps(), self.block.gemm.stage_k())
    }

    fn patch<'p>(&self, b: &mut Builder, step: Reg, k: Coordinate, offsets: &'p [[usize; 2]]) -> Patch<'p> {
        let corner = [self.work.corner[0].plus(b, self.corner[0]), k];
        Patch { first_k: Some(self.first_k(step)), ..self.block.patch(self.work, 0, corner, offsets) }
    }

    fn load_scales(&self, client: &mut impl Client, step: Reg) -> Vec<Reg> {
        let zero = Coordinate::zero(client.builder());
        let patch = self.patch(client.builder(), step, zero, &self.places);
        client.scales(patch)
    }

    /// Those of the step after `step`. The last step loads its own again.
    pub fn load_next_scales(&self, client: &mut impl Client, step: Reg) -> Vec<Reg> {
        let next = client.builder().binary_with(Binary::Add, step, 1);
        let next = client.builder().binary_with(Binary::Min, next, self.steps() as i64 - 1);
        self.load_scales(client, next)
    }

    pub fn keep_scales(&self, b: &mut Builder, scales: &[Reg]) {
        self.scales.iter().zip(scales).for_each(|(&variable, &scale)| b.set(variable, scale));
    }

    /// The A operand of one instruction, from the raw elements of the tile's `step`, which are in `stage`. `first` is
    /// its first row among the consumer's, and its first position along K in the stage.
    pub fn convert(&self, client: &mut impl Client, [step, stage]: [Reg; 2], first: [usize; 2]) -> Vec<Reg> {
        let (b, count) = (client.builder(), self.boxes.raw.scales);
        let offsets = self.layout.offsets().into_iter().map(|[row, k]| [first[0] + row, first[1] + k]).collect_vec();
        let raw = self.block.load_raw(b, self.boxes, stage, self.corner, &offsets);
        let current = self.scales.iter().map(|&variable| b.get(variable)).collect_vec();
        let of_element = |&[row, k]: &[usize; 2]| {
            let place = self.places.iter().position(|&place| place == [row, k - k % self.group]);
            current[count * place.expect("every line has its scales")..][..count].iter().copied()
        };
        let scales = offsets.iter().flat_map(of_element).collect_vec();
        let patch = Patch { raw: &raw, scales: &scales, ..self.patch(b, step, self.corner[1], &offsets) };
        let values = client.evaluate(patch);
        self.block.left_operand(client.builder(), self.work, (self.first_k(step), first[1]), &values)
    }
}
