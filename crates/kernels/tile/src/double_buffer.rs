//! Two stages in shared memory, for a block whose threads all copy and all compute. While they work on one stage,
//! asynchronous copies fill the other, and a barrier for the whole block separates the turns.

use ferrox_kernel_ir::{Address, Array, Binary, Builder, Comparison, Reg, SharedTile, Storage, Type, Variable};

use crate::{Coordinate, StridedMatrix};

/// A matrix that passes through the stages, a tile at a time.
pub struct Stream {
    pub source: StridedMatrix,
    /// The rows and the words of a tile. A tile of one row holds F32s, and is not swizzled.
    pub shape: [usize; 2],
    /// The axis along which the tiles follow one another.
    pub axis: usize,
    /// Whether each stage holds the tile before its own, and the first zeros.
    pub lags: bool,
}

pub struct DoubleBuffer {
    streams: Vec<(Stream, Array)>,
    /// The tile after the last.
    end: Reg,
    /// The stage that holds the current tile.
    stage: Variable,
}

impl DoubleBuffer {
    pub const STAGES: usize = 2;

    /// Starts to copy the first of the tiles `first..end`. The first wait covers the thread's earlier copies too.
    pub fn start(b: &mut Builder, streams: Vec<Stream>, [first, end]: [Reg; 2]) -> Self {
        let zero = b.int(Type::I32, 0);
        let declare = |stream @ Stream { shape: [height, words], .. }| {
            let storage = if height == 1 { Storage::F32 } else { Storage::I32 };
            (stream, b.shared(storage, (Self::STAGES * height * words) as u32))
        };
        let buffer = Self { streams: streams.into_iter().map(declare).collect(), end, stage: b.variable(zero) };
        buffer.fill(b, zero, first, true);
        buffer
    }

    /// Waits for the current stage. Every thread has then done with the one before.
    pub fn await_stage(&self, b: &mut Builder) -> Reg {
        b.await_copies(0);
        b.barrier();
        b.get(self.stage)
    }

    /// Starts to copy the tile after `tile` to the other stage, and makes that current.
    pub fn advance(&self, b: &mut Builder, stage: Reg, tile: Reg) {
        let (other, next) = (b.binary_with(Binary::Xor, stage, 1), b.binary_with(Binary::Add, tile, 1));
        self.fill(b, other, next, false);
        b.set(self.stage, other);
    }

    pub fn tile(&self, b: &mut Builder, stream: usize, stage: Reg) -> SharedTile {
        let (Stream { shape: [height, words], .. }, array) = self.streams[stream];
        let index = b.binary_with(Binary::Mul, stage, (height * words) as i64);
        SharedTile { start: Address { array, index, offset: 0 }, height, rows_are_k: false }
    }

    fn fill(&self, b: &mut Builder, stage: Reg, tile: Reg, is_first: bool) {
        let streams: Vec<_> = self.streams.iter().map(|(stream, _)| stream).enumerate().collect();
        for streams in streams.chunk_by(|(_, one), (_, other)| one.lags == other.lags) {
            let lags = streams[0].1.lags;
            let tile = b.binary_with(Binary::Sub, tile, i64::from(lags && !is_first));
            let (is_needed, is_read) = (b.compare(Comparison::Lt, tile, self.end), b.truth(!(lags && is_first)));
            b.begin_if();
            for &(number, &Stream { source, shape, axis, .. }) in streams {
                let (to, mut first) = (self.tile(b, number, stage), [Coordinate::zero(b); 2]);
                first[axis] = Coordinate::new(tile, source.shape[axis].div_ceil(shape[axis]), shape[axis]);
                match shape {
                    [1, words] => source.copy_row(b, first, (to.start, words), is_read),
                    [_, words] => source.copy(b, first, (to, words), is_read),
                }
            }
            b.end_if(is_needed);
        }
        b.group_copies();
    }
}
