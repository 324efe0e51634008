//! Implements PJRT's layouts extension, which says in what order the axes of an array lie in memory.
//!
//! Without this extension and that for shardings, JAX would convert each compiled program to HLO, three times over.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ferrox::Shape;
use ferrox::unstable::{self, Format, MAX_RANK};
use parking_lot::Mutex;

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
    /// Row-major, if the caller gives none.
    pub fn read(layout: Option<&Self>, shape: &Shape) -> Result<unstable::Layout> {
        layout.map_or(Ok(Default::default()), |layout| layout.of_rank(shape.dims().len()))
    }

    fn of_rank(&self, rank: usize) -> Result<unstable::Layout> {
        const TILED: i32 = 0;
        if self.kind != TILED || self.tile_count > 0 {
            return Err(Error::unimplemented("layouts with tiles or strides"));
        }
        // SAFETY: the list is the caller's, and lives as long as its layout.
        let listed = unsafe { self.minor_to_major.items() }?;
        unstable::Layout::from_minor_to_major(listed, rank)
            .ok_or_else(|| Error::invalid(format!("{listed:?} is not an order of {rank} axes")))
    }
}

/// A layout that the plugin describes: its text, such as `{1,0}`. Each is made once, and never freed.
pub struct LayoutText(String);

impl LayoutText {
    pub fn of(layout: &unstable::Layout, rank: usize) -> Result<Address<Self>> {
        static ROW_MAJOR: LazyLock<Vec<LayoutText>> =
            LazyLock::new(|| (0..=MAX_RANK).map(|rank| LayoutText::new(0..rank)).collect());
        static OTHERS: Mutex<BTreeMap<Vec<usize>, &LayoutText>> = Mutex::new(BTreeMap::new());
        let text = match layout.permutation() {
            Some(axes) => {
                let make = || &*Box::leak(Box::new(Self::new(axes.iter().copied())));
                Some(*OTHERS.lock().entry(axes.into()).or_insert_with(make))
            }
            None => ROW_MAJOR.get(rank),
        };
        text.map(Address::of).ok_or_else(|| Error::invalid(format!("an array cannot have {rank} axes")))
    }

    /// Those of a program's parameters or results.
    pub fn of_each(formats: &[Format], shapes: &[Shape]) -> Result<Vec<Address<Self>>> {
        formats.iter().zip(shapes).map(|(format, shape)| Self::of(&format.layout, shape.dims().len())).collect()
    }

    fn new(major_to_minor: impl DoubleEndedIterator<Item = usize>) -> Self {
        Self(format!("{{{}}}", major_to_minor.rev().map(|axis| axis.to_string()).collect::<Vec<_>>().join(",")))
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

fn serialize(layout: &LayoutText, text: Out<Text>, deleter: Out<Deleter>) -> Result<()> {
    text.lend(layout.0.as_bytes());
    deleter.set(Deleter::NOTHING);
    Ok(())
}

fn default_layout(_owner: Unused, _element: i32, dims: &[i64], layout: Out<Address<LayoutText>>) -> Result<()> {
    layout.set(LayoutText::of(&Default::default(), dims.len())?);
    Ok(())
}

fn buffer_layout(buffer: &Buffer, layout: Out<Address<LayoutText>>) -> Result<()> {
    layout.set(LayoutText::of(&buffer.layout, buffer.shape.dims().len())?);
    Ok(())
}

fn output_layouts(executable: &Executable, count: Out<usize>, first: Out<Address<Address<LayoutText>>>) -> Result<()> {
    count.set(executable.output_layouts.len());
    first.set(Address(executable.output_layouts.as_ptr()));
    Ok(())
}

fn parameter_layouts(
    executable: &Executable,
    count: Out<usize>,
    first: Out<Address<Address<LayoutText>>>,
) -> Result<()> {
    count.set(executable.parameter_layouts.len());
    first.set(Address(executable.parameter_layouts.as_ptr()));
    Ok(())
}
