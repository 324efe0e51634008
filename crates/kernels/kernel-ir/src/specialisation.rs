//! Warp specialisation: the warps of a block take different roles, and hand tiles to one another.
//!
//! A role is a branch on the index of the warp. The warps of one role tell those of another that a tile is full, or
//! empty again, through a **barrier object**, which PTX calls an `mbarrier`. It counts arrivals, and may also count the
//! bytes of copies. When all that it expects have come, its *phase* ends and the next begins. Phases are numbered from
//! zero, and a waiter names one by its parity. So a waiter must never be a whole phase ahead of the object, or behind it.
//!
//! All 32 threads of a warp must reach each statement here with the same operands, and they act as one.

use serde::{Deserialize, Serialize};

use crate::{Address, MmaInput, Reg};

/// The bytes in which the origin of a [`TensorCopy`] is counted, and to which its rows are aligned.
pub const ORIGIN_BYTES: usize = 16;
/// The most rows of one [`TensorCopy`].
pub const MOST_BOX_ROWS: usize = 256;

/// What a kernel with specialised warps declares.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Specialisation {
    /// For each barrier object, the arrivals that end a phase. All are ready, in every block of the cluster, before the
    /// first statement. They lie after the shared arrays.
    pub barriers: Vec<u32>,
    /// How many neighbouring blocks form a *cluster*, and run at the same time. More than one needs sm_90, and must
    /// divide the number of blocks. No block of a cluster ends before the others do.
    pub cluster: u32,
    /// These need sm_90. The launch makes a descriptor of each, and passes them after the scalars.
    pub tensor_maps: Vec<TensorMap>,
}

/// The shape of the row-major matrices that the tensor memory accelerator (TMA) reads from a read-only buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorMap {
    pub buffer: u32,
    /// The type of the elements. A copy rounds TF32 to the nearest.
    pub format: MmaInput,
    pub rows: u32,
    pub columns: u32,
    /// From the start of one row to that of the next: a multiple of [`ORIGIN_BYTES`].
    pub row_bytes: u64,
    /// The rows that one copy moves: a multiple of 8. Each is as wide as a [panel](crate::PANEL_WORDS).
    pub box_rows: u32,
}

/// The barrier object `index + offset` of the block, where `index` is an I32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BarrierObject {
    pub index: Reg,
    pub offset: u32,
}

/// A copy by the TMA of a box of a matrix to one panel of a [`SharedTile`](crate::SharedTile).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorCopy {
    /// One of [`Specialisation::tensor_maps`].
    pub map: u32,
    /// Where in the buffer the matrix starts, in units of [`ORIGIN_BYTES`].
    pub origin: Reg,
    /// The box's first row and column, both I32. The column is a whole number of [`ORIGIN_BYTES`]. What lies outside the
    /// matrix, on any side, is not read and becomes zeros.
    pub row: Reg,
    pub column: Reg,
    /// At a multiple of 256 words.
    pub to: Address,
    /// It is given all the box's bytes when they have landed.
    pub barrier: BarrierObject,
    /// Whether the box goes to that place, and its bytes to that barrier object, in every block of the cluster.
    pub multicasts: bool,
}

/// One warp's share of a sum in global memory, to which the warps of several blocks add by turns. The order of the turns
/// is fixed, and so are the sum's bits. A *flag*, which is an I32 in global memory and starts at zero, says whose turn has
/// ended. A warp may wait only for a block with a lower index, since the GPU starts blocks in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Addend {
    /// Neighbouring F32s in shared and in global memory. Both places are aligned to 16 bytes, and so is the length.
    pub from: Address,
    pub to: Address,
    pub length: u32,
    /// A predicate. The first turn overwrites the sum.
    pub is_first: Reg,
}

/// A value of a flag. If that I32 is zero it stands for no turn, and the flag is not touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Turn {
    pub flag: Address,
    pub number: Reg,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WarpStatement {
    /// One arrival. What the warp's threads did before it is ordered before what follows a wait for this phase.
    Arrive(BarrierObject),
    /// One arrival at that object in every block of the cluster. It orders only the warp's reads.
    ArriveInCluster(BarrierObject),
    /// One arrival, after which the phase also needs this many bytes of [`TensorCopy`]s. Some may have come already.
    ArriveExpecting(BarrierObject, u32),
    /// An arrival for each of the 32 threads, once its earlier [copies](crate::TileStatement::Copy) have landed.
    ArriveAfterCopies(BarrierObject),
    /// Waits until the latest phase to have ended has the parity of this I32, which is 0 or 1. A new object counts as
    /// having ended a phase of parity 1.
    Wait(BarrierObject, Reg),
    CopyTensor(TensorCopy),
    /// Must lie between a thread's store or copy to shared memory and a tile matmul that reads it, in either warp.
    FenceTiles,
    /// Makes the TMA start to add what the warp has stored and [fenced](Self::FenceTiles). It needs sm_90.
    Add(Addend),
    /// Waits for the warp's additions, whose shared memory is then free, and gives the flag of `ended` its number. Then
    /// waits until the flag of `awaited` has its number. The two are one statement so that they wait for memory together.
    ChangeTurn {
        ended: Turn,
        awaited: Turn,
    },
}

impl Default for Specialisation {
    fn default() -> Self {
        Self { barriers: Vec::new(), cluster: 1, tensor_maps: Vec::new() }
    }
}

impl Specialisation {
    /// The shared memory of each barrier object.
    pub const BARRIER_BYTES: usize = 8;
}

impl WarpStatement {
    pub fn barrier(&self) -> Option<BarrierObject> {
        match *self {
            Self::Arrive(barrier)
            | Self::ArriveInCluster(barrier)
            | Self::ArriveExpecting(barrier, _)
            | Self::ArriveAfterCopies(barrier)
            | Self::Wait(barrier, _)
            | Self::CopyTensor(TensorCopy { barrier, .. }) => Some(barrier),
            Self::FenceTiles | Self::Add(_) | Self::ChangeTurn { .. } => None,
        }
    }

    pub fn operands(&self) -> Vec<Reg> {
        let others = match *self {
            Self::Wait(_, parity) => vec![parity],
            Self::CopyTensor(TensorCopy { origin, row, column, to, .. }) => vec![origin, row, column, to.index],
            Self::ChangeTurn { ended, awaited } => {
                vec![ended.flag.index, ended.number, awaited.flag.index, awaited.number]
            }
            Self::Add(Addend { from, to, is_first, .. }) => vec![from.index, to.index, is_first],
            _ => Vec::new(),
        };
        self.barrier().map(|barrier| barrier.index).into_iter().chain(others).collect()
    }
}
