//! CUDA contexts, the map of them, and their scoped activation.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{CUcontext, CUctx_flags, CUctx_st, CUpointer_attribute, CUresult, CUstreamCaptureMode};
use ferrox_runtime::{Error, Result};
use parking_lot::{Mutex, RwLock};

use super::{Card, Handle, check, cuda, log_failure, status};
use crate::shutdown;

static MAP: ContextMap = ContextMap { contexts: Mutex::new(BTreeMap::new()) };

/// Shared by stream captures. Synchronizing a context during one fails, and spoils the capture.
pub(super) static CAPTURES: RwLock<()> = RwLock::new(());

static WAITS_BLOCK: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The context of this thread's innermost activation, or null outside them all.
    static INNERMOST: Cell<CUcontext> = const { Cell::new(ptr::null_mut()) };
}

/// A retained primary context: the one that other CUDA libraries in the process also use.
pub struct Context {
    handle: Handle<CUctx_st>,
    card: Card,
    ordinal: usize,
}

/// The process's live contexts.
pub struct ContextMap {
    contexts: Mutex<BTreeMap<usize, Weak<Context>>>,
}

/// Keeps a context current on this thread.
#[must_use]
pub struct Activation<'a> {
    context: &'a Context,
    /// The context that was current before, which is null if there was none.
    previous: CUcontext,
    /// The thread's own capture mode, if this is its outermost activation.
    capture_mode: Option<CUstreamCaptureMode>,
    thread_bound: PhantomData<*const ()>,
}

impl Context {
    /// A card's context: the same object for as long as any reference to it lives. No thread's current context changes.
    pub fn create(ordinal: usize) -> Result<Arc<Self>> {
        let card = Card::get(ordinal)?;
        let mut contexts = MAP.contexts.lock();
        if let Some(context) = contexts.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(context);
        }
        set_schedule(card)?;
        // SAFETY: the driver writes one handle.
        let handle = Handle::from_call(|handle| unsafe { cuda!(cuDevicePrimaryCtxRetain(handle, card.0)) })?;
        let context = Arc::new(Self { handle, card, ordinal });
        contexts.insert(ordinal, Arc::downgrade(&context));
        Ok(context)
    }

    pub fn handle(&self) -> CUcontext {
        self.handle.0
    }

    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub fn set_active(&self) -> Result<()> {
        set_current(self.handle())
    }

    /// Fails if the thread's current context is one that the map does not hold.
    pub fn is_active(&self) -> Result<bool> {
        let current = current()?;
        if !current.is_null() && !MAP.has(current) {
            return Err(Error::invalid_argument("the thread's current CUDA context is not one of Ferrox's"));
        }
        Ok(current == self.handle())
    }

    /// Waits for all the work in the context.
    pub fn synchronize(&self) -> Result<()> {
        let (_active, _no_capture) = (self.activate()?, CAPTURES.write());
        // SAFETY: takes no pointer.
        unsafe { cuda!(cuCtxSynchronize()) }
    }

    /// Makes the context current, and afterwards restores the one that was, since that is other libraries' current
    /// device. Meanwhile another library's stream capture does not restrict this thread's calls.
    pub fn activate(&self) -> Result<Activation<'_>> {
        let outer = INNERMOST.get();
        let previous = if outer.is_null() { current()? } else { outer };
        if previous != self.handle() {
            self.set_active()?;
        }
        let relaxed = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let capture_mode = outer.is_null().then(|| exchange_capture_mode(relaxed)).transpose()?;
        INNERMOST.set(self.handle());
        Ok(Activation { context: self, previous, capture_mode, thread_bound: PhantomData })
    }

    pub(crate) fn card(&self) -> Card {
        self.card
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        MAP.contexts.lock().retain(|_, context| context.strong_count() > 0);
        // SAFETY: this balances the retention in `create`.
        log_failure(unsafe { cuda!(cuDevicePrimaryCtxRelease_v2(self.card.0)) });
    }
}

