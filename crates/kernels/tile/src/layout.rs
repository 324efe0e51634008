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

use ferrox_kernel_ir::{Builder, Reg, WARP, WARPGROUP};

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

impl Digit {
    pub fn rows(size: usize, step: usize) -> Self {
        Self { size, axis: 0, step }
    }

    pub fn columns(size: usize, step: usize) -> Self {
        Self { size, axis: 1, step }
    }

    /// The row and the column that the `digits` of `number` add up to.
    pub fn place(b: &mut Builder, digits: &[Self], mut number: Reg) -> [Coordinate; 2] {
        let mut place = [Coordinate::zero(b); 2];
        for &Self { size, axis, step } in digits.iter().filter(|digit| digit.size > 1) {
            let digit;
            (number, digit) = divide(b, number, size);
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

    /// The row and the column of the running thread's first element.
    pub fn corner(&self, b: &mut Builder) -> [Coordinate; 2] {
        let thread = b.thread();
        Digit::place(b, &self.threads, thread)
    }

    /// How far from that corner the element in a register is.
    pub fn offset(&self, mut register: usize) -> [usize; 2] {
        let mut offset = [0; 2];
        for digit in &self.registers {
            offset[digit.axis] += register % digit.size * digit.step;
            register /= digit.size;
        }
        offset
    }

    /// The same for each of a thread's registers.
    pub fn offsets(&self) -> Vec<[usize; 2]> {
        (0..self.registers.iter().map(|digit| digit.size).product()).map(|register| self.offset(register)).collect()
    }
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
