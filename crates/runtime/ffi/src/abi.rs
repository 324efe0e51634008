//! The structures that a handler is given, laid out as in jaxlib's `xla/ffi/api/c_api.h`.

use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr;

use ferrox_ir::ElementType;

use crate::api::Api;
use crate::future::Future;
use crate::site::Context;
use crate::{Error, Result};

/// Gives null, or an error that it has made through the frame's table of functions.
pub type Handler = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

pub type Deleter = unsafe extern "C" fn(*mut c_void);

/// The start of nearly every structure.
#[repr(C)]
pub struct Header {
    /// The bytes up to the end of the last field that its writer knows.
    pub size: usize,
    pub extensions: *mut c_void,
}

impl Header {
    pub const fn new(size: usize) -> Self {
        Self { size, extensions: ptr::null_mut() }
    }

    pub const fn of<T>() -> Self {
        Self::new(size_of::<T>())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Stage {
    /// Once, when the program is loaded.
    Instantiate,
    /// Before each execution of the program, without the stream.
    Prepare,
    /// Before each execution, once every call has been prepared.
    Initialize,
    Execute,
}

#[repr(C)]
pub struct Version {
    pub header: Header,
    pub major: i32,
    pub minor: i32,
}

/// That of jaxlib 0.12.2. A minor version only adds to the one before.
pub const VERSION: Version = Version { header: Header::of::<Version>(), major: 0, minor: 6 };

#[repr(C)]
pub struct Frame {
    pub header: Header,
    pub api: &'static Api,
    pub context: *const Context<'static>,
    pub stage: Stage,
    pub operands: Buffers,
    pub results: Buffers,
    pub attributes: Dictionary,
    /// A handler that has not finished when it returns sets this.
    pub future: *const Future,
}

/// Handlers demand exactly this size, which leaves the last field out.
pub const FRAME_BYTES: usize = offset_of!(Frame, future);
const _: () = assert!(FRAME_BYTES == 168);

#[repr(C)]
pub struct Buffers {
    pub header: Header,
    pub count: usize,
    /// Each is [`BUFFER`].
    pub kinds: *const u32,
    pub buffers: *const *const Buffer,
}

pub const BUFFER: u32 = 1;

#[repr(C)]
pub struct Buffer {
    pub header: Header,
    pub element: u32,
    pub address: u64,
    pub rank: usize,
    pub dims: *const usize,
}

/// Its names are in rising order.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dictionary {
    size: usize,
    extensions: usize,
    pub count: usize,
    pub kinds: *const AttributeKind,
    pub names: *const *const Bytes,
    pub values: *const *const c_void,
}

impl Dictionary {
    pub const EMPTY: Self = Self {
        size: size_of::<Self>(),
        extensions: 0,
        count: 0,
        kinds: ptr::null(),
        names: ptr::null(),
        values: ptr::null(),
    };
}

#[repr(u32)]
pub enum AttributeKind {
    Array = 1,
    Dictionary,
    Scalar,
    String,
}

#[repr(C)]
pub struct Bytes {
    pub start: *const u8,
    pub count: usize,
}

#[repr(C)]
pub struct Scalar {
    pub element: u32,
    pub value: *const u8,
}

#[repr(C)]
pub struct Array {
    pub element: u32,
    pub count: usize,
    pub start: *const u8,
}

/// In a frame, this asks a handler to describe itself and to do nothing else.
#[repr(C)]
pub struct MetadataExtension {
    pub size: usize,
    pub kind: u32,
    pub next: *mut c_void,
    pub metadata: *mut Metadata,
}

pub const METADATA: u32 = 1;

#[repr(C)]
pub struct Metadata {
    pub size: usize,
    pub version: Version,
    pub traits: u32,
    pub state_type: i64,
}

/// The trait of a handler that only issues work to its stream, and the same work every time.
pub const CAN_BE_CAPTURED: u32 = 1;

/// What a library says of a type of state.
#[repr(C)]
pub struct TypeInfo {
    header: Header,
    pub(crate) deleter: Option<Deleter>,
}

/// The interface's number for an element type.
pub fn element_number(element: ElementType) -> Result<u32> {
    use ElementType::*;
    /// Each run of types is numbered from its first number on.
    #[rustfmt::skip]
    const RUNS: [(u32, &[ElementType]); 3] = [
        (1, &[Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64]),
        (15, &[C64, Bf16, Token, C128, F8E5M2, F8E4M3Fn, I4, U4, F8E4M3B11Fnuz, F8E5M2Fnuz, F8E4M3Fnuz, I2, U2, F8E4M3, F8E3M4]),
        (32, &[F4E2M1Fn, F8E8M0Fnu]),
    ];
    let number = RUNS.iter().find_map(|&(first, run)| Some((first..).zip(run).find(|entry| *entry.1 == element)?.0));
    number.ok_or_else(|| Error::unimplemented(format!("the foreign function interface has no type {element}")))
}
