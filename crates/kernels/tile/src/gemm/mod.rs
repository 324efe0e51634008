//! A pipelined matmul on the tensor cores, with fused prologues and a fused epilogue.
//!
//! Each multiprocessor runs one persistent block, whose warpgroups have three roles:
//!
//! ```text
//! producers ──ring of stages──▶ consumers ──staging──▶ epilogue warps ──▶ global memory
//! ```
//!
//! - **Producers** fill a stage with 128 bytes of K, for each row and each column of the block's tile.
//! - **Consumers** multiply the stages into their accumulators. At the end of a tile they leave those in shared memory,
//!   in the *staging* area, and start on the next tile at once.
//! - **Epilogue warps** take the staged results in *units* of 64 columns. So an epilogue runs beside the next tile's
//!   matmuls, reads and writes whole vectors, and is a short loop and not a copy of its code for each accumulator.
//!
//! Each operand has a [kind of source](SourceKind), which says who copies or computes it.
//!
//! A *side* is 0 for the result's rows and 1 for its columns, and a side's *lines* are those rows or columns. Several
//! *matrices*, such as the gate and the value of a SwiGLU, may share the operand of side 0.

mod consumer;
mod conversion;
mod producer;
mod raw;
mod staging;
mod tiling;
mod time;

use ferrox_kernel_ir::{Address, Array, Binary, Builder, Comparison, MmaInput, PANEL_WORDS, Reg, SharedTile, Storage};
use ferrox_kernel_ir::{Type, WARP, WARPGROUP};

pub use self::raw::Raw;
use self::staging::Staging;
pub use self::staging::{Staged, UNIT, Unit};
pub use self::tiling::Tiling;
use crate::order::{Order, Work};
use crate::ring::Ring;
use crate::{Coordinate, divide, warp_index};

/// The longest K of a chained segment. Its operand and its sums must fit in registers together.
pub const MOST_CHAINED_K: usize = 128;
const WARPGROUP_WARPS: usize = WARPGROUP / WARP;

#[derive(Clone, Debug)]
pub struct Gemm {
    pub batches: usize,
    pub lines: [usize; 2],
    pub k: usize,
    pub ragged: Option<Ragged>,
    /// For each side.
    pub formats: [MmaInput; 2],
    /// The operand of side 0, and then that of side 1 for each matrix.
    pub sources: Vec<Source>,
    /// Whether 8-bit floats must be summed with all the precision of an f32, which Hopper's tensor cores lack.
    pub needs_full_sums: bool,
    pub staged: Staged,
    pub epilogue: Epilogue,
    /// Whether the two operands are one array, so that the results above the diagonal repeat those below it.
    pub is_symmetric: bool,
    /// The *segments* that are multiplied before this one, for the same tile. They differ from it only in `k`, in their
    /// sources and, in a chain, in their columns. Each adds to the sums so far, unless it is [chained](SourceKind::Chained).
    pub earlier: Vec<Gemm>,
    /// What the kernel moves to and from main memory.
    pub bytes: f64,
}

/// A dimension that is cut into groups at offsets that are known only at run time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ragged {
    /// Each of this many groups of rows has its own operand of side 1. The rows after the last group are zeros.
    Rows(usize),
    /// Each batch of the result sums over its own group of K.
    K,
}

/// Where the elements of an operand come from.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub kind: SourceKind,
    /// Whether neighbours in global memory are along K, and not along the lines.
    pub k_is_minor: bool,
    /// For TF32, whether the stored f32 is meant to be truncated, and not rounded.
    pub is_truncated: bool,
    /// To compute one element: the instructions, and the bytes that are read.
    pub instructions: f64,
    pub bytes: f64,
    /// The cache lines that its strided loads touch, for each element.
    pub strided_lines: f64,
    /// The matrix that it is an elementwise function of, if there is one.
    pub raw: Option<Raw>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceKind {
    /// A matrix in memory, whose rows are aligned and this many bytes apart. The TMA copies it.
    Strided(usize),
    /// Every 16 bytes lie together and aligned in memory, or are all padding, as in gathered rows or in the windows of an
    /// image. Threads copy it asynchronously.
    Gathered,
    /// Threads evaluate each element.
    Computed,
    /// For side 0 only. The consumers evaluate each element from the sums so far, which never leave their registers.
    Chained,
    /// For side 0, if the [`Tiling`] chooses so. The consumers evaluate each element from a copy of its [`Raw`] matrix.
    Raw,
}

