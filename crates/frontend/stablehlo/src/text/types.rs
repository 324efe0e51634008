//! Parses the types in MLIR text.

use ferrox_ir::ElementType;
use smallvec::SmallVec;

use super::Parser;
use crate::error::Result;
use crate::tree::Type;

pub fn element(name: &str) -> Option<ElementType> {
    let named = |name: &str| ElementType::ALL.iter().copied().find(|element| element.name().eq_ignore_ascii_case(name));
    match name {
        "i1" => Some(ElementType::Bool),
        "f32" => Some(ElementType::F32),
        "i32" => Some(ElementType::I32),
        "index" => Some(ElementType::I64),
        _ => match name.split_once('i') {
            Some(("" | "s", bits)) => named(&format!("s{bits}")),
            Some(("u", bits)) => named(&format!("u{bits}")),
            _ => named(name).filter(|element| element.is_float()),
        },
    }
}

impl Parser<'_> {
    pub(super) fn ty(&mut self) -> Result<Type> {
        self.nested(|parser| {
            if parser.input.at("(") {
                return parser.signature().map(|(_, results)| Type::function(results));
            }
            if parser.input.eat("!") {
                return parser.dialect_type();
            }
            let start = parser.input;
            Ok(match parser.input.word().unwrap_or_default() {
                "tensor" => parser.tensor()?,
                "tuple" => Type::tuple(parser.list("<", ">", |parser| parser.ty().map(Type::first_order))?)?,
                "complex" => Type::complex(&parser.angled(Self::ty)?),
                name @ ("tf32" | "none" | "memref" | "vector" | "f80" | "f128") => {
                    parser.input.skip_parameters()?;
                    Type::Other(name.into())
                }
                name => element(name).map(Type::Element).ok_or_else(|| {
                    parser.input = start;
                    parser.input.expected("a type")
                })?,
            })
        })
    }

    pub(super) fn angled<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.input.expect("<")?;
        let parsed = inner(self)?;
        self.input.expect(">")?;
        Ok(parsed)
    }

    /// The types of the arguments and of the results of a function.
    pub(super) fn signature(&mut self) -> Result<(Vec<Type>, Vec<Type>)> {
        let arguments = self.list("(", ")", Self::ty)?;
        self.input.expect("->")?;
        Ok((arguments, self.result_types()?))
    }

    pub(super) fn result_types(&mut self) -> Result<Vec<Type>> {
        if self.input.at("(") { self.list("(", ")", Self::ty) } else { Ok(vec![self.ty()?]) }
    }

    fn dialect_type(&mut self) -> Result<Type> {
        let name = self.input.word()?;
        self.input.skip_parameters()?;
        Ok(match name {
            "stablehlo.token" => Type::token(),
            "quant.uniform" => Type::Other("quantised".into()),
            _ => self.type_aliases.get(name).cloned().unwrap_or_else(|| Type::Other(name.into())),
        })
    }

    fn tensor(&mut self) -> Result<Type> {
        self.angled(|parser| {
            let mut sizes = SmallVec::<[_; 8]>::new();
            loop {
                match parser.input.peek() {
                    Some(b'0'..=b'9') => sizes.push(Some(parser.input.size()?)),
                    _ if parser.input.eat("?") || parser.input.eat("*") => sizes.push(None),
                    _ => break,
                }
                parser.input.expect("x")?;
            }
            let element = parser.ty()?;
            if parser.input.eat(",") {
                // The encoding, which gives the bounds of dynamic sizes.
                parser.input.skip_to(">")?;
            }
            Ok(Type::tensor(&sizes, &element))
        })
    }
}
