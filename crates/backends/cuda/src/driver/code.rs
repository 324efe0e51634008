//! Assembling, loading and launching kernels.

use std::ffi::{CString, c_void};
use std::{ptr, slice};

use cudarc::driver::sys::{self, CUfunc_st, CUjit_option, CUjitInputType, CUlinkState, CUmod_st};
use ferrox_kernel_ir::TensorMap;
use ferrox_runtime::{Error, Result};
use smallvec::SmallVec;

use super::stream::Stream;
use super::{Handle, cuda, log_failure, tensor_map, text_before_nul};

/// A kernel's buffers and scalars, which are all 64 bits wide.
pub type Arguments = SmallVec<[u64; 16]>;

/// Code on the card.
pub struct Image(Handle<CUmod_st>);

/// A kernel, valid while its image lives.
#[derive(Clone, Copy)]
pub struct Function {
    handle: Handle<CUfunc_st>,
    shared_bytes: u32,
}

/// A launch, less its arguments.
#[derive(Clone)]
pub struct Grid {
    pub function: Function,
    pub blocks: u32,
    pub threads: u32,
    pub tensor_maps: Vec<TensorMap>,
}

/// Turns PTX into a cubin for the current card. Unlike loading PTX as a module, this runs in parallel.
pub fn assemble(ptx: &str) -> Result<Vec<u8>> {
    let ptx = c_string(ptx)?;
    let mut log = [0u8; 2048];
    let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
    let mut linker = ptr::null_mut();
    // SAFETY: the options, their values and the log outlive the linker, which is destroyed after its last use.
    let cubin = unsafe {
        cuda!(cuLinkCreate_v2(options.len() as u32, options.as_mut_ptr(), values.as_mut_ptr(), &mut linker))?;
        let cubin = link(linker, &ptx);
        log_failure(cuda!(cuLinkDestroy(linker)));
        cubin
    };
    cubin.map_err(|error| Error::new(error.kind(), format!("{error}\n{}", text_before_nul(&log)).trim_end()))
}

/// # Safety
/// `linker` must be live.
unsafe fn link(linker: CUlinkState, ptx: &CString) -> Result<Vec<u8>> {
    let (text, length) = (ptx.as_ptr().cast_mut().cast(), ptx.as_bytes_with_nul().len());
    let (kind, name) = (CUjitInputType::CU_JIT_INPUT_PTX, c"kernel".as_ptr());
    let (mut cubin, mut bytes) = (ptr::null_mut(), 0);
    // SAFETY: the driver only reads the text, and the cubin that it describes lives as long as the linker.
    unsafe {
        cuda!(cuLinkAddData_v2(linker, kind, text, length, name, 0, ptr::null_mut(), ptr::null_mut()))?;
        cuda!(cuLinkComplete(linker, &mut cubin, &mut bytes))?;
        Ok(slice::from_raw_parts(cubin.cast::<u8>(), bytes).to_vec())
    }
}

impl Image {
    /// `cubin` is what [`assemble`] gave.
    pub fn load(cubin: &[u8]) -> Result<Self> {
        // SAFETY: a cubin states its own size, and the driver copies it.
        Handle::from_call(|handle| unsafe { cuda!(cuModuleLoadData(handle, cubin.as_ptr().cast())) }).map(Self)
    }

    pub fn function(&self, name: &str) -> Result<Function> {
        let name = c_string(name)?;
        // SAFETY: the module is live, and the driver writes one handle.
        let handle =
            Handle::from_call(|handle| unsafe { cuda!(cuModuleGetFunction(handle, self.0.0, name.as_ptr())) })?;
        Ok(Function { handle, shared_bytes: 0 })
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // SAFETY: the module is live; its owner has waited for its launches.
        log_failure(unsafe { cuda!(cuModuleUnload(self.0.0)) });
    }
}

impl Function {
    /// The kernel, whose launches are each given this much shared memory.
    pub fn with_shared_bytes(self, shared_bytes: u32) -> Result<Self> {
        if shared_bytes > 0 {
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is live.
            unsafe { cuda!(cuFuncSetAttribute(self.handle.0, attribute, shared_bytes as i32)) }?;
        }
        Ok(Self { shared_bytes, ..self })
    }

    /// Asks for this share, in percent, of a multiprocessor's on-chip memory to be shared memory and not cache.
    pub fn prefer_shared_memory(self, percent: i32) -> Result<()> {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        // SAFETY: the function is live.
        unsafe { cuda!(cuFuncSetAttribute(self.handle.0, attribute, percent)) }
    }
}

impl Grid {
    pub fn new(function: Function, blocks: u32, threads: u32) -> Self {
        Self { function, blocks, threads, tensor_maps: Vec::new() }
    }

    /// `arguments` must be all that the kernel takes.
    pub fn launch(&self, stream: &Stream, arguments: &[u64]) -> Result<()> {
        let Self { function: Function { handle: Handle(function), shared_bytes }, blocks, threads, .. } = *self;
        self.with_parameters(arguments, |parameters| {
            let (arguments, extra) = (parameters.kernelParams, parameters.extra);
            // SAFETY: the handles are live, and the driver copies the arguments.
            unsafe {
                cuda!(cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream.raw(),
                    arguments,
                    extra
                ))
            }
        })
    }

    pub(super) fn with_parameters<T>(
        &self,
        arguments: &[u64],
        call: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> Result<T>,
    ) -> Result<T> {
        let descriptors = self.tensor_maps.iter().map(|map| tensor_map::encode(map, arguments[map.buffer as usize]));
        let descriptors = descriptors.collect::<Result<Vec<_>>>()?;
        // A kernel whose only parameter is an array of all its arguments reads them through the first pointer.
        let mut pointers: SmallVec<[*mut c_void; 16]> =
            arguments.iter().map(|argument| ptr::from_ref(argument).cast_mut().cast()).collect();
        pointers.extend(descriptors.iter().map(|descriptor| ptr::from_ref(descriptor).cast_mut().cast()));
        call(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.function.handle.0,
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.function.shared_bytes,
            kernelParams: pointers.as_mut_ptr(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        })
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid_argument("a kernel's text holds a NUL"))
}
