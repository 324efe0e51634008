//! Source locations. An alias may be used before it is defined, so each is just an index until the text ends.

use std::borrow::Cow;

use super::Parser;
use crate::error::Result;
use crate::location::Source;
use crate::tree::LocationId;

impl<'a> Parser<'a> {
    pub(super) fn add_location(&mut self, source: Source<Cow<'a, str>>) -> LocationId {
        self.sources.push(source);
        self.sources.len() - 1
    }

    pub(super) fn location_alias(&mut self, name: &'a str) -> LocationId {
        *self.location_aliases.entry(name).or_insert_with(|| {
            self.sources.push(Source::Unknown);
            self.sources.len() - 1
        })
    }

    /// A `loc(...)`, if one comes next.
    pub(super) fn trailing_location(&mut self) -> Result<Option<LocationId>> {
        self.input.eat_word("loc").then(|| self.bracketed_location()).transpose()
    }

    fn bracketed_location(&mut self) -> Result<LocationId> {
        self.input.expect("(")?;
        let location = self.location()?;
        self.input.expect(")")?;
        Ok(location)
    }

    fn location(&mut self) -> Result<LocationId> {
        if self.input.eat("#") {
            return self.input.word().map(|name| self.location_alias(name));
        }
        self.nested(Self::source).map(|source| self.add_location(source))
    }

    fn source(&mut self) -> Result<Source<Cow<'a, str>>> {
        if self.input.eat_word("unknown") {
            return Ok(Source::Unknown);
        }
        if self.input.eat_word("fused") {
            self.input.skip_parameters()?;
            return Ok(Source::Fused(self.list("[", "]", Self::location)?.into()));
        }
        if self.input.eat_word("callsite") {
            self.input.expect("(")?;
            let callee = self.location()?;
            self.input.expect("at")?;
            let caller = self.location()?;
            self.input.expect(")")?;
            return Ok(Source::Call { callee, caller });
        }
        let name = self.input.string()?;
        if !self.input.eat(":") {
            let inner =
                if self.input.at("(") { self.bracketed_location()? } else { self.add_location(Source::Unknown) };
            return Ok(Source::Named { name, inner });
        }
        let line = self.input.size()? as u32;
        let column = if self.input.eat(":") { self.input.size()? as u32 } else { 0 };
        if self.input.eat_word("to") {
            if !self.input.at(":") {
                self.input.size()?;
            }
            self.input.expect(":")?;
            self.input.size()?;
        }
        Ok(Source::File { file: name, line, column })
    }
}
