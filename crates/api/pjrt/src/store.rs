//! Wraps the caller's key-value store, through which the processes of a job find each other.

use ferrox::unstable;
use parking_lot::RwLock;

use crate::abi::{Address, Header, List, Text};
use crate::error::{Code, Error};

type MakeError = extern "C" fn(i32, Address<u8>, usize) -> Box<Error>;

/// One of the caller's functions, and the argument that it wants back.
#[repr(C)]
pub struct Callback<Arguments> {
    function: Option<unsafe extern "C" fn(&mut Arguments) -> Option<Box<Error>>>,
    context: Address<()>,
}

#[repr(C)]
pub struct Put {
    header: Header,
    key: Text,
    value: Text,
    make_error: &'static MakeError,
    context: Address<()>,
}

#[repr(C)]
pub struct TryGet {
    header: Header,
    key: Text,
    make_error: &'static MakeError,
    context: Address<()>,
    value: Text,
    free: Option<unsafe extern "C" fn(Address<u8>)>,
}

/// Empty once the client has been destroyed, and the caller's functions with it.
pub struct Store(RwLock<Option<(Callback<Put>, Callback<TryGet>)>>);

static MAKE_ERROR: MakeError = {
    extern "C" fn make(code: i32, message: Address<u8>, len: usize) -> Box<Error> {
        let mut error = crate::error::from_callback(code, message, len);
        if code == Code::NotFound as i32 {
            error.code = Code::NotFound;
        }
        error
    }
    make
};

impl Store {
    pub fn new(put: Callback<Put>, try_get: Callback<TryGet>) -> Self {
        Self(RwLock::new(Some((put, try_get))))
    }

    pub fn close(&self) {
        *self.0.write() = None;
    }
}

impl unstable::Store for Store {
    fn put(&self, key: &str, value: &[u8]) -> Result<(), String> {
        let callbacks = self.0.read();
        let (put, _) = callbacks.as_ref().ok_or(CLOSED)?;
        let (header, key, value) = (Header::of::<Put>(Address::NULL), List::of(key.as_bytes()), List::of(value));
        put.call(&mut Put { header, key, value, make_error: &MAKE_ERROR, context: put.context })
            .map_err(|error| error.message)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        let callbacks = self.0.read();
        let (_, get) = callbacks.as_ref().ok_or(CLOSED)?;
        let (header, key, value) = (Header::of::<TryGet>(Address::NULL), List::of(key.as_bytes()), List::of(&[]));
        let mut arguments = TryGet { header, key, make_error: &MAKE_ERROR, context: get.context, value, free: None };
        match get.call(&mut arguments) {
            Err(Error { code: Code::NotFound, .. }) => Ok(None),
            Err(error) => Err(error.message),
            // SAFETY: the value is valid until it is freed, which is done once and with the caller's own function.
            Ok(()) => unsafe {
                let value = arguments.value.items().map(<[u8]>::to_vec);
                arguments.free.inspect(|free| free(arguments.value.start));
                value.map(Some).map_err(|error| error.message)
            },
        }
    }
}

const CLOSED: &str = "the client has been destroyed";

impl<Arguments> Callback<Arguments> {
    fn call(&self, arguments: &mut Arguments) -> Result<(), Error> {
        let function = self.function.ok_or_else(|| Error::invalid("the client was given no key-value store"))?;
        // SAFETY: the C API gives the function this type, and lets any thread call it while the client lives.
        unsafe { function(arguments) }.map_or(Ok(()), |error| Err(*error))
    }
}
