//! Converts element types and shapes to and from the numbers that the C API uses for them.

use ferrox::ElementType::{self, *};
use ferrox::Shape;

use crate::error::{Error, Result};

#[rustfmt::skip]
const NUMBERS: &[(i32, ElementType)] = &[
    (1, Bool), (2, I8), (3, I16), (4, I32), (5, I64), (6, U8), (7, U16), (8, U32), (9, U64),
    (10, F16), (11, F32), (12, F64), (13, Bf16), (14, C64), (15, C128),
    (16, F8E5M2), (17, F8E4M3Fn), (18, F8E4M3B11Fnuz), (19, F8E5M2Fnuz), (20, F8E4M3Fnuz),
    (21, I4), (22, U4), (23, Token), (24, I2), (25, U2),
    (26, F8E4M3), (27, F8E3M4), (28, F8E8M0Fnu), (29, F4E2M1Fn), (32, F6E2M3Fn), (33, F6E3M2Fn),
];

pub fn number(element: ElementType) -> Result<i32> {
    let found = NUMBERS.iter().find(|entry| entry.1 == element);
    found.map(|entry| entry.0).ok_or_else(|| Error::unimplemented(&format!("passing {element} arrays through PJRT")))
}

pub fn shape(number: i32, dims: &[i64]) -> Result<Shape> {
    let found = NUMBERS.iter().find(|entry| entry.0 == number);
    let element = found.ok_or_else(|| Error::unimplemented(&format!("PJRT's element type {number}")))?.1;
    let sizes: std::result::Result<Vec<_>, _> = dims.iter().map(|&size| usize::try_from(size)).collect();
    Ok(Shape::new(element, &sizes.map_err(|_| Error::invalid(format!("the dimensions {dims:?} are negative")))?)?)
}

// Dimensions are lent to the caller as they are, where C expects `int64_t`.
const _: () = assert!(size_of::<usize>() == size_of::<i64>());
