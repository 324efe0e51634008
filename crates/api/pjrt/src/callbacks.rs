//! Connects a program's `send` and `recv` ops to the caller's functions, which is how JAX's host callbacks run.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use ferrox::unstable::HostChannels;

use crate::abi::{Address, List, Out, Unused};
use crate::error::{self, Error, Result};
use crate::event::Event;
use crate::exit::Pass;

/// Bytes that pass to a new owner, who calls the deleter.
#[repr(C)]
pub struct Chunk {
    bytes: List<u8>,
    deleter: Option<unsafe extern "C" fn(Address<u8>, Address<()>)>,
    deleter_argument: Address<()>,
}

impl Chunk {
    fn new(bytes: Vec<u8>) -> Self {
        unsafe extern "C" fn delete(_: Address<u8>, owner: Address<()>) {
            // SAFETY: this is the box made below, and a chunk is deleted once.
            drop(unsafe { Box::<Vec<u8>>::from_raw(owner.0.cast_mut().cast()) });
        }
        let list = List::of(&bytes);
        Self { bytes: list, deleter: Some(delete), deleter_argument: Address(Box::into_raw(Box::new(bytes))).erased() }
    }
}

type MakeError = extern "C" fn(i32, Address<u8>, usize) -> Box<Error>;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Callback<Function> {
    channel: i64,
    argument: Address<()>,
    function: Function,
}

pub type Sender =
    Callback<unsafe extern "C" fn(&mut Chunk, &MakeError, usize, bool, Address<()>) -> Option<Box<Error>>>;
pub type Receiver = Callback<unsafe extern "C" fn(Box<Stream>, Address<()>)>;

/// One execution's callbacks.
pub struct Callbacks {
    senders: Vec<Sender>,
    receivers: Vec<Receiver>,
}

impl Callbacks {
    /// # Safety
    /// The functions must be callable, from any thread, for as long as the result is used.
    pub unsafe fn new(senders: &[Sender], receivers: &[Receiver]) -> Option<Self> {
        (senders.len() + receivers.len() > 0).then(|| Self { senders: senders.to_vec(), receivers: receivers.to_vec() })
    }
}

fn find<F>(callbacks: &[Callback<F>], channel: i64) -> std::result::Result<&Callback<F>, String> {
    callbacks
        .iter()
        .find(|callback| callback.channel == channel)
        .ok_or_else(|| format!("channel {channel} has no callback"))
}

impl HostChannels for Callbacks {
    fn send(&self, channel: i64, bytes: Vec<u8>) -> std::result::Result<(), String> {
        let _pass = Pass::for_host_callback()?;
        let (sender, total) = (find(&self.senders, channel)?, bytes.len());
        let make_error: MakeError = error::from_callback;
        // SAFETY: promised to `new`. The callback takes the chunk over.
        let error = unsafe { (sender.function)(&mut Chunk::new(bytes), &make_error, total, true, sender.argument) };
        error.map_or(Ok(()), |error| Err(error.message))
    }

    fn receive(&self, channel: i64, total: usize) -> std::result::Result<Vec<u8>, String> {
        let _pass = Pass::for_host_callback()?;
        let receiver = find(&self.receivers, channel)?;
        let (chunks, arrivals) = mpsc::channel();
        // SAFETY: promised to `new`. The callback takes the stream over, and may fill it later from another thread.
        unsafe { (receiver.function)(Box::new(Stream { total, current: 0.into(), chunks }), receiver.argument) };
        let mut bytes = Vec::new();
        while bytes.len() < total {
            let ended = |_| format!("channel {channel} ended after {} of {total} bytes", bytes.len());
            let chunk = arrivals.recv().map_err(ended)?;
            bytes.extend(chunk);
        }
        Ok(bytes)
    }
}

/// Where a callback puts the array that a `recv` waits for.
pub struct Stream {
    total: usize,
    current: AtomicUsize,
    chunks: mpsc::Sender<Vec<u8>>,
}

pub fn add_chunk(stream: &Stream, chunk: &Chunk, complete: Out<Box<Event>>) -> Result<()> {
    // SAFETY: the chunk is now ours: its bytes are valid until its deleter is called, once.
    let bytes = unsafe {
        let bytes = chunk.bytes.items()?.to_vec();
        chunk.deleter.inspect(|delete| delete(chunk.bytes.start, chunk.deleter_argument));
        bytes
    };
    stream.current.fetch_add(bytes.len(), Ordering::Relaxed);
    // A wrong total is the execution's error, not this call's: XLA aborts when a transfer fails.
    let _ = stream.chunks.send(bytes);
    complete.set(Event::done());
    Ok(())
}

pub fn total_bytes(stream: &Stream, bytes: Out<usize>) -> Result<()> {
    bytes.set(stream.total);
    Ok(())
}

pub fn current_bytes(stream: &Stream, bytes: Out<usize>) -> Result<()> {
    bytes.set(stream.current.load(Ordering::Relaxed));
    Ok(())
}

pub fn granule_size(_stream: Unused, bytes: Out<usize>) -> Result<()> {
    bytes.set(1);
    Ok(())
}
