//! cuDNN's graph interface. Everything in it is a descriptor with a list of attributes.

#![expect(unsafe_code, reason = "calls cuDNN")]

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::{ptr, slice};

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as AttributeType, *};
use cudarc::cudnn::sys::cudnnStatus_t::{self, *};
use cudarc::cudnn::sys::{
    self, cudaStream_t, cudnnBackendDescriptor_t, cudnnBackendHeurMode_t, cudnnContext, cudnnConvolutionMode_t,
    cudnnDataType_t, cudnnHandle_t,
};
pub use cudarc::cudnn::sys::{cudnnBackendAttributeName_t as Attribute, cudnnBackendDescriptorType_t as Kind};
use ferrox_runtime::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::binding::{self, Address, functions};
use crate::driver::stream::Stream;
use crate::driver::{Handle, Version};
use crate::shutdown;

type Status = binding::Status<cudnnStatus_t>;

functions! {
    Functions from sys;
    cuda_version = cudnnGetCudartVersion() -> usize;
    create_session = cudnnCreate(*mut cudnnHandle_t) -> Status;
    set_stream = cudnnSetStream(cudnnHandle_t, cudaStream_t) -> Status;
    status_text = cudnnGetErrorString(Status) -> *const c_char;
    last_error = cudnnGetLastErrorString(*mut c_char, usize) -> ();
    create = cudnnBackendCreateDescriptor(Kind, *mut cudnnBackendDescriptor_t) -> Status;
    destroy = cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t) -> Status;
    set = cudnnBackendSetAttribute(cudnnBackendDescriptor_t, Attribute, AttributeType, i64, *const c_void) -> Status;
    get = cudnnBackendGetAttribute(
        cudnnBackendDescriptor_t, Attribute, AttributeType, i64, *mut i64, *mut c_void
    ) -> Status;
    finalize = cudnnBackendFinalize(cudnnBackendDescriptor_t) -> Status;
    execute = cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) -> Status;
}

