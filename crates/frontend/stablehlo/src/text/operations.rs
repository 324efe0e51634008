//! Parses what all operations share: values and their names, regions, and the generic form.

use std::ops::Range;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Parser;
use crate::error::{Result, ensure, invalid};
use crate::location::Source;
use crate::tree::{Block, Operation, Type, ValueId};

/// The name and type of an argument of a region.
pub type Argument<'a> = (&'a str, Type);

impl<'a> Parser<'a> {
    pub(super) fn operation(&mut self) -> Result<Operation<'a>> {
        let (line, column) = self.input.line_and_column();
        let start = self.input;
        let names = self.result_names()?;
        let count = names.iter().fold(0usize, |count, (_, size)| count.saturating_add(*size));

        let is_generic = self.input.at("\"");
        let name = if is_generic { self.input.raw_string() } else { self.input.word() };
        let name = name.map_err(|_| self.input.expected("an operation"))?;
        let (dialect, name) = name.split_once('.').unwrap_or((if name == "module" { "builtin" } else { "func" }, name));
        let mut op = Operation { dialect, name, ..Operation::default() };
        let types = if is_generic { self.generic(&mut op) } else { self.pretty(&mut op, count) }?;

        // What a `loc` does not tell is taken from the text itself.
        op.location = self.add_location(Source::File { file: self.origin.into(), line, column });
        if let Some(written) = self.trailing_location()? {
            op.location = self.add_location(Source::Fused([written, op.location].into()));
        }
        self.used_locations.push(op.location);

        op.results = self.declare(types);
        self.name_results(&names, count, op.results.clone()).inspect_err(|_| self.input = start)?;
        Ok(op)
    }

    /// Each name, and how many results it stands for.
    fn result_names(&mut self) -> Result<Vec<(&'a str, usize)>> {
        if !self.input.at("%") {
            return Ok(Vec::new());
        }
        let names = self.separated(|parser| {
            Ok((parser.input.value_name()?, if parser.input.eat(":") { parser.input.size()? } else { 1 }))
        })?;
        self.input.expect("=")?;
        Ok(names)
    }

    fn name_results(&mut self, names: &[(&'a str, usize)], count: usize, mut results: Range<ValueId>) -> Result<()> {
        ensure!(names.is_empty() || count == results.len(), "{count} results are named, of {}", results.len());
        for &(name, size) in names {
            self.name(name, results.start..results.start + size)?;
            results.start += size;
        }
        Ok(())
    }

    pub(super) fn declare(&mut self, types: impl IntoIterator<Item = Type>) -> Range<ValueId> {
        let first = self.types.len();
        self.types.extend(types);
        first..self.types.len()
    }

    fn name(&mut self, name: &'a str, values: Range<ValueId>) -> Result<()> {
        let previous = self.scopes.last_mut().and_then(|scope| scope.insert(name, values));
        ensure!(previous.is_none(), "%{name} is defined twice");
        Ok(())
    }

    pub(super) fn value(&mut self) -> Result<ValueId> {
        let start = self.input;
        let name = self.input.value_name()?;
        let index = if self.input.eat("#") { self.input.size()? } else { 0 };
        let value = match self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            Some(values) => values.clone().nth(index).ok_or_else(|| invalid!("%{name} has no result {index}")),
            None => Err(invalid!("%{name} is not defined")),
        };
        value.inspect_err(|_| self.input = start)
    }

    fn generic(&mut self, op: &mut Operation<'a>) -> Result<Vec<Type>> {
        op.operands = self.list("(", ")", Self::value)?.into();
        if self.input.at("<") {
            self.angled(|parser| parser.attributes(&mut op.attributes))?;
        }
        self.regions(op)?;
        self.attributes(&mut op.attributes)?;
        self.input.expect(":")?;
        self.checked_signature(op)
    }

    /// A `({...}, ...)`, if one comes next.
    pub(super) fn regions(&mut self, op: &mut Operation<'a>) -> Result<()> {
        if self.input.at("(") {
            op.regions = self.list("(", ")", |parser| parser.region(Vec::new()))?;
        }
        Ok(())
    }

    /// Reads a function type that must take the operands of `op`, and returns its results.
    pub(super) fn checked_signature(&mut self, op: &Operation<'a>) -> Result<Vec<Type>> {
        let start = self.input;
        let (operands, results) = self.signature()?;
        self.check_operands(op, &operands).inspect_err(|_| self.input = start)?;
        Ok(results)
    }

    pub(super) fn check_operands(&self, op: &Operation<'a>, declared: &[Type]) -> Result<()> {
        let actual = op.operands.iter().map(|&operand| &self.types[operand]);
        let expected = declared.iter().take(64).format(", ");
        ensure!(
            actual.clone().eq(declared),
            "the operands are ({}), but are declared as ({expected})",
            actual.take(64).format(", ")
        );
        Ok(())
    }

    pub(super) fn argument(&mut self) -> Result<Argument<'a>> {
        let name = self.input.value_name()?;
        self.input.expect(":")?;
        let ty = self.ty()?;
        self.trailing_location()?;
        Ok((name, ty))
    }

    /// A `{...}` whose arguments are the given ones, or else those of its label.
    pub(super) fn region(&mut self, mut arguments: Vec<Argument<'a>>) -> Result<Block<'a>> {
        self.input.expect("{")?;
        if self.input.eat("^") {
            self.input.word()?;
            if arguments.is_empty() && self.input.at("(") {
                arguments = self.list("(", ")", Self::argument)?;
            }
            self.input.expect(":")?;
        }
        let (names, types): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
        let mut block = Block { arguments: self.declare(types), operations: Vec::new() };
        self.scopes.push(FxHashMap::default());
        for (name, value) in names.into_iter().zip(block.arguments.clone()) {
            self.name(name, value..value + 1)?;
        }
        while !self.input.eat("}") {
            block.operations.push(self.nested(Self::operation)?);
        }
        self.scopes.pop();
        Ok(block)
    }
}
