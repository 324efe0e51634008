//! Imports what a program says about how its arrays are stored: their memory kinds and their layouts.

use ferrox_ir::{ElementType, Format, Layout, Op, Space, Value, inverse_permutation};
use itertools::Itertools;

use super::Importer;
use crate::error::{Result, invalid, unsupported};
use crate::tree::{Attribute, Operation};

/// Every kind of host memory has this in its name, and all are taken to be pinned.
pub const HOST_MEMORY: &str = "pinned_host";

impl Importer<'_> {
    /// The custom call `annotate_device_placement`, which is `jax.device_put` inside a program.
    pub(super) fn placement(&mut self, op: &Operation<'_>, array: Value) -> Value {
        let kind = op.attribute("mhlo.frontend_attributes").and_then(|all| all.get("_xla_buffer_placement"));
        self.placed(array, space(kind), false)
    }

    /// `array`, marked as going to `space` or as being there already.
    pub(super) fn placed(&mut self, array: Value, space: Space, is_there: bool) -> Value {
        let b = self.scopes.builder();
        let has_elements = b.element(array) != ElementType::Token && b.ty(array).count() > 0;
        if self.names_host_memory && has_elements { b.op(Op::Place { space, is_there }, &[array]) } else { array }
    }

    /// The custom call `LayoutConstraint`. Behind a barrier, the transpose is stored as it is.
    pub(super) fn layout_constraint(&mut self, op: &Operation<'_>, array: Value) -> Result<Value> {
        let (axes, is_outermost) = (op.integers("result_layouts")?, self.scopes.is_outermost());
        let b = self.scopes.builder();
        let layout = layout_of(&axes, b.ty(array).rank())?;
        let Some(order) = layout.permutation() else { return Ok(array) };
        let stored = b.transpose(array, order);
        let stored = b.op(Op::Barrier, &[stored]);
        let result = b.transpose(stored, &inverse_permutation(order));
        if is_outermost {
            self.constrained_layouts.extend([(array, layout.clone()), (result, layout)]);
        }
        Ok(result)
    }

    /// The format of an argument or a result. A layout that is left to the compiler is row-major, unless the program
    /// has been seen to constrain that very array.
    pub(super) fn format(&mut self, annotations: Option<&Attribute<'_>>, array: Value) -> Result<Format> {
        let layout = match annotations.and_then(|all| all.get("mhlo.layout_mode")?.as_str()) {
            None | Some("default") => Layout::default(),
            Some("auto") => self.constrained_layouts.get(&array).cloned().unwrap_or_default(),
            Some(text) => parse_layout(text, self.scopes.builder().ty(array).rank())?,
        };
        Ok(Format { space: space_of(annotations), layout })
    }
}

/// The memory that the annotations of an argument or a result ask for.
pub fn space_of(annotations: Option<&Attribute<'_>>) -> Space {
    space(annotations.and_then(|all| all.get("mhlo.memory_kind")))
}

fn space(kind: Option<&Attribute<'_>>) -> Space {
    let is_host = kind.and_then(Attribute::as_str).is_some_and(|kind| kind.ends_with(HOST_MEMORY));
    if is_host { Space::Host } else { Space::Device }
}

/// XLA's text, such as `{0,1}`. Tiles and the size of an element may follow a colon.
fn parse_layout(text: &str, rank: usize) -> Result<Layout> {
    let malformed = || invalid!("{text:?} is not a layout");
    let inside = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).ok_or_else(malformed)?;
    let (axes, details) = inside.split_once(':').unwrap_or((inside, ""));
    if details.contains("T(") {
        return Err(unsupported!("the layout {text} has tiles, and only the order of the axes can be chosen"));
    }
    let axes: Vec<i64> = axes.split_terminator(',').map(str::parse).try_collect().map_err(|_| malformed())?;
    layout_of(&axes, rank)
}

fn layout_of(minor_to_major: &[i64], rank: usize) -> Result<Layout> {
    Layout::from_minor_to_major(minor_to_major, rank)
        .ok_or_else(|| invalid!("the layout {minor_to_major:?} is not an order of {rank} axes"))
}
