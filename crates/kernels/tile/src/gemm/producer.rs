//! The producers, which fill the stages: by the TMA, by asynchronous copies, or with values that they compute.
//!
//! If the TMA copies every operand, one warp is enough. Otherwise the warpgroups take the stages by turns, so that one
//! computes while the loads of another are on their way.

use ferrox_kernel_ir::{Array, Binary, Builder, Comparison, ORIGIN_BYTES, PANEL_WORDS, Reg, SharedTile, TensorCopy};
use ferrox_kernel_ir::{TensorMap, Type, VECTOR_BYTES, WARPGROUP, WarpStatement};
use itertools::Itertools;

use super::{Block, Client, Gemm, Patch, Ragged, SourceKind, Tiling, WARPGROUP_WARPS};
use crate::order::Work;
use crate::ring::Cursor;
use crate::shared::{PANEL_PIECES, Pieces};
use crate::{Coordinate, Digit, Layout, divide};

/// The elements that a thread evaluates in one trip, so that their loads are in flight together, and the bytes that
/// those may fill in its registers.
const MOST_ELEMENTS: usize = 64;
const MOST_LOADED_BYTES: f64 = 128.0;
/// The neighbouring lines that a thread loads, when it transposes.
const TRANSPOSED_LINES: usize = 4;

/// One stage of one tile.
#[derive(Clone, Copy)]
struct Step {
    work: Work,
    stage: Reg,
    /// Its number among the tile's steps, and how many there are.
    number: Reg,
    count: Reg,
}

/// The arrivals that make a stage full.
pub(super) fn arrivals(gemm: &Gemm, tiling: &Tiling) -> usize {
    let of = |kind| match kind {
        SourceKind::Strided(_) => 1,
        SourceKind::Gathered => WARPGROUP,
        SourceKind::Computed => WARPGROUP_WARPS,
        SourceKind::Chained | SourceKind::Raw => 0,
    };
    tiling.kinds(gemm).map(of).unique().sum()
}

/// How many of its `pieces` of one tile a thread takes in one trip. Copies need no registers for their data.
pub(super) fn pieces_in_trip(gemm: &Gemm, tiling: &Tiling, source: usize, pieces: usize) -> usize {
    if tiling.kind(gemm, source) == SourceKind::Gathered {
        return pieces;
    }
    let affordable = MOST_ELEMENTS.min((MOST_LOADED_BYTES / gemm.sources[source].bytes.max(1.0)) as usize);
    let most = affordable / (VECTOR_BYTES / gemm.formats[0].bytes());
    (1..=most).rfind(|&count| pieces.is_multiple_of(count)).unwrap_or(1)
}

