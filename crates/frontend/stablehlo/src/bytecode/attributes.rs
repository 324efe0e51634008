//! Decodes attributes and locations. Those of unknown dialects are never looked into.

use std::rc::Rc;

use ferrox_ir::{Literal, TensorType};
use rustc_hash::FxHashMap;

use super::cursor::{Cursor, entry};
use super::tables::Encoding::{Builtin, Foreign, Shardy, Vhlo};
use super::tables::{Entry, Tables};
use super::types::Types;
use crate::dense::Dense;
use crate::error::{Result, invalid};
use crate::location::Source;
use crate::tree::{Attribute, Type};

/// The importer looks no deeper into arrays and dictionaries.
const MAX_DEPTH: usize = 7;

pub struct Attributes<'t, 'a> {
    tables: &'t Tables<'a>,
    pub types: Types<'t, 'a>,
    /// By index and depth, so that sharing cannot make a container deeper than the limit.
    decoded: FxHashMap<(usize, usize), Attribute<'a>>,
    strings: FxHashMap<usize, Attribute<'a>>,
}

impl<'t, 'a> Attributes<'t, 'a> {
    pub fn new(tables: &'t Tables<'a>) -> Self {
        Self { tables, types: Types::new(&tables.types), decoded: FxHashMap::default(), strings: FxHashMap::default() }
    }

