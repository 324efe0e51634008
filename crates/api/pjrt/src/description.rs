//! The names and attributes by which JAX and its libraries know a device.

use ferrox::unstable::{self, Architecture};

use crate::named_value::NamedValue;

pub struct Description {
    pub kind: String,
    pub short_name: String,
    pub long_name: String,
    /// A GPU has those of XLA's that libraries read, and `card`, which is the number that CUDA knows it by.
    pub attributes: Vec<NamedValue>,
    /// The text that an attribute points to.
    _compute_capability: String,
}

impl Description {
    /// `model` is the device itself if it is local, and otherwise one of the same kind, if this process has one.
    pub fn new(id: i32, platform: &str, kind: &str, model: Option<&ferrox::Device>, is_local: bool) -> Self {
        let (mut attributes, mut compute_capability) = (Vec::new(), String::new());
        if let Some(target) = model.map(unstable::target)
            && let Architecture::Gpu(capability) = target.architecture
        {
            compute_capability = format!("{}.{}", capability.major, capability.minor);
            attributes.extend([
                // SAFETY: the description owns the text, which stays where it is when the description moves.
                unsafe { NamedValue::of_text("compute_capability", &compute_capability) },
                NamedValue::of_integer("core_count", target.processors as i64),
                NamedValue::of_integer("shared_memory_per_block_optin", capability.shared_bytes_per_block(1) as i64),
            ]);
        }
        let card = model.filter(|_| is_local).and_then(unstable::card);
        attributes.extend(card.map(|card| NamedValue::of_integer("card", card as i64)));
        Self {
            kind: kind.into(),
            short_name: format!("{platform}:{id}"),
            long_name: format!("FerroxDevice(id={id}, kind={kind:?})"),
            attributes,
            _compute_capability: compute_capability,
        }
    }
}
