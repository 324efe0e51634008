//! Copies of whole arrays to the host, from it, and between devices. Each waits only for the array that it moves.
//!
//! None of them enters a device's queue or its stream. Either could hold a collective, which waits for another device,
//! which may in turn be waiting for the copy.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use ferrox_ir::Space;
use parking_lot::Mutex;

use crate::executor::{CopyEngine, SMALL_COPY_BYTES};
use crate::memory::{Holder, Memory, Region};
use crate::queue::{self, Queue};
use crate::timeline::{Subject, SubjectId};
use crate::{Device, Event, Result, catch_panic};

/// A device's copies that wait for their arrays, or for their turn.
#[derive(Default)]
pub(crate) struct Copies {
    /// Makes the large ones, one after another.
    thread: OnceLock<Result<Queue>>,
    /// Those that hold the device's memory, and some that are over.
    underway: Mutex<VecDeque<Event>>,
}

impl Copies {
    pub fn add(&self, done: &Event) {
        let mut underway = self.underway.lock();
        while underway.pop_front_if(|oldest| oldest.is_ready()).is_some() {}
        underway.push_back(done.clone());
    }

    /// Waits for those so far, unless one of them may wait for this thread. Says whether there were any.
    pub fn drain(&self) -> bool {
        let underway = if queue::may_wait() { self.underway.lock().clone() } else { VecDeque::new() };
        underway.iter().for_each(|done| _ = done.wait());
        !underway.is_empty()
    }
}

impl Device {
    /// Calls `copy`, which moves so many `bytes`, once `ready` is. It is dropped before the returned event is ready.
    pub(crate) fn copy_when_ready(
        &self,
        ready: &Event,
        bytes: usize,
        copy: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Event {
        let done = Event::pending();
        self.copies().add(&done);
        let (device, event) = (self.clone(), done.clone());
        let finish = move |outcome: Result<()>| {
            let copied = outcome.and_then(|()| catch_panic(copy));
            event.set_issued(copied.map(|()| None));
        };
        ready.on_ready(move |outcome| {
            if outcome.is_err() || bytes <= SMALL_COPY_BYTES {
                return finish(outcome);
            }
            match device.copies().thread.get_or_init(|| Queue::new(false)) {
                Ok(thread) => drop(thread.submit(false, move || {
                    finish(Ok(()));
                    Ok(None)
                })),
                Err(error) => finish(Err(error.clone())),
            }
        });
        done
    }

    /// New memory, which `fill` writes through the function that it is given. The event is ready once the device has it
    /// all.
    pub(crate) fn filled(
        &self,
        (space, bytes): (Space, usize),
        holder: &Holder,
        fill: impl FnOnce(&dyn Fn(usize, &[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<(Arc<dyn Memory>, Event)> {
        let engine = self.engine().filter(|engine| engine.is_needed_to_upload(bytes));
        let memory = match engine {
            Some(_) => self.allocate_unused(space, bytes, holder)?,
            // No waiting job uses new memory, so this need not take its turn in the queue.
            None => self.allocate(space, bytes, holder)?,
        };
        catch_panic(|| fill(&|offset, part| self.write(engine, part, Region::new(&*memory, offset, part.len()))))?;
        Ok((memory, Event::issued(if engine.is_some() { Ok(None) } else { self.stream().fence() })))
    }

    /// Reads the whole of `source`, which holds a finished array.
    pub(crate) fn read(&self, source: &dyn Memory, destination: &mut [u8]) -> Result<()> {
        let (subject, source) = (copy_of(source.space(), Space::Host, source.bytes()), Region::whole(source));
        self.traced_copy(subject, self.engine().is_some(), &mut || match self.engine() {
            Some(engine) => engine.download(source, destination),
            None => self.stream().download(source, destination),
        })
    }

    /// Copies a finished array to [unused memory](Self::allocate_unused) of another device.
    pub(crate) fn send(&self, source: &dyn Memory, receiver: &Self, destination: &dyn Memory) -> Result<()> {
        let [from, to] = [source, destination].map(Region::whole);
        if let Some(engine) = self.engine().filter(|engine| engine.reaches(from, to)) {
            let subject = copy_of(source.space(), destination.space(), source.bytes());
            return self.traced_copy(subject, true, &mut || engine.send(from, to));
        }
        let mut bytes = vec![0; source.bytes()];
        self.read(source, &mut bytes)?;
        receiver.write(receiver.engine(), &bytes, to)
    }

    /// Issues a copy within the device to its stream.
    pub(crate) fn copy(&self, source: &dyn Memory, destination: &dyn Memory) -> Result<()> {
        let copy = &mut || self.stream().copy(Region::whole(source), Region::whole(destination));
        self.traced_copy(copy_of(source.space(), destination.space(), source.bytes()), false, copy)
    }

    pub(crate) fn engine(&self) -> Option<&dyn CopyEngine> {
        self.executor().copy_engine()
    }

    fn write(&self, engine: Option<&dyn CopyEngine>, source: &[u8], destination: Region) -> Result<()> {
        let subject = copy_of(Space::Host, destination.memory().space(), source.len());
        self.traced_copy(subject, engine.is_some(), &mut || match engine {
            Some(engine) => engine.upload(source, destination),
            None => self.stream().upload(source, destination),
        })
    }

    /// Calls `issue` unless the copy is empty, and adds it to any timeline.
    fn traced_copy(&self, copy: Subject, is_beside: bool, issue: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let draft = self.draft().lock().clone();
        match draft {
            _ if matches!(copy, Subject::Copy { bytes: 0, .. }) => Ok(()),
            Some(draft) if is_beside => draft.beside_stream(copy, issue),
            Some(draft) => draft.whole(SubjectId::new(), copy, issue),
            None => issue(),
        }
    }
}

fn copy_of(from: Space, to: Space, bytes: usize) -> Subject {
    Subject::Copy { from, to, bytes }
}
