//! Decodes the data of MLIR's dense attributes, which hold a program's constant arrays.

use std::borrow::Cow;

use ferrox_ir::{ElementType, Literal, TensorType};

use crate::error::{Result, ensure};
use crate::limits::MAX_INTEGERS;

pub struct Dense {
    pub ty: TensorType,
    /// The elements, or a scalar if they are all the same.
    pub literal: Literal,
}

impl Dense {
    /// Takes one byte or more for each element, or just one element.
    pub fn new(ty: TensorType, mut bytes: Vec<u8>) -> Result<Self> {
        ensure!(ty.element != ElementType::Token, "a token cannot be a constant");
        let is_splat = bytes.len() == ty.element.bytes();
        ensure!(is_splat || bytes.len() == ty.bytes(), "a constant of type {ty} cannot have {} bytes", bytes.len());
        if ty.element.bits() < 8 {
            let mask = (1 << ty.element.bits()) - 1;
            bytes.iter_mut().for_each(|byte| *byte &= mask);
        }
        let literal = Literal::new(if is_splat { TensorType::scalar(ty.element) } else { ty.clone() }, bytes);
        Ok(Self { ty, literal: literal.splat().unwrap_or(literal) })
    }

    /// Takes MLIR's raw form, in which booleans may be packed eight to a byte.
    pub fn from_raw(ty: TensorType, raw: Cow<'_, [u8]>) -> Result<Self> {
        let count = ty.count();
        let bytes = if ty.element == ElementType::Bool && raw.len() == count.div_ceil(8) {
            (0..count).map(|index| raw[index / 8] >> (index % 8)).collect()
        } else {
            raw.into_owned()
        };
        Self::new(ty, bytes)
    }

    /// The elements of a short array of integers, as attributes hold.
    pub fn integers(&self) -> Option<impl Iterator<Item = i64>> {
        let fits = !self.ty.element.real().is_float() && self.ty.count() <= MAX_INTEGERS;
        let step = usize::from(self.literal.ty().rank() > 0);
        fits.then(|| (0..self.ty.count()).map(move |index| self.literal.integer_at(index * step) as i64))
    }
}
