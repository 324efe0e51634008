//! Describes matrix factorisations and Fourier transforms in the forms in which library calls take them.

use serde::{Deserialize, Serialize};

use crate::{Dims, ElementType, FftKind, Signature, SingularVectors, TensorType, TriangularSolve};

/// One method, applied to each of a batch of matrices.
///
/// Matrices lie column by column, as in LAPACK, so that their type is `[batch, columns, rows]`. A status is an s32 for
/// each matrix; where it is not zero the method failed, and the other results are unspecified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Solver {
    pub method: Method,
    /// f32, f64, c64 or c128.
    pub element: ElementType,
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Method {
    /// Reads the lower triangle. Gives the lower factor, with anything above it, and a status.
    Cholesky,
    /// Takes triangles, then right-hand sides of `rows` by `columns`. Gives the solutions.
    TriangularSolve(TriangularSolve),
    /// Gives both factors in one matrix, and the row that each step exchanged, counted from one.
    Lu,
    /// Gives R with the reflectors below it, and their scales.
    Qr,
    /// Takes what `Qr` gives, with `rows >= columns >= reflectors`. Gives the first columns of Q.
    HouseholderProduct { reflectors: usize },
    /// Reads the lower triangle, which must be finite. Gives the eigenvectors, the rising eigenvalues and a status.
    Eigh,
    /// Takes finite matrices with `rows >= columns`. Gives the falling singular values, U and V if they are asked
    /// for, and a status.
    Svd(SingularVectors),
    /// Takes finite matrices. Gives complex eigenvalues, right eigenvectors of any length if they are asked for, and a
    /// status. A real matrix has its conjugate eigenvalues side by side, the one above the real axis first, and their
    /// two columns hold the real and the imaginary part of that one's eigenvector.
    Eig { vectors: bool },
    /// Takes finite matrices. Gives the Schur form, the Schur vectors and a status.
    Schur,
}

/// Transforms over the last axes of `[batch, lengths...]`. An inverse is not divided by the number of points.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fft {
    pub kind: FftKind,
    /// f32 or f64.
    pub real: ElementType,
    pub batch: usize,
    /// One to three. A real inverse takes the half of a spectrum that is truly Hermitian.
    pub lengths: Dims,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cholesky => "cholesky",
            Self::TriangularSolve(_) => "triangular-solve",
            Self::Lu => "lu",
            Self::Qr => "qr",
            Self::HouseholderProduct { .. } => "householder-product",
            Self::Eigh => "eigh",
            Self::Svd(_) => "svd",
            Self::Eig { .. } => "eig",
            Self::Schur => "schur",
        }
    }
}

impl Solver {
    /// Whether NVIDIA's libraries take the whole batch in one call, and not a matrix at a time.
    pub fn is_batched_on_gpu(&self) -> bool {
        match self.method {
            Method::Lu => self.rows == self.columns,
            Method::Qr | Method::HouseholderProduct { .. } | Method::Svd(_) => false,
            _ => true,
        }
    }

    /// Up to this many rows the CUDA back end uses Jacobi's method for `Eigh`, as JAX's own does. `decompose` checks
    /// the results of larger matrices only.
    pub const EIGH_JACOBI_ROWS: usize = 32;

    pub(crate) fn signature(&self) -> Option<Signature> {
        let &Self { method, element, batch, rows, columns } = self;
        let matrix = |rows, columns| interleaved(element, &[batch, columns, rows]);
        let vector = |element, length| interleaved(element, &[batch, length]);
        let (whole, rank) = (matrix(rows, columns), rows.min(columns));
        let (complex, status) = (element.complex()?, TensorType::new(ElementType::I32, &[batch]));
        let mut operands = vec![whole.clone()];
        let results = match method {
            Method::Cholesky | Method::Eigh | Method::Eig { .. } | Method::Schur if rows != columns => return None,
            Method::HouseholderProduct { reflectors } if reflectors > rank => return None,
            Method::HouseholderProduct { .. } | Method::Svd(_) if rows < columns => return None,
            Method::Cholesky => vec![whole, status],
            Method::TriangularSolve(solve) => {
                let size = if solve.left_side { rows } else { columns };
                operands.insert(0, matrix(size, size));
                vec![whole]
            }
            Method::Lu => vec![whole, vector(ElementType::I32, rank)],
            Method::Qr => vec![whole, vector(element, rank)],
            Method::HouseholderProduct { reflectors } => {
                operands.push(vector(element, reflectors));
                vec![whole]
            }
            Method::Eigh => vec![whole, vector(element.real(), rank), status],
            Method::Svd(SingularVectors::None) => vec![vector(element.real(), rank), status],
            Method::Svd(vectors) => {
                let left = matrix(rows, if vectors == SingularVectors::Full { rows } else { rank });
                vec![vector(element.real(), rank), left, matrix(rank, rank), status]
            }
            Method::Eig { vectors: false } => vec![vector(complex, rank), status],
            Method::Eig { vectors: true } => vec![vector(complex, rank), whole, status],
            Method::Schur => vec![whole.clone(), whole, status],
        };
        [batch, rows, columns].iter().all(|&size| size <= i32::MAX as usize).then_some(Signature { operands, results })
    }
}

impl Fft {
    pub(crate) fn signature(&self) -> Option<Signature> {
        let complex = self.real.complex().filter(|&complex| complex != self.real && self.lengths.len() <= 3)?;
        let full = [&[self.batch], &self.lengths[..]].concat();
        let half = [&full[..self.lengths.len()], &[self.lengths.last()? / 2 + 1]].concat();
        let (operand, result) = match self.kind {
            FftKind::Forward | FftKind::Inverse => (interleaved(complex, &full), interleaved(complex, &full)),
            FftKind::RealForward => (interleaved(self.real, &full), interleaved(complex, &half)),
            FftKind::RealInverse => (interleaved(complex, &half), interleaved(self.real, &full)),
        };
        Some(Signature { operands: vec![operand], results: vec![result] })
    }
}

fn interleaved(element: ElementType, dims: &[usize]) -> TensorType {
    let dims = dims.iter().copied().chain(element.is_complex().then_some(2)).collect();
    TensorType { element: element.real(), dims }
}

/// The cosine and the sine of `power` times one `order`-th of a turn. Whole quarters of a turn are exact.
pub fn root_of_unity(power: usize, order: usize) -> [f64; 2] {
    let quarters = 4 * (power % order);
    let (sin, cos) = (std::f64::consts::FRAC_PI_2 * (quarters % order) as f64 / order as f64).sin_cos();
    [[cos, sin], [-sin, cos], [-cos, -sin], [sin, -cos]][quarters / order]
}
