//! The execute stage, which issues a program's thunks to the stream. The back end may replay some of them as a whole,
//! as with a CUDA graph; the host drives the rest.

use std::collections::VecDeque;

use ferrox_ir::{Callee, Collective, FirstRow, Literal, TensorType, Transfer};
use ferrox_program::{Slice, Thunk, ThunkKind};

use crate::communicator::Underway;
use crate::executor::{Joins, Module};
use crate::handlers::Calls;
use crate::memory::Bindings;
use crate::profile::{Timer, is_timed};
use crate::team::Place;
use crate::{Device, Error, Result, host, nsight};

/// The caller's end of a program's host channels.
///
/// Its methods run on the stream's thread. They may use the device from that thread, but must not wait for another
/// thread that does.
pub trait HostChannels: Send + Sync {
    fn send(&self, channel: i64, value: Literal) -> Result<()>;

    /// The bytes of an array of type `ty`.
    fn receive(&self, channel: i64, ty: &TensorType) -> Result<Vec<u8>>;
}

/// One execution of a program.
pub(crate) struct Run<'a> {
    pub device: &'a Device,
    pub module: &'a dyn Module,
    pub bindings: &'a Bindings,
    pub channels: Option<&'a dyn HostChannels>,
    /// `None` if the program has no foreign call.
    pub calls: Option<&'a Calls>,
    /// `None` on one device, if the program has no collective.
    pub place: Option<&'a Place>,
    pub joins: &'a Joins,
    pub timer: Option<&'a dyn Timer>,
    pub traces: bool,
    pub may_replay: bool,
}

/// The asynchronous calls that the stream has not yet waited for, the oldest first. `None` is one that needs no waiting.
type InFlight = VecDeque<Option<Box<dyn Underway>>>;

