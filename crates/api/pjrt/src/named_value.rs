//! Reads and builds PJRT's named values, the key-value pairs that carry attributes and options.

use crate::abi::{Address, Header, List, Text};
use crate::error::{Error, Result};

const STRING: i32 = 0;
const INTEGER: i32 = 1;
const INTEGER_LIST: i32 = 2;
const FLOAT: i32 = 3;

#[repr(C)]
union Payload {
    text: Address<u8>,
    integer: i64,
    integers: Address<i64>,
    float: f32,
}

#[repr(C)]
pub struct NamedValue {
    header: Header,
    name: Text,
    kind: i32,
    payload: Payload,
    len: usize,
}

impl NamedValue {
    const fn new(name: &'static str, kind: i32, payload: Payload, len: usize) -> Self {
        Self { header: Header::of::<Self>(Address::NULL), name: List::of(name.as_bytes()), kind, payload, len }
    }

    pub const fn integers(name: &'static str, values: &'static [i64]) -> Self {
        Self::new(name, INTEGER_LIST, Payload { integers: Address(values.as_ptr()) }, values.len())
    }

    pub const fn of_integer(name: &'static str, value: i64) -> Self {
        Self::new(name, INTEGER, Payload { integer: value }, 1)
    }

    /// # Safety
    ///
    /// `text` must outlive the value.
    pub unsafe fn of_text(name: &'static str, text: &str) -> Self {
        Self::new(name, STRING, Payload { text: Address(text.as_ptr()) }, text.len())
    }

    pub const fn float(name: &'static str, value: f32) -> Self {
        Self::new(name, FLOAT, Payload { float: value }, 1)
    }

    pub fn name(&self) -> Result<&[u8]> {
        // SAFETY: a name is static, or the caller's and as long-lived as `self`.
        unsafe { self.name.items() }
    }

    pub fn text(&self) -> Result<&[u8]> {
        self.require(STRING, "a string")?;
        // SAFETY: the kind says that the payload is text, which lives as long as `self`.
        unsafe { List { start: self.payload.text, len: self.len }.items() }
    }

    pub fn integer(&self) -> Result<i64> {
        self.require(INTEGER, "an integer")?;
        // SAFETY: the kind says that the payload is an integer.
        Ok(unsafe { self.payload.integer })
    }

    fn require(&self, kind: i32, description: &str) -> Result<()> {
        if self.kind != kind {
            return Err(Error::invalid(format!("{} must be {description}", String::from_utf8_lossy(self.name()?))));
        }
        Ok(())
    }
}
