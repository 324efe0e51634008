//! Library routines: calls that an executor hands whole to a numerical library.
//!
//! A routine is plain data that fixes the types of all its operands and results, none of which is empty. It never
//! writes an operand, and fills every result. Complex numbers lie interleaved, along a last axis of size 2.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Collective, Correlation, Dims, ElementType, FftKind, SingularVectors, TensorType, TriangularSolve};

/// A family of routines, which an executor has all or none of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Library {
    /// Matrix products, which have a thunk of their own.
    Gemm,
    Solver,
    Fft,
    Convolution,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Libraries(u32);

impl Libraries {
    pub const ALL: Self = Self(u32::MAX);

    pub fn contains(self, library: Library) -> bool {
        self.0 >> library as u32 & 1 == 1
    }
}

impl FromIterator<Library> for Libraries {
    fn from_iter<I: IntoIterator<Item = Library>>(libraries: I) -> Self {
        Self(libraries.into_iter().fold(0, |bits, library| bits | 1 << library as u32))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Routine {
    Solver(Solver),
    Fft(Fft),
    Convolution(Correlation),
    Collective(Collective),
    /// Gives a u32: which of the program's devices this is.
    DeviceIndex,
}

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

/// The types of a routine's operands and results.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    pub operands: Vec<TensorType>,
    pub results: Vec<TensorType>,
}

impl Routine {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Solver(solver) => solver.method.name(),
            Self::Fft(fft) => fft.kind.name(),
            Self::Convolution(correlation) => correlation.name(),
            Self::Collective(collective) => collective.exchange.name(),
            Self::DeviceIndex => "partition-id",
        }
    }

    /// Whether it may wait for the device or compute on the host, so that a graph cannot hold it.
    pub fn needs_host(&self) -> bool {
        !matches!(self, Self::Convolution(_))
    }

    /// `None` if every executor can run it.
    pub fn library(&self) -> Option<Library> {
        match self {
            Self::Solver(_) => Some(Library::Solver),
            Self::Fft(_) => Some(Library::Fft),
            Self::Convolution(_) => Some(Library::Convolution),
            Self::Collective(_) | Self::DeviceIndex => None,
        }
    }

    /// `None` if the routine breaks its own rules, as one read from a damaged file may.
    pub fn signature(&self) -> Option<Signature> {
        let signature = match self {
            Self::Solver(solver) => solver.signature(),
            Self::Fft(fft) => fft.signature(),
            Self::Convolution(correlation) => correlation.signature(),
            Self::Collective(collective) => collective.signature(),
            Self::DeviceIndex => {
                Some(Signature { operands: Vec::new(), results: vec![TensorType::scalar(ElementType::U32)] })
            }
        }?;
        let is_sound = |ty: &TensorType| ty.is_within_limits() && ty.count() > 0;
        signature.operands.iter().chain(&signature.results).all(is_sound).then_some(signature)
    }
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
        }
    }
}

impl Solver {
    fn signature(&self) -> Option<Signature> {
        let &Self { method, element, batch, rows, columns } = self;
        let matrix = |rows, columns| interleaved(element, &[batch, columns, rows]);
        let vector = |element, length| interleaved(element, &[batch, length]);
        let (whole, rank) = (matrix(rows, columns), rows.min(columns));
        let (complex, status) = (element.complex()?, TensorType::new(ElementType::I32, &[batch]));
        let mut operands = vec![whole.clone()];
        let results = match method {
            Method::Cholesky | Method::Eigh | Method::Eig { .. } if rows != columns => return None,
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
        };
        [batch, rows, columns].iter().all(|&size| size <= i32::MAX as usize).then_some(Signature { operands, results })
    }
}

impl Fft {
    fn signature(&self) -> Option<Signature> {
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

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Solver(Solver { method, element, batch, rows, columns }) => {
                write!(f, "{} {batch}x{rows}x{columns} {element}", method.name())
            }
            Self::Fft(Fft { kind, real, batch, lengths }) => {
                write!(f, "{} {batch}x{} {real}", kind.name(), lengths.iter().format("x"))
            }
            Self::Convolution(correlation) => correlation.fmt(f),
            Self::Collective(collective) => collective.fmt(f),
            Self::DeviceIndex => f.write_str(self.name()),
        }
    }
}
