//! The Schur form `T = Z* A Z`, by Francis's QR algorithm with double shifts.
//!
//! T is upper triangular, but that a real one keeps a 2 by 2 block for each pair of complex eigenvalues.
//! The tests for deflation and the exceptional shifts are those of LAPACK's `lahqr`.

mod corner;
mod reflector;

use std::ops::Range;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::hessenberg::{hessenberg_in_place, hessenberg_in_place_scratch};
use faer::linalg::householder::{
    apply_block_householder_sequence_on_the_right_in_place_scratch as apply_scratch,
    apply_block_householder_sequence_on_the_right_in_place_with_conj as apply,
};
use faer::linalg::matmul::matmul;
use faer::linalg::qr::no_pivoting::factor::recommended_block_size;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par, c64};

use self::corner::Corner;
use self::reflector::Reflector;
use crate::balance::permute;
use crate::scalar::SMALL;
use crate::{Matrix, Scalar, dispatch, scalar};

/// After each run of this many steps without a deflation, an exceptional shift breaks the cycle. It is LAPACK's number.
const EXCEPTIONAL_STEPS: usize = 10;
/// After two of those in each direction, the small eigenvalues are no longer held to an accuracy of their own.
const PATIENT_STEPS: usize = 4 * EXCEPTIONAL_STEPS;
/// The most steps without a deflation, which is LAPACK's limit for a small matrix.
const MOST_STEPS: usize = 300;
/// Blocks of this many rows or more deflate early, as in LAPACK.
const EARLY_DEFLATION_ROWS: usize = 75;
/// The window of an early deflation is this fraction of its block, up to this many rows. The time hardly changes
/// from a quarter to a tenth, or from 48 rows to 110.
const WINDOW: (usize, usize) = (6, 72);
/// A sweep applies this many reflectors at a time to this many distant columns, which then stay in the nearest cache.
const TILE: (usize, usize) = (32, 8);

/// T and Z of a finite matrix. As in LAPACK's `gees`, each 2 by 2 block of a real T has equal numbers on its diagonal,
/// and numbers of opposite signs beside it. Gives `None` if the algorithm does not converge.
pub fn schur(matrix: &Matrix) -> Option<[Matrix; 2]> {
    fn of<T: Scalar>(matrix: &Matrix) -> Option<[Matrix; 2]> {
        let (permuted, balance) = permute(matrix.view::<T>());
        let mut schur = Schur::new(permuted, true)?;
        Vec::from_iter(schur.pairs()).into_iter().for_each(|at| schur.standardise(at));
        let numbers = bytemuck::cast_slice::<T, f64>(&schur.form).iter().map(|part| part * balance.unit).collect();
        let (mut vectors, [_, basis]) = (matrix.zeros(schur.size, schur.size), schur.views());
        for (row, &place) in balance.order.iter().enumerate() {
            vectors.view_mut::<T>().row_mut(place).copy_from(basis.row(row));
        }
        Some([Matrix { numbers, ..*matrix }, vectors])
    }
    dispatch!(matrix, of(matrix))
}

pub struct Schur<T> {
    size: usize,
    /// T, column by column. Without Z, only the blocks on its diagonal are kept up to date.
    form: Vec<T>,
    /// Z, or nothing.
    basis: Vec<T>,
}

