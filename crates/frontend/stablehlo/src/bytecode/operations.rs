//! Decodes operations and their regions.

use std::ops::Range;

use super::attributes::{self, Attributes};
use super::cursor::{Cursor, entry};
use super::schema::OperationKind;
use super::tables::Tables;
use crate::error::{Result, ensure, invalid, unsupported};
use crate::limits::MAX_NESTING;
use crate::location::{self, Source};
use crate::tree::{Block, LocationId, Named, Operation, Program, Type, ValueId};

const HAS_ANNOTATIONS: u8 = 0x01;
const HAS_RESULTS: u8 = 0x02;
const HAS_OPERANDS: u8 = 0x04;
const HAS_SUCCESSORS: u8 = 0x08;
const HAS_REGIONS: u8 = 0x10;
const HAS_USE_ORDERS: u8 = 0x20;
const HAS_PROPERTIES: u8 = 0x40;

pub fn read<'a>(tables: &Tables<'a>) -> Result<Program<'a>> {
    let mut reader = Reader {
        tables,
        attributes: Attributes::new(tables),
        types: Vec::new(),
        locations: Vec::new(),
        frames: vec![Frame::default()],
        depth: 0,
    };
    let operations = reader.block(&mut { tables.operations })?.operations;
    let source = |index| attributes::location(tables, index).unwrap_or(Source::Unknown);
    let locations = location::resolve(tables.attributes.len(), reader.locations, source);
    Ok(Program { operations, types: reader.types, locations })
}

/// The values of one open region. Its numbers follow all those of the enclosing region, defined yet or not.
#[derive(Default)]
struct Frame {
    numbers: Range<usize>,
    defined: Vec<ValueId>,
}

struct Reader<'t, 'a> {
    tables: &'t Tables<'a>,
    attributes: Attributes<'t, 'a>,
    types: Vec<Type>,
    locations: Vec<LocationId>,
    /// The open regions, from the innermost isolated one.
    frames: Vec<Frame>,
    depth: usize,
}

impl<'a> Reader<'_, 'a> {
    fn block(&mut self, cursor: &mut Cursor<'a>) -> Result<Block<'a>> {
        let (count, has_arguments) = cursor.index_and_flag()?;
        let mut block = Block::default();
        if has_arguments {
            block.arguments = self.declare(cursor, |cursor| {
                let (ty, has_location) = cursor.index_and_flag()?;
                if has_location {
                    cursor.index()?;
                }
                Ok(ty)
            })?;
            self.define(block.arguments.clone());
            if cursor.byte()? != 0 {
                skip_use_orders(cursor, block.arguments.len())?;
            }
        }
        for _ in 0..count {
            block.operations.push(self.operation(cursor)?);
        }
        Ok(block)
    }

    fn operation(&mut self, cursor: &mut Cursor<'a>) -> Result<Operation<'a>> {
        let (kind, mask, location) = (cursor.entry(&self.tables.kinds)?, cursor.byte()?, cursor.index()?);
        entry(&self.tables.attributes, location)?;
        self.locations.push(location);
        let mut op = Operation { dialect: kind.dialect, name: kind.name, location, ..Operation::default() };
        if mask & HAS_ANNOTATIONS != 0 {
            op.annotations = Some(self.attributes.get(cursor.index()?)?);
        }
        if mask & HAS_PROPERTIES != 0 {
            op.attributes = self.properties(kind, Cursor::new(cursor.entry(&self.tables.properties)?))?;
        }
        if mask & HAS_RESULTS != 0 {
            op.results = self.declare(cursor, Cursor::index)?;
        }
        if mask & HAS_OPERANDS != 0 {
            op.operands = cursor.list(|cursor| self.value(cursor.index()?))?;
        }
        if mask & HAS_SUCCESSORS != 0 {
            return Err(unsupported!("{}.{} branches to another block", kind.dialect, kind.name));
        }
        if mask & HAS_USE_ORDERS != 0 {
            skip_use_orders(cursor, op.results.len())?;
        }
        if mask & HAS_REGIONS != 0 {
            op.regions = self.regions(cursor)?;
        }
        self.define(op.results.clone());
        Ok(op)
    }

    fn properties(&mut self, kind: &OperationKind<'a>, mut bytes: Cursor<'a>) -> Result<Vec<Named<'a>>> {
        if (kind.dialect, kind.name) == ("builtin", "module") {
            let (name, is_named) = bytes.index_and_flag()?;
            return Ok(if is_named { vec![("sym_name".into(), self.attributes.get(name)?)] } else { Vec::new() });
        }
        kind.attributes.iter().map(|&name| Ok((name.into(), self.attributes.get(bytes.index()?)?))).collect()
    }

    fn regions(&mut self, cursor: &mut Cursor<'a>) -> Result<Vec<Block<'a>>> {
        if self.depth == MAX_NESTING {
            return Err(unsupported!("regions are nested more than {MAX_NESTING} deep"));
        }
        self.depth += 1;
        let (count, is_isolated) = cursor.index_and_flag()?;
        let regions = if is_isolated {
            let outer = std::mem::take(&mut self.frames);
            let (_, mut section) = cursor.section()?;
            let regions = (0..count).map(|_| self.region(&mut section)).collect();
            self.frames = outer;
            regions
        } else {
            (0..count).map(|_| self.region(cursor)).collect()
        };
        self.depth -= 1;
        regions
    }

    fn region(&mut self, cursor: &mut Cursor<'a>) -> Result<Block<'a>> {
        let blocks = cursor.index()?;
        if blocks == 0 {
            return Ok(Block::default());
        }
        ensure!(blocks == 1, "a region has {blocks} blocks");
        let first = self.frames.last().map_or(0, |frame| frame.numbers.end);
        self.frames.push(Frame { numbers: first..first + cursor.count()?, defined: Vec::new() });
        let block = self.block(cursor);
        self.frames.pop();
        block
    }

    /// Reads the types of new values.
    fn declare(
        &mut self,
        cursor: &mut Cursor<'a>,
        type_index: impl Fn(&mut Cursor<'a>) -> Result<usize>,
    ) -> Result<Range<ValueId>> {
        let first = self.types.len();
        for _ in 0..cursor.count()? {
            self.types.push(self.attributes.types.get(type_index(cursor)?)?);
        }
        Ok(first..self.types.len())
    }

    /// Lets later operations use `values`.
    fn define(&mut self, values: Range<ValueId>) {
        if let Some(frame) = self.frames.last_mut() {
            frame.defined.extend(values);
        }
    }

    fn value(&self, number: usize) -> Result<ValueId> {
        let frame = self.frames.iter().rfind(|frame| frame.numbers.contains(&number));
        let value = frame.and_then(|frame| frame.defined.get(number - frame.numbers.start));
        value.copied().ok_or_else(|| invalid!("value {number} is used before it is defined"))
    }
}

/// The order in which MLIR lists the uses of `count` values, which has no bearing on a program's meaning.
fn skip_use_orders(cursor: &mut Cursor<'_>, count: usize) -> Result<()> {
    for _ in 0..if count > 1 { cursor.count()? } else { 1 } {
        if count > 1 {
            cursor.index()?;
        }
        for _ in 0..cursor.index_and_flag()?.0 {
            cursor.index()?;
        }
    }
    Ok(())
}
