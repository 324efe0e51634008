//! What a group would compute, read and write if it were cut into a given number of rows.
//!
//! A survey is the cost model's view of a group. It follows the same accesses as the emitter, but once, with a variable
//! for the row and for each column.

mod copies;
mod matmuls;
mod pipelined;
mod prologue;
mod raw;
mod roles;
mod segments;
mod walk;

use ferrox_device_model::{Processor, Target};
use ferrox_ir::{NodeId, Value};
use num_integer::Integer;

pub use self::copies::{Copied, before_truncation, is_symmetric, truncated_to_tf32};
pub use self::matmuls::{Domain, ElementWork, KLoop, Matmuls, Matrix, Operand, OperandLoad, is_streamed};
pub use self::pipelined::{Pipelined, mma_input, staged};
pub use self::prologue::{MOST_PROLOGUE_ROWS, Prologue};
pub use self::raw::RawMatrix;
pub use self::roles::{MOST_SHORT, Role, column_sum_shape, domain};
pub use self::segments::{MOST_SEGMENTS, Segment};
pub(crate) use self::walk::Walker;
use crate::index::{Frequency, Index, Indices};

/// The least stride at which an access is not contiguous.
pub const LEAST_STRIDE: f64 = 2.0;

/// A reduction that a row's lanes compute together.
#[derive(Clone, Copy, Debug)]
pub struct Staged {
    pub node: NodeId,
    /// From 1; it uses only reductions of earlier stages.
    pub stage: u32,
    pub extent: usize,
    pub results_per_row: usize,
}

/// A load or a store.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub value: Value,
    pub index: Index,
    pub frequency: Frequency,
    /// The share of the elements that make it, which is less than all in a branch.
    pub share: f64,
    pub element_bytes: usize,
    /// The mean distance, in elements, between the accesses of neighbouring rows, and of neighbouring columns.
    pub row_stride: f64,
    pub column_stride: f64,
}

impl Traffic {
    /// Whether it takes a new element in each row and in each column.
    pub fn is_streamed(&self) -> bool {
        self.row_stride > 0.0 && self.column_stride > 0.0
    }

    /// The bytes that one access draws from the cache when neighbouring threads are `stride` elements apart.
    pub fn moved_bytes(&self, stride: f64, target: &Target) -> f64 {
        /// Threads that all read one element still draw it once for every few of them.
        const MOST_SHARERS: f64 = 8.0;
        let bytes = self.element_bytes as f64;
        (bytes * stride).clamp(bytes / MOST_SHARERS, target.sector_bytes as f64)
    }

    /// The share of a cache line that one access takes for itself, if neighbouring threads are so far apart, in
    /// elements, that they cannot use vectors. A GPU serves a warp one line at a time, however little of it is wanted.
    pub fn strided_lines(&self, stride: f64, target: &Target) -> f64 {
        match &target.processor {
            Processor::Multiprocessor(sm) if stride >= LEAST_STRIDE => {
                (stride * self.element_bytes as f64 / sm.line_bytes as f64).min(1.0)
            }
            _ => 0.0,
        }
    }
}

/// Instructions for one row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Those that each lane executes.
    pub repeated: f64,
    /// Those that the lanes share out.
    pub spread: f64,
    /// The size of the code for the row itself, and for one of its columns.
    pub row_code: f64,
    pub column_code: f64,
    /// The iterations of loops that one thread runs alone, split in the same way.
    pub repeated_trips: f64,
    pub spread_trips: f64,
    /// Whether some such loop serves one element only, and could not serve its neighbours too. A thread then gains
    /// nothing by taking several elements.
    pub has_lone_loops: bool,
    /// Whether some rows may take many times as long as others.
    pub has_uneven_loops: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Variable {
    Row,
    Column,
    Other,
    /// A coordinate that is loaded from this index.
    Loaded(Index),
}

pub struct Survey {
    pub rows: usize,
    pub row: Index,
    pub roles: Vec<Role>,
    pub staged: Vec<Staged>,
    /// The Fourier transforms, each of which has a line for each row and leaves it in shared memory.
    pub transforms: Vec<Staged>,
    /// The views of windows that it reads through.
    pub windows: Vec<NodeId>,
    /// Short reductions to one number, such as the last step of a norm, which each warp computes for itself first.
    pub totals: Vec<NodeId>,
    /// The size of all that the staged reductions give for one row.
    pub accumulator_bytes: usize,
    pub work: Work,
    pub loads: Vec<Traffic>,
    /// The first element that a row stores to each output.
    pub stores: Vec<Traffic>,
    /// Values with a row for each row, that several of its loops compute.
    pub repeated_rows: Vec<Value>,
    pub indices: Indices,
    variables: Vec<Variable>,
}

impl Survey {
    /// The extent of each loop over columns, with repeats.
    pub fn extents(&self) -> impl Iterator<Item = usize> {
        let of_role = |role: &Role| match *role {
            Role::Wide(extent, _) | Role::ColumnSums { columns: extent, .. } => Some(extent),
            _ => None,
        };
        self.staged.iter().map(|staged| staged.extent).chain(self.roles.iter().filter_map(of_role))
    }

    /// The greatest number that divides every extent.
    pub fn common_extent(&self) -> usize {
        self.extents().fold(0, |common, extent| extent.gcd(&common))
    }

    /// The 32-bit registers that the staged reductions of one row fill.
    pub fn accumulator_words(&self) -> usize {
        self.accumulator_bytes / 4
    }

    pub fn stages(&self) -> u32 {
        self.staged.iter().chain(&self.transforms).map(|staged| staged.stage).max().unwrap_or(0)
    }

    /// How many times the columns of a row are gone through.
    pub fn passes(&self) -> u32 {
        self.stages() + u32::from(self.extents().count() > self.staged.len())
    }

    /// Whether a coordinate is loaded that differs from one element to another.
    pub fn has_gathers(&self) -> bool {
        self.variables.iter().any(|kind| matches!(kind, Variable::Loaded(source) if source.as_constant().is_none()))
    }

    /// The value of `index` at one row and column. Loaded coordinates are taken to be scattered.
    pub fn probe(&self, index: Index, row: i64, column: i64) -> i64 {
        self.indices.evaluate(index, &|number| match self.variables[number] {
            Variable::Row => row,
            Variable::Column => column,
            Variable::Other => 0,
            Variable::Loaded(source) => self.probe(source, row, column).saturating_mul(64),
        })
    }
}
