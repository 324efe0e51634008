//! Writes a call's arrays and attributes in the form in which a typed handler reads them, and calls the handler.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use ferrox_ir::{ForeignAttribute, ForeignAttributes, Signature, TensorType};
use smallvec::SmallVec;

use crate::abi::{self, AttributeKind, Buffer, Buffers, Dictionary, Frame, Handler, Header, Stage, element_number};
use crate::api::API;
use crate::site::Context;
use crate::{Error, Result, gate};

/// All of a call's frame that stays the same from one call to the next.
pub struct Template {
    /// The operands' types, and then the results', each with the number of its element.
    arrays: Vec<(TensorType, u32)>,
    operands: usize,
    kinds: Vec<u32>,
    attributes: Dictionary,
    _storage: Storage,
}

// SAFETY: its pointers lead only to what it owns, and nothing writes there.
unsafe impl Send for Template {}
// SAFETY: as above.
unsafe impl Sync for Template {}

impl Template {
    pub fn new(Signature { operands, results }: &Signature, attributes: &ForeignAttributes) -> Result<Self> {
        let numbered = |ty: &TensorType| Ok((ty.clone(), element_number(ty.element)?));
        let arrays: Vec<_> = operands.iter().chain(results).map(numbered).collect::<Result<_>>()?;
        let (kinds, mut storage) = (vec![abi::BUFFER; arrays.len()], Storage::default());
        let attributes = storage.dictionary(attributes)?;
        Ok(Self { arrays, operands: operands.len(), kinds, attributes, _storage: storage })
    }

    /// Returns when the handler has finished, which may be after it has returned.
    ///
    /// # Safety
    /// `addresses` must be those of the arrays, or null at a stage that has none.
    pub unsafe fn call(&self, handler: Handler, stage: Stage, addresses: &[u64], context: &Context) -> Result<()> {
        let buffer = |((ty, element), &address): (&(TensorType, u32), &u64)| {
            let (header, element) = (Header::of::<Buffer>(), *element);
            Buffer { header, element, address, rank: ty.rank(), dims: ty.dims.as_ptr() }
        };
        let buffers: SmallVec<[_; 8]> = self.arrays.iter().zip(addresses).map(buffer).collect();
        let pointers: SmallVec<[_; 8]> = buffers.iter().map(ptr::from_ref).collect();
        let (operands, results) = pointers.split_at(self.operands);
        let [operands, results] = [operands, results].map(|pointers| list(&self.kinds, pointers));
        let context = ptr::from_ref(context).cast();
        // SAFETY: all that the frame points to outlives the call.
        unsafe { call(handler, Frame { context, operands, results, attributes: self.attributes, ..bare_frame(stage) }) }
    }
}

/// The traits that a handler gives itself. Fails if it cannot be called by this version of the interface.
///
/// # Safety
/// It must be a typed handler.
pub unsafe fn traits(handler: Handler) -> Result<u32> {
    let mut metadata =
        abi::Metadata { size: size_of::<abi::Metadata>(), version: abi::VERSION, traits: 0, state_type: 0 };
    let size = size_of::<abi::MetadataExtension>();
    let mut extension =
        abi::MetadataExtension { size, kind: abi::METADATA, next: ptr::null_mut(), metadata: &raw mut metadata };
    let mut frame = bare_frame(Stage::Execute);
    frame.header.extensions = (&raw mut extension).cast();
    // SAFETY: the extension and the metadata outlive the call.
    unsafe { call(handler, frame) }?;
    match metadata.version {
        abi::Version { major: 0, minor: 1.., .. } => Ok(metadata.traits),
        abi::Version { major, minor, .. } => Err(Error::unimplemented(format!(
            "its handler was built for version {major}.{minor} of the interface, but Ferrox has 0.{}: build it with \
             the headers in jax.ffi.include_dir()",
            abi::VERSION.minor
        ))),
    }
}

fn bare_frame(stage: Stage) -> Frame {
    let (header, [operands, results]) = (Header::new(abi::FRAME_BYTES), [(); 2].map(|()| list(&[], &[])));
    let (context, attributes, future) = (ptr::null(), Dictionary::EMPTY, ptr::null());
    Frame { header, api: &API, context, stage, operands, results, attributes, future }
}

fn list(kinds: &[u32], buffers: &[*const Buffer]) -> Buffers {
    Buffers { header: Header::of::<Buffers>(), count: buffers.len(), kinds: kinds.as_ptr(), buffers: buffers.as_ptr() }
}

/// # Safety
/// All that the frame points to must outlive the call.
unsafe fn call(handler: Handler, mut frame: Frame) -> Result<()> {
    gate::enter(|| {
        // SAFETY: the caller's promise. An error and a future are those that `api` has made, and now pass to us.
        let (error, future) = unsafe {
            let error = handler((&raw mut frame).cast()).cast::<Error>();
            let future = (!frame.future.is_null()).then(|| Arc::from_raw(frame.future));
            ((!error.is_null()).then(|| Box::from_raw(error)), future)
        };
        error.map_or_else(|| future.map_or(Ok(()), |future| future.wait()), |error| Err(*error))
    })
}

/// Owns what the attributes point to.
#[derive(Default)]
struct Storage(Vec<Box<dyn Any>>);

impl Storage {
    fn dictionary(&mut self, attributes: &ForeignAttributes) -> Result<Dictionary> {
        let (mut kinds, mut names, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (name, attribute) in attributes {
            let (kind, value) = self.attribute(attribute)?;
            kinds.push(kind);
            names.push(self.string(name.as_bytes()));
            values.push(value);
        }
        let mut dictionary = Dictionary::EMPTY;
        (dictionary.count, dictionary.kinds) = (attributes.len(), self.keep(kinds));
        (dictionary.names, dictionary.values) = (self.keep(names), self.keep(values));
        Ok(dictionary)
    }

    fn attribute(&mut self, attribute: &ForeignAttribute) -> Result<(AttributeKind, *const c_void)> {
        Ok(match attribute {
            ForeignAttribute::Scalar(element, bytes) => {
                let scalar = abi::Scalar { element: element_number(*element)?, value: self.bytes(bytes) };
                (AttributeKind::Scalar, self.keep(vec![scalar]).cast())
            }
            ForeignAttribute::Array(element, bytes) => {
                let count = bytes.len() / element.bytes().max(1);
                let array = abi::Array { element: element_number(*element)?, count, start: self.bytes(bytes) };
                (AttributeKind::Array, self.keep(vec![array]).cast())
            }
            ForeignAttribute::String(bytes) => (AttributeKind::String, self.string(bytes).cast()),
            ForeignAttribute::Dictionary(entries) => {
                let dictionary = self.dictionary(entries)?;
                (AttributeKind::Dictionary, self.keep(vec![dictionary]).cast())
            }
        })
    }

    fn string(&mut self, bytes: &[u8]) -> *const abi::Bytes {
        let start = self.bytes(bytes);
        self.keep(vec![abi::Bytes { start, count: bytes.len() }])
    }

    /// A copy that is aligned for any number, and ends in a zero, which handlers count on in XLA's strings.
    fn bytes(&mut self, bytes: &[u8]) -> *const u8 {
        let mut words = vec![0u128; bytes.len() / size_of::<u128>() + 1];
        // SAFETY: the words have room for the bytes.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), words.as_mut_ptr().cast(), bytes.len()) };
        self.keep(words).cast()
    }

    fn keep<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let start = items.as_ptr();
        self.0.push(Box::new(items));
        start
    }
}
