//! Implements PJRT's call to run a program, with its rules for donated arguments and tokens.

use std::borrow::Cow;
use std::ptr;

use ferrox::ElementType;
use ferrox::unstable::Call;

use crate::abi::{Address, Fields, Header, List};
use crate::buffer::Buffer;
use crate::callbacks::{Callbacks, Receiver, Sender};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::executable::{Compiled, Loaded};

/// Each list in the arguments has a row for each device.
pub fn execute(
    loaded: &Loaded,
    options: Address<Header>,
    argument_rows: &[Address<&Buffer>],
    argument_count: usize,
    output_rows: Address<Address<Box<Buffer>>>,
    events: Address<Box<Event>>,
    device: Option<&Device>,
) -> Result<()> {
    let (executable, devices, count) = (loaded.executable()?, &loaded.devices, argument_rows.len());
    if count != devices.len() {
        return Err(Error::invalid(format!("a program on {} devices got arguments for {count}", devices.len())));
    }
    if device.is_some_and(|device| !devices.iter().all(|own| ptr::eq(device, &**own))) {
        return Err(Error::invalid("the program was compiled for another device"));
    }
    // SAFETY: there is a row of outputs for each device, and the options are a `PJRT_ExecuteOptions` for as many.
    let (output_rows, options) = unsafe { (List { start: output_rows, len: count }.items()?, Options::read(options)?) };
    let donated = donated(&executable, options.kept_arguments);
    let (mut rows, mut calls) = (Vec::with_capacity(count), Vec::with_capacity(count));
    for (index, (&start, device)) in argument_rows.iter().zip(devices).enumerate() {
        // SAFETY: the row has `argument_count` buffers, which outlive the call, and `index` is that of a device.
        let (buffers, channels) = unsafe { (List { start, len: argument_count }.items()?, options.callbacks(index)?) };
        calls.push(Call { arguments: arrays(&executable, device, buffers, &donated)?, channels });
        rows.push(buffers);
    }

    let executions = start(&executable, &rows, &mut calls, &donated)?;
    let mut dones = Vec::with_capacity(count);
    for (((results, done), device), outputs) in executions.into_iter().zip(devices).zip(output_rows) {
        let results = results.into_iter().zip(&executable.formats.results);
        let results = results
            .map(|(array, format)| Buffer::with_layout(array, device.memory(format.space), format.layout.clone()));
        // SAFETY: the caller made room for each of the program's outputs.
        unsafe { outputs.fill(results)? };
        dones.push(done);
    }
    // SAFETY: the caller made room for each device's event, unless the pointer is null.
    if events.0.is_null() { Ok(()) } else { unsafe { events.fill(dones.into_iter().map(Event::of)) } }
}

struct Options<'call> {
    senders: Rows<Sender>,
    receivers: Rows<Receiver>,
    kept_arguments: &'call [i64],
}

/// An array of `len` for each device.
struct Rows<T> {
    first: Address<Address<T>>,
    len: usize,
}

impl Options<'_> {
    /// # Safety
    /// `options` must be a `PJRT_ExecuteOptions`, whose callbacks outlive the execution.
    unsafe fn read(options: Address<Header>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let mut fields = unsafe { Fields::new(options.0) }?;
        let (senders, receivers) = (fields.take()?, fields.take()?);
        let senders = Rows { first: senders, len: fields.take()? };
        let receivers = Rows { first: receivers, len: fields.take()? };
        let _launch_id: i32 = fields.take()?;
        Ok(Self { senders, receivers, kept_arguments: fields.take()? })
    }

    /// # Safety
    /// The options must be for more than `device` devices.
    unsafe fn callbacks(&self, device: usize) -> Result<Option<Callbacks>> {
        // SAFETY: the caller's promise, and the one made to `read`.
        unsafe { Ok(Callbacks::new(self.senders.row(device)?, self.receivers.row(device)?)) }
    }
}

impl<T> Rows<T> {
    /// # Safety
    /// Unless the rows are empty, there must be one at `index`.
    unsafe fn row(&self, index: usize) -> Result<&[T]> {
        if self.len == 0 {
            return Ok(&[]);
        }
        // SAFETY: the caller's promise.
        unsafe { List { start: self.first.non_null()?.add(index).read(), len: self.len }.items() }
    }
}

/// The parameters that the program marks as donated, less those that the caller wants to keep.
fn donated<'a>(executable: &'a Compiled, kept: &[i64]) -> Cow<'a, [usize]> {
    let mut donated = Cow::from(&executable.donated);
    for &index in kept {
        if let Ok(position) = donated.binary_search(&(index as usize)) {
            donated.to_mut().remove(position);
        }
    }
    donated
}

/// One device's arguments, as the program takes them.
fn arrays(
    executable: &Compiled,
    device: &Device,
    buffers: &[&Buffer],
    donated: &[usize],
) -> Result<Vec<ferrox::Buffer>> {
    let (program, parameters) = (&executable.inner, executable.inner.parameters());
    if buffers.len() != parameters.len() {
        let (name, expected, given) = (program.name(), parameters.len(), buffers.len());
        return Err(Error::invalid(format!("{name} takes {expected} arguments, but got {given}")));
    }
    refuse_shared_donations(buffers, donated)?;
    let mut arrays = Vec::with_capacity(buffers.len());
    for (index, (buffer, parameter)) in buffers.iter().zip(parameters).enumerate() {
        let array = buffer.array().map_err(|error| Error::invalid(format!("argument {index}: {}", error.message)))?;
        arrays.push(match parameter.element() {
            // JAX starts a chain of tokens with an empty array.
            ElementType::Token if buffer.shape.bytes() == 0 => device.inner()?.upload_bytes(parameter, &[])?,
            _ if buffer.layout != executable.formats.parameters[index].layout => {
                return Err(Error::invalid(format!(
                    "argument {index} of {} has another layout than it was compiled for",
                    program.name()
                )));
            }
            _ => array,
        });
    }
    Ok(arrays)
}

/// The program overwrites an array only if it gets the last handle, which comes back if it cannot start.
fn start(
    executable: &Compiled,
    rows: &[&[&Buffer]],
    calls: &mut [Call<Callbacks>],
    donated: &[usize],
) -> Result<Vec<(Vec<ferrox::Buffer>, ferrox::Event)>> {
    let parameters = executable.inner.parameters();
    let donors = || (0..rows.len()).flat_map(|row| donated.iter().map(move |&index| (row, index, rows[row][index])));
    let is_passed_itself = |&(_, index, _): &(usize, usize, &Buffer)| parameters[index].element() != ElementType::Token;
    donors().filter(is_passed_itself).for_each(|(_, _, buffer)| *buffer.array.lock() = None);
    let executions = executable.team.execute(calls).inspect_err(|_| {
        for (row, index, buffer) in donors().filter(is_passed_itself) {
            *buffer.array.lock() = calls[row].arguments.get(index).cloned();
        }
    })?;
    donors().for_each(|(_, _, buffer)| *buffer.array.lock() = None);
    Ok(executions)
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
