//! Tile matmuls. Each is computed when it starts, and its accumulator holds garbage until it is awaited.

use std::collections::VecDeque;

use ferrox_kernel_ir::{Lhs, MmaInput, Reg, STEP_WORDS, SharedTile, TileMatmul, Type, WARPGROUP, WARPGROUP_ROWS};

use crate::memory::Memory;
use crate::memory::tiles::Window;
use crate::registers::Registers;
use crate::{Cause, Fault, fragment};

/// The columns whose sums the innermost loop keeps in the host's registers.
const STRIP: usize = 8;

/// The matmuls that some whole warpgroups have started together, and not awaited.
#[derive(Default)]
pub(crate) struct Matmuls<'a>(VecDeque<Matmul<'a>>);

struct Matmul<'a> {
    windows: Vec<Window>,
    accumulator: &'a [Reg],
    /// The bits of the result, row by row, for all the warpgroups. A later matmul into the same accumulator takes them.
    matrix: Option<Vec<u32>>,
}

impl<'a> Matmuls<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an unfinished matmul is writing `reg`.
    pub fn writes(&self, reg: Reg) -> bool {
        self.0.iter().any(|matmul| matmul.matrix.is_some() && matmul.accumulator.contains(&reg))
    }

    pub fn start(
        &mut self,
        matmul: &'a TileMatmul,
        registers: &Registers,
        memory: &Memory,
        threads: &[usize],
    ) -> Result<(), Fault> {
        let ([lhs_format, rhs_format], columns) = (matmul.formats, matmul.columns());
        let words = matmul.steps * STEP_WORDS;
        let k = words * lhs_format.per_fragment();
        let (mut matrix, mut windows) = (self.addend(matmul, registers, threads)?, Vec::new());
        for (group, sums) in threads.chunks(WARPGROUP).zip(matrix.chunks_mut(WARPGROUP_ROWS * columns)) {
            let mut read = |tile: SharedTile, format, lines: usize| {
                let shape = if tile.rows_are_k { [k, lines / 2] } else { [lines, words] };
                let window = memory.window(registers, tile, shape, group)?;
                windows.push(window);
                memory.check_window(window)?;
                let strides = if tile.rows_are_k { [1, lines] } else { [k, 1] };
                Ok(Operand::new(format, &memory.read_window(window), strides))
            };
            let lhs = match &matmul.lhs {
                Lhs::Shared(tile) => read(*tile, lhs_format, WARPGROUP_ROWS)?,
                Lhs::Registers(regs) => Operand::new(lhs_format, &gather(regs, registers, group), [k, 1]),
            };
            let operands = [lhs, read(matmul.rhs, rhs_format, columns)?];
            match lhs_format.accumulator() {
                Type::I32 => accumulate::<i32>(sums, operands, columns, k),
                _ => accumulate::<f32>(sums, operands, columns, k),
            }
        }
        self.0.push_back(Matmul { windows, accumulator: &matmul.accumulator, matrix: Some(matrix) });
        Ok(())
    }

    /// Finishes all but the latest matmuls, and returns what they read.
    pub fn finish(&mut self, unfinished: usize, registers: &Registers, threads: &[usize]) -> Vec<Window> {
        let mut windows = Vec::new();
        for matmul in self.0.drain(..self.0.len().saturating_sub(unfinished)) {
            windows.extend(matmul.windows);
            let Some(matrix) = matmul.matrix else { continue };
            for (reg, thread, position) in fragments(matmul.accumulator, threads) {
                registers.lanes(reg)[thread].set(matrix[position].into());
            }
        }
        windows
    }

    /// What `matmul` adds its product to.
    fn addend(&mut self, matmul: &TileMatmul, registers: &Registers, threads: &[usize]) -> Result<Vec<u32>, Fault> {
        let mut chained =
            self.0.iter_mut().filter(|other| matmul.accumulates && other.accumulator == matmul.accumulator);
        if let Some(matrix) = chained.find_map(|other| other.matrix.take()) {
            return Ok(matrix);
        }
        if let Some(reg) = matmul.accumulator.iter().find(|&&reg| self.writes(reg)) {
            let message = format_args!("starts a matmul that replaces {reg}, which an unfinished matmul is writing");
            return Err(Fault::in_thread(Cause::Race, threads[0], message));
        }
        let mut matrix = vec![0; threads.len() * matmul.accumulator.len()];
        for (reg, thread, position) in fragments(&matmul.accumulator, threads) {
            let before = registers.lanes(reg)[thread].replace(f32::NAN.to_bits().into()) as u32;
            matrix[position] = if matmul.accumulates { before } else { 0 };
        }
        Ok(matrix)
    }
}

