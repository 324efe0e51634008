//! Parses numbers and dense array constants in MLIR text.

use std::rc::Rc;

use ferrox_ir::{ElementType, TensorType};

use super::Parser;
use super::scanner::{Scanner, hex_byte};
use crate::dense::Dense;
use crate::error::{Result, ensure, invalid};
use crate::tree::{Attribute, Type};

pub fn integer(text: &str) -> Option<i128> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let magnitude = match digits {
        "false" => Some(0),
        "true" => Some(1),
        _ => digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16)).ok(),
    };
    Some(sign * i128::from(magnitude?))
}

/// The encoding of a number of a real type. A float in hexadecimal gives its bits, and an integer may be written
/// signed or unsigned whatever its type.
pub fn encode(text: &str, element: ElementType) -> Option<u64> {
    match element.float_format() {
        Some(format) if !text.starts_with("0x") => Some(format.encode(text.parse().ok()?)),
        _ => {
            let span = 1i128 << element.bits();
            integer(text).filter(|value| (-span / 2..span).contains(value)).map(|value| value as u64)
        }
    }
}

impl<'a> Parser<'a> {
    /// What follows the word `dense`, and its type.
    pub(super) fn dense(&mut self) -> Result<(Attribute<'a>, Type)> {
        self.input.expect("<")?;
        // The elements can only be read once their type, which follows them, is known.
        let elements = self.input;
        self.input.skip_to(">")?;
        self.input.expect(">")?;
        self.input.expect(":")?;
        let ty = self.ty()?;
        let Type::Tensor(tensor) = &ty else { return Ok((Attribute::Opaque, ty)) };
        let end = std::mem::replace(&mut self.input, elements);
        let dense = contents(&mut self.input, tensor.clone())?;
        self.input.expect(">")?;
        self.input = end;
        Ok((Attribute::Dense(Rc::new(dense)), ty))
    }

    /// What follows the type in an `array<type: elements>`.
    pub(super) fn dense_array(&mut self, element: ElementType) -> Result<Attribute<'a>> {
        let (mut bytes, mut count) = (Vec::new(), 0);
        while self.input.eat(if count == 0 { ":" } else { "," }) {
            scalar(&mut self.input, element, &mut bytes)?;
            count += 1;
        }
        Ok(Attribute::Dense(Rc::new(Dense::new(TensorType::new(element, &[count]), bytes)?)))
    }
}

fn contents(input: &mut Scanner<'_>, ty: TensorType) -> Result<Dense> {
    let mut bytes = Vec::new();
    match input.peek() {
        Some(b'"') => {
            let digits = { *input }.raw_string()?.strip_prefix("0x");
            let raw: Option<Vec<_>> = digits.and_then(|digits| digits.as_bytes().chunks(2).map(hex_byte).collect());
            let dense = Dense::from_raw(ty, raw.ok_or_else(|| input.expected("hexadecimal digits"))?.into())?;
            return input.raw_string().map(|_| dense);
        }
        Some(b'[') if ty.rank() > 0 => rows(input, &ty.dims, ty.element, &mut bytes)?,
        Some(b'>') => ensure!(ty.count() == 0, "a constant of type {ty} has no elements"),
        _ => scalar(input, ty.element, &mut bytes)?,
    }
    Dense::new(ty, bytes)
}

fn rows(input: &mut Scanner<'_>, dims: &[usize], element: ElementType, bytes: &mut Vec<u8>) -> Result<()> {
    let Some((&size, inner)) = dims.split_first() else { return scalar(input, element, bytes) };
    input.expect("[")?;
    for index in 0..size {
        ensure!(!input.at("]"), "the list has {index} entries, but its type needs {size}");
        if index > 0 {
            input.expect(",")?;
        }
        rows(input, inner, element, bytes)?;
    }
    ensure!(!input.at(","), "the list has more entries than the {size} that its type needs");
    input.expect("]")
}

fn scalar(input: &mut Scanner<'_>, element: ElementType, bytes: &mut Vec<u8>) -> Result<()> {
    if element.is_complex() {
        for punctuation in ["(", ","] {
            input.expect(punctuation)?;
            scalar(input, element.real(), bytes)?;
        }
        return input.expect(")");
    }
    let start = *input;
    let text = input.number()?;
    let bits = encode(text, element).ok_or_else(|| {
        *input = start;
        invalid!("{text} is not a value of type {element}")
    })?;
    bytes.extend_from_slice(&bits.to_le_bytes()[..element.bytes()]);
    Ok(())
}
