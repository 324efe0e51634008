//! Layouts: which thread holds which elements of a tile, as data.
//!
//! The index of a thread is read as a number with several digits, and so is the index of one of its registers. Each
//! digit moves along the tile's rows or along its columns. In an accumulator, thread `4g + c` of a warp has:
//!
//! | Register | 0 | 1 | 2 | 3 | 4 | 5 |
//! | --- | --- | --- | --- | --- | --- | --- |
//! | Row | g | g | g + 8 | g + 8 | g | g |
//! | Column | 2c | 2c + 1 | 2c | 2c + 1 | 2c + 8 | 2c + 9 |
//!
//! So the thread's digits are 4 columns by steps of 2 and then 8 rows. The register's are 2 columns, then 2 rows by
//! steps of 8, and then columns by steps of 8.

use ferrox_kernel_ir::{Builder, Reg, Type, WARP, WARPGROUP};
use itertools::Itertools;

use crate::{Coordinate, divide};

#[derive(Clone, Copy, Debug)]
pub struct Digit {
    pub size: usize,
    /// 0 for the tile's rows, and 1 for its columns.
    pub axis: usize,
    pub step: usize,
}

/// Both lists start with the least significant digit.
#[derive(Clone, Debug)]
pub struct Layout {
    pub threads: Vec<Digit>,
    pub registers: Vec<Digit>,
}

/// One of a thread's elements of a tile.
#[derive(Clone, Copy, Debug, Default)]
pub struct Element {
    pub register: usize,
    /// Which of the thread's [rows](Layout::rows) it is in, and how far it is from the thread's first column.
    pub row: usize,
    pub column: usize,
}

impl Digit {
    pub fn rows(size: usize, step: usize) -> Self {
        Self { size, axis: 0, step }
    }

    pub fn columns(size: usize, step: usize) -> Self {
        Self { size, axis: 1, step }
    }

    /// The row and the column that the `digits` of `number` add up to.
    pub fn place(b: &mut Builder, digits: &[Self], number: Reg) -> [Coordinate; 2] {
        Self::place_below(b, digits, number, usize::MAX)
    }

    /// The same for a number below `limit`, which saves masking its leading digit.
    fn place_below(b: &mut Builder, digits: &[Self], mut number: Reg, mut limit: usize) -> [Coordinate; 2] {
        let mut place = [Coordinate::zero(b); 2];
        for &Self { size, axis, step } in digits.iter().filter(|digit| digit.size > 1) {
            let digit;
            (number, digit) = if limit <= size { (b.int(Type::I32, 0), number) } else { divide(b, number, size) };
            limit = limit.div_ceil(size);
            place[axis] = place[axis].plus(b, Coordinate::new(digit, size, step));
        }
        place
    }
}

impl Layout {
    /// That of a [tile matmul](ferrox_kernel_ir::TileMatmul)'s result, for warpgroups that lie one below another.
    pub fn accumulator(warpgroups: usize, columns: usize) -> Self {
        Self {
            threads: vec![Digit::columns(4, 2), Digit::rows(8, 1), Digit::rows(warpgroups * WARPGROUP / WARP, 16)],
            registers: vec![Digit::columns(2, 1), Digit::rows(2, 8), Digit::columns(columns / 8, 8)],
        }
    }

    /// That of one warpgroup's A operand, for one step along K, with `per_fragment` elements in each register.
    pub fn left_operand(per_fragment: usize) -> Self {
        let along_k = Digit::columns(2, 4 * per_fragment);
        let mut layout = Self::accumulator(1, 0);
        layout.threads[0] = Digit::columns(4, per_fragment);
        Self { registers: vec![Digit::columns(per_fragment, 1), Digit::rows(2, 8), along_k], ..layout }
    }

    /// The row and the column of the running thread's first element.
    pub fn corner(&self, b: &mut Builder) -> [Coordinate; 2] {
        let (thread, threads) = (b.thread(), b.threads());
        Digit::place_below(b, &self.threads, thread, threads)
    }

    /// How far from that corner the element in each register is.
    pub fn offsets(&self) -> Vec<[usize; 2]> {
        self.registers.iter().fold(vec![[0; 2]], |lower, &Digit { size, axis, step }| {
            let moved = |(digit, mut offset): (usize, [usize; 2])| {
                offset[axis] += digit * step;
                offset
            };
            (0..size).cartesian_product(lower).map(moved).collect()
        })
    }

    /// How far below the corner each of a thread's rows is.
    pub fn rows(&self) -> Vec<usize> {
        self.offsets().into_iter().map(|[row, _]| row).sorted().dedup().collect()
    }

    pub fn elements(&self) -> impl Iterator<Item = Element> + use<> {
        let rows = self.rows();
        self.offsets().into_iter().enumerate().map(move |(register, [below, column])| Element {
            register,
            row: rows.partition_point(|&row| row < below),
            column,
        })
    }
}

/// The index of the thread's warp in its block.
pub fn warp_index(b: &mut Builder) -> Reg {
    group_index(b, WARP)
}

/// Which of its block's groups of `threads` the thread is in. Those are whole warps.
///
/// The shuffle tells the assembler that a warp's threads agree, so that what follows from it stays in uniform registers.
pub fn group_index(b: &mut Builder, threads: usize) -> Reg {
    let (thread, first) = (b.thread(), b.int(Type::I32, 0));
    let group = divide(b, thread, threads).0;
    b.shuffle_from(group, first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_accumulator_is_as_the_table_says() {
        let offsets = Layout::accumulator(1, 16).offsets();
        assert_eq!(offsets, [[0, 0], [0, 1], [8, 0], [8, 1], [0, 8], [0, 9], [8, 8], [8, 9]]);
    }
}
