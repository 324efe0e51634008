//! The shape of a GEMM's block: its tile, its warpgroups, and how it spends shared memory and registers.

use ferrox_device_model::{Architecture, Chooser, Multiprocessor, Processor, Target, TensorCores};
use ferrox_kernel_ir::{MmaInput, PANEL_WORDS, WARPGROUP, WARPGROUP_ROWS};
use itertools::iproduct;

use super::staging::Staging;
use super::{Gemm, Ragged, SourceKind, UNIT, WARPGROUP_WARPS, time};
use crate::order::Order;

/// The columns of the widest matmul instruction, and the multiple of them that each has.
const MOST_COLUMNS: usize = 256;
const COLUMN_STEP: usize = 16;
/// More stages than this hide no more latency.
const MOST_STAGES: usize = 8;
/// What each array in shared memory is aligned to. The barrier objects take less than that.
const ALIGNMENT_BYTES: usize = 1024;

/// The registers that a consumer needs besides its accumulators: what the assembler demands for `wgmma`, and for
/// `mma.sync` also room for fragments. Every thread of the block is given as many, since the driver's linker ignores
/// `setmaxnreg`. So a wider tile leaves room for fewer warps in the other roles.
const SPARE_REGISTERS: usize = 26;
const SPARE_SYNCHRONOUS_REGISTERS: usize = 48;
/// Those for computing the operand of a chained segment.
const ACTIVATION_REGISTERS: usize = 16;
/// Those that 64 rows of a raw operand add: the fragments of two instructions, and the elements of one on their way.
const RAW_REGISTERS: usize = 12;
/// The least for a thread that evaluates the program's own code.
const LEAST_REGISTERS: usize = 80;
/// Registers are given in multiples of this.
const REGISTER_STEP: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The warpgroups in each role. With no producers, the last warp of the epilogue's warpgroups drives the TMA.
    pub consumers: usize,
    pub epilogues: usize,
    pub producers: usize,
    /// The accumulators of each consumer, which have 64 rows each.
    pub row_blocks: usize,
    /// The tile's columns, of each matrix.
    pub columns: usize,
    /// The tiles of a cluster, along each side.
    pub cluster: [usize; 2],
    /// Whether only the tiles on and below the diagonal are computed, and the epilogue also runs on their mirror images.
    pub mirrors: bool,
    /// Whether side 0 is [read raw](super::raw), and whether it is the client's side 1. The rows and columns of this
    /// tiling are then the result's columns and rows.
    pub reads_raw: bool,
    pub swaps: bool,
    pub stages: usize,
    /// The columns that the staging area holds, of each matrix.
    pub pass_columns: usize,
    pub unit_rows: usize,
    pub tensor_cores: TensorCores,
    pub processors: usize,
}

impl Tiling {
    /// Predicts the time of every tiling that fits, and chooses among them. The time is in seconds.
    pub fn choose(gemm: &Gemm, target: &Target, chooser: &Chooser) -> Option<(Self, f64)> {
        let (Architecture::Gpu(capability), Processor::Multiprocessor(sm)) = (target.architecture, &target.processor)
        else {
            return None;
        };
        let (tensor_cores, shared_bytes) = (capability.tensor_cores()?, capability.shared_bytes_per_block(1));
        let least = Self {
            consumers: 1,
            epilogues: 1,
            producers: 1,
            row_blocks: 1,
            columns: UNIT,
            cluster: [1, 1],
            mirrors: false,
            reads_raw: false,
            swaps: false,
            stages: 2,
            pass_columns: UNIT,
            unit_rows: UNIT,
            tensor_cores,
            processors: target.processors,
        };
        let mut timed = Vec::new();
        let swapped = gemm.swapped();
        for (gemm, reads_raw, swaps) in
            [(Some(gemm), false, false), (Some(gemm), true, false), (swapped.as_ref(), true, true)]
        {
            let least = Self { reads_raw, swaps, ..least };
            let can_read_raw =
                |gemm: &Gemm| tensor_cores.is_asynchronous && gemm.may_read_raw() && !least.promotes(gemm);
            let Some(gemm) = gemm.filter(|gemm| !reads_raw || can_read_raw(gemm)) else { continue };
            let candidates = least.candidates(gemm, sm, shared_bytes).into_iter();
            timed.extend(candidates.map(|tiling| (tiling, time::predict(gemm, &tiling, target))));
        }
        chooser.cheapest(timed, |&(_, seconds)| seconds)
    }

