//! Memory that is shared with other libraries: views of theirs, and loans of ours.
//!
//! The Python package speaks DLPack itself, with the functions here.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrox::Backend;
use ferrox::unstable::{self, ForeignAddress};
use parking_lot::Mutex;

use crate::abi::{Address, Out, Unused};
use crate::buffer::Buffer;
use crate::device::{Device, Memory, MemoryKind};
use crate::error::{Error, Result};
use crate::layouts::Layout;
use crate::types;

type Deleter = unsafe extern "C" fn(Address<u8>, Address<()>);
/// A deleter and its arguments.
type Deletion = (Deleter, Address<u8>, Address<()>);

/// Views that the device has finished with. Their deleters take Python's lock, which none of our threads may wait for,
/// so they run when a caller next gives up a buffer.
static RELEASED: Mutex<Vec<Deletion>> = Mutex::new(Vec::new());
static ANY_RELEASED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Set between [`ferrox_request_loan`] and [`ferrox_take_loan`].
    static REQUEST: RefCell<Option<Option<ferrox::Buffer>>> = const { RefCell::new(None) };
}

/// The array must be complete: the caller's stream is not waited for.
#[expect(clippy::too_many_arguments, reason = "the C struct has these fields")]
pub fn view(
    _client: Unused,
    start: Address<u8>,
    dims: &[i64],
    element: i32,
    layout: Option<&Layout>,
    device: Option<&Device>,
    deleter: Option<Deleter>,
    context: Address<()>,
    _stream: Unused,
    buffer: Out<Box<Buffer>>,
    memory: Option<&Memory>,
) -> Result<()> {
    let memory = memory.map(Memory::shared).or_else(|| device.map(|device| device.memory(MemoryKind::Device).clone()));
    let memory = memory.ok_or_else(|| Error::invalid("a view needs a device or a memory"))?;
    let (shape, store) = (types::shape(element, dims)?, memory.store()?);
    if Layout::read(layout, &shape)?.permutation().is_some()
        || store.backend() == Backend::Sim && memory.kind == MemoryKind::Device
    {
        return Err(Error::unimplemented("views on the simulator, or in layouts other than row-major"));
    }
    let release = move || {
        RELEASED.lock().extend(deleter.map(|deleter| (deleter, start, context)));
        ANY_RELEASED.store(true, Ordering::Release);
    };
    // SAFETY: the C API has the caller keep the array alive and unchanged until its deleter is called.
    let address = unsafe { ForeignAddress::new(start.0.expose_provenance() as u64) };
    buffer.set(Buffer::new(unstable::view(store, &shape, address, release)?, &memory));
    Ok(())
}

pub fn run_deleters() {
    if ANY_RELEASED.load(Ordering::Relaxed) && ANY_RELEASED.swap(false, Ordering::Acquire) {
        let released = std::mem::take(&mut *RELEASED.lock());
        for (deleter, start, context) in released {
            // SAFETY: the caller gave these for one call, and nothing uses the memory any more.
            unsafe { deleter(start, context) };
        }
    }
}

/// Called for each array whose address is asked for.
pub fn offer_loan(array: ferrox::Buffer) {
    REQUEST.with_borrow_mut(|request| request.iter_mut().for_each(|loan| *loan = Some(array.clone())));
}

/// Asks for a handle to the array whose address this thread reads next: Python has no other way to name a buffer.
#[unsafe(no_mangle)]
extern "C" fn ferrox_request_loan() {
    REQUEST.set(Some(None));
}

/// That handle, or null. It keeps the memory alive, and makes a donation work on a copy.
#[unsafe(no_mangle)]
extern "C" fn ferrox_take_loan() -> Option<Box<ferrox::Buffer>> {
    REQUEST.take().flatten().map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn ferrox_end_loan(loan: Option<Box<ferrox::Buffer>>) {
    drop(loan);
    run_deleters();
}

/// Waits for the work of every library on a CUDA card, and says whether all went well.
#[unsafe(no_mangle)]
extern "C" fn ferrox_synchronize_card(ordinal: usize) -> bool {
    unstable::synchronize_card(ordinal).is_ok()
}

/// The CUDA card whose memory holds an address, or -1.
#[unsafe(no_mangle)]
extern "C" fn ferrox_card_of(address: u64) -> i64 {
    unstable::card_of(address).map_or(-1, |card| card as i64)
}
