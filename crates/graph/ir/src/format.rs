//! Says how a program's arguments and results are stored: in which memory, and with their axes in which order.

use serde::{Deserialize, Serialize};

use crate::{Builder, Dims, Module, TensorType, inverse_permutation};

/// A memory that a device's arrays can lie in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Space {
    #[default]
    Device,
    /// The host's page-locked memory. No kernel reads or writes it.
    Host,
}

impl Space {
    /// What JAX calls this kind of memory.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Host => "pinned_host",
        }
    }
}

/// How one array is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Format {
    pub space: Space,
    pub layout: Layout,
}

/// The order of an array's axes in memory. The default is row-major.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout(Option<Dims>);

impl Layout {
    /// `None` unless `axes` names each of `rank` axes once, the innermost first.
    pub fn from_minor_to_major(axes: &[i64], rank: usize) -> Option<Self> {
        let is_permutation = axes.len() == rank && (0..rank as i64).all(|axis| axes.contains(&axis));
        let order: Dims = axes.iter().rev().map(|&axis| axis as usize).collect();
        is_permutation.then(|| Self(Some(order).filter(|order| !order.is_sorted())))
    }

    /// The axes, the outermost first, unless the layout is row-major.
    pub fn permutation(&self) -> Option<&[usize]> {
        self.0.as_deref()
    }

    /// The row-major array that has the same bytes as a `ty` in this layout.
    pub fn stored(&self, ty: &TensorType) -> TensorType {
        self.permutation().map_or_else(|| ty.clone(), |order| TensorType::new(ty.element, &ty.sizes_of(order)))
    }

    /// Undoes [`Self::stored`].
    pub fn shown(&self, stored: &TensorType) -> TensorType {
        Self(self.permutation().map(inverse_permutation)).stored(stored)
    }
}

/// The formats of a program's parameters and results. Those that are not listed have the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Formats {
    pub parameters: Vec<Format>,
    pub results: Vec<Format>,
}

impl Formats {
    pub fn parameter(&self, position: usize) -> Format {
        self.parameters.get(position).cloned().unwrap_or_default()
    }

    pub fn result(&self, position: usize) -> Format {
        self.results.get(position).cloned().unwrap_or_default()
    }
}

impl Module {
    /// The program on arrays [as they are stored](Layout::stored). It transposes them itself, so that the passes can
    /// fold each transpose into the kernel next to it.
    pub fn on_stored_arrays(self) -> Self {
        let Self { main, formats, .. } = &self;
        if formats.parameters.iter().chain(&formats.results).all(|format| format.layout == Layout::default()) {
            return self;
        }
        let mut b = Builder::new();
        let argument = |(position, &parameter)| {
            let layout = formats.parameter(position).layout;
            (b.parameter(layout.stored(main.ty(parameter))), layout)
        };
        let stored: Vec<_> = main.parameters().iter().enumerate().map(argument).collect();
        let show = |(array, layout): (_, Layout)| {
            layout.permutation().map_or(array, |order| b.transpose(array, &inverse_permutation(order)))
        };
        let arguments: Vec<_> = stored.into_iter().map(show).collect();
        let mut results = b.inline(main, &arguments);
        for (result, format) in results.iter_mut().zip(&formats.results) {
            *result = format.layout.permutation().map_or(*result, |order| b.transpose(*result, order));
        }
        Self { main: b.finish(&results), ..self }
    }
}