/// The contents of an attribute.
#[derive(Clone, Copy)]
pub enum Setting<'a> {
    Session(&'a Session),
    Descriptor(&'a Descriptor),
    DataType(cudnnDataType_t),
    ConvolutionMode(cudnnConvolutionMode_t),
    HeuristicMode(cudnnBackendHeurMode_t),
    Integers(&'a [i64]),
    Addresses(&'a [Address]),
    Float(f32),
    Double(f64),
}

pub struct Api {
    functions: Functions,
    idle_sessions: Mutex<Vec<Session>>,
}

/// One of the library's handles, which serves one thread at a time. It is never destroyed.
pub struct Session(Handle<cudnnContext>);

pub struct Descriptor {
    api: &'static Api,
    handle: Handle<c_void>,
}

impl Api {
    pub fn load(path: &Path, driver: Version) -> Result<Self> {
        let functions = Functions::load(path)?;
        // SAFETY: takes no argument.
        let needed = unsafe { (functions.cuda_version)() } / 1000;
        // Its builds for CUDA 12 and 13 have one file name.
        if needed > driver.0 as usize {
            let (path, major) = (path.display(), driver.0);
            return Err(Error::unavailable(format!(
                "{path} is for CUDA {needed}, and the driver for CUDA {major}: install nvidia-cudnn-cu{major} instead"
            )));
        }
        let api = Self { functions, idle_sessions: Mutex::default() };
        // The first session loads the library's other files.
        let session = api.new_session().map_err(|error| error.within(format_args!("starting {}", path.display())))?;
        api.idle_sessions.lock().push(session);
        shutdown::install();
        Ok(api)
    }

    /// Lends a session that issues to `stream`; the stream that it last had may be gone. The context must be active.
    pub fn with_session<T>(&self, stream: &Stream, work: impl FnOnce(&Session) -> Result<T>) -> Result<T> {
        let idle = self.idle_sessions.lock().pop();
        let session = idle.map_or_else(|| self.new_session(), Ok)?;
        // SAFETY: both handles are live.
        let status = unsafe { (self.functions.set_stream)(session.0.0, stream.raw().cast()) };
        let outcome = self.check(status).and_then(|()| work(&session));
        self.idle_sessions.lock().push(session);
        outcome
    }

    /// A finished descriptor with these attributes. Those that it names must outlive it.
    pub fn describe(&'static self, kind: Kind, attributes: &[(Attribute, Setting)]) -> Result<Descriptor> {
        let descriptor = self.blank(kind)?;
        for (attribute, setting) in attributes {
            let (ty, (values, count)) = match setting {
                Setting::Session(session) => (CUDNN_TYPE_HANDLE, erased(slice::from_ref(&session.0.0))),
                Setting::DataType(value) => (CUDNN_TYPE_DATA_TYPE, erased(slice::from_ref(value))),
                Setting::Integers(values) => (CUDNN_TYPE_INT64, erased(values)),
                Setting::Float(value) => (CUDNN_TYPE_FLOAT, erased(slice::from_ref(value))),
                Setting::Double(value) => (CUDNN_TYPE_DOUBLE, erased(slice::from_ref(value))),
                Setting::Addresses(values) => (CUDNN_TYPE_VOID_PTR, erased(values)),
                Setting::ConvolutionMode(value) => (CUDNN_TYPE_CONVOLUTION_MODE, erased(slice::from_ref(value))),
                Setting::HeuristicMode(value) => (CUDNN_TYPE_HEUR_MODE, erased(slice::from_ref(value))),
                Setting::Descriptor(other) => (CUDNN_TYPE_BACKEND_DESCRIPTOR, erased(slice::from_ref(&other.handle.0))),
            };
            // SAFETY: the descriptor is live, and there are `count` values of that type.
            self.check(unsafe { (self.functions.set)(descriptor.handle.0, *attribute, ty, count, values) })?;
        }
        // SAFETY: the descriptor is live.
        self.check(unsafe { (self.functions.finalize)(descriptor.handle.0) })?;
        Ok(descriptor)
    }

    pub fn execute(&self, stream: &Stream, plan: &Descriptor, arguments: &Descriptor) -> Result<()> {
        // SAFETY: all the handles are live, and the library checks the descriptors' kinds.
        self.with_session(stream, |Session(session)| unsafe {
            self.check((self.functions.execute)(session.0, plan.handle.0, arguments.handle.0))
        })
    }

    fn new_session(&self) -> Result<Session> {
        // SAFETY: the library writes one handle.
        Handle::from_call(|handle| self.check(unsafe { (self.functions.create_session)(handle) })).map(Session)
    }

    fn blank(&'static self, kind: Kind) -> Result<Descriptor> {
        // SAFETY: the library writes one handle.
        let handle = Handle::from_call(|handle| self.check(unsafe { (self.functions.create)(kind, handle) }))?;
        Ok(Descriptor { api: self, handle })
    }

    fn check(&self, status: Status) -> Result<()> {
        let is = |known: cudnnStatus_t| status.0 == known as u32;
        // The thousands give a status's category.
        let is_like = |known: cudnnStatus_t| status.0 / 1000 == known as u32 / 1000;
        let kind = if is(CUDNN_STATUS_SUCCESS) {
            return Ok(());
        } else if is_like(CUDNN_STATUS_NOT_INITIALIZED) {
            ErrorKind::Unavailable
        } else if is_like(CUDNN_STATUS_NOT_SUPPORTED) {
            ErrorKind::Unimplemented
        } else if is(CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED)
            || is(CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)
        {
            ErrorKind::OutOfMemory
        } else {
            ErrorKind::Internal
        };
        let mut detail = [0; 512];
        // SAFETY: the library gives a static string for any status, and leaves the last zero of `detail` alone.
        let [name, detail] = unsafe {
            (self.functions.last_error)(detail.as_mut_ptr(), detail.len() - 1);
            [(self.functions.status_text)(status), detail.as_ptr()].map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::new(kind, format!("cuDNN: {name} {detail}").trim_end()))
    }
}

impl Descriptor {
    pub fn integer(&self, attribute: Attribute) -> Result<i64> {
        let mut value = [0];
        self.read(attribute, CUDNN_TYPE_INT64, &mut value).map(|_| value[0])
    }

    /// A list of enumerated values of type `ty`, as a set of bits. They stay numbers, since a newer library has more.
    pub fn flags(&self, attribute: Attribute, ty: AttributeType) -> Result<u32> {
        let mut values = [0u32; 32];
        let count = self.read(attribute, ty, &mut values)?;
        Ok(values.iter().take(count).fold(0, |bits, &value| bits | 1u32.unbounded_shl(value)))
    }

    pub fn descriptors(&self, attribute: Attribute, kind: Kind, most: usize) -> Result<Vec<Self>> {
        let mut descriptors = (0..most).map(|_| self.api.blank(kind)).collect::<Result<Vec<_>>>()?;
        let mut handles: Vec<_> = descriptors.iter().map(|descriptor| descriptor.handle.0).collect();
        descriptors.truncate(self.read(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut handles)?);
        Ok(descriptors)
    }

    fn read<T>(&self, attribute: Attribute, ty: AttributeType, values: &mut [T]) -> Result<usize> {
        let (room, mut count) = (values.len() as i64, 0);
        // SAFETY: the descriptor is live, and each caller has room for values of the type that it names.
        self.api.check(unsafe {
            (self.api.functions.get)(self.handle.0, attribute, ty, room, &mut count, values.as_mut_ptr().cast())
        })?;
        Ok(count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and work in flight does not use it.
        drop(shutdown::guarded(|| Ok(unsafe { (self.api.functions.destroy)(self.handle.0) })));
    }
}

fn erased<T>(values: &[T]) -> (*const c_void, i64) {
    (ptr::from_ref(values).cast(), values.len() as i64)
}
