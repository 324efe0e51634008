//! Reads the primitive encodings of MLIR bytecode, such as variable-length integers, from a slice of bytes.

use crate::error::{Result, ensure, invalid};

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).ok_or_else(|| invalid!("the bytecode is cut short"))
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    /// The trailing zeros of the first byte tell how many more follow.
    pub fn varint(&mut self) -> Result<u64> {
        let first = self.byte()?;
        if first & 1 == 1 {
            return Ok(u64::from(first >> 1));
        }
        let more = first.trailing_zeros() as usize;
        let high = self.bytes(more)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
        Ok(if more == 8 { high } else { (high << 8 | u64::from(first)) >> (more + 1) })
    }

    pub fn signed(&mut self) -> Result<i64> {
        let zigzag = self.varint()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    pub fn index(&mut self) -> Result<usize> {
        Ok(usize::try_from(self.varint()?).unwrap_or(usize::MAX))
    }

    pub fn index_and_flag(&mut self) -> Result<(usize, bool)> {
        self.index().map(|value| (value >> 1, value & 1 == 1))
    }

    /// The length of a list. Each item takes a byte at least, so it is safe to allocate for.
    pub fn count(&mut self) -> Result<usize> {
        let count = self.index()?;
        ensure!(count <= self.rest.len(), "the bytecode is cut short");
        Ok(count)
    }

    pub fn list<T, C: FromIterator<T>>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<C> {
        (0..self.count()?).map(|_| item(self)).collect()
    }

    pub fn blob(&mut self) -> Result<&'a [u8]> {
        let size = self.index()?;
        self.bytes(size)
    }

    /// The entry of `table` whose index comes next.
    pub fn entry<'t, T>(&mut self, table: &'t [T]) -> Result<&'t T> {
        entry(table, self.index()?)
    }

    /// A section's id and contents.
    pub fn section(&mut self) -> Result<(u8, Self)> {
        const ALIGNED: u8 = 0x80;
        const PADDING: u8 = 0xcb;
        let (id, size) = (self.byte()?, self.index()?);
        if id & ALIGNED != 0 {
            self.varint()?;
            // Alignment is relative to a buffer that is gone, but no aligned section starts with the padding byte.
            while self.rest.first() == Some(&PADDING) {
                self.byte()?;
            }
        }
        Ok((id & !ALIGNED, Self::new(self.bytes(size)?)))
    }
}

pub fn entry<T>(table: &[T], index: usize) -> Result<&T> {
    table.get(index).ok_or_else(|| invalid!("the bytecode refers to entry {index} of a table of {}", table.len()))
}
