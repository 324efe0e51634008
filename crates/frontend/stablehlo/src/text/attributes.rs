//! Parses the attributes of operations in MLIR text.

use std::borrow::Cow;

use ferrox_ir::{ElementType, Literal, MAX_RANK, TensorType};

use super::{Parser, constants, types};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::tree::{Attribute, Named, Type};

/// For the input, the kernel and the output of a convolution: the letter and attribute of each of its two named axes,
/// and the attribute of its spatial ones.
const CONVOLUTION_LAYOUTS: [([(&str, &str); 2], &str); 3] = [
    ([("b", "input_batch_dimension"), ("f", "input_feature_dimension")], "input_spatial_dimensions"),
    ([("i", "kernel_input_feature_dimension"), ("o", "kernel_output_feature_dimension")], "kernel_spatial_dimensions"),
    ([("b", "output_batch_dimension"), ("f", "output_feature_dimension")], "output_spatial_dimensions"),
];

pub fn string<'a>(text: impl AsRef<str>) -> Attribute<'a> {
    Attribute::String(text.as_ref().into())
}

/// Adds an attribute of an operation the way VHLO has it: a struct becomes its fields.
pub fn add<'a>(attributes: &mut Vec<Named<'a>>, name: Cow<'a, str>, attribute: Attribute<'a>) {
    match (&*name, &attribute) {
        (
            "dimension_numbers" | "dot_dimension_numbers" | "scatter_dimension_numbers" | "algorithm",
            Attribute::Dictionary(fields),
        ) => attributes.extend(fields.iter().take(16).cloned()),
        ("channel_handle", _) => attributes.extend(attribute.get("handle").map(|id| ("channel_id".into(), id.clone()))),
        _ => attributes.push((name, attribute)),
    }
}

impl<'a> Parser<'a> {
    /// Adds the entries of a `{...}`, if one comes next, to the attributes of an operation.
    pub(super) fn attributes(&mut self, attributes: &mut Vec<Named<'a>>) -> Result<()> {
        if self.input.at("{") {
            self.list("{", "}", Self::entry)?.into_iter().for_each(|(name, value)| add(attributes, name, value));
        }
        Ok(())
    }

    fn entry(&mut self) -> Result<Named<'a>> {
        let name = self.input.name()?;
        Ok((name, if self.input.eat("=") { self.attribute()? } else { Attribute::Integer(1) }))
    }

    pub(super) fn attribute(&mut self) -> Result<Attribute<'a>> {
        self.nested(|parser| match parser.input.peek() {
            Some(b'[') => Ok(Attribute::Array(parser.list("[", "]", Self::attribute)?.into())),
            Some(b'{') => Ok(Attribute::Dictionary(parser.list("{", "}", Self::entry)?.into())),
            Some(b'<') => parser.fields(),
            Some(b'"') => parser.input.bytes().map(|bytes| Attribute::string(&bytes)),
            Some(b'@') => parser.input.symbol().map(string),
            Some(b'#') => parser.dialect_attribute(),
            Some(b'(' | b'!') => parser.ty().map(Attribute::Type),
            Some(b'-' | b'0'..=b'9') => parser.number(),
            _ => parser.word_attribute(),
        })
    }

    /// The `<name = value, ...>` of a struct.
    fn fields(&mut self) -> Result<Attribute<'a>> {
        Ok(Attribute::Dictionary(self.list("<", ">", Self::entry)?.into()))
    }

    fn number(&mut self) -> Result<Attribute<'a>> {
        let text = self.input.number()?;
        let element = match self.input.eat(":").then(|| self.ty()).transpose()? {
            Some(Type::Element(element)) if !element.is_complex() => element,
            Some(_) => return Ok(Attribute::Opaque),
            None if constants::integer(text).is_some() => ElementType::I64,
            None => ElementType::F64,
        };
        let bits =
            constants::encode(text, element).ok_or_else(|| invalid!("{text} is not a value of type {element}"))?;
        Ok(Attribute::number(Literal::from_bits(TensorType::scalar(element), [bits.into()])))
    }

    fn word_attribute(&mut self) -> Result<Attribute<'a>> {
        let start = self.input;
        Ok(match self.input.word().map_err(|_| self.input.expected("an attribute"))? {
            "false" => Attribute::boolean(false),
            "true" | "unit" => Attribute::boolean(true),
            "dense" => self.dense()?.0,
            "dense_resource" | "sparse" => return Err(unsupported!("only constants written as `dense` are supported")),
            "array" => self.angled(|parser| {
                if let Type::Element(element) = parser.ty()?
                    && element != ElementType::I64
                {
                    return parser.dense_array(element);
                }
                let elements = parser.input.eat(":").then(|| parser.separated(Self::attribute)).transpose()?;
                Ok(Attribute::Array(elements.unwrap_or_default().into()))
            })?,
            "loc" => {
                self.input = start;
                self.trailing_location().map(|_| Attribute::Opaque)?
            }
            word if matches!(word, "tensor" | "tuple" | "complex") || types::element(word).is_some() => {
                self.input = start;
                Attribute::Type(self.ty()?)
            }
            _ if self.input.at("<") => self.input.skip_parameters().map(|()| Attribute::Opaque)?,
            word => string(word),
        })
    }

    fn dialect_attribute(&mut self) -> Result<Attribute<'a>> {
        self.input.expect("#")?;
        match self.input.word()? {
            name if !self.input.at("<") => Ok(self.attribute_aliases.get(name).cloned().unwrap_or(Attribute::Opaque)),
            // An enumeration and its case.
            "stablehlo" | "chlo" => {
                self.angled(|parser| parser.input.word().and_then(|_| parser.input.word()).map(string))
            }
            "stablehlo.conv" => self.angled(Self::convolution_layouts),
            "stablehlo.gather"
            | "stablehlo.scatter"
            | "stablehlo.dot"
            | "stablehlo.dot_algorithm"
            | "stablehlo.channel_handle"
            | "stablehlo.replica_group_mesh_axes"
            | "stablehlo.output_operand_alias"
            | "stablehlo.axis_ref" => self.fields(),
            name if name.starts_with("sdy") => self.shardy_attribute(name),
            _ => self.input.skip_parameters().map(|()| Attribute::Opaque),
        }
    }

    /// Such as `[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`.
    pub(super) fn convolution_layouts(&mut self) -> Result<Attribute<'a>> {
        if self.input.eat_word("raw") {
            return Ok(Attribute::Dictionary(self.separated(Self::entry)?.into()));
        }
        let mut fields = Vec::new();
        for (separator, (named, spatial)) in [None, Some("x"), Some("->")].into_iter().zip(CONVOLUTION_LAYOUTS) {
            separator.map(|separator| self.input.expect(separator)).transpose()?;
            let labels = self.list("[", "]", |parser| parser.input.word())?;
            ensure!(labels.len() <= MAX_RANK, "the layout has {} axes, and the limit is {MAX_RANK}", labels.len());
            let axis = |label: &str| {
                let axis = labels.iter().position(|other| *other == label);
                axis.map(|axis| Attribute::Integer(axis as i64))
                    .ok_or_else(|| invalid!("the layout has no axis {label}"))
            };
            for (label, name) in named {
                fields.push((name.into(), axis(label)?));
            }
            let axes: Result<_> = (0..labels.len() - 2).map(|index| axis(&index.to_string())).collect();
            fields.push((spatial.into(), Attribute::Array(axes?)));
        }
        Ok(Attribute::Dictionary(fields.into()))
    }
}
