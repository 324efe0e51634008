//! The printed forms of operations. Nearly all are a list of operands and `key = value` clauses, attributes, and types.

use super::Parser;
use super::attributes::{add, string};
use super::constants::integer;
use crate::ReadError;
use crate::error::{Result, unsupported};
use crate::tree::{Attribute, Operation, Type};

/// The attribute that a clause of an operation sets.
fn attribute_name<'a>(op: &str, key: &'a str) -> &'a str {
    match (op, key) {
        ("broadcast_in_dim", "dims") => "broadcast_dimensions",
        ("transpose", "dims") => "permutation",
        (_, "dims") => "dimensions",
        ("iota", "dim") => "iota_dimension",
        (_, "dim") => "dimension",
        ("broadcast", "sizes") => "broadcast_sizes",
        (_, "sizes") => "slice_sizes",
        ("pad", "low") => "edge_padding_low",
        ("pad", "high") => "edge_padding_high",
        ("pad", "interior") => "interior_padding",
        ("fft", "type") => "fft_type",
        ("fft", "length") => "fft_length",
        ("rng_bit_generator", "algorithm") => "rng_algorithm",
        ("convolution", "stride") => "window_strides",
        ("convolution", "pad") => "padding",
        ("convolution", "lhs_dilate") => "lhs_dilation",
        ("convolution", "rhs_dilate") => "rhs_dilation",
        ("convolution", "reverse") => "window_reversal",
        (_, "precision") => "precision_config",
        _ => key,
    }
}

impl<'a> Parser<'a> {
    /// Reads what follows the name of `op`, and returns the types of its `count` results.
    pub(super) fn pretty(&mut self, op: &mut Operation<'a>, count: usize) -> Result<Vec<Type>> {
        match (op.dialect, op.name) {
            ("builtin", "module") => self.module(op).map(|()| Vec::new()),
            ("func", "func") => self.function(op).map(|()| Vec::new()),
            (_, "return") => self.terminator(op).map(|()| Vec::new()),
            ("stablehlo", "while") => self.repeat(op),
            ("stablehlo", "reduce") => self.reduce(op),
            ("stablehlo" | "chlo", "constant") if !self.input.at("(") => self.constant(op),
            ("stablehlo", _) | ("func", "call") => self.plain(op, count),
            ("sdy", _) => self.shardy(op, count),
            (dialect, name) => self.plain(op, count).map_err(|error| match error {
                // Not knowing the operation, one cannot call its syntax wrong.
                ReadError::Invalid(reason) => unsupported!("{dialect}.{name} is not supported in this form: {reason}"),
                error => error,
            }),
        }
    }

    fn terminator(&mut self, op: &mut Operation<'a>) -> Result<()> {
        if !self.input.at("%") {
            return Ok(());
        }
        op.operands = self.separated(Self::value)?.into();
        self.attributes(&mut op.attributes)?;
        self.input.expect(":")?;
        let start = self.input;
        let types = self.separated(Self::ty)?;
        self.check_operands(op, &types).inspect_err(|_| self.input = start)
    }

    fn constant(&mut self, op: &mut Operation<'a>) -> Result<Vec<Type>> {
        self.attributes(&mut op.attributes)?;
        if !self.input.eat_word("dense") {
            return Err(match self.input.at("dense_resource") || self.input.at("sparse") {
                true => unsupported!("only constants written as `dense` are supported"),
                false => self.input.expected("`dense`"),
            });
        }
        let (value, ty) = self.dense()?;
        op.attributes.push(("value".into(), value));
        Ok(vec![ty])
    }

