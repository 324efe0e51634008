//! NumPy's `.npy` files, and `.npz` archives of them.

use std::borrow::Cow;
use std::io::{Cursor, Read, Write};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferrox_ir::{ElementKind, ElementType, Literal, TensorType};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Array, Element, Entry};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;

/// How NumPy stores `element`.
pub fn element_for(element: ElementType) -> Element {
    let is_native = match element.kind() {
        ElementKind::Signed | ElementKind::Unsigned => element.bits() >= 8,
        ElementKind::Float => matches!(element, ElementType::F16 | ElementType::F32 | ElementType::F64),
        _ => true,
    };
    if is_native { Element::Known(element) } else { Element::Opaque(element.bytes()) }
}

fn type_char(element: Element) -> TypeChar {
    let Element::Known(element) = element else { return TypeChar::RawData };
    match element.kind() {
        ElementKind::Bool => TypeChar::Bool,
        ElementKind::Signed => TypeChar::Int,
        ElementKind::Unsigned => TypeChar::Uint,
        ElementKind::Float => TypeChar::Float,
        ElementKind::Complex => TypeChar::Complex,
        ElementKind::Token => TypeChar::RawData,
    }
}

/// What a `.npy` file says of its array.
#[derive(Clone)]
struct Header {
    element: Element,
    dims: Vec<usize>,
    element_bytes: usize,
    /// The size of the numbers whose bytes must be reversed, if any.
    big_endian_bytes: Option<usize>,
    is_column_major: bool,
    array_bytes: usize,
}

impl Header {
    /// Leaves `file`, which has `file_bytes` in all, at the first element.
    fn read(file: &mut impl Read, file_bytes: u64) -> Result<Self> {
        let text = header_bytes(file)?;
        let header = NpyHeader::from_reader(&text[..]).map_err(|error| anyhow!("its header is not valid: {error}"))?;
        let not_numbers = || anyhow!("its dtype, {}, is not one that a program can take", header.dtype().descr());
        let DType::Plain(dtype) = header.dtype() else { return Err(not_numbers()) };
        let size = dtype.num_bytes().filter(|&size| size > 0).ok_or_else(not_numbers)?;
        let mut elements = ElementType::ALL.iter().filter(|element| element.bytes() == size).map(|&e| element_for(e));
        let element = elements.find(|&element| type_char(element) == dtype.type_char()).ok_or_else(not_numbers)?;

        let dims: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
        let needed = dims.iter().try_fold(size, |bytes, &size| bytes.checked_mul(size)).context("it is too large")?;
        check_length(file_bytes.saturating_sub(text.len() as u64) as usize, needed)?;
        let part = if dtype.type_char() == TypeChar::Complex { size / 2 } else { size };
        Ok(Self {
            element,
            dims,
            element_bytes: size,
            big_endian_bytes: (dtype.endianness() == Endianness::Big).then_some(part),
            is_column_major: header.order() == Order::Fortran,
            array_bytes: needed,
        })
    }

    /// `stored` gives the elements as they lie in the file.
    fn array<'f>(self, stored: impl Fn(&Self) -> Result<Cow<'f, [u8]>> + 'f) -> Array<'f> {
        let (element, dims) = (self.element, self.dims.clone());
        let decode = move || {
            let mut bytes = stored(&self)?;
            if self.is_column_major {
                bytes = to_row_major(&bytes, &self.dims, self.element_bytes).into();
            }
            if let Some(size) = self.big_endian_bytes {
                bytes.to_mut().chunks_exact_mut(size).for_each(<[u8]>::reverse);
            }
            Ok(bytes)
        };
        Array { element, dims, decode: Rc::new(decode) }
    }
}

