//! The schedule for Fourier transforms. A row is one line of each, and has a lane for each butterfly of the widest radix.

use ferrox_device_model::{Architecture, Chooser, Target};
use ferrox_ir::{Graph, Op};
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};

use super::gpu::prefers_rows_fastest;
use super::{MOST_THREADS, Schedule, power_of_two_in};
use crate::index::{Index, Indices};
use crate::survey::Survey;

/// The threads of a block, unless its rows need more.
const USUAL_BLOCK: usize = 128;
/// If lines run down the columns of an array, a block takes a sector of each of its rows. Up to this length it has room for
/// two, which on Hopper is up to a third faster where the rows are not aligned.
const LONGEST_WITH_TWO_SECTORS: usize = 512;
/// A lane holds its share of a line in registers, so it may have no more points than this.
const MOST_POINTS: usize = 32;
/// The chunks of an output that a lane takes in one iteration.
const UNROLL: usize = 4;
/// Shared memory skips one complex number after each this many, so that a butterfly's results lie in different banks.
const UNPADDED: usize = 16;

/// Where a position of a line lies, among the complex numbers that shared memory has for it.
pub fn padded_position(indices: &mut Indices, position: Index) -> Index {
    let skipped = indices.div(position, UNPADDED as i64);
    indices.sum([(position, 1), (skipped, 1)])
}

impl Schedule {
    /// The complex numbers that shared memory has for a line of this `length`.
    pub fn padded_length(length: usize) -> usize {
        length + length.div_ceil(UNPADDED)
    }

    /// `None` if the lines do not fit on a multiprocessor.
    pub(super) fn for_transforms(
        mut self,
        graph: &Graph,
        survey: &Survey,
        target: &Target,
        chooser: &Chooser,
    ) -> Option<Self> {
        let Architecture::Gpu(capability) = target.architecture else { return None };
        let (mut butterflies, mut longest, mut bytes, mut part_bytes) = (2, 0, 0, 0);
        for staged in &survey.transforms {
            let node = graph.node(staged.node);
            let Op::Dft(radices) = &node.op else { unreachable!("it is a transform") };
            part_bytes = graph.ty(node.result()).element.bytes();
            butterflies = butterflies.max(staged.extent / radices.iter().max()?);
            longest = longest.max(staged.extent);
            bytes += 2 * part_bytes * Self::padded_length(staged.extent);
        }
        self.rows_fastest = prefers_rows_fastest(survey, target);
        let row_bytes = if longest <= LONGEST_WITH_TWO_SECTORS { 2 * target.sector_bytes } else { target.sector_bytes };
        let least_slots =
            if self.rows_fastest { (row_bytes / part_bytes).min(self.rows.next_power_of_two()) } else { 1 };
        // Each array may be padded to a KiB, and reductions need a little room too.
        let room =
            capability.shared_bytes_per_block(1) - (survey.transforms.len() + 2 * survey.accumulator_words()) * 1024;
        let most_slots = Some(room / bytes).filter(|&slots| 2 * slots >= least_slots.max(2))?;
        let (lanes, least_slots) = (butterflies.next_power_of_two(), power_of_two_in(0, least_slots.min(most_slots)));
        self.lanes = lanes.min(MOST_THREADS / 2 / least_slots).max(2);
        let threads = chooser.first([USUAL_BLOCK, WARP, 2 * USUAL_BLOCK])?;
        self.slots = power_of_two_in(0, (threads / self.lanes).min(most_slots)).max(least_slots);
        // Both parts of a complex number make one access, even where its neighbours belong to other rows.
        let is_paired = survey.stores.iter().any(|store| graph.ty(store.value).dims.last() == Some(&2));
        let most_width = if self.rows_fastest { 1 + usize::from(is_paired) } else { VECTOR_BYTES / part_bytes };
        self.width = power_of_two_in(survey.common_extent(), most_width);
        let chunks = survey.extents().max().map_or(1, |extent| (extent / self.width).div_ceil(self.lanes));
        self.unroll = chunks.div_ceil(chunks.div_ceil(UNROLL));
        (longest <= MOST_POINTS * self.lanes && self.threads() >= WARP).then_some(self)
    }
}
