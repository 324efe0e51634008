//! The predicted times of a large matmul, as a pipelined kernel and as a library call.

use ferrox_device_model::{Chooser, Target};
use ferrox_fusion::{mma_input, staged};
use ferrox_ir::Precision;
use ferrox_kernel_ir::VECTOR_BYTES;
use ferrox_tile::gemm::{Epilogue, Gemm, MOST_CHAINED_K, Source, SourceKind, Tiling};

use super::form::{Neighbours, Shape};

/// A piece of a split K dimension has at least this many bytes of each row, which is two stages.
const LEAST_PIECE_BYTES: usize = 256;
/// With this many of the largest tiles for each multiprocessor, the last wave is too small a share for a split to pay.
const UNSPLIT_WAVES: usize = 2;
const LARGEST_TILE: [usize; 2] = [128, 256];
/// Each number of pieces that is tried is about this many times the last.
const PIECES_RATIO: f64 = 1.1;

/// For an element of a convolution's windows, where threads compute it: its share of an address and of bounds checks.
const WINDOW_INSTRUCTIONS: f64 = 4.0;

/// What cuBLASLt takes to start and end, and the share of the tensor cores' rate that it reaches between.
const LIBRARY_SECONDS: f64 = 5e-6;
const LIBRARY_EFFICIENCY: f64 = 0.81;
/// The share that is left of that for each TF32 operand that it must transpose. It is 0.8 to 1 on an H100.
const TRANSPOSING_EFFICIENCY: f64 = 0.87;

impl Shape {
    /// The best number of pieces to split K into, and the time of the pipelined kernel and of the sum of the pieces.
    pub fn pipelined(&self, target: &Target) -> Option<(usize, f64)> {
        let tiles = self.batch * self.m.div_ceil(LARGEST_TILE[0]) * self.n.div_ceil(LARGEST_TILE[1]);
        let most =
            (self.k * self.elements[0].bytes() / LEAST_PIECE_BYTES).min(UNSPLIT_WAVES * target.processors / tiles);
        let fills_waves = (1..=UNSPLIT_WAVES).map(|waves| waves * target.processors / tiles);
        let ladder = std::iter::successors(Some(1), |&pieces| Some((pieces as f64 * PIECES_RATIO) as usize + 1));
        let counts =
            ladder.take_while(|&pieces| pieces <= most.max(1)).chain(fills_waves.filter(|n| (2..=most).contains(n)));
        let timed = counts.filter_map(|pieces| Some((pieces, self.split_seconds(pieces, target)?)));
        timed.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The length of each piece. What they leave over is a matmul of its own.
    pub fn piece_length(&self, pieces: usize) -> usize {
        let run = VECTOR_BYTES / self.elements[0].bytes();
        if pieces == 1 { self.k } else { self.k / pieces / run * run }
    }

    fn split_seconds(&self, pieces: usize, target: &Target) -> Option<f64> {
        let (result, k) = (if pieces == 1 { self.rounded() } else { self.sums() }, self.piece_length(pieces));
        let (bytes, stored) = (self.elements[0].bytes(), (pieces * self.results() * result.bytes()) as f64);
        // Rows are taken to be as `align` will leave them, or as good.
        let source = |side: usize| {
            let k_is_minor = self.k_is_minor[side] || bytes != 2;
            let row_bytes =
                (bytes * if k_is_minor { self.k } else { [self.m, self.n][side] }).next_multiple_of(VECTOR_BYTES);
            let (kind, k_is_minor, instructions) = match self.neighbours.reads_windows[side] {
                true => (SourceKind::Gathered, self.k_is_minor[side], WINDOW_INSTRUCTIONS),
                false => (SourceKind::Strided(row_bytes), k_is_minor, 0.0),
            };
            Source {
                kind,
                k_is_minor,
                is_truncated: self.neighbours.reads_windows[side],
                instructions,
                bytes: bytes as f64,
                strided_lines: 0.0,
                raw: None,
            }
        };
        let gemm = Gemm {
            batches: self.batch * pieces,
            lines: [self.m, self.n],
            k,
            ragged: None,
            is_symmetric: self.is_symmetric,
            earlier: Vec::new(),
            formats: [mma_input(self.elements[0])?, mma_input(self.elements[1])?],
            sources: vec![source(0), source(1)],
            needs_full_sums: self.precision != Precision::Default,
            staged: staged(result)?,
            epilogue: Epilogue { bytes: result.bytes() as f64, ..Epilogue::default() },
            bytes: self.operand_bytes() + stored,
        };
        let launches = usize::from(pieces > 1) + 2 * usize::from(pieces * k < self.k);
        let summing = if pieces > 1 { stored / target.streaming_bandwidth() } else { 0.0 };
        Some(Tiling::choose(&gemm, target, &Chooser::default())?.1 + summing + launches as f64 * target.launch_seconds)
    }

    pub fn library_seconds(&self, target: &Target) -> Option<f64> {
        let (rate, work) = (target.tensor_core_rate(self.elements[0].bytes())?, (self.results() * self.k) as f64);
        let streaming = self.operand_bytes() / target.streaming_bandwidth() + self.storing_seconds(target);
        let transposed = self.k_is_minor.iter().filter(|&&is_minor| !is_minor && self.elements[0].bytes() > 2).count();
        let efficiency = LIBRARY_EFFICIENCY * TRANSPOSING_EFFICIENCY.powi(transposed as i32);
        Some(LIBRARY_SECONDS + (work / rate / efficiency).max(streaming))
    }

    /// To write the result to memory, or to read it back.
    fn storing_seconds(&self, target: &Target) -> f64 {
        (self.results() * self.rounded().bytes()) as f64 / target.streaming_bandwidth()
    }

    /// What a kernel saves by computing the ops around the matmul, which a library leaves to kernels of their own.
    pub fn fusing_seconds(&self, target: &Target) -> f64 {
        let Neighbours { has_epilogue, follows_matmul, .. } = self.neighbours;
        let lhs_bytes = (self.batch * self.m * self.k * self.elements[0].bytes()) as f64;
        let chaining =
            if follows_matmul && self.k <= MOST_CHAINED_K { lhs_bytes / target.streaming_bandwidth() } else { 0.0 };
        chaining + if has_epilogue { self.storing_seconds(target) } else { 0.0 }
    }

    fn results(&self) -> usize {
        self.batch * self.m * self.n
    }

    fn operand_bytes(&self) -> f64 {
        (self.batch * (self.m + self.n) * self.k * self.elements[0].bytes()) as f64
    }
}
