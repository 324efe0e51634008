//! Parses MLIR bytecode, version 6, in the VHLO dialect, into the tree of operations that the importer reads.

mod attributes;
mod cursor;
mod operations;
mod schema;
mod shardy;
mod tables;
mod types;

use crate::error::Result;
use crate::tree::Program;

pub const MAGIC: &[u8] = b"ML\xefR";

pub fn parse<'a>(source: &'a [u8], origin: &str) -> Result<Program<'a>> {
    tables::Tables::read(source).and_then(|tables| operations::read(&tables)).map_err(|error| error.within(origin))
}