/// What the tiling must know of the epilogue.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    /// For one element: the instructions, and the bytes that are read and written.
    pub instructions: f64,
    pub bytes: f64,
    /// The cache lines that its strided loads and stores touch, for each element.
    pub strided_lines: f64,
    /// Whether it loads an array as large as the result.
    pub streams: bool,
    /// For each side, whether it reduces along that, and so needs whole and aligned [units](UNIT).
    pub reduces: [bool; 2],
    /// If it reads results in other columns than its own, as a rotary embedding does: the width of the aligned window
    /// that those lie in, which is a multiple of a unit's.
    pub window: Option<usize>,
}

/// Some elements of an operand.
pub struct Patch<'a> {
    /// One of [`Gemm::segments`], and one of its sources.
    pub segment: usize,
    pub source: usize,
    pub batch: Reg,
    /// With [`Ragged::Rows`], the group.
    pub group: Reg,
    /// A line and a position along K, and how far from those each element is. Any may be beyond the last, and should
    /// then be clamped.
    pub corner: [Coordinate; 2],
    pub offsets: &'a [[usize; 2]],
    /// More to add along K. Kept apart, the start of a stage shows that all of the stage is in one group of scales.
    pub first_k: Option<Coordinate>,
    /// For a chained source, the previous segment's sum at each of those.
    pub sums: &'a [Reg],
    /// For a source that is read raw, the raw element at each.
    pub raw: &'a [Reg],
    /// And the [scales](Raw::scales) of each, one element after another.
    pub scales: &'a [Reg],
}

/// The part of a kernel that depends on the program: its operands and its epilogue.
pub trait Client {
    fn builder(&mut self) -> &mut Builder;

    /// Where the elements of a source that is not computed are, or those of its [`Raw`] matrix. With each comes whether
    /// it is there at all, and not a zero that pads a [gathered](SourceKind::Gathered) source.
    fn locate(&mut self, patch: Patch) -> Vec<(Address, Reg)>;

    /// The elements' values, as [`pack`](crate::pack) takes them.
    fn evaluate(&mut self, patch: Patch) -> Vec<Reg>;

    /// Loads the [scales](Raw::scales) of each element.
    fn scales(&mut self, patch: Patch) -> Vec<Reg>;

    /// Where a group of a ragged dimension starts. The group after the last is where that one ends.
    fn group_offset(&mut self, group: Reg) -> Reg;

    /// Makes one warp compute and store the outputs of a unit. It must [await](Unit::await_results) that first.
    fn epilogue(&mut self, unit: &Unit);
}

/// What all the roles of a block share.
#[derive(Clone, Copy)]
struct Block<'a> {
    whole: &'a Gemm,
    /// The segment that is being written, and its number.
    gemm: &'a Gemm,
    segment: usize,
    tiling: &'a Tiling,
    order: Order,
    ring: Ring,
    /// For each side, the tiles of all stages.
    tiles: [Array; 2],
    staging: Staging,
}

/// Writes the whole kernel. The builder must have [`Tiling::threads`], and the launch [`Tiling::blocks`].
pub fn emit<C: Client>(client: &mut C, gemm: &Gemm, tiling: &Tiling) {
    let gemm = &tiling.oriented(gemm);
    let (b, order) = (client.builder(), tiling.order(gemm));
    let storages = [tiling.boxes(gemm).map_or(Storage::I32, |boxes| boxes.raw.storage), Storage::I32];
    let lengths = [0, 1].map(|side| tiling.stages * 4 * tiling.stage_words(gemm, side) / storages[side].bytes());
    b.specialise(order.cluster_blocks() as u32);
    let releases = tiling.consumers * WARPGROUP_WARPS * order.cluster_blocks();
    let block = Block {
        whole: gemm,
        gemm,
        segment: gemm.earlier.len(),
        tiling,
        order,
        ring: Ring::new(b, tiling.stages, [producer::arrivals(gemm, tiling), releases]),
        tiles: [0, 1].map(|side| b.shared(storages[side], lengths[side] as u32)),
        staging: Staging::new(b, gemm, tiling),
    };
    let warp = warp_index(b);
    branch(
        client,
        warp,
        tiling.consumers * WARPGROUP_WARPS,
        |client| block.consume(client, warp),
        |client, warp| {
            let run_epilogues = |client: &mut C| block.run_epilogues(client, warp);
            branch(client, warp, tiling.epilogue_warps(), run_epilogues, |client, warp| block.produce(client, warp));
        },
    );
}

