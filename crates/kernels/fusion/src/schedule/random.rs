//! Pseudo-random schedules for a GPU, for tests.
//!
//! The rules of [`super::gpu`] give one schedule, and give vectors and tiles only to large kernels. This draws from all
//! that the emitter accepts, so that small programs test them too.

use ferrox_device_model::{Chooser, Target};
use ferrox_kernel_ir::WARP;

use super::buffered::buffered_bytes;
use super::{
    LEAST_STRIDE, MOST_SHARED_BYTES, MOST_THREADS, RegisterTile, Schedule, SharedTile, power_of_two_in,
    transposed_axis, transposed_values,
};
use crate::group::Group;
use crate::survey::{Role, Survey};

impl Schedule {
    /// Column sums dictate a block's `summed_rows`. `None` if the draw happens not to be legal.
    pub(super) fn random_for_gpu(
        mut self,
        group: Group,
        survey: &Survey,
        summed_rows: Option<usize>,
        target: &Target,
        chooser: &Chooser,
    ) -> Option<Self> {
        let graph = group.graph;
        let one_in = |count: usize| chooser.first(0..count) == Some(0);
        let factor_of = |size: usize| chooser.first([1, 1, 2, 4, 8]).map(|most| power_of_two_in(size, most));
        if one_in(8) {
            return chooser.first(Self::general(survey, target));
        }

        if let Some(sliding) =
            self.sliding(graph, survey, chooser.first([2, 3, 8, WARP])?, target).filter(|_| one_in(2))
        {
            return Some(sliding);
        }
        if let Some(extent) = survey.extents().max() {
            self.width = factor_of(survey.common_extent())?;
            self.rows_fastest = summed_rows.is_none() && one_in(2);
            let chunks = extent / self.width;
            let powers = (0..=MOST_THREADS.ilog2()).map(|power| 1 << power);
            let others = [3 * WARP, 5 * WARP, 12 * WARP].into_iter().filter(|_| !self.rows_fastest);
            let lanes = powers.chain(others).filter(|&lanes| lanes <= (2 * chunks).max(WARP));
            if let Some(rows) = summed_rows {
                // Each slot holds one row of column sums, all of it in registers.
                let lanes = chooser.first(lanes.filter(|&lanes| lanes >= WARP.min(chunks / 4)))?;
                let threads = chooser.first([WARP, 4 * WARP, 8 * WARP])?;
                let resident = Self { lanes, unroll: chunks.div_ceil(lanes), ..self };
                return resident.with_column_sums(graph, survey, rows, threads);
            }
            self.lanes = chooser.first(lanes)?;
            self.unroll = chooser.first(1..=chunks.div_ceil(self.lanes).min(8))?;
            if self.lanes <= WARP && !self.rows_fastest && one_in(2) {
                self.is_buffered = true;
                self.slots = chooser.first([WARP, 2 * WARP, 4 * WARP])? / self.lanes;
                return (self.slots * buffered_bytes(graph, survey) <= MOST_SHARED_BYTES).then_some(self);
            }
        } else if let Some((stride, extent)) = transposed_axis(graph, survey, LEAST_STRIDE).filter(|_| one_in(2)) {
            let sides = chooser.first([[16, 16], [8, 64], [64, 8], [32, 32]])?;
            let tile = SharedTile { matrix: [extent, stride], sides, runs: [factor_of(extent)?, factor_of(stride)?] };
            let slots =
                chooser.first([WARP, 2 * WARP, 4 * WARP].into_iter().filter(|slots| 8 * slots <= tile.area()))?;
            let fits = (1..=MOST_SHARED_BYTES).contains(&tile.bytes(graph, &transposed_values(group, survey, stride)));
            return fits.then_some(Self { shared_tile: Some(tile), slots, ..self });
        }
        // A thread of a scatter has one row.
        if !survey.roles.contains(&Role::Scatter) {
            self.jam = factor_of(self.rows)?;
            if let Some((stride, extent)) =
                transposed_axis(graph, survey, LEAST_STRIDE).filter(|_| self.lanes == 1 && one_in(2))
            {
                self.jam = factor_of(stride)?;
                self.tile = Some(RegisterTile::for_warp(stride, extent, [self.jam, factor_of(extent)?]));
            }
        }
        let threads = chooser.first([WARP, 2 * WARP, 4 * WARP, 8 * WARP, MOST_THREADS])?;
        Some(Self { slots: (threads / self.lanes).max(1), ..self })
    }
}
