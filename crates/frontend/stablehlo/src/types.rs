//! MLIR's types, of which only some have counterparts in the IR.

use std::fmt;
use std::rc::Rc;

use ferrox_ir::{ElementType, TensorType};
use itertools::Itertools;

use crate::error::{Result, unsupported};
use crate::limits::{MAX_NESTING, MAX_TUPLE};

#[derive(Clone, PartialEq)]
pub enum Type {
    Element(ElementType),
    /// Also a token. Always within the IR's limits.
    Tensor(TensorType),
    Tuple(Rc<[Type]>),
    /// Only the types of the results are kept: a body declares its own arguments.
    Function(Rc<[Type]>),
    /// A tensor beyond the IR's limits, as the reason for refusing it.
    TooLarge(Rc<str>),
    /// The description of a type that has no counterpart in the IR.
    Other(Rc<str>),
}

impl Type {
    pub fn token() -> Self {
        Self::Tensor(TensorType::scalar(ElementType::Token))
    }

    /// A ranked tensor. A size of `None` is dynamic.
    pub fn tensor(sizes: &[Option<usize>], element: &Self) -> Self {
        if let (Some(dims), &Self::Element(element)) = (sizes.iter().copied().collect(), element) {
            let ty = TensorType { element, dims };
            return ty.excess().map_or(Self::Tensor(ty), |excess| Self::TooLarge(excess.into()));
        }
        let shown = sizes.iter().take(16).map(|size| size.map_or("?".into(), |size| size.to_string()));
        let element = match element {
            Self::Element(element) => element.name(),
            Self::Other(name) if name.len() < 32 => name,
            _ => "?",
        };
        Self::Other(format!("{element}[{}]", shown.format(",")).into())
    }

    pub fn complex(part: &Self) -> Self {
        match part {
            Self::Element(ElementType::F32) => Self::Element(ElementType::C64),
            Self::Element(ElementType::F64) => Self::Element(ElementType::C128),
            _ => Self::Other("complex".into()),
        }
    }

    /// Bytecode shares types, so a few bytes can describe a vast tuple; whatever walks one relies on this bound.
    pub fn tuple(elements: Vec<Self>) -> Result<Self> {
        fn fits(ty: &Type, depth: usize, room: &mut usize) -> bool {
            *room = room.saturating_sub(1);
            let Type::Tuple(elements) = ty else { return *room > 0 };
            *room > 0 && depth < MAX_NESTING && elements.iter().all(|element| fits(element, depth + 1, room))
        }
        let tuple = Self::Tuple(elements.into());
        match fits(&tuple, 0, &mut (MAX_TUPLE + 2)) {
            true => Ok(tuple),
            false => Err(unsupported!(
                "a tuple holds more than {MAX_TUPLE} types, or is nested more than {MAX_NESTING} deep"
            )),
        }
    }

    /// A function type, which may hold no other.
    pub fn function(results: Vec<Self>) -> Self {
        Self::Function(results.into_iter().map(Self::first_order).collect())
    }

    /// The type, if a value can have it.
    pub fn first_order(self) -> Self {
        if let Self::Function(_) = self { Self::Other("function".into()) } else { self }
    }

    /// How many arrays the type flattens to.
    pub fn width(&self) -> usize {
        if let Self::Tuple(elements) = self { elements.iter().map(Self::width).sum() } else { 1 }
    }

    pub fn flatten_into(&self, leaves: &mut impl Extend<TensorType>) -> Result<()> {
        match self {
            Self::Tensor(ty) => leaves.extend([ty.clone()]),
            Self::Tuple(elements) => elements.iter().try_for_each(|element| element.flatten_into(leaves))?,
            Self::TooLarge(excess) => return Err(unsupported!("{excess}")),
            Self::Other(name) if name.contains('?') => {
                return Err(unsupported!("dynamic shapes, such as {name}, are not supported"));
            }
            _ => return Err(unsupported!("the type {self} is not supported")),
        }
        Ok(())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Element(element) => element.fmt(f),
            Self::Tensor(ty) => ty.fmt(f),
            Self::Tuple(elements) => write!(f, "({})", elements.iter().format(", ")),
            Self::Function(_) => f.write_str("function"),
            Self::TooLarge(_) => f.write_str("tensor"),
            Self::Other(name) => f.write_str(name),
        }
    }
}
