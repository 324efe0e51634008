//! Parses MLIR text, both the generic form and the custom forms that StableHLO prints, into the tree of operations that
//! the importer reads.

mod attributes;
mod constants;
mod locations;
mod operations;
mod pretty;
mod scanner;
mod shardy;
mod structured;
mod types;

use std::borrow::Cow;
use std::ops::Range;

use rustc_hash::FxHashMap;

use self::scanner::Scanner;
use crate::error::{Result, invalid, unsupported};
use crate::limits::MAX_NESTING;
use crate::location::{self, Source};
use crate::tree::{Attribute, LocationId, Operation, Program, Type, ValueId};

pub fn parse<'a>(source: &'a [u8], origin: &'a str) -> Result<Program<'a>> {
    let text =
        str::from_utf8(source).map_err(|_| invalid!("{origin}: this is neither MLIR bytecode nor UTF-8 text"))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if text.trim_start().starts_with("HloModule") {
        return Err(unsupported!(
            "{origin}: this is XLA's HLO, not StableHLO, which JAX gives from `lower().as_text()`"
        ));
    }
    let mut parser = Parser { input: Scanner::new(text), origin, ..Parser::default() };
    let operations = parser.file().map_err(|error| {
        let (line, column) = parser.input.line_and_column();
        error.within(format_args!("{origin}:{line}:{column}"))
    })?;
    let Parser { types, sources, used_locations, .. } = parser;
    let locations = location::resolve(sources.len(), used_locations, |id| sources[id].borrowed());
    Ok(Program { operations, types, locations })
}

/// After an error, `input` is left at its cause.
#[derive(Default)]
struct Parser<'a> {
    input: Scanner<'a>,
    origin: &'a str,
    types: Vec<Type>,
    /// The names of values, for each open region.
    scopes: Vec<FxHashMap<&'a str, Range<ValueId>>>,
    sources: Vec<Source<Cow<'a, str>>>,
    used_locations: Vec<LocationId>,
    location_aliases: FxHashMap<&'a str, LocationId>,
    attribute_aliases: FxHashMap<&'a str, Attribute<'a>>,
    type_aliases: FxHashMap<&'a str, Type>,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn file(&mut self) -> Result<Vec<Operation<'a>>> {
        self.scopes.push(FxHashMap::default());
        let mut operations = Vec::new();
        while self.input.peek().is_some() {
            if self.input.eat("#") {
                self.attribute_alias()?;
            } else if self.input.eat("!") {
                let name = self.input.word()?;
                self.input.expect("=")?;
                let ty = self.ty()?;
                self.type_aliases.insert(name, ty);
            } else {
                operations.push(self.operation()?);
            }
        }
        Ok(operations)
    }

    fn attribute_alias(&mut self) -> Result<()> {
        let name = self.input.word()?;
        self.input.expect("=")?;
        if let Some(location) = self.trailing_location()? {
            let alias = self.location_alias(name);
            self.sources[alias] = Source::Fused([location][..].into());
            return Ok(());
        }
        // An alias within an alias stays opaque, or a chain of them could nest without bound.
        let aliases = std::mem::take(&mut self.attribute_aliases);
        let attribute = self.attribute()?;
        self.attribute_aliases = aliases;
        self.attribute_aliases.insert(name, attribute);
        Ok(())
    }

    /// Every recursion of the parser passes through here.
    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_NESTING {
            return Err(unsupported!("the text is nested more than {MAX_NESTING} deep"));
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    /// One item or more, with commas between them.
    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.input.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Any number of items between `open` and `close`.
    fn list<T>(&mut self, open: &str, close: &str, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.input.expect(open)?;
        if self.input.eat(close) {
            return Ok(Vec::new());
        }
        let items = self.separated(item)?;
        self.input.expect(close)?;
        Ok(items)
    }
}