/// All that precedes the elements. `npyz` would allocate whatever length it claims, and takes exponential time over
/// nested brackets.
fn header_bytes(file: &mut impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut take = |count: usize| {
        let start = bytes.len();
        file.by_ref().take(count as u64).read_to_end(&mut bytes)?;
        ensure!(bytes.len() == start + count, "it is truncated in its header");
        Ok(bytes[start..].to_vec())
    };
    let start = take(MAGIC.len() + 2)?;
    ensure!(start.starts_with(MAGIC), "it is not a .npy file");
    let length = take(if start[MAGIC.len()] == 1 { 2 } else { 4 })?;
    let length = length.iter().rfold(0, |length, &byte| length << 8 | usize::from(byte));
    ensure!(length <= MAX_HEADER_BYTES, "its header has {length} bytes, and the limit is {MAX_HEADER_BYTES}");
    // An array of numbers needs two: the dictionary's and the shape's.
    let brackets = take(length)?.iter().filter(|byte| b"{[(".contains(byte)).count();
    ensure!(brackets <= 2, "it holds records or times, which a program cannot take");
    Ok(bytes)
}

fn check_length(actual: usize, needed: usize) -> Result<()> {
    ensure!(actual >= needed, "it is truncated: it has {actual} bytes of data, and needs {needed}");
    ensure!(actual == needed, "{} bytes follow its array", actual - needed);
    Ok(())
}

pub fn read(file: &[u8]) -> Result<Array<'_>> {
    let mut rest = file;
    Ok(Header::read(&mut rest, file.len() as u64)?.array(move |_| Ok(rest.into())))
}

fn to_row_major(column_major: &[u8], dims: &[usize], size: usize) -> Vec<u8> {
    let mut bytes = vec![0; column_major.len()];
    for (mut rest, element) in column_major.chunks_exact(size).enumerate() {
        let mut position = 0;
        for &length in dims {
            (position, rest) = (position * length + rest % length, rest / length);
        }
        bytes[position * size..][..size].copy_from_slice(element);
    }
    bytes
}

/// What comes before the elements in a `.npy` file.
pub fn header(ty: &TensorType) -> Vec<u8> {
    /// The magic, the version and the text's length.
    const PREAMBLE_BYTES: usize = 10;
    let (kind, size) = (type_char(element_for(ty.element)).to_str(), ty.element.bytes());
    let shape: String = ty.dims.iter().map(|size| format!("{size}, ")).collect();
    let text = format!("{{'descr': '<{kind}{size}', 'fortran_order': False, 'shape': ({shape}), }}");
    let length = (PREAMBLE_BYTES + text.len() + 1).next_multiple_of(64) - PREAMBLE_BYTES;
    let padded = format!("{text:0$}\n", length - 1);
    [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), padded.as_bytes()].concat()
}

pub fn read_archive(file: &[u8]) -> Result<Vec<Entry<'_>>> {
    let archive = ZipArchive::new(Cursor::new(file)).context("it is truncated or corrupt")?;
    let array = |index| {
        let mut archive = archive.clone();
        let mut member = archive.by_index(index)?;
        let (name, size) = (String::from_utf8_lossy(member.name_raw()).into_owned(), member.size());
        let Some(stem) = name.strip_suffix(".npy") else { bail!("it holds {name:?}, which is not a .npy file") };
        let header = Header::read(&mut member, size).map_err(|error| format!("its array {stem:?}: {error:#}"));
        drop(member);
        let array = header.map(|header| {
            header.array(move |header| inflate(archive.clone().by_index(index)?, header).map(Cow::Owned))
        });
        Ok((stem.into(), array))
    };
    (0..archive.len()).map(array).collect()
}

fn inflate(mut member: impl Read, header: &Header) -> Result<Vec<u8>> {
    header_bytes(&mut member)?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(header.array_bytes).context("the host has no room for it")?;
    // The archive may understate the size, and its checksum is compared only at the end.
    member.take(header.array_bytes as u64 + 1).read_to_end(&mut bytes)?;
    check_length(bytes.len(), header.array_bytes).map(|()| bytes)
}

pub fn write_archive<'a>(arrays: impl Iterator<Item = (String, &'a Literal)>) -> Result<Vec<u8>> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, array) in arrays {
        archive.start_file(format!("{name}.npy"), options)?;
        archive.write_all(&header(array.ty()))?;
        archive.write_all(array.bytes())?;
    }
    Ok(archive.finish()?.into_inner())
}