impl Block<'_> {
    pub(super) fn produce(&self, client: &mut impl Client, warp: Reg) {
        let b = client.builder();
        let (producer, warp) = divide(b, warp, WARPGROUP_WARPS);
        let is_leader = b.compare_with(Comparison::Eq, warp, 0);
        let (always, uses_threads) = (b.truth(true), self.tiling.fills_by_threads(self.gemm));
        let (takes_part, copies_tensors) = if uses_threads { (always, is_leader) } else { (is_leader, always) };
        b.begin_if();
        let cursor = self.ring.cursor(b);
        self.order.for_each_tile(client, |client, work| {
            for segment in self.segments() {
                // The segments in front of a chained one have a single tile of columns.
                let is_inner = self.whole.segments().skip(segment.segment + 1).any(Gemm::is_chained);
                let column = if is_inner { Coordinate::zero(client.builder()) } else { work.corner[1] };
                let work = Work { corner: [work.corner[0], column], ..work };
                segment.fill_stages(client, work, &cursor, [producer, copies_tensors]);
            }
        });
        client.builder().end_if(takes_part);
    }

    fn fill_stages(&self, client: &mut impl Client, work: Work, cursor: &Cursor, [producer, copies_tensors]: [Reg; 2]) {
        let b = client.builder();
        let (zero, count) = (b.int(Type::I32, 0), self.steps(b, work));
        let (counter, number) = b.begin_range(zero, count);
        let turn = cursor.take(b);
        let is_own = (self.tiling.producers > 1).then(|| {
            let owner = divide(b, turn.stage, self.tiling.producers).1;
            b.compare(Comparison::Eq, owner, producer)
        });
        // What depends only on the tile, such as the pixel of each row, is computed before the loop. The bounds of a
        // ragged K leave no registers for that.
        let number = is_own.map_or(number, |_| {
            if self.gemm.ragged == Some(Ragged::K) {
                b.begin_if();
                return number;
            }
            b.begin_hoisting_if();
            b.get(counter)
        });
        self.ring.await_empty(b, turn);
        self.fill_stage(client, Step { work, stage: turn.stage, number, count }, copies_tensors);
        let b = client.builder();
        is_own.into_iter().for_each(|is_own| b.end_if(is_own));
        b.end_range(counter, 1);
    }

    fn fill_stage(&self, client: &mut impl Client, step: Step, copies_tensors: Reg) {
        let (gemm, tiling, full) = (self.gemm, self.tiling, self.ring.full(step.stage));
        let (mut copies, mut bytes) = (Vec::new(), 0);
        if let Some(boxes) = tiling.boxes(gemm) {
            let k = client.builder().binary_with(Binary::Mul, step.number, gemm.stage_k() as i64);
            (copies, bytes) = (self.raw_copies(client, boxes, step.work, [step.stage, k]), boxes.bytes());
        }
        for source in 0..gemm.sources.len() {
            if let SourceKind::Strided(row_bytes) = tiling.kind(gemm, source) {
                copies.extend(self.tensor_copies(client, step, source, row_bytes));
                bytes += 4 * PANEL_WORDS * tiling.loaded_lines(gemm, source.min(1));
            }
        }
        // Every stage needs the same arrivals, so each kind of source signals even in a segment that has none of it.
        if tiling.kinds(self.whole).any(|kind| matches!(kind, SourceKind::Strided(_))) {
            client.builder().when(copies_tensors, |b| {
                b.warp(WarpStatement::ArriveExpecting(full, bytes as u32));
                copies.into_iter().for_each(|copy| b.warp(WarpStatement::CopyTensor(copy)));
            });
        }
        let signals: [(_, &[_]); 2] = [
            (SourceKind::Gathered, &[WarpStatement::ArriveAfterCopies(full)]),
            (SourceKind::Computed, &[WarpStatement::FenceTiles, WarpStatement::Arrive(full)]),
        ];
        for (kind, signal) in signals {
            let sources = (0..gemm.sources.len()).filter(|&source| tiling.kind(gemm, source) == kind).collect_vec();
            sources.iter().for_each(|&source| self.fill_by_threads(client, step, source));
            signal
                .iter()
                .filter(|_| tiling.kinds(self.whole).contains(&kind))
                .for_each(|&statement| client.builder().warp(statement));
        }
    }

    /// The stage's tile of a source, from its line `first`.
    fn source_tile(&self, b: &mut Builder, stage: Reg, source: usize, first: Reg) -> SharedTile {
        self.tile(b, source.min(1), stage, (first, source.saturating_sub(1) * self.tiling.columns))
    }

    /// The buffer that holds the one element of `patch`, and where that is in it, as a [`TensorCopy`] counts.
    pub(super) fn origin(&self, client: &mut impl Client, patch: Patch, element_bytes: usize) -> (u32, Reg) {
        let (start, b) = (client.locate(patch)[0].0, client.builder());
        let Array::Global(buffer) = start.array else { unreachable!("an operand is in global memory") };
        let element = b.binary_with(Binary::Add, start.index, start.offset.into());
        let origin = b.binary_with(Binary::ShiftRightUnsigned, element, (ORIGIN_BYTES / element_bytes).ilog2().into());
        (buffer, b.convert(origin, Type::I32, false))
    }

    /// The blocks of a cluster that need the same tile each copy a share of it, to all of them.
    fn tensor_copies(&self, client: &mut impl Client, step: Step, source: usize, row_bytes: usize) -> Vec<TensorCopy> {
        let (gemm, Step { work, .. }, side) = (self.gemm, step, source.min(1));
        let (lines, stage_k, sharers) =
            (self.tiling.loaded_lines(gemm, side), gemm.stage_k(), self.order.cluster[1 - side]);
        let b = client.builder();
        let (zero, mut k) = (Coordinate::zero(b), b.binary_with(Binary::Mul, step.number, stage_k as i64));
        let mut first_k = zero;
        if gemm.ragged == Some(Ragged::K) {
            // The matrix starts with the group, and the last stage ends with it. The first stage then starts at a
            // negative position, where the TMA gives zeros.
            first_k = Coordinate::new(work.k_range[0], gemm.k + 1, 1);
            let length = b.sub(work.k_range[1], work.k_range[0]);
            let covered = b.binary_with(Binary::Mul, step.count, stage_k as i64);
            let lead = b.sub(length, covered);
            k = b.add(k, lead);
        }
        let patch = self.patch(work, source, [zero, first_k], &[[0; 2]]);
        let (buffer, origin) = self.origin(client, patch, gemm.formats[side].bytes());
        let b = client.builder();

        // A tile that has K along its rows takes a box for each panel. If those cannot be shared out, their rows are.
        let (rows_are_k, rank) = (gemm.rows_are_k(side), self.order.rank(b));
        let shares_k = rows_are_k && !(lines / stage_k).is_multiple_of(sharers);
        let [own_lines, own_k] = if shares_k { [lines, stage_k / sharers] } else { [lines / sharers, stage_k] };
        let skipped = Coordinate::new(rank, sharers, if shares_k { own_k } else { own_lines }).register(b);
        let mut corner = [work.corner[side].register(b), k];
        corner[usize::from(shares_k)] = b.add(corner[usize::from(shares_k)], skipped);
        let (tile, sizes) = (self.source_tile(b, step.stage, source, skipped), [gemm.lines[side], gemm.k]);
        let [major, minor] = if rows_are_k { [1, 0] } else { [0, 1] };
        let map = b.tensor_map(TensorMap {
            buffer,
            format: gemm.formats[side],
            rows: sizes[major] as u32,
            columns: sizes[minor] as u32,
            row_bytes: row_bytes as u64,
            box_rows: [own_lines, own_k][major] as u32,
        });
        let copy = |line: usize| {
            let corner = [b.binary_with(Binary::Add, corner[0], line as i64), corner[1]];
            let mut to = tile.start;
            to.offset += (line * PANEL_WORDS) as i32;
            let (row, column, barrier) = (corner[major], corner[minor], self.ring.full(step.stage));
            TensorCopy { map, origin, row, column, to, barrier, multicasts: sharers > 1 }
        };
        (0..own_lines).step_by(if rows_are_k { stage_k } else { own_lines }).map(copy).collect()
    }

    /// Which pieces of a source's tile each thread of a warpgroup takes in one trip, and the digits of the trip.
    fn pieces(&self, source: usize) -> (Layout, Vec<Digit>) {
        let (gemm, side) = (self.gemm, source.min(1));
        let (lines, run) = (self.tiling.loaded_lines(gemm, side), VECTOR_BYTES / gemm.formats[side].bytes());
        let [height, width] = if gemm.rows_are_k(side) { [gemm.stage_k(), lines / run] } else { [lines, PANEL_PIECES] };
        let (threads, together, across) = if gemm.transposes(source) {
            // Eight neighbouring threads store to different banks, and a warp reads 32 neighbouring lines.
            let (rows, columns) = (|size, step| Digit::rows(size, step * TRANSPOSED_LINES), Digit::columns);
            let threads = vec![rows(2, 1), columns(4, run), rows(4, 2), columns(2, 4 * run), rows(2, 8)];
            (threads, TRANSPOSED_LINES, PANEL_PIECES)
        } else {
            let across = if width.is_multiple_of(2 * PANEL_PIECES) { 2 * PANEL_PIECES } else { PANEL_PIECES };
            (vec![Digit::columns(across, run), Digit::rows(WARPGROUP / across, 1)], 1, across)
        };
        let rows = together * WARPGROUP / across;
        let unrolled = (pieces_in_trip(gemm, self.tiling, source, together * height / rows) / together).max(1);
        let unrolled = (1..=unrolled).rfind(|&count| (height / rows).is_multiple_of(count)).unwrap_or(1);
        let layout = Layout { threads, registers: vec![Digit::rows(together, 1), Digit::rows(unrolled, rows)] };
        (
            layout,
            vec![Digit::columns(width / across, across * run), Digit::rows(height / rows / unrolled, rows * unrolled)],
        )
    }

    fn fill_by_threads(&self, client: &mut impl Client, step: Step, source: usize) {
        let (gemm, Step { work, .. }, side) = (self.gemm, step, source.min(1));
        let ((layout, trip_digits), format) = (self.pieces(source), gemm.formats[side]);
        let (run, b) = (VECTOR_BYTES / format.bytes(), client.builder());
        let trips = trip_digits.iter().map(|digit| digit.size).product::<usize>();
        let (zero, end, own) = (b.int(Type::I32, 0), b.int(Type::I32, trips as i64), layout.corner(b));
        let counter = (trips > 1).then(|| b.begin_range(zero, end));
        let moved = Digit::place(b, &trip_digits, counter.map_or(zero, |(_, trip)| trip));
        let in_tile = [0, 1].map(|axis| own[axis].plus(b, moved[axis]));
        let (tile, starts) = (self.source_tile(b, step.stage, source, zero), layout.offsets());
        let (row, piece) = (in_tile[0].register(b), in_tile[1].in_units_of(b, run));
        let (panel, piece) = divide(b, piece, PANEL_PIECES);
        let pieces = Pieces::new(b, tile, [panel, row, piece], &starts);

        // From here on, a place is a line and a position along K.
        let axes = if tile.rows_are_k { [1, 0] } else { [0, 1] };
        let mut first_k = Coordinate::new(step.number, gemm.k.div_ceil(gemm.stage_k()), gemm.stage_k());
        if gemm.ragged == Some(Ragged::K) {
            first_k = first_k.plus(b, Coordinate::new(work.k_range[0], gemm.k + 1, 1));
        }
        let corner = [work.corner[side].plus(b, in_tile[axes[0]]), first_k.plus(b, in_tile[axes[1]])];
        let is_gathered = self.tiling.kind(gemm, source) == SourceKind::Gathered;
        let offsets = starts.iter().cartesian_product(0..if is_gathered { 1 } else { run });
        let offsets = offsets.map(|(&[row, _], column)| axes.map(|axis| [row, column][axis])).collect_vec();
        let exists = offsets.iter().map(|&[_, beyond]| self.is_within_k(b, work, corner[1], beyond)).collect_vec();
        let patch = self.patch(work, source, corner, &offsets);
        if is_gathered {
            let located = client.locate(patch).into_iter().zip(exists);
            let (sources, exists) =
                located.map(|((source, is_stored), exists)| (source, client.builder().and(is_stored, exists))).unzip();
            pieces.copy(client.builder(), sources, exists);
        } else {
            let elements = client.evaluate(patch).into_iter().zip(exists).collect_vec();
            pieces.store(client.builder(), format, &elements);
        }
        counter.into_iter().for_each(|(counter, _)| client.builder().end_range(counter, 1));
    }

    /// Whether the position that is `beyond` after `k` is to be summed.
    pub(super) fn is_within_k(&self, b: &mut Builder, work: Work, k: Coordinate, beyond: usize) -> Reg {
        if self.gemm.ragged == Some(Ragged::K) {
            let k = k.register(b);
            let k = b.binary_with(Binary::Add, k, beyond as i64);
            return b.compare(Comparison::Lt, k, work.k_range[1]);
        }
        k.is_below(b, beyond, self.gemm.k)
    }
}
