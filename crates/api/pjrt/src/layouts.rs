//! Implements PJRT's layouts extension, which always answers that an array is row-major.
//!
//! Without this extension and that for shardings, JAX would convert each compiled program to HLO, three times over.

use std::sync::LazyLock;

use ferrox::Shape;

use crate::abi::{Address, Deleter, Extension, Header, List, Out, Text, Unused, slot};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::executable::Executable;
use crate::shardings::SHARDINGS;

/// A layout that the caller describes.
#[repr(C)]
pub struct Layout {
    headers: [Header; 2],
    minor_to_major: List<i64>,
    tiles: [usize; 2],
    tile_count: usize,
    kind: i32,
}

impl Layout {
    pub fn major_to_minor(&self, rank: usize) -> Result<Vec<usize>> {
        const TILED: i32 = 0;
        if self.kind != TILED || self.tile_count > 0 {
            return Err(Error::unimplemented("layouts with tiles or strides"));
        }
        // SAFETY: the list is the caller's, and lives as long as its layout.
        let listed = unsafe { self.minor_to_major.items() }?;
        if listed.len() != rank || !(0..rank as i64).all(|axis| listed.contains(&axis)) {
            return Err(Error::invalid(format!("{listed:?} is not an order of {rank} axes")));
        }
        Ok(listed.iter().rev().map(|&axis| axis as usize).collect())
    }
}

/// A layout that the plugin describes: its text, such as `{1,0}`.
pub struct RowMajor(String);

impl RowMajor {
    fn of_rank(rank: usize) -> Result<Address<Self>> {
        static ALL: LazyLock<Vec<RowMajor>> = LazyLock::new(|| {
            let axes: Vec<_> = (0..ferrox::unstable::MAX_RANK).rev().map(|axis| axis.to_string()).collect();
            (0..=axes.len()).map(|rank| RowMajor(format!("{{{}}}", axes[axes.len() - rank..].join(",")))).collect()
        });
        ALL.get(rank).map(Address::of).ok_or_else(|| Error::invalid(format!("an array cannot have {rank} axes")))
    }

    pub fn of_each(shapes: &[Shape]) -> Result<Vec<Address<Self>>> {
        shapes.iter().map(|shape| Self::of_rank(shape.dims().len())).collect()
    }
}

pub static LAYOUTS: Extension<7> = Extension::new(
    4,
    Address::of(&SHARDINGS).erased(),
    [
        slot!(|| Ok(())), // Destroy: the layouts are static.
        slot!(serialize),
        slot!(default_layout),
        slot!(buffer_layout),
        slot!(default_layout),
        slot!(output_layouts),
        slot!(parameter_layouts),
    ],
);

fn serialize(layout: &RowMajor, text: Out<Text>, deleter: Out<Deleter>) -> Result<()> {
    text.lend(layout.0.as_bytes());
    deleter.set(Deleter::NOTHING);
    Ok(())
}

fn default_layout(_owner: Unused, _element: i32, dims: &[i64], layout: Out<Address<RowMajor>>) -> Result<()> {
    layout.set(RowMajor::of_rank(dims.len())?);
    Ok(())
}

fn buffer_layout(buffer: &Buffer, layout: Out<Address<RowMajor>>) -> Result<()> {
    layout.set(RowMajor::of_rank(buffer.shape.dims().len())?);
    Ok(())
}

fn output_layouts(executable: &Executable, count: Out<usize>, first: Out<Address<Address<RowMajor>>>) -> Result<()> {
    count.set(executable.output_layouts.len());
    first.set(Address(executable.output_layouts.as_ptr()));
    Ok(())
}

fn parameter_layouts(executable: &Executable, count: Out<usize>, first: Out<Address<Address<RowMajor>>>) -> Result<()> {
    count.set(executable.parameter_layouts.len());
    first.set(Address(executable.parameter_layouts.as_ptr()));
    Ok(())
}
