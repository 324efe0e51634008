//! Running a program: donation, tokens and host memory.

use std::ptr;

use ferrox::{ElementType, unstable};

use crate::abi::{Address, Fields, Header, List};
use crate::buffer::Buffer;
use crate::callbacks::{Callbacks, Receiver, Sender};
use crate::device::{Device, MemoryKind};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::executable::Loaded;

/// Each list in the arguments has a row for each device.
pub fn execute(
    loaded: &Loaded,
    options: Address<Header>,
    argument_rows: &[Address<&Buffer>],
    argument_count: usize,
    output_rows: Option<&Address<Box<Buffer>>>,
    events: Address<Box<Event>>,
    device: Option<&Device>,
) -> Result<()> {
    let (&[arguments], Some(outputs)) = (argument_rows, output_rows) else {
        return Err(Error::invalid(format!("a program for one device got arguments for {}", argument_rows.len())));
    };
    if device.is_some_and(|device| !ptr::eq(device, &*loaded.device)) {
        return Err(Error::invalid("the program was compiled for another device"));
    }
    // SAFETY: the row has `argument_count` buffers, and the options are a `PJRT_ExecuteOptions`; both outlive the call.
    let (arguments, options) =
        unsafe { (List { start: arguments, len: argument_count }.items()?, Options::read(options)?) };
    let (results, done) = run(loaded, arguments, options)?;
    // SAFETY: the caller made room for each of the program's outputs, and for an event unless that pointer is null.
    unsafe {
        outputs.fill(results)?;
        if !events.0.is_null() {
            events.fill([Event::of(done)])?;
        }
    }
    Ok(())
}

struct Options<'call> {
    callbacks: Option<Callbacks>,
    kept_arguments: &'call [i64],
}

impl Options<'_> {
    /// # Safety
    /// `options` must be a `PJRT_ExecuteOptions`, whose callbacks outlive the execution.
    unsafe fn read(options: Address<Header>) -> Result<Self> {
        // SAFETY: the caller's promise. The first row of each kind of callback has as many as its count says.
        unsafe {
            let mut fields = Fields::new(options.0)?;
            let sender_rows: Address<Address<Sender>> = fields.take()?;
            let receiver_rows: Address<Address<Receiver>> = fields.take()?;
            let (senders, receivers) =
                (first_row(sender_rows, fields.take()?)?, first_row(receiver_rows, fields.take()?)?);
            let _launch_id: i32 = fields.take()?;
            Ok(Self { callbacks: Callbacks::new(senders, receivers), kept_arguments: fields.take()? })
        }
    }
}

/// # Safety
/// Unless `len` is zero, `rows` must start with an array of that length which is valid for `'a`.
unsafe fn first_row<'a, T>(rows: Address<Address<T>>, len: usize) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    if len == 0 { Ok(&[]) } else { unsafe { List { start: rows.non_null()?.read(), len }.items() } }
}

fn run(
    loaded: &Loaded,
    buffers: &[&Buffer],
    options: Options,
) -> Result<(impl Iterator<Item = Box<Buffer>> + use<>, ferrox::Event)> {
    let (executable, device) = (loaded.executable()?, &loaded.device);
    let (program, parameters) = (&executable.inner, executable.inner.parameters());
    if buffers.len() != parameters.len() {
        let (name, expected, given) = (program.name(), parameters.len(), buffers.len());
        return Err(Error::invalid(format!("{name} takes {expected} arguments, but got {given}")));
    }
    let mut donated: Vec<_> = (0..buffers.len()).filter(|&index| unstable::is_donated(program, index)).collect();
    if !donated.is_empty() {
        let mut kept = options.kept_arguments.to_vec();
        kept.sort_unstable();
        donated.retain(|&index| kept.binary_search(&(index as i64)).is_err());
    }
    refuse_shared_donations(buffers, &donated)?;

    let mut arrays = Vec::with_capacity(buffers.len());
    for (index, (buffer, parameter)) in buffers.iter().zip(parameters).enumerate() {
        let array = buffer.array().map_err(|error| Error::invalid(format!("argument {index}: {}", error.message)))?;
        arrays.push(match parameter.element() {
            // JAX starts a chain of tokens with an empty array.
            ElementType::Token if buffer.shape.bytes() == 0 => device.inner.upload_bytes(parameter, &[])?,
            _ if buffer.memory.kind == MemoryKind::Host => array.copy_to(&device.inner)?,
            _ => array,
        });
    }

    // The program overwrites an array only if it gets the last handle, which comes back if it cannot start.
    let is_passed_itself = |&index: &usize| {
        buffers[index].memory.kind == MemoryKind::Device && parameters[index].element() != ElementType::Token
    };
    let in_place = || donated.iter().copied().filter(is_passed_itself);
    in_place().for_each(|index| *buffers[index].array.lock() = None);
    let (results, done) = unstable::execute(program, &mut arrays, options.callbacks)
        .inspect_err(|_| in_place().for_each(|index| *buffers[index].array.lock() = arrays.get(index).cloned()))?;
    donated.iter().for_each(|&index| *buffers[index].array.lock() = None);

    let place = |(array, &kind): (ferrox::Buffer, &MemoryKind)| {
        let memory = device.memory(kind);
        let store = memory.store()?;
        Ok(Buffer::new(if *store == device.inner { array } else { array.copy_to(store)? }, memory))
    };
    let results: Vec<_> = results.into_iter().zip(&executable.output_kinds).map(place).collect::<Result<_>>()?;
    Ok((results.into_iter(), done))
}

/// A donated buffer is gone once the program starts, so it cannot also be another argument.
fn refuse_shared_donations(buffers: &[&Buffer], donated: &[usize]) -> Result<()> {
    let mut donors: Vec<_> = donated.iter().map(|&index| (ptr::from_ref(buffers[index]), index)).collect();
    donors.sort_unstable();
    for (index, &buffer) in buffers.iter().enumerate() {
        if let Ok(found) = donors.binary_search_by_key(&ptr::from_ref(buffer), |donor| donor.0)
            && let donor = donors[found].1
            && donor != index
        {
            return Err(Error::invalid(format!("argument {donor} is donated, but is also passed as argument {index}")));
        }
    }
    Ok(())
}
