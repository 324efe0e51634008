//! [`Shape`] is the public type of an array: its element type and its dimensions.

use std::fmt;

use ferrox_ir::{ElementType, MAX_RANK, TensorType};

use crate::{Error, Result};

/// The element type and dimensions of a dense, row-major array.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape(pub(crate) TensorType);

impl Shape {
    /// Fails if no machine could hold such an array.
    pub fn new(element: ElementType, dims: &[usize]) -> Result<Self> {
        let ty = TensorType::new(element, dims);
        if !ty.is_within_limits() {
            return Err(Error::invalid(format!("{ty} has too many elements, or more than {MAX_RANK} axes")));
        }
        Ok(Self(ty))
    }

    /// The type of the elements.
    pub fn element(&self) -> ElementType {
        self.0.element
    }

    /// The size of each axis, outermost first.
    pub fn dims(&self) -> &[usize] {
        &self.0.dims
    }

    /// The array's size on the host, where an element narrower than a byte takes the low bits of one.
    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A Rust type that is also an [`ElementType`]. Arrays of the other element types travel as bytes.
pub trait Element: sealed::Plain {
    /// The element type that it stands for.
    const TYPE: ElementType;
}

mod sealed {
    pub trait Plain: bytemuck::Pod {}
}

macro_rules! elements {
    ($($rust:ident $variant:ident),*) => {$(
        impl sealed::Plain for $rust {}

        impl Element for $rust {
            const TYPE: ElementType = ElementType::$variant;
        }
    )*};
}

elements!(i8 I8, i16 I16, i32 I32, i64 I64, u8 U8, u16 U16, u32 U32, u64 U64, f32 F32, f64 F64);
