//! Defines the attributes of ops: what an op holds besides its operands and regions, such as a dot's contracting axes.

use serde::{Deserialize, Serialize};

use crate::{Dims, ElementType};

macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The HLO spelling, which op profiles are keyed by.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

named! {
    UnaryOp {
        Abs "abs",
        Cbrt "cbrt",
        Ceil "ceil",
        Cos "cosine",
        CountLeadingZeros "count-leading-zeros",
        Erf "erf",
        Erfc "erfc",
        Exp "exponential",
        Exp2 "exp2",
        Expm1 "exponential-minus-one",
        Floor "floor",
        Imag "imag",
        IsFinite "is-finite",
        Log "log",
        Log1p "log-plus-one",
        Log2 "log2",
        Logistic "logistic",
        Neg "negate",
        Not "not",
        Popcount "popcnt",
        Real "real",
        RoundAway "round-nearest-afz",
        RoundEven "round-nearest-even",
        Rsqrt "rsqrt",
        Sign "sign",
        Sin "sine",
        Sqrt "sqrt",
        Tan "tan",
        Tanh "tanh",
    }
}

named! {
    /// Integer division follows XLA: `x / 0` has all bits set, `x % 0` is `x`, and overflow wraps.
    BinaryOp {
        Add "add",
        And "and",
        Atan2 "atan2",
        Complex "complex",
        Div "divide",
        Max "maximum",
        Min "minimum",
        Mul "multiply",
        Or "or",
        Pow "power",
        Rem "remainder",
        ShiftLeft "shift-left",
        ShiftRightArithmetic "shift-right-arithmetic",
        ShiftRightLogical "shift-right-logical",
        Sub "subtract",
        Xor "xor",
    }
}

named! {
    Direction { Eq "eq", Ne "ne", Lt "lt", Le "le", Gt "gt", Ge "ge", }
}

named! {
    FftKind { Forward "fft", Inverse "ifft", RealForward "rfft", RealInverse "irfft", }
}

named! {
    RngAlgorithm { ThreeFry "three-fry", Philox "philox", }
}

named! {
    /// How a triangular solve reads its matrix.
    Transposition { None "none", Transpose "transpose", Adjoint "adjoint", }
}

named! {
    /// The least precision that a matmul's f32 operands must keep.
    Precision {
        /// TF32 is allowed.
        Default "default",
        Highest "highest",
        /// As `Highest`, or else that many passes of the tensor cores over parts of the operands. Only for a dot.
        Bf16x3 "bf16x3",
        Bf16x6 "bf16x6",
        Bf16x9 "bf16x9",
        Tf32x3 "tf32x3",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SliceAxis {
    pub start: usize,
    pub limit: usize,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PadAxis {
    pub low: i64,
    pub high: i64,
    pub interior: usize,
}

/// One axis of a sliding window. The operand is first dilated and padded by `padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WindowAxis {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: PadAxis,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dot {
    pub lhs_batch: Dims,
    pub rhs_batch: Dims,
    pub lhs_contracting: Dims,
    pub rhs_contracting: Dims,
    pub precision: Precision,
    /// Floats narrower than f32 are accumulated in f32, and rounded once.
    pub result: ElementType,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub dims: Dims,
    /// In bytes.
    pub offset: usize,
    /// What each iteration of the loop around it adds to the offset.
    pub step: isize,
}

/// The dimension numbers that gather and scatter share, under gather's names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Indexing {
    /// Axes of the result (for scatter, of the updates) that run along a window.
    pub window_axes: Dims,
    pub collapsed_axes: Dims,
    pub operand_batch_axes: Dims,
    pub index_batch_axes: Dims,
    /// The operand's axis for each component of an index vector.
    pub indexed_axes: Dims,
    pub index_vector_axis: usize,
}

/// Each layout lists its two named axes and then the spatial ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// Batch, feature, spatial...
    pub input_layout: Dims,
    /// Output feature, input feature, spatial...
    pub kernel_layout: Dims,
    /// Batch, feature, spatial...
    pub output_layout: Dims,
    /// One for each spatial axis; its size is the kernel's.
    pub window: Vec<WindowAxis>,
    pub feature_groups: usize,
    pub batch_groups: usize,
    pub precision: Precision,
    pub result: ElementType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TriangularSolve {
    pub left_side: bool,
    pub lower: bool,
    pub unit_diagonal: bool,
    pub transposition: Transposition,
}

named! {
    /// Whether U and V are left out, have a column for each singular value, or are square.
    SingularVectors { None "none", Thin "thin", Full "full", }
}

/// Linear algebra that StableHLO has no op for, on the last two axes. Each means what JAX's primitive means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Linalg {
    /// Gives both factors in one matrix, and the row that each step exchanged.
    Lu,
    /// The order in which those exchanges leave `size` rows.
    Permutation { size: usize },
    /// Gives R with the reflectors below it, and their scales.
    Qr,
    /// Takes what `Qr` gives, and gives the first columns of Q.
    HouseholderProduct,
    /// Reads the lower triangle. Gives the eigenvectors and the rising eigenvalues.
    Eigh,
    /// Gives the falling singular values, then U and the adjoint of V.
    Svd(SingularVectors),
    /// Gives the eigenvalues, then the eigenvectors that are asked for, all complex.
    Eig { left: bool, right: bool },
    /// Gives the Schur form, which is real if the matrix is, and the Schur vectors.
    Schur,
    /// Takes the lower, middle and upper diagonals, and the right-hand sides.
    TridiagonalSolve,
}

impl Linalg {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lu => "lu",
            Self::Permutation { .. } => "pivots-to-permutation",
            Self::Qr => "qr",
            Self::HouseholderProduct => "householder-product",
            Self::Eigh => "eigh",
            Self::Svd(_) => "svd",
            Self::Eig { .. } => "eig",
            Self::Schur => "schur",
            Self::TridiagonalSolve => "tridiagonal-solve",
        }
    }
}

impl Dot {
    /// `[batch, m, k]` by `[batch, k, n]`. An operand that is `transposed` has its last two axes swapped.
    pub fn of_matrices(transposed: [bool; 2], precision: Precision, result: ElementType) -> Self {
        let axis = |axis| Dims::from_slice(&[axis]);
        Self {
            lhs_batch: axis(0),
            rhs_batch: axis(0),
            lhs_contracting: axis(2 - usize::from(transposed[0])),
            rhs_contracting: axis(1 + usize::from(transposed[1])),
            precision,
            result,
        }
    }
}

impl SliceAxis {
    pub fn range(start: usize, limit: usize) -> Self {
        Self { start, limit, stride: 1 }
    }
}

impl PadAxis {
    /// The size of an axis after padding; negative if too much is cut off.
    pub fn padded(&self, size: usize) -> i128 {
        let dilated = size as i128 + (size.saturating_sub(1) as i128).saturating_mul(self.interior as i128);
        dilated.saturating_add(i128::from(self.low) + i128::from(self.high))
    }
}

impl WindowAxis {
    /// A window of `size` neighbours, at every position.
    pub fn sliding(size: usize) -> Self {
        Self { size, stride: 1, dilation: 1, padding: PadAxis::default() }
    }

    /// How many places the window takes along an axis of `size`.
    pub fn positions(&self, size: usize) -> usize {
        let span = if self.size == 0 { 0 } else { (self.size as i128 - 1).saturating_mul(self.dilation as i128) + 1 };
        let padded = self.padding.padded(size);
        if padded <= 0 || span > padded {
            return 0;
        }
        usize::try_from((padded - span) / self.stride as i128 + 1).unwrap_or(usize::MAX)
    }
}
