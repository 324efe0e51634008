//! Files of arrays: `.npy`, `.npz` and safetensors.

mod numpy;
mod safetensors;

use std::borrow::Cow;
use std::fmt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, bail};
use ferrox::ElementType;
use ferrox_ir::Literal;
use itertools::Itertools;

/// An array in a file. Its elements are decoded only on demand, so an archive inflates no more than a program takes.
#[derive(Clone)]
pub struct Array<'f> {
    pub element: Element,
    pub dims: Vec<usize>,
    decode: Rc<dyn Fn() -> Result<Cow<'f, [u8]>> + 'f>,
}

/// A name, and its array or why that cannot be read. An archive may keep strings or objects beside its numbers.
pub type Entry<'f> = (String, Result<Array<'f>, String>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Known(ElementType),
    /// So many bytes. NumPy writes this for the types that it lacks, such as bf16.
    Opaque(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Element {
    pub fn stands_for(self, wanted: ElementType) -> bool {
        self == Self::Known(wanted) || self == numpy::element_for(wanted)
    }
}

impl<'f> Array<'f> {
    /// The elements, little-endian and row-major.
    pub fn bytes(&self) -> Result<Cow<'f, [u8]>> {
        (self.decode)()
    }
}

impl fmt::Display for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.element {
            Element::Known(element) => write!(f, "{element}[{}]", self.dims.iter().format(",")),
            Element::Opaque(bytes) => write!(f, "void{}[{}]", bytes * 8, self.dims.iter().format(",")),
        }
    }
}

impl Format {
    pub fn of_output(path: &Path) -> Result<Self> {
        Ok(match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npy") => Self::Npy,
            Some("npz") => Self::Npz,
            Some("safetensors") => Self::Safetensors,
            _ => bail!("the output {} must end in .npy, .npz or .safetensors", path.display()),
        })
    }

    /// Fails if the format has no way to hold `element`.
    pub fn check(self, element: ElementType) -> Result<()> {
        if self == Self::Safetensors { safetensors::dtype(element).map(drop) } else { Ok(()) }
    }

    /// A `.npy` file takes exactly one array. The others call theirs `arr_0`, `arr_1` and so on, as NumPy does.
    pub fn encode(self, arrays: &[Literal]) -> Result<Vec<u8>> {
        let named = arrays.iter().enumerate().map(|(index, array)| (format!("arr_{index}"), array));
        match self {
            Self::Npy => Ok([&numpy::header(arrays[0].ty()), arrays[0].bytes()].concat()),
            Self::Npz => numpy::write_archive(named),
            Self::Safetensors => safetensors::write(named),
        }
    }
}

/// The arrays in a file of any of the formats, with their names. That of a `.npy` file is `arr_0`.
///
/// Arrays that are all [numbered](number) come in that order. Otherwise those of an archive come as they were
/// written, and those of a safetensors file, which keeps no order, by name.
pub fn list(file: &[u8]) -> Result<Vec<Entry<'_>>> {
    let mut arrays: Vec<Entry<'_>> = match file {
        [] => bail!("it is empty"),
        _ if file.starts_with(numpy::MAGIC) => vec![("arr_0".into(), Ok(numpy::read(file)?))],
        _ if file.get(8) == Some(&b'{') => {
            safetensors::read(file)?.into_iter().map(|(name, array)| (name, Ok(array))).collect()
        }
        [b'P', b'K', ..] => numpy::read_archive(file)?,
        _ => bail!("it is not a .npy, .npz or safetensors file"),
    };
    if arrays.iter().all(|(name, _)| number(name).is_some()) {
        arrays.sort_by_key(|(name, _)| number(name));
    }
    Ok(arrays)
}

/// The position that a name such as `arr_3` states.
pub fn number(name: &str) -> Option<usize> {
    name.strip_prefix("arr_")?.parse().ok()
}
