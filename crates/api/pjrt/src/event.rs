//! Implements PJRT's events. One either follows work on a device, or is ready from the start.

use crate::abi::{Address, Out};
use crate::error::{Error, Result};
use crate::exit::{self, Pass};

pub enum Event {
    OnDevice(ferrox::Event),
    Ready(Result<()>),
}

impl Event {
    pub fn of(event: ferrox::Event) -> Box<Self> {
        Box::new(Self::OnDevice(event))
    }

    pub fn done() -> Box<Self> {
        Box::new(Self::Ready(Ok(())))
    }

    pub fn failed(error: Error) -> Box<Self> {
        Box::new(Self::Ready(Err(error)))
    }
}

pub fn is_ready(event: &Event, is_ready: Out<bool>) -> Result<()> {
    is_ready.set(match event {
        Event::OnDevice(event) => event.is_ready(),
        Event::Ready(_) => true,
    });
    Ok(())
}

pub fn wait(event: &Event) -> Result<()> {
    match event {
        Event::OnDevice(event) => Ok(event.wait()?),
        Event::Ready(outcome) => outcome.clone(),
    }
}

type OnReady = unsafe extern "C" fn(Option<Box<Error>>, Address<()>);

pub fn on_ready(event: &Event, callback: Option<OnReady>, argument: Address<()>) -> Result<()> {
    let callback = callback.ok_or_else(|| Error::invalid("an event's callback is null"))?;
    // SAFETY: the caller gave this function to be called once, from any thread, with this argument.
    let call = move |outcome: Result<()>| unsafe { callback(outcome.err().map(Box::new), argument) };
    match event {
        Event::OnDevice(event) if !exit::is_last_thread() => event.on_ready(move |outcome| {
            if let Some(_pass) = Pass::for_event() {
                call(outcome.map_err(Error::from));
            }
        }),
        _ => call(wait(event)),
    }
    Ok(())
}