/// The values of an operand. F32 holds those of every format exactly.
struct Operand {
    values: Vec<f32>,
    /// The distances between its lines, which are the result's rows or columns, and along K.
    strides: [usize; 2],
}

impl Operand {
    fn new(format: MmaInput, words: &[u32], strides: [usize; 2]) -> Self {
        Self { values: fragment::unpack_all(format, words), strides }
    }

    #[inline(always)]
    fn at<T: Sum>(&self, line: usize, k: usize) -> T {
        T::of(self.values[line * self.strides[0] + k * self.strides[1]])
    }
}

/// The type of an accumulator.
trait Sum: Copy {
    fn of(value: f32) -> Self;
    fn decode(bits: u32) -> Self;
    fn encode(self) -> u32;
    fn add_product(self, a: Self, b: Self) -> Self;
}

macro_rules! sums {
    ($($ty:ty: $decode:expr, $encode:expr, $add_product:expr;)*) => {$(
        impl Sum for $ty {
            #[inline(always)]
            fn of(value: f32) -> Self {
                value as Self
            }

            #[inline(always)]
            fn decode(bits: u32) -> Self {
                $decode(bits)
            }

            #[inline(always)]
            fn encode(self) -> u32 {
                $encode(self)
            }

            #[inline(always)]
            fn add_product(self, a: Self, b: Self) -> Self {
                ($add_product)(self, a, b)
            }
        }
    )*};
}

sums! {
    f32: f32::from_bits, f32::to_bits, |sum, a, b| sum + a * b;
    i32: u32::cast_signed, i32::cast_unsigned, |sum: i32, a: i32, b| sum.wrapping_add(a.wrapping_mul(b));
}

/// Adds the product to a warpgroup's `sums`, in the order of K.
fn accumulate<T: Sum>(sums: &mut [u32], [lhs, rhs]: [Operand; 2], columns: usize, k: usize) {
    let rows: Vec<Vec<T>> = (0..WARPGROUP_ROWS).map(|row| (0..k).map(|i| lhs.at(row, i)).collect()).collect();
    for first in (0..columns).step_by(STRIP) {
        let strip: Vec<[T; STRIP]> = (0..k).map(|i| std::array::from_fn(|column| rhs.at(first + column, i))).collect();
        for (row, sums) in rows.iter().zip(sums.chunks_mut(columns)) {
            let sums = &mut sums.as_chunks_mut::<STRIP>().0[first / STRIP];
            let mut totals = sums.map(T::decode);
            for (&factor, others) in row.iter().zip(&strip) {
                for column in 0..STRIP {
                    totals[column] = totals[column].add_product(factor, others[column]);
                }
            }
            *sums = totals.map(T::encode);
        }
    }
}

/// The first of a thread's two rows.
fn first_row(thread: usize) -> usize {
    thread / 32 * 16 + thread % 32 / 4
}

/// Each register in each thread, with its position in the matrix of all those threads.
fn fragments<'a>(accumulator: &'a [Reg], threads: &'a [usize]) -> impl Iterator<Item = (Reg, usize, usize)> + 'a {
    accumulator.iter().enumerate().flat_map(move |(i, &reg)| {
        threads.iter().enumerate().map(move |(place, &thread)| {
            let (row, column) = (first_row(place) + i / 2 % 2 * 8, i / 4 * 8 + place % 4 * 2 + i % 2);
            (reg, thread, row * 2 * accumulator.len() + column)
        })
    })
}

/// The words that a warpgroup holds in `regs`, row by row.
fn gather(regs: &[Reg], registers: &Registers, group: &[usize]) -> Vec<u32> {
    let mut words = vec![0; regs.len() * WARPGROUP];
    for (i, &reg) in regs.iter().enumerate() {
        for (lane, &thread) in group.iter().enumerate() {
            let (row, word) = (first_row(lane) + i % 2 * 8, i / 2 * 4 + lane % 4);
            words[row * 2 * regs.len() + word] = registers.lanes(reg)[thread].get() as u32;
        }
    }
    words
}