/// Makes the first `count` warps do one thing, and the others another. Those are given their index among themselves.
fn branch<C: Client>(
    client: &mut C,
    warp: Reg,
    count: usize,
    first: impl FnOnce(&mut C),
    others: impl FnOnce(&mut C, Reg),
) {
    let b = client.builder();
    let is_first = b.compare_with(Comparison::Lt, warp, count as i64);
    b.begin_if();
    first(client);
    let b = client.builder();
    let (then, warp) = (b.begin_else(), b.binary_with(Binary::Sub, warp, count as i64));
    others(client, warp);
    client.builder().end_else(is_first, then);
}

impl Gemm {
    pub fn matrices(&self) -> usize {
        self.sources.len() - 1
    }

    pub fn segments(&self) -> impl Iterator<Item = &Self> {
        self.earlier.iter().chain([self])
    }

    fn is_chained(&self) -> bool {
        self.sources[0].kind == SourceKind::Chained
    }

    /// The positions along K in one stage.
    fn stage_k(&self) -> usize {
        PANEL_WORDS * self.formats[0].per_fragment()
    }

    /// Whether the tiles of a side have K along their rows. The tensor cores transpose only 16-bit elements.
    fn rows_are_k(&self, side: usize) -> bool {
        !self.sources[side].k_is_minor && self.formats[side].bytes() == 2
    }

    /// Whether threads must transpose a source as they read it.
    fn transposes(&self, source: usize) -> bool {
        self.sources[source].k_is_minor == self.rows_are_k(source.min(1))
    }
}

impl Block<'_> {
    fn segments(&self) -> impl Iterator<Item = Self> {
        self.whole.segments().enumerate().map(|(segment, gemm)| Self { gemm, segment, ..*self })
    }

    fn patch<'p>(&self, work: Work, source: usize, corner: [Coordinate; 2], offsets: &'p [[usize; 2]]) -> Patch<'p> {
        let (Work { batch, group, .. }, source) = (work, source ^ usize::from(self.tiling.swaps));
        Patch {
            segment: self.segment,
            source,
            batch,
            group,
            corner,
            offsets,
            first_k: None,
            sums: &[],
            raw: &[],
            scales: &[],
        }
    }

    /// How many stages a tile takes, in this segment.
    fn steps(&self, b: &mut Builder, work: Work) -> Reg {
        let stage_k = self.gemm.stage_k();
        if self.gemm.ragged != Some(Ragged::K) {
            let [all, none] = [self.gemm.k.div_ceil(stage_k), 0].map(|steps| b.int(Type::I32, steps as i64));
            return b.select(work.has_operands, all, none);
        }
        let length = b.sub(work.k_range[1], work.k_range[0]);
        let rounded_up = b.binary_with(Binary::Add, length, stage_k as i64 - 1);
        divide(b, rounded_up, stage_k).0
    }

    /// A stage's tile of one side, from a line that is `first` plus `more`. Whichever way the tile lies, 64 lines take
    /// the same room, so that line is a multiple of 64. If it is a row of the tile, it may be any multiple of 8.
    fn tile(&self, b: &mut Builder, side: usize, stage: Reg, (first, more): (Reg, usize)) -> SharedTile {
        let (words, zero) = (self.tiling.stage_words(self.gemm, side), b.int(Type::I32, 0));
        let index = crate::offset(b, zero, &[(first, PANEL_WORDS), (stage, words)]);
        let (start, rows_are_k) = (
            Address { array: self.tiles[side], index, offset: (more * PANEL_WORDS) as i32 },
            self.gemm.rows_are_k(side),
        );
        SharedTile { start, height: if rows_are_k { self.gemm.stage_k() } else { words / PANEL_WORDS }, rows_are_k }
    }
}
