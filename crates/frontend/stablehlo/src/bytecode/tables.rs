//! Splits a file into its sections, and indexes their entries without decoding any.

use super::MAGIC;
use super::cursor::{Cursor, entry};
use super::schema::OperationKind;
use crate::error::{Result, ensure, invalid, unsupported};

const FORMAT_VERSION: u64 = 6;

const STRINGS: usize = 0;
const DIALECTS: usize = 1;
const ENTRIES: usize = 2;
const ENTRY_SIZES: usize = 3;
const OPERATIONS: usize = 4;
const PROPERTIES: usize = 8;

/// Who defines the encoding of an attribute or a type.
#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    Builtin,
    Vhlo,
    Shardy,
    Foreign,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub encoding: Encoding,
    pub bytes: Cursor<'a>,
}

pub struct Tables<'a> {
    pub raw_strings: Vec<&'a [u8]>,
    /// The same as text. A string of binary data, such as a custom call's configuration, is empty here.
    pub strings: Vec<&'a str>,
    pub kinds: Vec<OperationKind<'a>>,
    pub attributes: Vec<Entry<'a>>,
    pub types: Vec<Entry<'a>>,
    pub properties: Vec<&'a [u8]>,
    pub operations: Cursor<'a>,
}

impl<'a> Tables<'a> {
    pub fn read(source: &'a [u8]) -> Result<Self> {
        let sections = sections(source)?;
        let section = |id: usize| sections[id].ok_or_else(|| invalid!("the bytecode lacks section {id}"));
        let raw_strings = strings(section(STRINGS)?)?;
        let strings: Vec<_> = raw_strings.iter().map(|bytes| str::from_utf8(bytes).unwrap_or_default()).collect();
        let (dialects, kinds) = names(section(DIALECTS)?, &strings)?;
        let (attributes, types) = entries(section(ENTRY_SIZES)?, section(ENTRIES)?, &dialects)?;
        let properties = sections[PROPERTIES].map_or(Ok(Vec::new()), |mut section| section.list(Cursor::blob))?;
        Ok(Self { raw_strings, strings, kinds, attributes, types, properties, operations: section(OPERATIONS)? })
    }
}

fn sections(source: &[u8]) -> Result<[Option<Cursor<'_>>; PROPERTIES + 1]> {
    let mut file = Cursor::new(source);
    file.bytes(MAGIC.len())?;
    let version = file.varint()?;
    if version != FORMAT_VERSION {
        return Err(unsupported!("MLIR bytecode of version {version} is not supported, only of {FORMAT_VERSION}"));
    }
    // The name of the producer.
    while file.byte()? != 0 {}
    let mut sections = [None; PROPERTIES + 1];
    while !file.is_empty() {
        let (id, contents) = file.section()?;
        let slot = sections.get_mut(usize::from(id)).filter(|slot| slot.is_none());
        *slot.ok_or_else(|| invalid!("the bytecode has an unknown or repeated section {id}"))? = Some(contents);
    }
    Ok(sections)
}

fn strings(mut section: Cursor<'_>) -> Result<Vec<&[u8]>> {
    let sizes: Vec<_> = section.list(Cursor::index)?;
    sizes.into_iter().rev().map(|size| Ok(section.bytes(size)?.strip_suffix(b"\0").unwrap_or_default())).collect()
}

/// The names of the dialects and of the operations.
fn names<'a>(mut section: Cursor<'a>, strings: &[&'a str]) -> Result<(Vec<&'a str>, Vec<OperationKind<'a>>)> {
    let name = |index| entry(strings, index).copied();
    let dialects: Vec<_> = section.list(|section| {
        let (index, has_version) = section.index_and_flag()?;
        if has_version {
            section.section()?;
        }
        name(index)
    })?;
    let mut kinds = Vec::with_capacity(section.count()?);
    while !section.is_empty() {
        let dialect = section.entry(&dialects)?;
        for _ in 0..section.count()? {
            kinds.push(OperationKind::new(dialect, name(section.index_and_flag()?.0)?));
        }
    }
    Ok((dialects, kinds))
}

/// The attributes and the types.
fn entries<'a>(
    mut sizes: Cursor<'a>,
    mut data: Cursor<'a>,
    dialects: &[&str],
) -> Result<(Vec<Entry<'a>>, Vec<Entry<'a>>)> {
    let (attribute_count, type_count) = (sizes.count()?, sizes.count()?);
    let mut entries = Vec::with_capacity(attribute_count + type_count);
    while !sizes.is_empty() {
        let dialect = *sizes.entry(dialects)?;
        for _ in 0..sizes.count()? {
            let (size, is_binary) = sizes.index_and_flag()?;
            let encoding = match dialect {
                "builtin" if is_binary => Encoding::Builtin,
                "vhlo" if is_binary => Encoding::Vhlo,
                "sdy" if is_binary => Encoding::Shardy,
                _ => Encoding::Foreign,
            };
            entries.push(Entry { encoding, bytes: Cursor::new(data.bytes(size)?) });
        }
    }
    ensure!(entries.len() == attribute_count + type_count, "the bytecode miscounts its attributes and types");
    let types = entries.split_off(attribute_count);
    Ok((entries, types))
}