    pub fn get(&mut self, index: usize) -> Result<Attribute<'a>> {
        self.nested(index, 0)
    }

    pub(super) fn nested(&mut self, index: usize, depth: usize) -> Result<Attribute<'a>> {
        if let Some(attribute) = self.decoded.get(&(index, depth)) {
            return Ok(attribute.clone());
        }
        let attribute = self.decode(*entry(&self.tables.attributes, index)?, depth)?;
        self.decoded.insert((index, depth), attribute.clone());
        Ok(attribute)
    }

    fn decode(&mut self, Entry { encoding, mut bytes }: Entry<'a>, depth: usize) -> Result<Attribute<'a>> {
        if encoding == Foreign || depth == MAX_DEPTH {
            return Ok(Attribute::Opaque);
        }
        if encoding == Shardy {
            // A program for one device runs whatever a later Shardy makes of its annotations.
            return Ok(self.shardy(bytes, depth).unwrap_or(Attribute::Opaque));
        }
        let case = |mut bytes: Cursor<'_>, cases: &[&str]| Ok(Attribute::String((*bytes.entry(cases)?).into()));
        match (encoding, bytes.varint()?) {
            (Builtin, 0) | (Vhlo, 1) => self.array(&mut bytes, depth),
            (Builtin, 1) | (Vhlo, 6) => bytes
                .list(|item| Ok((string(self.tables, item.index()?)?.into(), self.nested(item.index()?, depth + 1)?)))
                .map(Attribute::Dictionary),
            (Builtin, 2) | (Vhlo, 14) => self.text(bytes.index()?),
            // A symbol.
            (Builtin, 4) => self.nested(bytes.index()?, depth + 1),
            (Builtin, 8) | (Vhlo, 8 | 9) => self.number(bytes),
            (Vhlo, 2) => Ok(Attribute::boolean(bytes.varint()? != 0)),
            (Vhlo, 3) => case(bytes, &["EQ", "NE", "GE", "GT", "LE", "LT"]),
            (Vhlo, 4) => case(bytes, &["NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"]),
            // The version of a custom call's convention.
            (Vhlo, 5) => Ok(Attribute::Integer(bytes.varint()? as i64)),
            (Vhlo, 7) => case(bytes, &["FFT", "IFFT", "RFFT", "IRFFT"]),
            (Vhlo, 10) => {
                let integer = |bytes: &mut Cursor<'a>| bytes.signed().map(Attribute::Integer);
                Ok(Attribute::fields([
                    ("output_tuple_indices", Attribute::Array(bytes.list(integer)?)),
                    ("operand_index", integer(&mut bytes)?),
                    ("operand_tuple_indices", Attribute::Array(bytes.list(integer)?)),
                ]))
            }
            (Vhlo, 11) => case(bytes, &["DEFAULT", "HIGH", "HIGHEST"]),
            (Vhlo, 12) => case(bytes, &["DEFAULT", "THREE_FRY", "PHILOX"]),
            (Vhlo, 15) => match self.types.get(bytes.index()?)? {
                Type::Tensor(ty) => Ok(Attribute::Dense(Rc::new(Dense::from_raw(ty, bytes.blob()?.into())?))),
                _ => Ok(Attribute::Opaque),
            },
            (Vhlo, 16) => case(bytes, &["TRANSPOSE_INVALID", "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]),
            (Vhlo, 17) => self.types.get(bytes.index()?).map(Attribute::Type),
            (Vhlo, 22) => {
                let name = self.nested(bytes.index()?, depth + 1)?;
                self.axis_reference(name, bytes, depth)
            }
            // The groups of devices that lie along some axes.
            (Vhlo, 23) => Ok(Attribute::fields([
                ("mesh", self.nested(bytes.index()?, depth + 1)?),
                ("axes", self.nested(bytes.index()?, depth + 1)?),
            ])),
            _ => Ok(Attribute::Opaque),
        }
    }

    pub(super) fn array(&mut self, bytes: &mut Cursor<'a>, depth: usize) -> Result<Attribute<'a>> {
        bytes.list(|item| self.nested(item.index()?, depth + 1)).map(Attribute::Array)
    }

    /// An entry of the table of strings.
    pub(super) fn text(&mut self, index: usize) -> Result<Attribute<'a>> {
        let bytes = *entry(&self.tables.raw_strings, index)?;
        Ok(self.strings.entry(index).or_insert_with(|| Attribute::string(bytes)).clone())
    }

    fn number(&mut self, mut bytes: Cursor<'a>) -> Result<Attribute<'a>> {
        let Type::Element(element) = self.types.get(bytes.index()?)? else { return Ok(Attribute::Opaque) };
        let bits = if element.bits() <= 8 { bytes.byte()?.into() } else { bytes.signed()? as u128 };
        Ok(Attribute::number(Literal::from_bits(TensorType::scalar(element), [bits])))
    }
}

/// The attribute at `index`, which must be a string.
fn string<'a>(tables: &Tables<'a>, index: usize) -> Result<&'a str> {
    let Entry { encoding, mut bytes } = *entry(&tables.attributes, index)?;
    match (encoding, bytes.varint()?) {
        (Builtin, 2) | (Vhlo, 14) => bytes.entry(&tables.strings).copied(),
        _ => Err(invalid!("attribute {index} is not a string")),
    }
}

pub fn location<'a>(tables: &Tables<'a>, index: usize) -> Result<Source<&'a str>> {
    let text = |bytes: &mut Cursor<'a>| string(tables, bytes.index()?);
    let Entry { encoding, mut bytes } = *entry(&tables.attributes, index)?;
    Ok(match (encoding, bytes.varint()?) {
        (Builtin, 10) => Source::Call { callee: bytes.index()?, caller: bytes.index()? },
        (Builtin, 11) => {
            Source::File { file: text(&mut bytes)?, line: bytes.varint()? as u32, column: bytes.varint()? as u32 }
        }
        (Builtin, 12 | 13) => Source::Fused(bytes.list(Cursor::index)?),
        (Builtin, 14) => Source::Named { name: text(&mut bytes)?, inner: bytes.index()? },
        // A range gives as many of its four numbers as it needs, the start first.
        (Builtin, 22) => {
            let (file, count) = (text(&mut bytes)?, bytes.varint()?);
            let line = if count > 0 { bytes.varint()? as u32 } else { 0 };
            Source::File { file, line, column: if count > 1 { bytes.varint()? as u32 } else { 0 } }
        }
        _ => Source::Unknown,
    })
}