impl Run<'_> {
    pub fn sequence(&self, thunks: &[Thunk]) -> Result<()> {
        let mut in_flight = InFlight::new();
        let issued = self.issue(thunks, &mut in_flight);
        // Even after a failure, since the memory is about to be released.
        issued.and(join(&mut in_flight, 0))
    }

    fn issue(&self, mut thunks: &[Thunk], in_flight: &mut InFlight) -> Result<()> {
        while let Some(first) = thunks.first() {
            if !in_flight.is_empty()
                && let Some(left) = self.joins.before(first)
            {
                join(in_flight, left)?;
            }
            let replayed = match self.timer {
                _ if !self.may_replay => 0,
                Some(timer) => timer.replay(thunks, self.bindings)?,
                None => self.module.replay(thunks, self.bindings)?,
            };
            if replayed == 0 {
                match self.timer {
                    Some(timer) if is_timed(first) && timer.allows_overlap() => {
                        timer.time(first, &mut || self.thunk(first, in_flight))?
                    }
                    Some(timer) if is_timed(first) => timer.time(first, &mut || self.to_the_end(first))?,
                    _ => self.thunk(first, in_flight)?,
                }
            } else if self.traces {
                self.device.api_trace().record_replay(&thunks[..replayed]);
            }
            thunks = &thunks[replayed.max(1)..];
        }
        Ok(())
    }

    /// Issues a thunk so that it overlaps with nothing.
    fn to_the_end(&self, thunk: &Thunk) -> Result<()> {
        let mut in_flight = InFlight::new();
        self.thunk(thunk, &mut in_flight)?;
        join(&mut in_flight, 0)
    }

    fn thunk(&self, thunk: &Thunk, in_flight: &mut InFlight) -> Result<()> {
        let (stream, bindings) = (self.device.stream(), self.bindings);
        let name = |error: Error| error.within(format_args!("thunk {} ({})", thunk.info.id, thunk.info.annotation));
        let _range = nsight::range(|| format!("{}: {}", thunk.info.id, thunk.info.annotation));
        if self.traces {
            self.device.api_trace().record_thunk(thunk);
        }
        match &thunk.kind {
            ThunkKind::Sequential(body) => self.sequence(&body.thunks),
            ThunkKind::Kernel(launch) => self.module.launch(launch, bindings).map_err(name),
            ThunkKind::Call { callee: Callee::Collective(collective), operands, results } => {
                self.exchange(collective, operands, results).map(|started| in_flight.push_back(started)).map_err(name)
            }
            ThunkKind::Call { callee: Callee::Transfer(transfer), operands, results } => {
                self.transfer(transfer, operands, results[0]).map(|started| in_flight.push_back(started)).map_err(name)
            }
            ThunkKind::Call { callee: Callee::DeviceIndex, results, .. } => {
                let index = self.place.map_or(0, Place::index) as u32;
                stream.upload(&index.to_le_bytes(), bindings.region(results[0]))
            }
            ThunkKind::Call { callee: Callee::Foreign(_), results, .. } if let Some(calls) = self.calls => {
                calls.execute(thunk, results, bindings)
            }
            ThunkKind::Call { callee, operands, results }
                if let Some(solver) = callee.solver_on_host().filter(|_| !self.device.target().is_host()) =>
            {
                host::solve_for_gpu(stream, solver, operands, results, bindings).map_err(name)
            }
            ThunkKind::Call { callee, operands, results } => {
                self.module.call(callee, operands, results, bindings).map_err(name)
            }
            ThunkKind::Copy { source, destination } => {
                stream.copy(bindings.region(*source), bindings.region(*destination))
            }
            ThunkKind::While { condition, predicate, body } => loop {
                self.sequence(&condition.thunks)?;
                if self.read(*predicate).map_err(name)? == [0] {
                    return Ok(());
                }
                self.sequence(&body.thunks)?;
            },
            ThunkKind::Repeat { count, body } => (0..*count).try_for_each(|_| self.sequence(&body.thunks)),
            ThunkKind::Conditional { index, branches } => {
                let index = u32::from_le_bytes(self.read(*index).map_err(name)?) as usize;
                self.sequence(&branches[index.min(branches.len() - 1)].thunks)
            }
            ThunkKind::HostSend { channel, ty, source } => self.send(*channel, ty, *source),
            ThunkKind::HostRecv { channel, ty, destination } => self.receive(*channel, ty, *destination),
        }
    }

    fn exchange(
        &self,
        collective: &Collective,
        operands: &[Slice],
        results: &[Slice],
    ) -> Result<Option<Box<dyn Underway>>> {
        let regions = |slices: &[Slice]| slices.iter().map(|&slice| self.bindings.region(slice)).collect::<Vec<_>>();
        let place = self.place.ok_or_else(|| Error::internal("the execution has no place in a team"))?;
        place.exchange(collective, &regions(operands), &regions(results))
    }

    fn transfer(&self, transfer: &Transfer, operands: &[Slice], result: Slice) -> Result<Option<Box<dyn Underway>>> {
        let Some(source) = operands.get(transfer.source()) else { return Ok(None) };
        let index = match transfer.rows().map(|rows| rows.first) {
            Some(FirstRow::Operand(element)) => {
                Some(self.download(&TensorType::scalar(element), operands[operands.len() - 1])?.integer_at(0))
            }
            _ => None,
        };
        let [from, to] = transfer.ranges(index);
        self.device.stream().transfer(self.bindings.region(source.part(from)), self.bindings.region(result.part(to)))
    }

    fn read<const BYTES: usize>(&self, slice: Slice) -> Result<[u8; BYTES]> {
        let mut bytes = [0; BYTES];
        self.device.stream().download(self.bindings.region(Slice { bytes: BYTES, ..slice }), &mut bytes)?;
        Ok(bytes)
    }

    fn download(&self, ty: &TensorType, source: Slice) -> Result<Literal> {
        let mut bytes = vec![0; ty.bytes()];
        if !bytes.is_empty() {
            self.device.stream().download(self.bindings.region(Slice { bytes: ty.bytes(), ..source }), &mut bytes)?;
        }
        Ok(Literal::new(ty.clone(), bytes))
    }

    fn send(&self, channel: i64, ty: &TensorType, source: Slice) -> Result<()> {
        let value = self.download(ty, source)?;
        self.device.queue().suspend(|| self.channels()?.send(channel, value))
    }

    fn receive(&self, channel: i64, ty: &TensorType, destination: Slice) -> Result<()> {
        let bytes = self.device.queue().suspend(|| self.channels()?.receive(channel, ty))?;
        match bytes.len() {
            size if size != ty.bytes() => {
                Err(Error::invalid_argument(format!("host channel {channel} gave {size} bytes for a {ty}")))
            }
            0 => Ok(()),
            size => self.device.stream().upload(&bytes, self.bindings.region(Slice { bytes: size, ..destination })),
        }
    }

    fn channels(&self) -> Result<&dyn HostChannels> {
        self.channels
            .ok_or_else(|| Error::invalid_argument("the program has host callbacks, which run only through JAX"))
    }
}

/// Has the stream wait for all but the `left` latest.
fn join(in_flight: &mut InFlight, left: usize) -> Result<()> {
    in_flight.drain(..in_flight.len().saturating_sub(left)).flatten().try_for_each(Underway::join)
}
