//! Decodes types, each at most once.

use ferrox_ir::ElementType::{self, *};

use super::cursor::{Cursor, entry};
use super::tables::{Encoding, Entry};
use crate::error::{Result, ensure};
use crate::limits::MAX_NESTING;
use crate::tree::Type;

pub struct Types<'t, 'a> {
    entries: &'t [Entry<'a>],
    decoded: Vec<Option<Type>>,
}

impl<'t, 'a> Types<'t, 'a> {
    pub fn new(entries: &'t [Entry<'a>]) -> Self {
        Self { entries, decoded: vec![None; entries.len()] }
    }

    pub fn get(&mut self, index: usize) -> Result<Type> {
        self.nested(index, 0)
    }

    fn nested(&mut self, index: usize, depth: usize) -> Result<Type> {
        if let Some(ty) = entry(&self.decoded, index)? {
            return Ok(ty.clone());
        }
        ensure!(depth < MAX_NESTING, "a type is nested more than {MAX_NESTING} deep");
        let Entry { encoding, bytes } = self.entries[index];
        let ty = match encoding {
            Encoding::Vhlo => self.vhlo(bytes, depth)?,
            Encoding::Builtin => builtin(bytes)?,
            Encoding::Shardy | Encoding::Foreign => Type::Other("unknown".into()),
        };
        Ok(self.decoded[index].insert(ty).clone())
    }

    fn vhlo(&mut self, mut bytes: Cursor<'a>, depth: usize) -> Result<Type> {
        let mut inner = |bytes: &mut Cursor<'a>| self.nested(bytes.index()?, depth + 1).map(Type::first_order);
        Ok(match bytes.varint()? {
            1 => Type::complex(&inner(&mut bytes)?),
            8 => {
                bytes.list::<_, ()>(|arguments| arguments.index().map(drop))?;
                Type::function(bytes.list(inner)?)
            }
            code @ (20 | 21) => {
                if code == 21 {
                    // The encoding, which gives the bounds of dynamic sizes.
                    bytes.index()?;
                }
                let sizes: Vec<_> = bytes.list(|sizes| Ok(usize::try_from(sizes.signed()?).ok()))?;
                Type::tensor(&sizes, &inner(&mut bytes)?)
            }
            22 => Type::token(),
            23 => Type::tuple(bytes.list(inner)?)?,
            24 | 30 => Type::Other("quantised".into()),
            25 => Type::tensor(&[None], &inner(&mut bytes)?),
            33 => Type::Other("none".into()),
            34 => Type::Other("tf32".into()),
            code => vhlo_element(code).map_or_else(|| Type::Other(format!("VHLO type {code}").into()), Type::Element),
        })
    }
}

/// Only the integers matter: other builtin types occur on the operations of Shardy, which pass their operands on.
fn builtin(mut bytes: Cursor<'_>) -> Result<Type> {
    Ok(match (bytes.varint()?, bytes.varint().map(|width_and_sign| width_and_sign >> 2)) {
        (0, Ok(1)) => Type::Element(Bool),
        (0, Ok(32)) => Type::Element(I32),
        (0, Ok(64)) => Type::Element(I64),
        _ => Type::Other("builtin".into()),
    })
}

fn vhlo_element(code: u64) -> Option<ElementType> {
    Some(match code {
        0 => Bool,
        2 => Bf16,
        3 => F16,
        4 => F32,
        5 => F64,
        6 => F8E4M3Fn,
        7 => F8E5M2,
        10 => I4,
        11 => I8,
        12 => I16,
        13 => I32,
        9 | 14 => I64,
        15 => U4,
        16 => U8,
        17 => U16,
        18 => U32,
        19 => U64,
        27 => F8E4M3Fnuz,
        28 => F8E5M2Fnuz,
        29 => F8E4M3B11Fnuz,
        31 => I2,
        32 => U2,
        35 => F8E4M3,
        36 => F8E3M4,
        37 => F4E2M1Fn,
        38 => F6E2M3Fn,
        39 => F6E3M2Fn,
        40 => F8E8M0Fnu,
        _ => return None,
    })
}
