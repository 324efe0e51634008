//! NumPy's `.npy` files, and `.npz` archives of them.

use std::io::{self, Cursor, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferrox_ir::{ElementKind, ElementType, Literal, TensorType};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Array, Element};

pub const MAGIC: &[u8] = b"\x93NUMPY";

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

pub fn read(mut file: &[u8]) -> Result<Array> {
    let header = NpyHeader::from_reader(&mut file).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => anyhow!("it is truncated in its header"),
        _ => anyhow!("its header is not valid: {error}"),
    })?;
    let not_numbers = || anyhow!("its dtype, {}, is not one that a program can take", header.dtype().descr());
    let DType::Plain(dtype) = header.dtype() else { return Err(not_numbers()) };
    let size = dtype.num_bytes().filter(|&size| size > 0).ok_or_else(not_numbers)?;
    let mut elements = ElementType::ALL.iter().filter(|element| element.bytes() == size).map(|&e| element_for(e));
    let element = elements.find(|&element| type_char(element) == dtype.type_char()).ok_or_else(not_numbers)?;

    let dims: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    let length = dims.iter().try_fold(size, |length, &size| length.checked_mul(size)).context("it is too large")?;
    ensure!(file.len() >= length, "it is truncated: it has {} bytes of data, and needs {length}", file.len());
    ensure!(file.len() == length, "{} bytes follow its array", file.len() - length);
    let mut bytes = if header.order() == Order::Fortran { to_row_major(file, &dims, size) } else { file.to_vec() };
    if dtype.endianness() == Endianness::Big {
        let part = if dtype.type_char() == TypeChar::Complex { size / 2 } else { size };
        bytes.chunks_exact_mut(part).for_each(<[u8]>::reverse);
    }
    Ok(Array { element, dims, bytes })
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

pub fn read_archive(file: &[u8]) -> Result<Vec<(String, Array)>> {
    let mut archive = ZipArchive::new(Cursor::new(file)).context("it is truncated or corrupt")?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let mut member = archive.by_index(index)?;
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let Some(stem) = name.strip_suffix(".npy") else { bail!("it holds {name:?}, which is not a .npy file") };
        let mut contents = Vec::new();
        let array = member.read_to_end(&mut contents).map_err(Into::into).and_then(|_| read(&contents));
        arrays.push((stem.into(), array.with_context(|| format!("its array {stem:?}"))?));
    }
    Ok(arrays)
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
