//! A program as MLIR sees it: what the front ends produce and the importer consumes.
//!
//! Attributes have their VHLO names, so StableHLO's structs of dimension numbers appear field by field.
//! A front end guarantees that every operand is defined before its use, in the same block or an enclosing one.

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use ferrox_ir::{ElementType, Literal, Location};
use smallvec::SmallVec;

use crate::dense::Dense;
pub use crate::types::Type;

/// An index into [`Program::types`], unique in the program.
pub type ValueId = usize;
/// An index into [`Program::locations`].
pub type LocationId = usize;

pub struct Program<'a> {
    /// A module, or the contents of one.
    pub operations: Vec<Operation<'a>>,
    pub types: Vec<Type>,
    pub locations: Vec<Option<Arc<Location>>>,
}

#[derive(Default)]
pub struct Operation<'a> {
    pub dialect: &'a str,
    pub name: &'a str,
    pub operands: SmallVec<[ValueId; 3]>,
    pub results: Range<ValueId>,
    pub attributes: Vec<Named<'a>>,
    /// The further attributes that bytecode keeps apart and shares between operations.
    pub annotations: Option<Attribute<'a>>,
    pub regions: Vec<Block<'a>>,
    pub location: LocationId,
}

impl<'a> Operation<'a> {
    pub fn attribute(&self, name: &str) -> Option<&Attribute<'a>> {
        find(&self.attributes, name).or_else(|| self.annotations.as_ref()?.get(name))
    }
}

/// A region. StableHLO's have one block.
#[derive(Default)]
pub struct Block<'a> {
    pub arguments: Range<ValueId>,
    pub operations: Vec<Operation<'a>>,
}

pub type Named<'a> = (Cow<'a, str>, Attribute<'a>);

#[derive(Clone)]
pub enum Attribute<'a> {
    /// An s64, or an integer that has no type.
    Integer(i64),
    /// A boolean, or a number of any other type.
    Scalar(Literal),
    /// Also a symbol, or a case of an enumeration.
    String(Rc<str>),
    /// A string that is not UTF-8.
    Bytes(Rc<[u8]>),
    Type(Type),
    Dense(Rc<Dense>),
    Array(Rc<[Attribute<'a>]>),
    Dictionary(Rc<[Named<'a>]>),
    /// Something the importer has no use for.
    Opaque,
}

impl<'a> Attribute<'a> {
    pub fn number(scalar: Literal) -> Self {
        match scalar.ty().element {
            ElementType::I64 => Self::Integer(scalar.integer_at(0) as i64),
            _ => Self::Scalar(scalar),
        }
    }

    pub fn boolean(value: bool) -> Self {
        Self::Scalar(Literal::integer(ElementType::Bool, value.into()))
    }

    pub fn string(bytes: &[u8]) -> Self {
        str::from_utf8(bytes).map_or_else(|_| Self::Bytes(bytes.into()), |text| Self::String(text.into()))
    }

    pub fn fields<const N: usize>(fields: [(&'a str, Self); N]) -> Self {
        Self::Dictionary(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    /// An entry of a dictionary.
    pub fn get(&self, name: &str) -> Option<&Attribute<'a>> {
        if let Self::Dictionary(entries) = self { find(entries, name) } else { None }
    }

    pub fn as_integer(&self) -> Option<i64> {
        match self {
            Self::Integer(value) => Some(*value),
            Self::Scalar(scalar) if !scalar.ty().element.real().is_float() => Some(scalar.integer_at(0) as i64),
            _ => None,
        }
    }

    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Scalar(scalar) if scalar.ty().element.is_float() => Some(scalar.f64_at(0)),
            _ => None,
        }
    }

    pub fn as_bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { self.as_str().map(str::as_bytes) }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(elements) = self { Some(elements) } else { None }
    }
}

fn find<'t, 'a>(entries: &'t [Named<'a>], name: &str) -> Option<&'t Attribute<'a>> {
    entries.iter().find(|(key, _)| key == name).map(|(_, attribute)| attribute)
}