    /// This tiling with every tile, set of roles, staging area and order that fits.
    fn candidates(self, gemm: &Gemm, sm: &Multiprocessor, shared_bytes: usize) -> Vec<Self> {
        let roles: &[_] = if self.fills_by_threads(gemm) {
            &[[1, 1], [2, 1], [1, 2], [2, 2], [1, 3]]
        } else {
            &[[2, 1], [2, 0], [1, 0]]
        };
        let mut candidates = Vec::new();
        for (tile, &[epilogues, producers]) in iproduct!(self.tiles(gemm), roles) {
            let tiling = Self { epilogues, producers, ..tile };
            if !tiling.has_enough_registers(gemm, sm) {
                continue;
            }
            let staged =
                (1..=tile.columns.div_ceil(UNIT)).filter_map(|passes| tiling.with_passes(gemm, passes, shared_bytes));
            let clustered =
                staged.flat_map(|tiling| self.clusters(gemm).map(move |cluster| Self { cluster, ..tiling }));
            let ordered = clustered.flat_map(|tiling| [Some(tiling), tiling.mirrored(gemm)]).flatten();
            candidates.extend(ordered.filter(|tiling| tiling.order(gemm).most_tiles() < 1 << 30));
        }
        candidates
    }

    /// The client's `gemm`, as this tiling sees it.
    pub(super) fn oriented(&self, gemm: &Gemm) -> Gemm {
        gemm.swapped().filter(|_| self.swaps).unwrap_or_else(|| gemm.clone())
    }

    /// This tiling with each size of tile that is worth trying.
    fn tiles(self, gemm: &Gemm) -> impl Iterator<Item = Self> {
        // If the columns are neighbours in memory, a tile that starts inside a cache line draws twice as many lines.
        let splits_lines = !gemm.sources[1].k_is_minor && gemm.lines[1] > UNIT;
        let is_reduced = gemm.epilogue.reduces[usize::from(!self.swaps)];
        let needs_units = gemm.matrices() > 1 || is_reduced || gemm.transposes(1) || splits_lines;
        let step =
            gemm.epilogue.window.unwrap_or(if needs_units || !gemm.earlier.is_empty() { UNIT } else { COLUMN_STEP });
        let least =
            gemm.segments().filter(|segment| segment.is_chained()).map(|segment| segment.k).fold(step, usize::max);
        let most = (MOST_COLUMNS / gemm.matrices()).min(gemm.lines[1].max(least).next_multiple_of(step));
        let widths = (least.next_multiple_of(step)..=most).step_by(step);
        let heights = [[1, 1], [2, 1], [3, 1], [2, 2]]
            .into_iter()
            .filter(|[consumers, row_blocks]| (consumers - 1) * row_blocks * WARPGROUP_ROWS < gemm.lines[0]);
        iproduct!(heights, widths).map(move |([consumers, row_blocks], columns)| Self {
            consumers,
            row_blocks,
            columns,
            ..self
        })
    }

    fn clusters(&self, gemm: &Gemm) -> impl Iterator<Item = [usize; 2]> + use<> {
        let multicasts = !self.fills_by_threads(gemm) && self.processors >= 2 && !gemm.segments().any(Gemm::is_chained);
        // Neighbouring tiles of ragged rows may belong to different groups.
        let shares_columns = multicasts && !matches!(gemm.ragged, Some(Ragged::Rows(_)));
        [([1, 1], true), ([2, 1], shares_columns), ([1, 2], multicasts && !self.reads_raw)]
            .into_iter()
            .filter(|x| x.1)
            .map(|x| x.0)
    }

