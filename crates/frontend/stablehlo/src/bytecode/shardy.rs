//! Decodes Shardy's attributes into dictionaries of their fields.

use super::attributes::Attributes;
use super::cursor::Cursor;
use crate::error::Result;
use crate::tree::Attribute;

impl<'a> Attributes<'_, 'a> {
    pub(super) fn shardy(&mut self, mut bytes: Cursor<'a>, depth: usize) -> Result<Attribute<'a>> {
        let integer = |bytes: &mut Cursor<'a>| bytes.signed().map(Attribute::Integer);
        Ok(match bytes.varint()? {
            // Manual axes, and a sharding for each value.
            0 | 7 | 16 => self.array(&mut bytes, depth)?,
            1 => Attribute::fields([("name", self.text(bytes.index()?)?), ("size", integer(&mut bytes)?)]),
            2 => Attribute::fields([
                ("axes", self.array(&mut bytes, depth)?),
                ("device_ids", Attribute::Array(bytes.list(integer)?)),
            ]),
            3 => Attribute::Array([integer(&mut bytes)?, integer(&mut bytes)?].into()),
            4 => {
                let name = self.text(bytes.index()?)?;
                self.axis_reference(name, bytes, depth)?
            }
            5 => Attribute::fields([
                ("axes", self.array(&mut bytes, depth)?),
                ("is_closed", Attribute::Integer(bytes.byte()?.into())),
            ]),
            // The first version has no unreduced axes, and only the third may combine their terms by other than a sum.
            code @ (6 | 15 | 17) => {
                let (mesh, dimensions) = (self.nested(bytes.index()?, depth + 1)?, self.array(&mut bytes, depth)?);
                let _replicated = self.array(&mut bytes, depth)?;
                let unreduced = if code == 6 { Attribute::Array([].into()) } else { self.array(&mut bytes, depth)? };
                let is_sum = Attribute::Integer((code != 17).into());
                Attribute::fields([
                    ("mesh", mesh),
                    ("dimensions", dimensions),
                    ("unreduced", unreduced),
                    ("is_sum", is_sum),
                ])
            }
            _ => Attribute::Opaque,
        })
    }

    /// What follows the name of an axis, in Shardy and in VHLO alike.
    pub(super) fn axis_reference(
        &mut self,
        name: Attribute<'a>,
        mut bytes: Cursor<'a>,
        depth: usize,
    ) -> Result<Attribute<'a>> {
        Ok(match bytes.index_and_flag()? {
            (part, true) => Attribute::fields([("name", name), ("sub_axis_info", self.nested(part, depth + 1)?)]),
            _ => Attribute::fields([("name", name)]),
        })
    }
}
