//! Describes a call to a function that another library has registered, such as a target of `jax.ffi`.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use crate::{Alias, ElementType, Signature, TensorType};

/// A function that Ferrox knows only by its name and by what its caller declares. It is looked up when the program is
/// loaded.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Foreign {
    pub name: String,
    /// The types that the function is told of. The op's own operands and results are those that are
    /// [stored](Self::stored).
    pub declared: Signature,
    /// By position among the op's own operands and results.
    pub aliases: Vec<Alias>,
    pub convention: Convention,
    /// A call with effects has a number of its own. Equal calls share the state that their function keeps, so the
    /// copies in an unrolled loop do, and two calls of the source do not.
    pub effect: Option<usize>,
    /// How many leading axes all arrays share. The function may be given any part of those.
    pub batch_axes: usize,
    /// Only the function knows, so this is set when the program is loaded.
    pub can_be_captured: bool,
}

/// How the function is called, with what it is given besides arrays.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Convention {
    /// XLA's foreign function interface, which describes each array and attribute to the function.
    Typed(Arc<ForeignAttributes>),
    /// The older conventions, which pass bare addresses. `version` is StableHLO's `api_version`, from 1 to 3.
    Untyped { version: u8, opaque: Arc<[u8]>, returns_tuple: bool },
}

pub type ForeignAttributes = BTreeMap<String, ForeignAttribute>;

/// Numbers are held as they lie in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ForeignAttribute {
    Scalar(ElementType, Vec<u8>),
    Array(ElementType, Vec<u8>),
    String(Vec<u8>),
    Dictionary(ForeignAttributes),
}

impl Foreign {
    /// A typed call with no attributes, aliases or effects.
    pub fn new(name: &str, declared: Signature) -> Self {
        let (name, aliases, convention) = (name.into(), Vec::new(), Convention::Typed(Arc::default()));
        Self { name, declared, aliases, convention, effect: None, batch_axes: 0, can_be_captured: false }
    }

    /// The memory behind an array of a declared type: the batch axes, and one more for all else. A complex number is
    /// two reals, and numbers narrower than a byte are packed, the first in the lowest bits. Tokens and empty arrays
    /// have no memory.
    pub fn stored(&self, ty: &TensorType) -> Option<TensorType> {
        let (batch, rest) = ty.dims.split_at_checked(self.batch_axes).filter(|_| ty.bytes() > 0)?;
        let count: usize = rest.iter().product();
        let (element, length) = match Self::packed_per_byte(ty.element) {
            Some(per_byte) => (ElementType::U8, count.div_ceil(per_byte)),
            None => (ty.element.real(), count << usize::from(ty.element.is_complex())),
        };
        Some(TensorType::new(element, &[batch, &[length]].concat()))
    }

    /// How many such elements share a byte, if several do.
    pub fn packed_per_byte(element: ElementType) -> Option<usize> {
        matches!(element.bits(), 2 | 4).then(|| 8 / element.bits() as usize)
    }

    /// The call on a part of the batch, whose sizes are the first of `dims`.
    pub fn with_batch(&self, dims: &[usize]) -> Self {
        let (mut call, batch) = (self.clone(), &dims[..self.batch_axes]);
        let arrays = chain(&mut call.declared.operands, &mut call.declared.results);
        arrays.for_each(|ty| ty.dims[..batch.len()].copy_from_slice(batch));
        call
    }

    pub(crate) fn signature(&self) -> Option<Signature> {
        let Signature { operands, results } = &self.declared;
        if !chain(operands, results).all(|ty| ty.is_within_limits() && ty.rank() >= self.batch_axes) {
            return None;
        }
        let [operands, results] =
            [operands, results].map(|types| types.iter().filter_map(|ty| self.stored(ty)).collect_vec());
        let joins_one_type =
            |alias: &Alias| operands.get(alias.operand).is_some_and(|ty| results.get(alias.result) == Some(ty));
        let is_sound = self.aliases.iter().all(joins_one_type)
            && self.aliases.iter().map(|alias| alias.operand).all_unique()
            && self.aliases.iter().map(|alias| alias.result).all_unique();
        is_sound.then_some(Signature { operands, results })
    }
}
