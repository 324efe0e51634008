//! Which matrices a kernel holds, and how large their tiles are.

use ferrox_device_model::{Architecture, AttentionBlock, Processor, Target};
use ferrox_ir::{Attention, ElementType, Graph, Role};
use ferrox_kernel_ir::{PANEL_WORDS, WARPGROUP, WARPGROUP_ROWS};
use ferrox_tile::DoubleBuffer;

#[derive(Clone, Copy, Debug)]
pub struct AttentionTiling {
    pub warpgroups: usize,
    pub columns: usize,
    /// How many blocks share a multiprocessor.
    pub residents: usize,
}

/// Addresses, counters and the values in flight.
const SPARE_REGISTERS: usize = 24;
/// Room is left to align each streamed tile in shared memory to this many words.
const ALIGNMENT_WORDS: usize = 256;

impl AttentionTiling {
    /// The device's fastest tiling for which `op` has enough registers and shared memory.
    pub fn choose(op: &Attention, target: &Target) -> Option<Self> {
        let (Architecture::Gpu(capability), Processor::Multiprocessor(sm), true) =
            (target.architecture, &target.processor, target.has_tensor_cores())
        else {
            return None;
        };
        let fits = |tiling: &Self| {
            tiling.registers(op) <= (sm.registers / tiling.threads() / tiling.residents).min(sm.registers_per_thread)
                && 4 * tiling.shared_words(op) <= capability.shared_bytes_per_block(tiling.residents)
        };
        let tilings = sm.attention_blocks.iter();
        let tilings =
            tilings.map(|&AttentionBlock { warpgroups, columns, residents }| Self { warpgroups, columns, residents });
        target.chooser(op).first(tilings.filter(fits))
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
        let streamed = streamed(op)
            .into_iter()
            .map(|role| (DoubleBuffer::STAGES * words(role, self.columns)).next_multiple_of(ALIGNMENT_WORDS));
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

/// Whether one of the op's regions needs the raw score, which must then stay in a register.
pub fn reads_score(region: &Graph) -> bool {
    region.use_counts()[region.parameters()[1]] > 0
}
