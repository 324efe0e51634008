//! NCCL's functions. Its communicators are made non-blocking, which is what allows them to be aborted at any moment.

#![expect(unsafe_code, reason = "calls NCCL")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use ferrox_ir::{BinaryOp, Collective, ElementType, Exchange};
use ferrox_runtime::{Error, Result};

use crate::driver::stream::Stream;
use crate::libraries::{self, functions};
use crate::shutdown;

const IN_PROGRESS: Status = 7;
const BYTES: c_int = 1;

type Status = c_int;
type Raw = *mut c_void;
type Reduce = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Raw, CUstream) -> Status;
type Transfer = unsafe extern "C" fn(u64, usize, c_int, c_int, Raw, CUstream) -> Status;

/// What the members of a communicator must all be told.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as version 2.14 has it. Later ones fill in the rest.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
}

functions! {
    error_string = ncclGetErrorString(Status) -> *const c_char;
    last_error = ncclGetLastError(Raw) -> *const c_char;
    unique_id = ncclGetUniqueId(*mut UniqueId) -> Status;
    init_rank = ncclCommInitRankConfig(*mut Raw, c_int, UniqueId, c_int, *mut Config) -> Status;
    async_error = ncclCommGetAsyncError(Raw, *mut Status) -> Status;
    abort = ncclCommAbort(Raw) -> Status;
    group_start = ncclGroupStart() -> Status;
    group_end = ncclGroupEnd() -> Status;
    all_reduce = ncclAllReduce(u64, u64, usize, c_int, c_int, Raw, CUstream) -> Status;
    reduce_scatter = ncclReduceScatter(u64, u64, usize, c_int, c_int, Raw, CUstream) -> Status;
    all_gather = ncclAllGather(u64, u64, usize, c_int, Raw, CUstream) -> Status;
    send = ncclSend(u64, usize, c_int, c_int, Raw, CUstream) -> Status;
    receive = ncclRecv(u64, usize, c_int, c_int, Raw, CUstream) -> Status;
}

pub type Nccl = Functions;

/// One rank's end of a communicator. Unless it is aborted, it lasts as long as the process.
pub struct Handle {
    nccl: &'static Nccl,
    raw: Raw,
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
            shutdown::guarded(|| Self::load(&path))
        };
        LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: NCCL writes one id.
        shutdown::guarded(|| self.check(unsafe { (self.unique_id)(&mut id) }))?;
        Ok(id)
    }

    /// Starts to connect the card whose context is active.
    pub fn connect(&'static self, id: UniqueId, rank: usize, size: usize) -> Result<Handle> {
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
        if status == 0 || status == IN_PROGRESS {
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
        let mut state = 0;
        // SAFETY: the handle is live, and NCCL writes one status.
        shutdown::guarded(|| self.nccl.check(unsafe { (self.nccl.async_error)(self.raw, &mut state) }))?;
        self.nccl.check(state).map(|()| state != IN_PROGRESS)
    }

    /// Starts to issue all the pieces as one group, given their addresses. A rank that fetches from nobody gets nothing.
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
        let (&Self { nccl, raw, rank }, stream, bytes) = (self, stream.raw(), count * element.bytes());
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
            Exchange::AllReduce(op) => reduce(nccl.all_reduce, *op),
            Exchange::ReduceScatter(op) => reduce(nccl.reduce_scatter, *op),
            // SAFETY: as above.
            Exchange::AllGather => nccl.check(unsafe { (nccl.all_gather)(from, to, bytes, BYTES, raw, stream) }),
            Exchange::AllToAll => (0..collective.group_size()).try_for_each(|peer| {
                transfer(nccl.send, from + (peer * bytes) as u64, peer)?;
                transfer(nccl.receive, to + (peer * bytes) as u64, peer)
            }),
            Exchange::Fetch(sources) => {
                let mut takers = (0..sources.len()).filter(|&peer| sources[peer] == Some(rank));
                takers.try_for_each(|peer| transfer(nccl.send, from, peer))?;
                sources[rank].map_or(Ok(()), |peer| transfer(nccl.receive, to, peer))
            }
        }
    }

    /// Makes its kernels give up, and leave whatever they have in their results.
    pub fn abort(self) -> Result<()> {
        // SAFETY: the handle is live, and this is its last use.
        shutdown::guarded(|| self.nccl.check(unsafe { (self.nccl.abort)(self.raw) }))
    }
}

/// An `ncclDataType_t` and an `ncclRedOp_t`.
fn reduction(element: ElementType, op: BinaryOp) -> Result<(c_int, c_int)> {
    use ElementType::*;
    let ty = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16].iter().position(|&other| other == element);
    let code = [BinaryOp::Add, BinaryOp::Mul, BinaryOp::Max, BinaryOp::Min].iter().position(|&other| other == op);
    let codes = ty.zip(code).map(|(ty, code)| (ty as c_int, code as c_int));
    codes.ok_or_else(|| Error::internal(format!("NCCL cannot reduce {element} by {op:?}")))
}