    fn has_enough_registers(&self, gemm: &Gemm, sm: &Multiprocessor) -> bool {
        let sums = self.row_blocks * gemm.matrices() * self.columns / 2 * if self.promotes(gemm) { 2 } else { 1 };
        let spare = if self.tensor_cores.is_asynchronous { SPARE_REGISTERS } else { SPARE_SYNCHRONOUS_REGISTERS };
        let chained = gemm.segments().filter(|segment| segment.is_chained());
        let operand = chained
            .map(|segment| self.row_blocks * segment.k / gemm.formats[0].per_fragment() / 2 + ACTIVATION_REGISTERS);
        let raw = gemm.sources[0].raw.filter(|_| self.reads_raw).map_or(0, |raw| {
            // Each further group in a stage has scales for two lines.
            let more_groups = gemm.stage_k() / num_integer::gcd(gemm.stage_k(), raw.group) - 1;
            self.row_blocks * (RAW_REGISTERS + 2 * raw.scales * more_groups)
        });
        let needed = (sums + operand.max().unwrap_or(raw) + spare).max(LEAST_REGISTERS).next_multiple_of(REGISTER_STEP);
        needed < sm.registers_per_thread && needed * self.threads() <= sm.registers
    }

    /// With the staging area for that many passes, and as many stages as fit beside it. `None` if too few do.
    fn with_passes(mut self, gemm: &Gemm, passes: usize, shared_bytes: usize) -> Option<Self> {
        let units = self.columns.div_ceil(UNIT);
        self.pass_columns = units.is_multiple_of(passes).then_some(units / passes * UNIT)?;
        let left = shared_bytes
            .checked_sub(Staging::bytes(gemm, &self).next_multiple_of(ALIGNMENT_BYTES) + ALIGNMENT_BYTES)?;
        // Each producer must keep to its own stages, or it would miss phases of their barrier objects.
        self.stages = (left / self.stage_bytes(gemm)).min(MOST_STAGES);
        self.stages -= self.stages % self.producers.max(1);
        let heights =
            [UNIT, UNIT / 2, UNIT / 4].into_iter().take(if gemm.epilogue.reduces[0] || self.swaps { 1 } else { 3 });
        self.unit_rows = heights.min_by_key(|&unit_rows| Self { unit_rows, ..self }.unit_rounds() * unit_rows)?;
        (self.stages >= 2 && gemm.epilogue.window.is_none_or(|window| self.pass_columns.is_multiple_of(window)))
            .then_some(self)
    }

    /// The same for one half of a symmetric result, if the tiles of a cluster form a square of whole units.
    fn mirrored(self, gemm: &Gemm) -> Option<Self> {
        let is_square =
            self.rows() * self.cluster[0] == self.columns * self.cluster[1] && self.columns.is_multiple_of(UNIT);
        let applies = gemm.is_symmetric
            && !self.reads_raw
            && gemm.epilogue.window.is_none()
            && gemm.lines[0] > self.rows() * self.cluster[0];
        (applies && is_square).then_some(Self { mirrors: true, unit_rows: UNIT, ..self })
    }

    pub fn threads(&self) -> usize {
        (self.consumers + self.epilogues + self.producers) * WARPGROUP
    }

    pub fn blocks(&self, gemm: &Gemm) -> usize {
        self.order(&self.oriented(gemm)).blocks
    }

    /// About how long the kernel is.
    pub fn instructions(&self, gemm: &Gemm) -> f64 {
        /// The pipeline itself, and the copies that are made of the code for one element of an operand or an output.
        const PIPELINE: f64 = 500.0;
        const OPERAND_COPIES: f64 = 32.0;
        const EPILOGUE_COPIES: f64 = 8.0;
        let gemm = &self.oriented(gemm);
        let sources = gemm.segments().flat_map(|segment| &segment.sources).zip(self.kinds(gemm));
        let computed = sources.filter(|(_, kind)| !matches!(kind, SourceKind::Strided(_) | SourceKind::Gathered));
        let operands = computed.map(|(source, _)| source.instructions).sum::<f64>();
        PIPELINE + OPERAND_COPIES * operands + EPILOGUE_COPIES * gemm.epilogue.instructions
    }

    /// Whether every tile is full, so that no thread reads a clamped element that belongs to another.
    pub fn is_exact(&self, gemm: &Gemm) -> bool {
        let whole_units = [gemm.lines[0], gemm.lines[1], self.columns].iter().all(|size| size.is_multiple_of(UNIT));
        whole_units && !matches!(gemm.ragged, Some(Ragged::Rows(_)))
    }

    pub fn rows(&self) -> usize {
        self.consumers * self.consumer_rows()
    }

