//! Factorisations on the host, by faer where that is as robust as LAPACK.
//!
//! faer is generic and slow to compile. So nothing here is generic, all is in double precision, and this crate depends
//! on no other of the project. Each function runs on the calling thread alone. Complex numbers lie interleaved.

mod balance;
mod dqds;
mod eig;
mod eigh;
mod householder;
mod scalar;
mod schur;
mod svd;
mod triangular;

use faer::{MatMut, MatRef};

pub use eig::eig;
pub use eigh::eigh;
pub use householder::{householder_product, qr};
use scalar::{Scalar, scalar};
pub use schur::schur;
pub use svd::svd;
pub use triangular::{Triangle, cholesky, lu, solve_triangular};

/// A dense matrix, column by column.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub complex: bool,
    pub numbers: Vec<f64>,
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

fn column_mut<T>(matrix: MatMut<'_, T>, index: usize) -> &mut [T] {
    matrix.col_mut(index).try_as_col_major_mut().expect("columns are contiguous").as_slice_mut()
}