    fn plain(&mut self, op: &mut Operation<'a>, count: usize) -> Result<Vec<Type>> {
        match op.name {
            "call" => op.attributes.push(("callee".into(), string(self.input.symbol()?))),
            "custom_call" => op.attributes.push(("call_target_name".into(), string(self.input.symbol()?))),
            "composite" => op.attributes.push(("name".into(), string(self.input.string()?))),
            "compare" => {
                op.attributes.push(("comparison_direction".into(), string(self.input.word()?)));
                self.input.expect(",")?;
            }
            "optimization_barrier" => {
                self.attributes(&mut op.attributes)?;
                if self.input.eat("()") {
                    return Ok(Vec::new());
                }
            }
            _ => {}
        }
        if self.input.at("(") && op.name != "composite" {
            self.list("(", ")", |parser| parser.clause(op))?;
        }
        if !matches!(self.input.peek(), Some(b':' | b'{' | b'(')) {
            self.separated(|parser| parser.clause(op))?;
        }
        match op.name {
            "slice" => self.slice_bounds(op)?,
            "get_tuple_element" => {
                self.input.expect("[")?;
                op.attributes.push(("index".into(), self.bare_integer()?));
                self.input.expect("]")?;
            }
            _ => {}
        }
        self.regions(op)?;
        self.attributes(&mut op.attributes)?;
        self.regions(op)?;
        self.types_of(op, count)
    }

    /// Short of a function type, an operation lists the types that cannot be inferred, and those of its results last.
    pub(super) fn types_of(&mut self, op: &Operation<'a>, count: usize) -> Result<Vec<Type>> {
        self.input.expect(":")?;
        if self.input.at("(") {
            return self.checked_signature(op);
        }
        let mut types = self.separated(Self::ty)?;
        if self.input.eat("->") {
            return self.result_types();
        }
        let count = if count == 0 && op.dialect == "stablehlo" { types.len().min(op.operands.len()) } else { count };
        Ok(types.split_off(types.len().saturating_sub(count)))
    }

    /// An integer that any `:` after it does not belong to.
    fn bare_integer(&mut self) -> Result<Attribute<'a>> {
        let value = integer({ self.input }.number()?).and_then(|value| i64::try_from(value).ok());
        let value = value.ok_or_else(|| self.input.expected("an integer"))?;
        self.input.number().map(|_| Attribute::Integer(value))
    }

    pub(super) fn clause(&mut self, op: &mut Operation<'a>) -> Result<()> {
        if self.input.at("%") {
            return self.value().map(|operand| op.operands.push(operand));
        }
        let key = self.input.word().map_err(|_| self.input.expected("an operand"))?;
        if op.name == "compare" {
            op.attributes.push(("compare_type".into(), string(key)));
            return Ok(());
        }
        self.input.expect("=")?;
        let mut set = |name: &'a str, value| add(&mut op.attributes, name.into(), value);
        match key {
            "batching_dims" | "contracting_dims" => {
                let [lhs, rhs] = match key {
                    "batching_dims" => ["lhs_batching_dimensions", "rhs_batching_dimensions"],
                    _ => ["lhs_contracting_dimensions", "rhs_contracting_dimensions"],
                };
                set(lhs, self.attribute()?);
                self.input.expect("x")?;
                set(rhs, self.attribute()?);
            }
            "format" => {
                for (letter, name) in [("e", "exponent_bits"), ("m", "mantissa_bits")] {
                    self.input.expect(letter)?;
                    set(name, Attribute::Integer(self.input.size()? as i64));
                }
            }
            "dim_numbers" => set("dimension_numbers", self.convolution_layouts()?),
            "window" => drop(self.nested(|parser| parser.list("{", "}", |parser| parser.clause(op)))?),
            _ => {
                let is_number = matches!(self.input.peek(), Some(b'-' | b'0'..=b'9'));
                set(attribute_name(op.name, key), if is_number { self.bare_integer() } else { self.attribute() }?);
            }
        }
        Ok(())
    }

    /// `[start:limit:stride, ...]`, where strides are optional.
    fn slice_bounds(&mut self, op: &mut Operation<'a>) -> Result<()> {
        let axes = self.list("[", "]", |parser| {
            let start = parser.bare_integer()?;
            parser.input.expect(":")?;
            let limit = parser.bare_integer()?;
            Ok([start, limit, if parser.input.eat(":") { parser.bare_integer()? } else { Attribute::Integer(1) }])
        })?;
        for (index, name) in ["start_indices", "limit_indices", "strides"].into_iter().enumerate() {
            op.attributes.push((name.into(), Attribute::Array(axes.iter().map(|axis| axis[index].clone()).collect())));
        }
        Ok(())
    }
}