    pub(super) fn consumer_rows(&self) -> usize {
        self.row_blocks * WARPGROUP_ROWS
    }

    pub(super) fn order(&self, gemm: &Gemm) -> Order {
        let &Gemm { batches, lines, ragged, .. } = gemm;
        let order = Order {
            batches,
            lines,
            tile: [self.rows(), self.columns],
            is_triangular: self.mirrors,
            cluster: self.cluster,
            ragged,
            blocks: 0,
        };
        let size = order.cluster_blocks();
        Order { blocks: order.most_tiles().min(self.processors / size * size), ..order }
    }

    /// How a source is really read.
    pub(super) fn kind(&self, gemm: &Gemm, source: usize) -> SourceKind {
        let is_strided = |source: usize| matches!(gemm.sources[source].kind, SourceKind::Strided(_));
        // The TMA counts a ragged K from its end, and threads count it from its start.
        let agrees =
            gemm.ragged != Some(Ragged::K) || (0..gemm.sources.len()).all(|s| is_strided(s) && !gemm.transposes(s));
        let minor_size = if gemm.sources[source].k_is_minor { gemm.k } else { gemm.lines[source.min(1)] };
        match gemm.sources[source].kind {
            SourceKind::Chained => SourceKind::Chained,
            _ if self.reads_raw && source == 0 => SourceKind::Raw,
            _ if gemm.transposes(source) => SourceKind::Computed,
            kind @ SourceKind::Strided(_) if self.tensor_cores.is_asynchronous && agrees => kind,
            SourceKind::Computed => SourceKind::Computed,
            _ if (minor_size * gemm.formats[0].bytes()).is_multiple_of(16)
                && (gemm.formats[0] != MmaInput::Tf32 || gemm.sources[source].is_truncated) =>
            {
                SourceKind::Gathered
            }
            // A plain copy would leave TF32 to be truncated, and not rounded.
            _ => SourceKind::Computed,
        }
    }

    pub(super) fn fills_by_threads(&self, gemm: &Gemm) -> bool {
        self.kinds(gemm).any(|kind| matches!(kind, SourceKind::Gathered | SourceKind::Computed))
    }

    /// That of each source of each segment.
    pub(super) fn kinds(&self, gemm: &Gemm) -> impl Iterator<Item = SourceKind> {
        gemm.segments()
            .flat_map(move |segment| (0..segment.sources.len()).map(move |source| self.kind(segment, source)))
    }

    /// Whether each stage is summed apart, and then added to the accumulators by ordinary instructions.
    pub(super) fn promotes(&self, gemm: &Gemm) -> bool {
        gemm.needs_full_sums && matches!(gemm.formats[0], MmaInput::E4m3 | MmaInput::E5m2)
    }

    /// The lines of a side that a stage holds for each matrix. A tile with K along its rows has whole panels.
    pub(super) fn loaded_lines(&self, gemm: &Gemm, side: usize) -> usize {
        [self.rows(), self.columns][side].next_multiple_of(if gemm.rows_are_k(side) { gemm.stage_k() } else { 1 })
    }

    pub(super) fn stage_words(&self, gemm: &Gemm, side: usize) -> usize {
        match (side, self.boxes(gemm)) {
            (0, Some(boxes)) => boxes.bytes() / 4,
            (0, None) => self.loaded_lines(gemm, 0) * PANEL_WORDS,
            _ => self.loaded_lines(gemm, 1) * PANEL_WORDS * gemm.matrices(),
        }
    }

    pub(super) fn stage_bytes(&self, gemm: &Gemm) -> usize {
        4 * (self.stage_words(gemm, 0) + self.stage_words(gemm, 1))
    }

    pub(super) fn passes(&self) -> usize {
        self.columns.div_ceil(self.pass_columns)
    }

    /// In one pass.
    pub(super) fn units(&self) -> usize {
        self.rows() / self.unit_rows * (self.pass_columns / UNIT)
    }

    /// How many of those the busiest warp takes.
    pub(super) fn unit_rounds(&self) -> usize {
        self.units().div_ceil(self.epilogue_warps())
    }

    pub(super) fn epilogue_warps(&self) -> usize {
        self.epilogues * WARPGROUP_WARPS - usize::from(self.producers == 0)
    }
}
