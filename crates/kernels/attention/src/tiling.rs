//! Which matrices a kernel holds, and how large their tiles are.

use ferrox_device_model::{Architecture, Capability, Target};
use ferrox_ir::{Attention, ElementType, Role};
use ferrox_kernel_ir::{PANEL_WORDS, WARPGROUP, WARPGROUP_ROWS};

use crate::scores::reads_score;

#[derive(Clone, Copy, Debug)]
pub struct AttentionTiling {
    pub warpgroups: usize,
    pub columns: usize,
    /// How many blocks share a multiprocessor.
    pub residents: usize,
}

/// How many tiles of columns shared memory holds. A third was measured to gain nothing.
pub const STAGES: usize = 2;
/// Warpgroups, columns and residents, best first by measurement on Hopper. Small blocks that drift apart keep the
/// tensor cores busier than large ones in step, and their kernels assemble sooner.
const PREFERENCES: [[usize; 3]; 9] =
    [[1, 64, 4], [2, 64, 2], [1, 64, 3], [1, 64, 2], [2, 64, 1], [1, 32, 2], [2, 32, 1], [1, 64, 1], [1, 32, 1]];
/// Addresses, counters and the values in flight.
const SPARE_REGISTERS: usize = 24;

impl AttentionTiling {
    pub fn choose(op: &Attention, target: &Target) -> Option<Self> {
        let Architecture::Gpu(capability) = target.architecture else { return None };
        if !target.has_tensor_cores() {
            return None;
        }
        let fits = |tiling: &Self| {
            tiling.registers(op) <= (Capability::REGISTERS / tiling.threads() / tiling.residents).min(256)
                && 4 * tiling.shared_words(op) <= capability.shared_bytes_per_block(tiling.residents)
        };
        PREFERENCES
            .into_iter()
            .map(|[warpgroups, columns, residents]| Self { warpgroups, columns, residents })
            .find(fits)
    }

    pub fn rows(self) -> usize {
        self.warpgroups * WARPGROUP_ROWS
    }

    pub fn threads(self) -> usize {
        self.warpgroups * WARPGROUP
    }

    /// The height and the words of a tile of `length` rows or columns, padded to what the block copies at once.
    pub fn tile_shape(self, op: &Attention, role: Role, length: usize) -> [usize; 2] {
        match role {
            Role::Matrix(matrix) => {
                [length, (op.features(matrix) * op.element.bytes() / 4).next_multiple_of(PANEL_WORDS)]
            }
            Role::Transposed(matrix) => [op.features(matrix).next_multiple_of(self.threads() / 8), length],
            _ => [1, length],
        }
    }

    fn shared_words(self, op: &Attention) -> usize {
        let words = |role, length| self.tile_shape(op, role, length).iter().product::<usize>();
        let row_tiles = op.factors().into_iter().map(|[matrix, _]| words(Role::Matrix(matrix), self.rows()));
        let streamed = streamed(op).into_iter().map(|role| (STAGES * words(role, self.columns)).next_multiple_of(256));
        row_tiles.chain(streamed).sum()
    }

    /// An estimate, for each thread.
    fn registers(self, op: &Attention) -> usize {
        let accumulators: usize =
            op.outputs.iter().map(|output| op.features(output.summed()).next_multiple_of(16) / 2).sum();
        let (scores, masks) = (self.columns / 2, op.terms().filter(|&term| term == ElementType::Bool).count());
        let earlier_weights = if op.is_forward() { scores * op.element.bytes() / 4 } else { 0 };
        let keeps_scores = reads_score(&op.weights) || reads_score(&op.gradient);
        let tiles = op.factors().len() + usize::from(op.terms().count() > masks) + usize::from(keeps_scores);
        accumulators + tiles * scores + earlier_weights + masks * self.columns / 16 + SPARE_REGISTERS
    }
}

/// What is copied for each tile of columns.
pub fn streamed(op: &Attention) -> Vec<Role> {
    let mut roles: Vec<_> = op.factors().into_iter().map(|[_, matrix]| Role::Matrix(matrix)).collect();
    for role in op.outputs.iter().map(|output| op.summed_role(output.summed())) {
        if !roles.contains(&role) {
            roles.push(role);
        }
    }
    if op.rows_are_keys() {
        roles.extend(op.statistics());
    }
    roles
}
