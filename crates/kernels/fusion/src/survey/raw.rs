//! Finds, among the loads of a pipelined matmul's operand, the matrix that the TMA could copy [raw](Raw), and its scales.
//!
//! Int4 weights in groups of 128 read `packed[k / 8, n]` and `scale[k / 128, n]`. Both are matrices whose elements each
//! serve several of the operand's: the one that serves the fewest is copied, and the other is loaded a step ahead.

use ferrox_ir::{ElementType, Value};
use ferrox_kernel_ir::{STEP_WORDS, VECTOR_BYTES};
use ferrox_tile::gemm::Raw;
use itertools::Itertools;
use num_integer::Integer;

use super::walk::Walker;
use super::{ElementWork, Traffic};
use crate::index::{Index, Indices};

/// The TMA counts the bytes of a raw row in an I32, and may look a tile beyond its end.
const MOST_ROW_BYTES: i64 = 1 << 30;
/// What the survey counts for an int4 and the assembler's output lacks: finding its place in its word, which is done once
/// for the whole kernel, and narrowing it to a byte.
const UNPACKING_INSTRUCTIONS: f64 = 5.0;
/// What is left of a load's instructions once it is shared with its neighbours.
const RAW_LOAD_INSTRUCTIONS: f64 = 0.25;

pub struct RawInputs {
    pub matrix: RawMatrix,
    pub scales: Vec<RawMatrix>,
}

/// An input that an operand reads as a matrix.
#[derive(Clone, Copy)]
pub struct RawMatrix {
    pub value: Value,
    start: i64,
    /// Between its batches, between its lines, and along its K.
    strides: [i64; 3],
    /// How many of the operand's batches, lines and positions along K share an element.
    shared: [i64; 3],
}

impl RawMatrix {
    /// `None` unless the load is of such a matrix. `variables` are the batch, the line and the position along K.
    fn of(indices: &mut Indices, load: &Traffic, variables: [Index; 3]) -> Option<Self> {
        let terms = variables.map(|variable| indices.linear_term(load.index, variable).unwrap_or((0, 1)));
        let matrix = Self { value: load.value, start: 0, strides: terms.map(|t| t.0), shared: terms.map(|t| t.1) };
        let index = matrix.index(indices, variables);
        Some(Self { start: indices.sum([(load.index, 1), (index, -1)]).as_constant()?, ..matrix })
    }

    /// That of the element for a batch, a line and a position along K.
    pub fn index(&self, indices: &mut Indices, place: [Index; 3]) -> Index {
        let parts = [0, 1, 2].map(|axis| (indices.div(place[axis], self.shared[axis]), self.strides[axis]));
        indices.sum(parts).plus(self.start)
    }

    /// If the TMA can copy it for an operand of these lines and K, whether K is its minor axis.
    fn copied(&self, bytes: i64, sizes: [usize; 2]) -> Option<bool> {
        let minor = [2, 1].into_iter().find(|&axis| self.strides[axis] == 1)?;
        let (pitch, length) = (self.strides[3 - minor], sizes[minor - 1].div_ceil(self.shared[minor] as usize));
        let is_aligned = (self.start | pitch | self.strides[0]) * bytes % VECTOR_BYTES as i64 == 0;
        let is_packed_evenly = self.shared.iter().all(|shared| shared.count_ones() == 1) && self.sharers() <= 8 * bytes;
        let is_matrix = (length as i64..MOST_ROW_BYTES / bytes).contains(&pitch);
        (is_aligned && is_packed_evenly && is_matrix && bytes <= 4).then_some(minor == 2)
    }

    fn sharers(&self) -> i64 {
        self.shared[1].saturating_mul(self.shared[2])
    }
}

impl Walker<'_> {
    /// For an operand of that `element` type. `variables` are the batch, the line and the position along K, and `sizes`
    /// those of the last two.
    pub(super) fn raw_inputs(
        &mut self,
        work: &ElementWork,
        element: ElementType,
        variables: [Index; 3],
        sizes: [usize; 2],
    ) -> Option<(Raw, RawInputs)> {
        let along_k = || work.loads.iter().filter(|load| load.frequency.spread);
        let matrices =
            along_k().filter_map(|load| Some((load, RawMatrix::of(&mut self.survey.indices, load, variables)?)));
        let mut matrices = matrices.sorted_by_key(|(_, matrix)| matrix.sharers()).collect_vec();
        let copied = |(position, (load, matrix)): (usize, &(&Traffic, RawMatrix))| {
            Some((position, matrix.copied(load.element_bytes as i64, sizes)?))
        };
        let (position, k_is_minor) = matrices.iter().enumerate().find_map(copied)?;
        let (load, matrix) = matrices.remove(position);
        // The consumers would load a second array of the operand's size a word at a time, and wait for it in every step.
        if matrices.iter().any(|(_, other)| other.sharers() == 1 && !other.strides[1..].contains(&0)) {
            return None;
        }
        let instruction_k = (4 * STEP_WORDS / element.bytes()) as i64;
        matrices.retain(|(_, scale)| scale.shared[2] % instruction_k == 0);

        let loads = matrices.iter().map(|(load, _)| *load).chain([load]);
        let saved = loads.map(|load| self.load_instructions(load.index)).sum::<f64>()
            + if matrix.sharers() > 1 { UNPACKING_INSTRUCTIONS } else { 0.0 };
        let scales = matrices.into_iter().map(|(_, scale)| scale).collect_vec();
        // A table of shifts has an entry for each place in a word, and a thread's places never change.
        let is_table = |load: &&Traffic| self.group.graph.ty(load.value).count() as i64 <= matrix.sharers();
        let raw = Raw {
            storage: ferrox_elementwise::storage(self.group.graph.ty(matrix.value).element),
            row_bytes: matrix.strides[2 - usize::from(k_is_minor)] as usize * load.element_bytes,
            k_is_minor,
            packing: [matrix.shared[1] as usize, matrix.shared[2] as usize],
            instructions: (work.instructions - saved).max(0.0) + RAW_LOAD_INSTRUCTIONS,
            scales: scales.len(),
            group: scales.iter().fold(0, |group, scale| group.gcd(&(scale.shared[2] as usize))),
            loads_more: along_k().filter(|load| !is_table(load)).count() > 1 + scales.len(),
        };
        Some((raw, RawInputs { matrix, scales }))
    }
}
