//! Operands that the consumers convert themselves, and give to the tensor cores from registers.
//!
//! The tensor cores read shared memory only in their own type and, unless that has 16 bits, only with K as the minor
//! axis. But side 0 may come from registers. So the TMA copies the *raw* array as it lies, such as int8 weights or the
//! transpose of a TF32 matrix, and each thread loads the elements of its own fragments for the client to convert.
//! If the raw operand is that of side 1, the kernel computes the transpose of the result: see [`Gemm::swapped`].

use ferrox_kernel_ir::{Address, Binary, Builder, MmaInput, PANEL_WORDS, Reg, Storage, TensorCopy, TensorMap};
use ferrox_kernel_ir::{Type, VECTOR_BYTES, WARPGROUP_ROWS};
use itertools::Itertools;

use super::{Block, Client, Gemm, SourceKind, Tiling};
use crate::order::Work;
use crate::shared::SWIZZLED_ROWS;
use crate::{Coordinate, Digit, Layout, divide, offset};

const PANEL_BYTES: usize = 4 * PANEL_WORDS;

/// A matrix in memory that an operand is an elementwise function of. Its rows are aligned, and `row_bytes` apart.
#[derive(Clone, Copy, Debug)]
pub struct Raw {
    pub storage: Storage,
    pub row_bytes: usize,
    pub k_is_minor: bool,
    /// How many lines, and positions along K, share an element: `[1, 8]` for int4 weights that are packed along K in
    /// 32-bit words. Both are powers of two.
    pub packing: [usize; 2],
    /// Those that convert one element.
    pub instructions: f64,
    /// How many arrays of *scales* the conversion reads, zero points included. None changes within an aligned `group` of
    /// positions along K, which spans whole matmul instructions. Consumers load them a step ahead.
    pub scales: usize,
    pub group: usize,
    /// Whether the conversion also loads something else that changes along K.
    pub loads_more: bool,
}

/// The raw elements of one stage, as boxes of the TMA that lie one after another.
#[derive(Clone, Copy)]
pub(super) struct Boxes {
    pub raw: Raw,
    /// Which of the lines (0) and K (1) runs along the rows of a box.
    minor: usize,
    count: usize,
    rows: usize,
    columns: usize,
}

impl Raw {
    /// The raw elements that cover so many lines, and positions along K.
    fn sizes(self, sizes: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| sizes[axis].div_ceil(self.packing[axis]))
    }

    /// Which raw element holds a line and a position along K.
    fn place(self, b: &mut Builder, place: [Reg; 2]) -> [Reg; 2] {
        [0, 1].map(
            |axis| if self.packing[axis] == 1 { place[axis] } else { divide(b, place[axis], self.packing[axis]).0 },
        )
    }
}

impl Boxes {
    pub fn bytes(self) -> usize {
        self.count * self.rows * PANEL_BYTES
    }
}

impl Gemm {
    /// The same product with the sides exchanged, if it has one matrix and its epilogue can do with that.
    pub(super) fn swapped(&self) -> Option<Self> {
        let [left, right] = self.sources[..].try_into().ok()?;
        let ([rows, columns], [first, second]) = (self.lines, self.formats);
        let swapped =
            Self { lines: [columns, rows], formats: [second, first], sources: vec![right, left], ..self.clone() };
        self.epilogue.window.is_none().then_some(swapped)
    }

    /// Whether side 0 could be read raw, and could not simply be copied.
    pub(super) fn may_read_raw(&self) -> bool {
        let is_copied =
            |source: usize| matches!(self.sources[source].kind, SourceKind::Strided(_)) && !self.transposes(source);
        // Each copy must start at a whole vector, and fill whole swizzles.
        let has_boxes = |raw: Raw| {
            let (minor, least) = (usize::from(raw.k_is_minor), raw.sizes([WARPGROUP_ROWS, self.stage_k()]));
            least[minor] * raw.storage.bytes() >= VECTOR_BYTES && least[1 - minor] >= SWIZZLED_ROWS
        };
        let is_plain = self.earlier.is_empty() && self.ragged.is_none();
        is_plain
            && self.sources[0].raw.is_some_and(has_boxes)
            && !is_copied(0)
            && (1..self.sources.len()).all(is_copied)
    }
}

impl Tiling {
    /// `None` unless side 0 is read raw.
    pub(super) fn boxes(&self, gemm: &Gemm) -> Option<Boxes> {
        let raw = gemm.sources[0].raw.filter(|_| self.reads_raw)?;
        let (minor, sizes) = (usize::from(raw.k_is_minor), raw.sizes([self.rows(), gemm.stage_k()]));
        let columns = PANEL_BYTES / raw.storage.bytes();
        Some(Boxes { raw, minor, count: sizes[minor].div_ceil(columns), rows: sizes[1 - minor], columns })
    }

