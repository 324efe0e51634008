//! Element and tensor types.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// Sizes of axes, or a list of axes.
pub type Dims = SmallVec<[usize; 4]>;

/// Twice NumPy's limit, because a window over an array doubles its rank.
pub const MAX_RANK: usize = 128;
/// Of an array, and along any padded axis. Bytes and sums of a few offsets then fit an i64.
pub const MAX_ELEMENTS: usize = 1 << 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementKind {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
    Token,
}

macro_rules! element_types {
    ($($variant:ident $name:literal $kind:ident $bits:literal,)*) => {
        /// The type of an array's elements.
        ///
        /// In memory a type narrower than a byte fills the low bits of one, and the other bits are zero, as in NumPy.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum ElementType { $($variant,)* }

        impl ElementType {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// XLA's spelling.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn kind(self) -> ElementKind {
                match self { $(Self::$variant => ElementKind::$kind,)* }
            }

            pub fn bits(self) -> u32 {
                match self { $(Self::$variant => $bits,)* }
            }
        }
    };
}

element_types! {
    Bool "pred" Bool 1,
    I2 "s2" Signed 2,
    I4 "s4" Signed 4,
    I8 "s8" Signed 8,
    I16 "s16" Signed 16,
    I32 "s32" Signed 32,
    I64 "s64" Signed 64,
    U2 "u2" Unsigned 2,
    U4 "u4" Unsigned 4,
    U8 "u8" Unsigned 8,
    U16 "u16" Unsigned 16,
    U32 "u32" Unsigned 32,
    U64 "u64" Unsigned 64,
    F4E2M1Fn "f4e2m1fn" Float 4,
    F6E2M3Fn "f6e2m3fn" Float 6,
    F6E3M2Fn "f6e3m2fn" Float 6,
    F8E3M4 "f8e3m4" Float 8,
    F8E4M3 "f8e4m3" Float 8,
    F8E4M3Fn "f8e4m3fn" Float 8,
    F8E4M3Fnuz "f8e4m3fnuz" Float 8,
    F8E4M3B11Fnuz "f8e4m3b11fnuz" Float 8,
    F8E5M2 "f8e5m2" Float 8,
    F8E5M2Fnuz "f8e5m2fnuz" Float 8,
    F8E8M0Fnu "f8e8m0fnu" Float 8,
    Bf16 "bf16" Float 16,
    F16 "f16" Float 16,
    F32 "f32" Float 32,
    F64 "f64" Float 64,
    C64 "c64" Complex 64,
    C128 "c128" Complex 128,
    Token "token" Token 0,
}

impl ElementType {
    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    pub fn is_float(self) -> bool {
        self.kind() == ElementKind::Float
    }

    pub fn is_complex(self) -> bool {
        self.kind() == ElementKind::Complex
    }

    pub fn is_signed(self) -> bool {
        self.kind() == ElementKind::Signed
    }

    pub fn is_integer(self) -> bool {
        matches!(self.kind(), ElementKind::Signed | ElementKind::Unsigned)
    }

    /// The type of a complex number's parts; any other type is its own.
    pub fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }

    /// The complex type of this precision, if there is one.
    pub fn complex(self) -> Option<Self> {
        [Self::C64, Self::C128].into_iter().find(|complex| complex.real() == self.real())
    }

    pub fn with_kind_and_bits(kind: ElementKind, bits: u32) -> Option<Self> {
        Self::ALL.iter().rev().copied().find(|element| element.kind() == kind && element.bits() == bits)
    }

    /// The least and greatest value of a boolean or integer type.
    pub fn integer_range(self) -> (i128, i128) {
        if self.is_signed() {
            (-1 << (self.bits() - 1), (1 << (self.bits() - 1)) - 1)
        } else {
            (0, (1 << self.bits()) - 1)
        }
    }

    /// The narrower of s32 and s64 that holds every index below `count`.
    pub fn index_for(count: usize) -> Self {
        if count <= i32::MAX as usize { Self::I32 } else { Self::I64 }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A dense, row-major array of a static shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorType {
    pub element: ElementType,
    pub dims: Dims,
}

impl TensorType {
    pub fn new(element: ElementType, dims: &[usize]) -> Self {
        Self { element, dims: dims.into() }
    }

    pub fn scalar(element: ElementType) -> Self {
        Self::new(element, &[])
    }

    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.count() * self.element.bytes()
    }

    pub fn with_element(&self, element: ElementType) -> Self {
        Self::new(element, &self.dims)
    }

    /// The sizes of `axes`, in that order.
    pub fn sizes_of(&self, axes: &[usize]) -> Dims {
        axes.iter().map(|&axis| self.dims[axis]).collect()
    }

    /// Whether rank and size are so bounded that no arithmetic on offsets can overflow.
    pub fn is_within_limits(&self) -> bool {
        self.excess().is_none()
    }

    /// Says which limit the type breaks, if any. An empty axis counts as one element, since it hides no stride.
    pub fn excess(&self) -> Option<String> {
        if self.rank() > MAX_RANK {
            return Some(format!("an array has {} axes, and the limit is {MAX_RANK}", self.rank()));
        }
        let count = self.dims.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        (count > MAX_ELEMENTS)
            .then(|| format!("{self} spans more than the limit of 2^{} elements", MAX_ELEMENTS.ilog2()))
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.element, self.dims.iter().format(","))
    }
}