impl<T: Scalar> Schur<T> {
    /// Gives `None` if the algorithm does not converge.
    pub fn new(mut matrix: Mat<T>, with_basis: bool) -> Option<Self> {
        let n = matrix.nrows();
        let mut basis = vec![scalar(0.0); if with_basis { n * n } else { 0 }];
        basis.iter_mut().step_by(n + 1).for_each(|number| *number = scalar(1.0));
        let rows = if with_basis { n } else { 0 };
        hessenberg(matrix.as_mut(), MatMut::from_column_major_slice_mut(&mut basis, rows, n).get_mut(.., 1..));
        let mut form = Vec::with_capacity(n * n);
        (0..n).for_each(|column| form.extend_from_slice(matrix.col_as_slice(column)));
        drop(matrix);
        let mut schur = Self { size: n, form, basis };
        schur.iterate().then_some(schur)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn form_mut(&mut self) -> &mut [T] {
        &mut self.form
    }

    /// T and Z.
    pub fn views(&self) -> [MatRef<'_, T>; 2] {
        [&self.form, &self.basis].map(|numbers| MatRef::from_column_major_slice(numbers, self.size, self.size))
    }

    /// The eigenvalues in the order of the diagonal. Of a pair, the one with the positive imaginary part comes first.
    pub fn values(&self) -> Vec<c64> {
        let mut values = Vec::from_iter((0..self.size).map(|at| self.at(at, at)));
        self.pairs().for_each(|at| values[at..at + 2].copy_from_slice(&self.corner(at).values));
        values
    }

    /// The complex form, in which no 2 by 2 block is left.
    pub fn triangular(self) -> Schur<c64> {
        let pairs = Vec::from_iter(self.pairs());
        let [form, basis] = [self.form, self.basis].map(|numbers| numbers.into_iter().map(T::into).collect());
        let mut complex = Schur { size: self.size, form, basis };
        pairs.into_iter().for_each(|at| complex.split(at));
        complex
    }

    fn at(&self, row: usize, column: usize) -> c64 {
        self.form[column * self.size + row].into()
    }

    fn set(&mut self, row: usize, column: usize, number: T) {
        self.form[column * self.size + row] = number;
    }

    /// The size of the entry to the left of the diagonal.
    fn coupling(&self, row: usize) -> f64 {
        self.at(row, row - 1).l1_norm()
    }

    /// The first row of each 2 by 2 block.
    fn pairs(&self) -> impl Iterator<Item = usize> {
        (0..self.size - 1).filter(|&at| self.coupling(at + 1) != 0.0)
    }

    fn corner(&self, at: usize) -> Corner {
        Corner::new([0, 1].map(|row| [0, 1].map(|column| self.at(at + row, at + column))))
    }

    /// The rows and columns that a change of basis within `block` must update.
    fn reach(&self, block: &Range<usize>) -> Range<usize> {
        if self.basis.is_empty() { block.clone() } else { 0..self.size }
    }

    /// Sweeps the last block that has no zero below its diagonal, until it has one or two rows, and then the next.
    fn iterate(&mut self) -> bool {
        let (mut end, mut steps, mut shifts) = (self.size, 0, Vec::new());
        while end > 0 && steps < MOST_STEPS {
            let block = self.deflate(end, steps >= PATIENT_STEPS)..end;
            if block.len() <= 2 {
                if block.len() == 2 {
                    self.split(block.start);
                }
                (end, steps) = (block.start, 0);
                continue;
            }
            if let Some(pair) = shifts.pop().filter(|_| block.len() >= EARLY_DEFLATION_ROWS) {
                self.sweep(block, pair);
                continue;
            }
            steps += 1;
            shifts.clear();
            if steps % EXCEPTIONAL_STEPS == 0 {
                let row = if steps % (2 * EXCEPTIONAL_STEPS) == 0 { end - 2 } else { block.start + 1 };
                let size = self.coupling(row) + self.coupling(row + 1);
                let (centre, offset) = (self.at(row, row) + 0.75 * size, c64::I * (0.4375f64.sqrt() * size));
                self.sweep(block, [centre + offset, centre - offset]);
            } else if block.len() >= EARLY_DEFLATION_ROWS {
                shifts = self.deflate_early(block).unwrap_or_default();
            } else {
                // Two real shifts can cancel each other's progress, so the one nearer the last entry is used twice.
                let values = self.corner(end - 2).values;
                self.sweep(block, if T::IS_REAL && values[0].im == 0.0 { [values[1]; 2] } else { values });
            }
        }
        end == 0
    }

    /// Clears the last negligible entry below the diagonal before row `end`, and gives its row, or else zero.
    fn deflate(&mut self, end: usize, is_impatient: bool) -> usize {
        let rows = (1..end).rev().take_while(|&row| is_impatient && self.coupling(row) != 0.0);
        let greatest = rows.map(|row| self.coupling(row).max(self.at(row, row).l1_norm())).fold(0.0, f64::max);
        let floor = SMALL.max(f64::EPSILON * greatest);
        let found = (1..end).rfind(|&row| self.coupling(row) <= floor || self.is_negligible(row, end));
        found.inspect(|&row| self.set(row, row - 1, scalar(0.0))).unwrap_or(0)
    }

    /// Ahues and Tisseur's test, which keeps the small eigenvalues of a graded matrix accurate.
    fn is_negligible(&self, row: usize, end: usize) -> bool {
        let (below, before, own) = (self.coupling(row), self.at(row - 1, row - 1), self.at(row, row));
        let mut neighbours = before.l1_norm() + own.l1_norm();
        if neighbours == 0.0 {
            neighbours = [row - 1, row + 1].iter().filter(|&&at| 0 < at && at < end).map(|&at| self.coupling(at)).sum();
        }
        if below > f64::EPSILON * neighbours {
            return false;
        }
        // To clear the entry moves the eigenvalue `own` by about `below * above / gap`.
        let (above, gap, own) = (self.at(row - 1, row).l1_norm(), (before - own).l1_norm(), own.l1_norm());
        let size = below.max(above) + gap.max(own);
        below.min(above) * (below.max(above) / size) <= SMALL.max(f64::EPSILON * gap.min(own) * (gap.max(own) / size))
    }

    /// Makes a 2 by 2 block triangular, unless it is real and its eigenvalues are not.
    fn split(&mut self, at: usize) {
        let Corner { values, vector } = self.corner(at);
        if T::IS_REAL && values[0].im != 0.0 {
            return;
        }
        // A reflector would round away a tiny cosine, which undoing the balance can make large again.
        let length = vector[0].norm().hypot(vector[1].norm());
        self.rotate(at, vector.map(|part| T::from_complex(part / length)));
        self.set(at + 1, at, scalar(0.0));
        (0..2).for_each(|index| self.set(at + index, at + index, T::from_complex(values[index])));
    }

    /// Makes the numbers on the diagonal of a real 2 by 2 block equal.
    fn standardise(&mut self, at: usize) {
        let [first, second] = [at, at + 1].map(|row| self.at(row, row).re);
        let (gap, beside) = (first - second, self.at(at, at + 1).re + self.at(at + 1, at).re);
        if gap != 0.0 {
            // A rotation by θ leaves a gap of `gap cos 2θ + beside sin 2θ`.
            let length = beside.hypot(gap);
            let cosine = (0.5 + 0.5 * beside.abs() / length).sqrt();
            self.rotate(at, [cosine, -0.5 * gap / length / cosine * beside.signum()].map(scalar));
            (at..at + 2).for_each(|row| self.set(row, row, scalar(0.5 * (first + second))));
        }
        // Rounding may have made the eigenvalues real.
        if self.coupling(at + 1) != 0.0 {
            self.split(at);
        }
    }

    /// Changes the basis of a 2 by 2 block to one that starts with this vector of length one.
    fn rotate(&mut self, at: usize, [cosine, sine]: [T; 2]) {
        let rotate = |numbers: &mut [T], first: usize, second: usize, [cosine, sine]: [T; 2]| {
            let (x, y) = (numbers[first], numbers[second]);
            (numbers[first], numbers[second]) = (cosine * x + sine * y, cosine.conj() * y - sine.conj() * x);
        };
        let (n, reach) = (self.size, self.reach(&(at..at + 2)));
        for column in at..reach.end {
            rotate(&mut self.form, column * n + at, column * n + at + 1, [cosine.conj(), sine.conj()]);
        }
        let basis_rows = 0..self.basis.len() / n;
        for (numbers, rows) in [(&mut self.form, reach.start..at + 2), (&mut self.basis, basis_rows)] {
            rows.for_each(|row| rotate(numbers, at * n + row, (at + 1) * n + row, [cosine, sine]));
        }
    }

    /// One step of the QR algorithm for each shift, at once. It makes a bulge at the top and chases it out.
    fn sweep(&mut self, block: Range<usize>, [first, second]: [c64; 2]) {
        let (n, reach) = (self.size, self.reach(&block));
        // The first column of (T - first) (T - second), scaled so that it does not underflow.
        let entry = |row: usize, column: usize| self.at(block.start + row, block.start + column);
        let size = (entry(0, 0) - second).l1_norm() + entry(1, 0).l1_norm();
        let below = entry(1, 0) / size;
        let top = (entry(0, 0) - first) * ((entry(0, 0) - second) / size) + entry(0, 1) * below;
        let mut bulge = [top, (entry(0, 0) - first + entry(1, 1) - second) * below, entry(2, 1) * below];
        let mut reflectors = Vec::with_capacity(TILE.0);
        for start in (block.start..block.end - 1).step_by(TILE.0) {
            let rows = start..(start + TILE.0).min(block.end - 1);
            let distant = (rows.end + 2).min(block.end);
            for row in rows {
                let count = (block.end - row).min(3);
                let (reflector, length) = Reflector::new(row, &mut bulge.map(T::from_complex)[..count]);
                if row > block.start {
                    (0..count).for_each(|at| self.set(row + at, row - 1, if at == 0 { length } else { scalar(0.0) }));
                }
                reflector.reflect_rows(&mut self.form[row * n..distant * n], n);
                reflector.reflect_columns(&mut self.form, n, reach.start..(row + 4).min(block.end));
                if !self.basis.is_empty() {
                    reflector.reflect_columns(&mut self.basis, n, 0..n);
                }
                bulge = [1, 2, 3].map(|down| if row + down < block.end { self.at(row + down, row) } else { c64::ZERO });
                reflectors.push(reflector);
            }
            for columns in self.form[distant * n..reach.end * n].chunks_mut(TILE.1 * n) {
                reflectors.iter().for_each(|reflector| reflector.reflect_rows(columns, n));
            }
            reflectors.clear();
        }
    }

    /// Braman, Byers and Mathias's aggressive early deflation, without reordering. Gives shifts for the next sweeps.
    ///
    /// In the Schur basis of a window at the end of the block, the entry to the window's left becomes a column, the
    /// spike. Its last entries are often negligible long before any entry below the diagonal is.
    fn deflate_early(&mut self, block: Range<usize>) -> Option<Vec<[c64; 2]>> {
        let (n, reach, width) = (self.size, self.reach(&block), (block.len() / WINDOW.0).min(WINDOW.1));
        let rows = block.end - width..block.end;
        let mut form = MatMut::from_column_major_slice_mut(&mut self.form, n, n);
        let window = Self::new(form.rb().get(rows.clone(), rows.clone()).to_owned(), true)?;
        let (values, [triangle, basis]) = (window.values(), window.views());
        let spike = |at: usize| form[(rows.start, rows.start - 1)] * basis[(0, at)].conj();
        let last = (0..width).rfind(|&at| spike(at).l1_norm() > SMALL.max(f64::EPSILON * values[at].l1_norm()));
        let kept = last.map_or(0, |at| at + 1 + usize::from(T::IS_REAL && values[at].im > 0.0));
        if kept < width {
            let mut bordered = Mat::from_fn(width + 1, width + 1, |row, column| match (row, column) {
                (1.., 1..) => triangle[(row - 1, column - 1)],
                (1.., 0) if row <= kept => spike(row - 1),
                _ => scalar(0.0),
            });
            let mut basis = basis.to_owned();
            hessenberg(bordered.as_mut(), basis.as_mut());
            form.rb_mut().get_mut(rows.clone(), rows.start - 1..rows.end).copy_from(bordered.get(1.., ..));
            multiply(form.rb_mut().get_mut(reach.start..rows.start, rows.clone()), basis.as_ref());
            multiply(
                form.get_mut(rows.clone(), rows.end..reach.end).transpose_mut(),
                basis.conjugate().to_owned().rb(),
            );
            if !self.basis.is_empty() {
                multiply(MatMut::from_column_major_slice_mut(&mut self.basis, n, n).get_mut(.., rows), basis.as_ref());
            }
        }
        // If much has deflated, another window gains more than sweeps would. Conjugate shifts stay together.
        let shifts = if 4 * (width - kept) > width { &[] } else { &values[kept / 3..kept] };
        let (complex, real): (Vec<c64>, Vec<c64>) = shifts.iter().partition(|value| T::IS_REAL && value.im != 0.0);
        Some([real, complex].iter().flat_map(|values| values.as_rchunks().1).copied().collect())
    }
}

/// Reduces a matrix to Hessenberg form, and changes `basis`, which lacks the first column, to match.
fn hessenberg<T: Scalar>(mut matrix: MatMut<'_, T>, basis: MatMut<'_, T>) {
    let n = matrix.nrows();
    if n <= 2 {
        return;
    }
    let block = recommended_block_size::<T>(n - 1, n - 1);
    let needed = hessenberg_in_place_scratch::<T>(n, block, Par::Seq, Default::default());
    let mut memory = MemBuffer::new(needed.or(apply_scratch::<T>(n - 1, block, n)));
    let (stack, mut factors) = (MemStack::new(&mut memory), Mat::zeros(block, n - 1));
    hessenberg_in_place(matrix.rb_mut(), factors.as_mut(), Par::Seq, stack, Default::default());
    if basis.nrows() > 0 {
        apply(matrix.rb().get(1.., ..n - 1), factors.as_ref(), Conj::No, basis, Par::Seq, stack);
    }
    (0..n - 2).for_each(|column| matrix.rb_mut().get_mut(column + 2.., column).fill(scalar(0.0)));
}

/// Replaces `target` by its product with `factor`.
fn multiply<T: Scalar>(target: MatMut<'_, T>, factor: MatRef<'_, T>) {
    let old = target.to_owned();
    matmul(target, Accum::Replace, old.as_ref(), factor, scalar(1.0), Par::Seq);
}
