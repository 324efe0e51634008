//! NCCL's functions. Its communicators are made non-blocking, which is what allows them to be aborted at any moment.

#![expect(unsafe_code, reason = "calls NCCL")]

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::ptr;
use std::sync::OnceLock;

use cudarc::nccl::sys::{
    self, cudaStream_t, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use ferrox_ir::{BinaryOp, Collective, ElementType, Exchange};
use ferrox_runtime::{Error, Result};

use crate::binding::{self, Address, PassedAs, functions};
use crate::driver::stream::Stream;
use crate::{libraries, shutdown};

/// Before 2.23, the ranks of one process write straight to each other's arrays, which lie in pools that they cannot
/// reach.
const OLDEST: c_int = 22300;
const IN_PROGRESS: u32 = ncclResult_t::ncclInProgress as u32;
const BYTES: ncclDataType_t = ncclDataType_t::ncclUint8;

type Status = binding::Status<ncclResult_t>;
type Reduce =
    unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> Status;
type Transfer = unsafe extern "C" fn(Address, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;

/// What the members of a communicator must all be told.
pub type UniqueId = [u8; size_of::<ncclUniqueId>()];

/// `ncclConfig_t` as version 2.14 has it, which is older than any in `cudarc`. Later versions fill in the rest.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
}

// SAFETY: both are pointers, and NCCL reads only as many bytes of a configuration as its first field gives.
unsafe impl PassedAs<*mut ncclConfig_t> for *mut Config {}

functions! {
    Nccl from sys;
    version = ncclGetVersion(*mut c_int) -> Status;
    error_string = ncclGetErrorString(Status) -> *const c_char;
    last_error = ncclGetLastError(ncclComm_t) -> *const c_char;
    unique_id = ncclGetUniqueId(*mut ncclUniqueId) -> Status;
    init_rank = ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> Status;
    async_error = ncclCommGetAsyncError(ncclComm_t, *mut Status) -> Status;
    abort = ncclCommAbort(ncclComm_t) -> Status;
    group_start = ncclGroupStart() -> Status;
    group_end = ncclGroupEnd() -> Status;
    all_reduce = ncclAllReduce(
        Address, Address, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t
    ) -> Status;
    reduce_scatter = ncclReduceScatter(
        Address, Address, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t
    ) -> Status;
    all_gather = ncclAllGather(Address, Address, usize, ncclDataType_t, ncclComm_t, cudaStream_t) -> Status;
    send = ncclSend(Address, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;
    receive = ncclRecv(Address, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;
}

/// One rank's end of a communicator. Unless it is aborted, it lasts as long as the process.
pub struct Handle {
    nccl: &'static Nccl,
    raw: ncclComm_t,
    rank: usize,
}

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for Handle {}

pub fn find() -> Option<PathBuf> {
    libraries::find(&["libnccl.so.2".into()])
}

impl Nccl {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nccl>> = OnceLock::new();
        let load = || {
            let path = find().ok_or_else(|| {
                let advice =
                    "install nvidia-nccl-cu13 or nvidia-nccl-cu12, or list its directory in FERROX_LIBRARY_PATH";
                Error::unavailable(format!("a collective between cards needs NCCL, which was not found: {advice}"))
            })?;
            let (nccl, mut version) = (shutdown::guarded(|| Self::load(&path))?, 0);
            // SAFETY: NCCL writes one integer.
            shutdown::guarded(|| nccl.check(unsafe { (nccl.version)(&mut version) }))?;
            if version < OLDEST {
                let [found, needed] = [version, OLDEST].map(|code| format!("{}.{}", code / 10000, code / 100 % 100));
                let message = format!("{} is NCCL {found}, and Ferrox needs {needed}", path.display());
                return Err(Error::unavailable(message));
            }
            Ok(nccl)
        };
        LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: NCCL writes one id.
        shutdown::guarded(|| self.check(unsafe { (self.unique_id)(&mut id) }))?;
        Ok(id.internal.map(|byte| byte as u8))
    }

    /// Starts to connect the card whose context is active.
    pub fn connect(&'static self, id: UniqueId, rank: usize, size: usize) -> Result<Handle> {
        let id = ncclUniqueId { internal: id.map(|byte| byte as c_char) };
        let (mut raw, unset) = (ptr::null_mut(), c_int::MIN);
        let mut config =
            Config { size: size_of::<Config>(), magic: 0xcafe_beef, version: 21400, blocking: 0, cluster_size: unset };
        shutdown::guarded(|| {
            // SAFETY: NCCL reads as much of the configuration as that says there is, and writes one handle.
            self.check(unsafe { (self.init_rank)(&mut raw, size as c_int, id, rank as c_int, &mut config) })
        })?;
        Ok(Handle { nccl: self, raw, rank })
    }

    fn check(&self, status: Status) -> Result<()> {
        if status.0 == 0 || status.0 == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both give static strings, and the second ignores its argument.
        let [kind, detail] = unsafe { [(self.error_string)(status), (self.last_error)(ptr::null_mut())] }
            // SAFETY: as above.
            .map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
        Err(Error::unavailable(format!("NCCL: {kind}. {detail}").trim_end()))
    }
}

impl Handle {
    /// Whether the last call is over on the host, so that its work is in its stream. Also reports a failure of any
    /// earlier work.
    pub fn is_ready(&mut self) -> Result<bool> {
        let mut state = Status::SUCCESS;
        // SAFETY: the handle is live, and NCCL writes one status.
        shutdown::guarded(|| self.nccl.check(unsafe { (self.nccl.async_error)(self.raw, &mut state) }))?;
        self.nccl.check(state).map(|()| state.0 != IN_PROGRESS)
    }

    /// Starts to issue all the pieces as one group, given their addresses. A rank that fetches from nobody gets
    /// nothing.
    pub fn issue(&mut self, collective: &Collective, operands: &[u64], results: &[u64], stream: &Stream) -> Result<()> {
        let nccl = self.nccl;
        shutdown::guarded(|| {
            // SAFETY: takes no argument.
            nccl.check(unsafe { (nccl.group_start)() })?;
            let mut pieces = collective.pieces.iter().zip(operands.iter().zip(results));
            let issued = pieces.try_for_each(|(&piece, (&from, &to))| self.piece(collective, piece, from, to, stream));
            // SAFETY: takes no argument.
            issued.and(nccl.check(unsafe { (nccl.group_end)() }))
        })
    }

    fn piece(
        &self,
        collective: &Collective,
        (element, count): (ElementType, usize),
        from: u64,
        to: u64,
        stream: &Stream,
    ) -> Result<()> {
        let (&Self { nccl, raw, rank }, stream, bytes) = (self, stream.raw().cast(), count * element.bytes());
        let reduce = |function: Reduce, op| {
            let (element, op) = reduction(element, op)?;
            // SAFETY: the handles are live, and a wrong address is only a fault on the card.
            nccl.check(unsafe { function(from, to, count, element, op, raw, stream) })
        };
        let transfer = |function: Transfer, at, peer| {
            // SAFETY: as above.
            nccl.check(unsafe { function(at, bytes, BYTES, peer as c_int, raw, stream) })
        };
        match &collective.exchange {
            Exchange::AllReduce(op) => reduce(*nccl.all_reduce, *op),
            Exchange::ReduceScatter(op) => reduce(*nccl.reduce_scatter, *op),
            // SAFETY: as above.
            Exchange::AllGather => nccl.check(unsafe { (nccl.all_gather)(from, to, bytes, BYTES, raw, stream) }),
            Exchange::AllToAll => (0..collective.group_size()).try_for_each(|peer| {
                transfer(*nccl.send, from + (peer * bytes) as u64, peer)?;
                transfer(*nccl.receive, to + (peer * bytes) as u64, peer)
            }),
            Exchange::Fetch(sources) => {
                let mut takers = (0..sources.len()).filter(|&peer| sources[peer] == Some(rank));
                takers.try_for_each(|peer| transfer(*nccl.send, from, peer))?;
                sources[rank].map_or(Ok(()), |peer| transfer(*nccl.receive, to, peer))
            }
        }
    }

    /// Makes its kernels give up, and leave whatever they have in their results.
    pub fn abort(self) -> Result<()> {
        // SAFETY: the handle is live, and this is its last use.
        shutdown::guarded(|| self.nccl.check(unsafe { (self.nccl.abort)(self.raw) }))
    }
}

fn reduction(element: ElementType, op: BinaryOp) -> Result<(ncclDataType_t, ncclRedOp_t)> {
    use ncclDataType_t::*;
    let refusal = || Error::internal(format!("NCCL cannot reduce {element} by {op:?}"));
    let ty = match element {
        ElementType::I8 => ncclInt8,
        ElementType::U8 => ncclUint8,
        ElementType::I32 => ncclInt32,
        ElementType::U32 => ncclUint32,
        ElementType::I64 => ncclInt64,
        ElementType::U64 => ncclUint64,
        ElementType::F16 => ncclFloat16,
        ElementType::F32 => ncclFloat32,
        ElementType::F64 => ncclFloat64,
        ElementType::Bf16 => ncclBfloat16,
        _ => return Err(refusal()),
    };
    let op = match op {
        BinaryOp::Add => ncclRedOp_t::ncclSum,
        BinaryOp::Mul => ncclRedOp_t::ncclProd,
        BinaryOp::Max => ncclRedOp_t::ncclMax,
        BinaryOp::Min => ncclRedOp_t::ncclMin,
        _ => return Err(refusal()),
    };
    Ok((ty, op))
}
