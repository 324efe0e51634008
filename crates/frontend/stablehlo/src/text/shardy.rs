//! Shardy's operations and attributes. An attribute becomes a dictionary of its fields, as it does from bytecode.

use super::Parser;
use super::attributes::string;
use crate::error::Result;
use crate::tree::{Attribute, Operation, Type};

impl<'a> Parser<'a> {
    pub(super) fn shardy(&mut self, op: &mut Operation<'a>, count: usize) -> Result<Vec<Type>> {
        match op.name {
            "mesh" => {
                op.attributes.push(("sym_name".into(), string(self.input.symbol()?)));
                self.input.expect("=")?;
                op.attributes.push(("mesh".into(), self.mesh()?));
                return self.attributes(&mut op.attributes).map(|()| Vec::new());
            }
            "manual_computation" | "named_computation" => {
                self.input.skip_parameters()?;
                op.operands = self.list("(", ")", Self::value)?.into();
                while !self.input.at("(") {
                    let name = self.input.word()?;
                    self.input.expect("=")?;
                    let value = if name == "manual_axes" { self.manual_axes() } else { self.shardings() }?;
                    op.attributes.push((name.into(), value));
                }
                let arguments = self.list("(", ")", Self::argument)?;
                op.regions.push(self.region(arguments)?);
            }
            _ if self.input.at("%") => op.operands.push(self.value()?),
            _ => {}
        }
        if matches!(op.name, "sharding_constraint" | "reshard") {
            op.attributes.push(("sharding".into(), self.sharding()?));
        }
        self.input.skip_to(":")?;
        self.types_of(op, count)
    }

    /// What follows a `#` and the attribute's `name`.
    pub(super) fn shardy_attribute(&mut self, name: &str) -> Result<Attribute<'a>> {
        let mut ahead = self.input;
        match name {
            "sdy.mesh" => self.mesh(),
            "sdy.sharding" => self.sharding(),
            "sdy.sharding_per_value" => self.angled(Self::shardings),
            "sdy" if ahead.eat("<") && ahead.eat_word("manual_axes") => {
                self.input = ahead;
                let axes = self.manual_axes()?;
                self.input.expect(">").map(|()| axes)
            }
            _ => self.input.skip_parameters().map(|()| Attribute::Opaque),
        }
    }

    /// `<["x"=2, ...], device_ids=[...]>`
    fn mesh(&mut self) -> Result<Attribute<'a>> {
        self.angled(|parser| {
            let axes = parser.list("[", "]", |parser| {
                let name = string(parser.input.string()?);
                parser.input.expect("=")?;
                Ok(Attribute::fields([("name", name), ("size", parser.count()?)]))
            })?;
            let mut ids = Vec::new();
            if parser.input.eat(",") {
                ["device_ids", "="].into_iter().try_for_each(|token| parser.input.expect(token))?;
                ids = parser.list("[", "]", Self::count)?;
            }
            Ok(Attribute::fields([
                ("axes", Attribute::Array(axes.into())),
                ("device_ids", Attribute::Array(ids.into())),
            ]))
        })
    }

    fn manual_axes(&mut self) -> Result<Attribute<'a>> {
        Ok(Attribute::Array(self.list("{", "}", |parser| parser.input.string().map(string))?.into()))
    }

    fn shardings(&mut self) -> Result<Attribute<'a>> {
        Ok(Attribute::Array(self.list("[", "]", Self::sharding)?.into()))
    }

    /// `<@mesh, [{"x"}, {?}], replicated={...}, unreduced={...}>`
    fn sharding(&mut self) -> Result<Attribute<'a>> {
        self.angled(|parser| {
            let mesh = if parser.input.eat_word("mesh") { parser.mesh()? } else { string(parser.input.symbol()?) };
            parser.input.expect(",")?;
            let dimensions = Attribute::Array(parser.list("[", "]", Self::dimension)?.into());
            let (mut unreduced, mut is_sum) = (Vec::new(), true);
            while parser.input.eat(",") {
                let is_unreduced = parser.input.word()? == "unreduced";
                parser.input.expect("=")?;
                is_sum &= parser.input.at("{") || parser.input.word()? == "sum";
                let axes = parser.list("{", "}", Self::axis)?;
                unreduced.extend(axes.into_iter().filter(|_| is_unreduced));
            }
            let (unreduced, is_sum) = (Attribute::Array(unreduced.into()), Attribute::Integer(is_sum.into()));
            Ok(Attribute::fields([
                ("mesh", mesh),
                ("dimensions", dimensions),
                ("unreduced", unreduced),
                ("is_sum", is_sum),
            ]))
        })
    }

    /// `{"x", "y":(1)2, ?}p0`
    fn dimension(&mut self) -> Result<Attribute<'a>> {
        let axes = self.list("{", "}", |parser| (!parser.input.eat("?")).then(|| parser.axis()).transpose())?;
        if self.input.eat("p") {
            self.input.size()?;
        }
        let is_closed = Attribute::Integer(axes.iter().all(Option::is_some).into());
        Ok(Attribute::fields([
            ("axes", Attribute::Array(axes.into_iter().flatten().collect())),
            ("is_closed", is_closed),
        ]))
    }

    fn axis(&mut self) -> Result<Attribute<'a>> {
        let name = ("name", string(self.input.string()?));
        if !self.input.eat(":(") {
            return Ok(Attribute::fields([name]));
        }
        let before = self.count()?;
        self.input.expect(")")?;
        Ok(Attribute::fields([name, ("sub_axis_info", Attribute::Array([before, self.count()?].into()))]))
    }

    fn count(&mut self) -> Result<Attribute<'a>> {
        Ok(Attribute::Integer(self.input.size()?.try_into().unwrap_or(i64::MAX)))
    }
}