impl Drop for Activation<'_> {
    fn drop(&mut self) {
        INNERMOST.set(if self.capture_mode.is_some() { ptr::null_mut() } else { self.previous });
        log_failure(self.capture_mode.map_or(Ok(()), |mode| exchange_capture_mode(mode).map(drop)));
        // Other libraries take a thread without a context to be on the first card.
        let is_as_before =
            self.previous == self.context.handle() || self.previous.is_null() && self.context.ordinal == 0;
        if !is_as_before {
            log_failure(set_current(self.previous));
        }
    }
}

impl ContextMap {
    /// A context is added when it is created, and removed when it is dropped.
    pub fn global() -> &'static Self {
        &MAP
    }

    pub fn has(&self, handle: CUcontext) -> bool {
        self.live().iter().any(|context| context.handle() == handle)
    }

    /// The context of the card on which `address` lies.
    pub fn owner_of(&self, address: u64) -> Result<Arc<Context>> {
        super::start()?;
        let unknown = || Error::invalid_argument(format!("{address:#x} lies on no card that Ferrox uses"));
        let (mut ordinal, attribute) = (-1i32, CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        // SAFETY: this attribute is one integer, and the address is only looked up.
        unsafe { cuda!(cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address)) }
            .map_err(|_| unknown())?;
        self.live().into_iter().find(|context| context.ordinal as i32 == ordinal).ok_or_else(unknown)
    }

    /// A list, because dropping a context under the lock would deadlock.
    fn live(&self) -> Vec<Arc<Context>> {
        self.contexts.lock().values().filter_map(Weak::upgrade).collect()
    }
}

fn current() -> Result<CUcontext> {
    // SAFETY: the driver writes one handle.
    Ok(Handle::from_call(|handle| unsafe { cuda!(cuCtxGetCurrent(handle)) })?.0)
}

fn set_current(handle: CUcontext) -> Result<()> {
    // SAFETY: the handle is null, that of a live `Context`, or the one that this thread had.
    shutdown::guarded(|| match unsafe { status!(cuCtxSetCurrent(handle)) }? {
        status if status == CUresult::CUDA_ERROR_DEINITIALIZED as u32 => Ok(()),
        status => check(status, "cuCtxSetCurrent"),
    })
}

/// Sets this thread's mode, and gives the one that it had.
fn exchange_capture_mode(mut mode: CUstreamCaptureMode) -> Result<CUstreamCaptureMode> {
    // SAFETY: the driver reads and writes one mode.
    unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)) }.map(|()| mode)
}

/// Whether the user wants threads to sleep while they wait for the card.
pub(super) fn waits_block() -> bool {
    WAITS_BLOCK.load(Ordering::Relaxed)
}

/// Applies `FERROX_CUDA_SCHEDULE`, which says how threads wait for the card, unless the context is in use already.
fn set_schedule(card: Card) -> Result<()> {
    let Some(setting) = std::env::var_os("FERROX_CUDA_SCHEDULE") else { return Ok(()) };
    let wanted = match setting.to_str() {
        Some("spin") => CUctx_flags::CU_CTX_SCHED_SPIN,
        Some("yield") => CUctx_flags::CU_CTX_SCHED_YIELD,
        Some("blocking_sync") => CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC,
        _ => {
            let message = format!("FERROX_CUDA_SCHEDULE must be spin, yield or blocking_sync, not {setting:?}");
            return Err(Error::invalid_argument(message));
        }
    } as u32;
    WAITS_BLOCK.store(wanted == CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32, Ordering::Relaxed);
    let (mut flags, mut active) = (0, 0);
    // SAFETY: the driver writes two integers.
    unsafe { cuda!(cuDevicePrimaryCtxGetState(card.0, &mut flags, &mut active)) }?;
    if active == 0 {
        // SAFETY: takes no pointer.
        return unsafe { cuda!(cuDevicePrimaryCtxSetFlags_v2(card.0, wanted)) };
    }
    if flags & CUctx_flags::CU_CTX_SCHED_MASK as u32 != wanted {
        tracing::warn!("FERROX_CUDA_SCHEDULE is ignored, because the CUDA context is in use already");
    }
    Ok(())
}
