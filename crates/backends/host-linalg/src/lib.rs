//! Factorisations on the host, by faer.
//!
//! That is generic and slow to compile. So nothing here is generic, all is in double precision, and this crate depends
//! on no other of the project. Each function runs on the calling thread alone. Complex numbers lie interleaved.

mod householder;
mod spectral;
mod triangular;

use bytemuck::Pod;
use faer::traits::ComplexField;
use faer::{MatMut, MatRef};
use num_complex::ComplexFloat;

pub use householder::{householder_product, qr};
pub use spectral::{eig, eigh, svd};
pub use triangular::{Triangle, cholesky, lu, solve_triangular};

/// A dense matrix, column by column.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub complex: bool,
    pub numbers: Vec<f64>,
}

/// f64, or a complex number of two.
trait Scalar: ComplexField<Real = f64> + ComplexFloat<Real = f64> + From<f64> + Pod {}

impl Scalar for f64 {}
impl Scalar for faer::c64 {}

fn scalar<T: Scalar>(real: f64) -> T {
    real.into()
}

/// Calls a function that is generic over [`Scalar`], for the elements of `matrix`.
macro_rules! dispatch {
    ($matrix:expr, $function:ident($($argument:expr),*)) => {
        if $matrix.complex { $function::<faer::c64>($($argument),*) } else { $function::<f64>($($argument),*) }
    };
}
use dispatch;

impl Matrix {
    fn zeros(&self, rows: usize, columns: usize) -> Self {
        let numbers = vec![0.0; (rows * columns) << usize::from(self.complex)];
        Self { rows, columns, complex: self.complex, numbers }
    }

    fn view<T: Scalar>(&self) -> MatRef<'_, T> {
        MatRef::from_column_major_slice(bytemuck::cast_slice(&self.numbers), self.rows, self.columns)
    }

    fn view_mut<T: Scalar>(&mut self) -> MatMut<'_, T> {
        MatMut::from_column_major_slice_mut(bytemuck::cast_slice_mut(&mut self.numbers), self.rows, self.columns)
    }
}
