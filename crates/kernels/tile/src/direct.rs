//! A warp's matmul by `mma.sync`, whose operands go straight to the registers of the threads that feed them to it.
//!
//! The tensor cores do not care in which order the lines and the positions along K come, so each thread is given
//! neighbouring ones, and loads them as vectors. The accumulator's layout then matches that of the A operand, which
//! lets one matmul feed another in registers.

use ferrox_kernel_ir::{Builder, MmaInput, Reg, Regs, WARP};
use itertools::iproduct;

use crate::registers::pack_within_k;
use crate::{Digit, Layout};

/// The threads of a warp lie in this many quads. The four threads of a quad have the same lines, and divide K.
pub const QUADS: usize = 8;
pub const QUAD: usize = WARP / QUADS;

#[derive(Clone, Copy)]
pub struct WarpMatmul {
    /// For A and for B, the neighbouring lines that a thread loads. A has an even number.
    pub lines: [usize; 2],
    /// The neighbouring positions along K that a thread takes in one step, which fill four fragments.
    pub run: usize,
}

impl WarpMatmul {
    /// How the lines of A (0) or of B (1), and one step of K, are loaded. If that `is_regrouped`, neighbouring threads
    /// load neighbouring lines, and each then takes its fragments from its [`source_lane`].
    pub fn operand(self, operand: usize, is_regrouped: bool) -> Layout {
        let mut layout = rectangles([self.lines[operand], self.run]);
        layout.threads.rotate_left(is_regrouped.into());
        layout
    }

    /// A thread has the accumulators of its own lines of A, with twice as many lines of B as it loads.
    pub fn accumulator_shape(self) -> [usize; 2] {
        [self.lines[0], 2 * self.lines[1]]
    }

    pub fn accumulator(self) -> Layout {
        rectangles(self.accumulator_shape())
    }

    /// The matmul whose accumulator is one step of this one's A operand, register for register.
    pub fn inner(self) -> Self {
        Self { lines: [self.lines[0], self.run / 2], ..self }
    }

    /// Accumulates one step, from the [`fragments`] of each of the thread's lines of A and of B.
    pub fn multiply(self, b: &mut Builder, format: MmaInput, [lhs, rhs]: [Vec<Regs>; 2], accumulator: &mut [Reg]) {
        let [rows, columns] = self.lines;
        for (word, row, column) in iproduct!([0, 2], (0..rows).step_by(2), 0..columns) {
            let places = [0, 1, 2, 3].map(|at| (2 * row + at) * columns + column);
            let factors = [0, 1, 2, 3].map(|at| lhs[row + at % 2][word + at / 2]);
            let sums =
                b.mma(format, factors, [0, 1].map(|at| rhs[column][word + at]), places.map(|at| accumulator[at]));
            places.into_iter().zip(sums).for_each(|(at, sum)| accumulator[at] = sum);
        }
    }
}

/// The fragments of one line's run. Each value comes with whether it is before the end of K, past which they are zeros.
pub fn fragments(b: &mut Builder, format: MmaInput, run: &[(Reg, Reg)], source_lane: Option<Reg>) -> Regs {
    let fragment = |elements| {
        let word = pack_within_k(b, format, elements);
        source_lane.map_or(word, |lane| b.shuffle_from(word, lane))
    };
    run.chunks(format.per_fragment()).map(fragment).collect()
}

/// The lane that has loaded the thread's fragments of a regrouped operand.
pub fn source_lane(b: &mut Builder) -> Reg {
    let thread = b.thread();
    Digit::place(b, &[Digit::rows(QUAD, QUADS), Digit::rows(QUADS, 1)], thread)[0].register(b)
}

/// Each thread has a rectangle of neighbours in row-major order, and those of a quad lie side by side.
fn rectangles([rows, columns]: [usize; 2]) -> Layout {
    Layout {
        threads: vec![Digit::columns(QUAD, columns), Digit::rows(QUADS, rows)],
        registers: vec![Digit::columns(columns, 1), Digit::rows(rows, 1)],
    }
}
