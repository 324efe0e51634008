//! [`Literal`] is a constant array in host memory: the value of a constant op, and what the interpreter computes with.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use itertools::Itertools;

use crate::{ElementKind, ElementType, TensorType};

/// An array's value: little-endian elements in row-major order, as they lie in a device's memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Literal {
    ty: TensorType,
    bytes: Arc<Vec<u8>>,
}

impl Literal {
    /// # Panics
    /// If `bytes` is not the size of `ty`.
    pub fn new(ty: TensorType, bytes: Vec<u8>) -> Self {
        assert_eq!(bytes.len(), ty.bytes(), "the wrong number of bytes for {ty}");
        Self { ty, bytes: Arc::new(bytes) }
    }

    /// An array from the encodings of its elements; bits beyond an element's width are dropped.
    pub fn from_bits(ty: TensorType, elements: impl IntoIterator<Item = u128>) -> Self {
        let mask = u128::MAX.checked_shr(128 - ty.element.bits()).unwrap_or(0);
        let mut bytes = Vec::with_capacity(ty.bytes());
        for bits in elements {
            bytes.extend_from_slice(&(bits & mask).to_le_bytes()[..ty.element.bytes()]);
        }
        Self::new(ty, bytes)
    }

    /// An array of the values of `ty`'s element nearest to `values`.
    pub fn from_f64(ty: TensorType, values: impl IntoIterator<Item = f64>) -> Self {
        let element = ty.element;
        let encode = |value: f64| match element.real().float_format() {
            Some(format) => format.encode(value).into(),
            None if element == ElementType::Bool => u128::from(value != 0.0),
            None => (value as i128).clamp(element.integer_range().0, element.integer_range().1) as u128,
        };
        Self::from_bits(ty, values.into_iter().map(encode))
    }

    pub fn scalar(element: ElementType, value: f64) -> Self {
        Self::from_f64(TensorType::scalar(element), [value])
    }

    /// A scalar of a boolean or integer type, wrapped to its width.
    pub fn integer(element: ElementType, value: i128) -> Self {
        Self::from_bits(TensorType::scalar(element), [value as u128])
    }

    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The same bytes under another type of the same size.
    pub fn reinterpreted(&self, ty: TensorType) -> Self {
        assert_eq!(self.bytes.len(), ty.bytes(), "{} is not the size of {ty}", self.ty);
        Self { ty, bytes: self.bytes.clone() }
    }

    /// The encoding of an element. A complex number has its real part in the low half.
    pub fn bits_at(&self, index: usize) -> u128 {
        let size = self.ty.element.bytes();
        let mut bytes = [0; 16];
        bytes[..size].copy_from_slice(&self.bytes[index * size..][..size]);
        u128::from_le_bytes(bytes)
    }

    /// An element of a boolean or integer array.
    pub fn integer_at(&self, index: usize) -> i128 {
        let unused = if self.ty.element.is_signed() { 128 - self.ty.element.bits() } else { 0 };
        (self.bits_at(index) as i128) << unused >> unused
    }

    /// An element's value, or its real part.
    pub fn f64_at(&self, index: usize) -> f64 {
        let real = self.ty.element.real();
        match real.float_format() {
            Some(format) => format.decode(self.bits_at(index) as u64 & u64::MAX >> (64 - real.bits())),
            None => self.integer_at(index) as f64,
        }
    }

    /// The one value that fills the array, if there is one.
    pub fn splat(&self) -> Option<Self> {
        let size = self.ty.element.bytes();
        let first = self.bytes.get(..size)?;
        (self.bytes[size..] == self.bytes[..self.bytes.len() - size])
            .then(|| Self::new(TensorType::scalar(self.ty.element), first.to_vec()))
    }

    fn element_text(&self, index: usize) -> String {
        match self.ty.element.kind() {
            ElementKind::Bool => (self.bits_at(index) != 0).to_string(),
            ElementKind::Float if self.ty.element == ElementType::F64 => format!("{:?}", self.f64_at(index)),
            ElementKind::Float => format!("{:?}", self.f64_at(index) as f32),
            ElementKind::Complex => {
                let parts = self.reinterpreted(TensorType::new(self.ty.element.real(), &[self.ty.count() * 2]));
                format!("({}, {})", parts.element_text(2 * index), parts.element_text(2 * index + 1))
            }
            _ => self.integer_at(index).to_string(),
        }
    }
}

impl Hash for Literal {
    /// Reads only the two ends, so that interning a large constant is cheap.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let end = self.bytes.len().min(256);
        (&self.ty, &self.bytes[..end], &self.bytes[self.bytes.len() - end..]).hash(state);
    }
}

impl fmt::Debug for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let elements = (0..self.ty.count().min(SHOWN)).map(|index| self.element_text(index)).format(", ");
        match self.ty.rank() {
            0 => write!(f, "{elements}"),
            _ => write!(f, "[{elements}{}]", if self.ty.count() > SHOWN { ", ..." } else { "" }),
        }
    }
}