    /// `layout`, which is that of a warpgroup's accumulator or A operand, with the lines that its rows stand for.
    ///
    /// If the lines of a raw operand are neighbours in memory, they are dealt out so that a thread's two rows take one
    /// load, and the swizzle sends the threads of a warp to different banks.
    pub(super) fn with_lines(&self, gemm: &Gemm, mut layout: Layout) -> Layout {
        if self.boxes(gemm).is_some_and(|boxes| boxes.minor == 0) {
            layout.threads.splice(1.., [2, 16, 4, 8, 32].map(|step| Digit::rows(2, step)));
            layout.registers[1] = Digit::rows(2, 1);
        }
        layout
    }
}

impl Block<'_> {
    /// The copies that fill `stage` with the raw elements from position `k` on. They see the matrix as bytes.
    pub(super) fn raw_copies(
        &self,
        client: &mut impl Client,
        boxes: Boxes,
        work: Work,
        [stage, k]: [Reg; 2],
    ) -> Vec<TensorCopy> {
        let (zero, bytes) = (Coordinate::zero(client.builder()), boxes.raw.storage.bytes());
        let (buffer, origin) = self.origin(client, self.patch(work, 0, [zero; 2], &[[0; 2]]), bytes);
        let (b, sizes, Boxes { minor, .. }) =
            (client.builder(), boxes.raw.sizes([self.gemm.lines[0], self.gemm.k]), boxes);
        let map = b.tensor_map(TensorMap {
            buffer,
            format: MmaInput::U8,
            rows: sizes[1 - minor] as u32,
            columns: (sizes[minor] * bytes) as u32,
            row_bytes: boxes.raw.row_bytes as u64,
            box_rows: boxes.rows as u32,
        });
        let corner = [work.corner[0].register(b), k];
        let corner = boxes.raw.place(b, corner);
        let first_byte = b.binary_with(Binary::Mul, corner[minor], bytes as i64);
        let index = b.binary_with(Binary::Mul, stage, (boxes.bytes() / bytes) as i64);
        let copy = |number: usize| TensorCopy {
            map,
            origin,
            row: corner[1 - minor],
            column: b.binary_with(Binary::Add, first_byte, (number * PANEL_BYTES) as i64),
            to: Address { array: self.tiles[0], index, offset: (number * boxes.rows * boxes.columns) as i32 },
            barrier: self.ring.full(stage),
            multicasts: false,
        };
        (0..boxes.count).map(copy).collect()
    }

    /// The elements of a stage at `offsets` from a `corner` in it. Each is a line and a position along K.
    pub(super) fn load_raw(
        &self,
        b: &mut Builder,
        boxes: Boxes,
        stage: Reg,
        corner: [Coordinate; 2],
        offsets: &[[usize; 2]],
    ) -> Vec<Reg> {
        let (bytes, zero, Boxes { minor, .. }) = (boxes.raw.storage.bytes(), b.int(Type::I32, 0), boxes);
        let (run, start) = (VECTOR_BYTES / bytes, b.binary_with(Binary::Mul, stage, (boxes.bytes() / bytes) as i64));
        // The corner and the offsets have no bits in common, so each can be divided by the packing alone.
        let (corner, packing) = (corner.map(|coordinate| coordinate.register(b)), boxes.raw.packing);
        let corner = boxes.raw.place(b, corner);
        let offsets = offsets.iter().map(|&[line, k]| [line / packing[0], k / packing[1]]).collect_vec();
        let [row, column] = [corner[1 - minor], corner[minor]];
        let width = boxes.raw.sizes([2, self.gemm.formats[0].per_fragment()])[minor].min(run);
        let place = |distance: &[usize; 2]| [distance[1 - minor], distance[minor] / width * width];
        let load = |[below, beyond]: [usize; 2]| {
            let row = b.binary_with(Binary::Add, row, (below % SWIZZLED_ROWS) as i64);
            let column = b.binary_with(Binary::Add, column, beyond as i64);
            let ((number, column), phase) = (divide(b, column, boxes.columns), divide(b, row, SWIZZLED_ROWS).1);
            let moved = b.binary_with(Binary::Mul, phase, run as i64);
            let moves = [(number, boxes.rows * boxes.columns), (row, boxes.columns), (b.xor(column, moved), 1)];
            let (inside, distance) = (offset(b, zero, &moves), (below - below % SWIZZLED_ROWS) * boxes.columns);
            let index = b.add(start, inside);
            ([below, beyond], b.load(Address { array: self.tiles[0], index, offset: distance as i32 }, width))
        };
        let vectors: std::collections::BTreeMap<_, _> = offsets.iter().map(place).unique().map(load).collect();
        offsets.iter().map(|distance| vectors[&place(distance)][distance[minor] % width]).collect()
    }
}
