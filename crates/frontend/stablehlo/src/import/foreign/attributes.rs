//! Reads a foreign call's convention, and the attributes or the opaque bytes that its function is given.

use ferrox_ir::{Convention, ElementType, ForeignAttribute, ForeignAttributes, Literal};

use crate::error::{Result, ensure, invalid, unsupported};
use crate::limits::MAX_ATTRIBUTE_BYTES;
use crate::tree::{Attribute, Named, Operation};

/// StableHLO's `api_version` of a typed call.
const TYPED: i64 = 4;

pub(super) fn convention(op: &Operation<'_>, returns_tuple: bool) -> Result<Convention> {
    // JAX marks a typed call only by its dictionary, and leaves the version at 1.
    let dictionary = ["mhlo.backend_config", "backend_config"].into_iter().find_map(|name| match op.attribute(name) {
        Some(Attribute::Dictionary(entries)) => Some(entries),
        _ => None,
    });
    let opaque = op.attribute("backend_config").and_then(Attribute::as_bytes).unwrap_or_default();
    match (dictionary, op.integer_or("api_version", 1)?) {
        (Some(entries), _) => Ok(Convention::Typed(Reader { room: MAX_ATTRIBUTE_BYTES }.dictionary(entries)?.into())),
        (None, TYPED) => {
            ensure!(opaque.is_empty(), "with api_version {TYPED}, its backend_config must be a dictionary");
            Ok(Convention::Typed(Default::default()))
        }
        (None, version @ 1..TYPED) => {
            Ok(Convention::Untyped { version: version as u8, opaque: opaque.into(), returns_tuple })
        }
        (None, version) => Err(invalid!("its api_version is {version}, but must be from 1 to {TYPED}")),
    }
}

struct Reader {
    /// How many more bytes the attributes may take.
    room: usize,
}

impl Reader {
    fn dictionary(&mut self, entries: &[Named<'_>]) -> Result<ForeignAttributes> {
        let entry = |(name, attribute): &Named<'_>| {
            self.take(size_of::<(String, ForeignAttribute)>() + name.len())?;
            let attribute = self.attribute(attribute).map_err(|error| error.within(format!("attribute {name}")))?;
            Ok((name.to_string(), attribute))
        };
        entries.iter().map(entry).collect()
    }

    fn attribute(&mut self, attribute: &Attribute<'_>) -> Result<ForeignAttribute> {
        let refusal = || unsupported!("it must be a number, an array of numbers, a string or a dictionary of those");
        Ok(match attribute {
            Attribute::Dictionary(entries) => ForeignAttribute::Dictionary(self.dictionary(entries)?),
            Attribute::Dense(dense) => {
                self.take(dense.ty.bytes())?;
                let copies = if dense.literal.ty().rank() == 0 { dense.ty.count() } else { 1 };
                ForeignAttribute::Array(dense.ty.element, dense.literal.bytes().repeat(copies))
            }
            Attribute::Array(items) => {
                self.take(items.len() * size_of::<u64>())?;
                let scalars: Vec<_> = items.iter().map(scalar).collect::<Option<_>>().ok_or_else(refusal)?;
                let element = scalars.first().map_or(ElementType::I64, |first| first.ty().element);
                ensure!(scalars.iter().all(|scalar| scalar.ty().element == element), "its numbers differ in type");
                ForeignAttribute::Array(element, scalars.iter().flat_map(Literal::bytes).copied().collect())
            }
            string if let Some(bytes) = string.as_bytes() => {
                self.take(bytes.len())?;
                ForeignAttribute::String(bytes.into())
            }
            number => {
                let scalar = scalar(number).ok_or_else(refusal)?;
                ForeignAttribute::Scalar(scalar.ty().element, scalar.bytes().into())
            }
        })
    }

    fn take(&mut self, bytes: usize) -> Result<()> {
        let excess = || unsupported!("the attributes take more than the limit of {MAX_ATTRIBUTE_BYTES} bytes");
        self.room = self.room.checked_sub(bytes).ok_or_else(excess)?;
        Ok(())
    }
}

fn scalar(attribute: &Attribute<'_>) -> Option<Literal> {
    match attribute {
        &Attribute::Integer(value) => Some(Literal::integer(ElementType::I64, value.into())),
        Attribute::Scalar(scalar) => Some(scalar.clone()),
        _ => None,
    }
}
