//! Collectives among the devices of one process, through the host's memory.
//!
//! Each device sends its operands to all of its group, and makes its own results from what it receives. An execution
//! has channels of its own, which close as it ends on each device, so nobody waits for one that has failed.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};

use ferrox_ir::{Collective, ElementType, Exchange};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::reduce::reduce;
use crate::communicator::{Communicator, Underway};
use crate::memory::Region;
use crate::{Device, Error, Result};

/// From here on, sharing out the work of an all-reduce gains more than a second meeting costs.
const LEAST_SHARED_BYTES: usize = 64 << 10;

/// What a device brings to a collective.
pub(super) struct Parcel {
    exchange: Exchange,
    pieces: Vec<(ElementType, usize)>,
    operands: Vec<Vec<u8>>,
}

impl Parcel {
    /// For a meeting that exchanges nothing.
    pub fn empty() -> Self {
        Self { exchange: Exchange::AllGather, pieces: Vec::new(), operands: Vec::new() }
    }
}

/// One device's channels to and from each device index.
#[derive(Default)]
pub(super) struct Mailbox {
    outgoing: FxHashMap<usize, Sender<Arc<Parcel>>>,
    incoming: FxHashMap<usize, Mutex<Receiver<Arc<Parcel>>>>,
    /// The execution's first, on any device.
    failure: Arc<OnceLock<Error>>,
}

impl Mailbox {
    pub fn linked(indices: Vec<usize>) -> Vec<(usize, Self)> {
        let failure = Arc::<OnceLock<_>>::default();
        let empty = |&index| (index, Self { failure: failure.clone(), ..Self::default() });
        let mut all: Vec<_> = indices.iter().map(empty).collect();
        for from in 0..all.len() {
            for to in 0..all.len() {
                let (sender, receiver) = mpsc::channel();
                all[from].1.outgoing.insert(indices[to], sender);
                all[to].1.incoming.insert(indices[from], receiver.into());
            }
        }
        all
    }

    /// Sends a parcel to the device indices in `group`, whose ids are `ids`, and gives the parcel of each.
    pub fn meet(&self, group: &[usize], ids: &[usize], own: Parcel) -> Result<Vec<Arc<Parcel>>> {
        let own = Arc::new(own);
        // A device that has gone is noticed below.
        group.iter().for_each(|index| _ = self.outgoing[index].send(own.clone()));
        let receive = |(index, id): (&usize, &usize)| match self.incoming[index].lock().recv() {
            Ok(parcel) if parcel.exchange == own.exchange && parcel.pieces == own.pieces => Ok(parcel),
            Ok(_) => Err(Error::invalid_argument(format!("device {id} has reached a different collective"))),
            Err(_) => Err(self.failure.get().cloned().unwrap_or_else(|| {
                Error::invalid_argument(format!("device {id} has finished without reaching this collective"))
            })),
        };
        group.iter().zip(ids).map(receive).collect()
    }

    /// Tells the others why the device with this id will not come.
    pub fn fail(&self, id: usize, cause: &Error) {
        self.failure.get_or_init(|| cause.clone().within(format_args!("device {id}")));
    }
}

pub(super) struct Rendezvous {
    pub device: Device,
    pub mailbox: Arc<Mailbox>,
    /// Each rank's device index, and its id.
    pub group: Vec<usize>,
    pub ids: Vec<usize>,
    pub rank: usize,
}

impl Rendezvous {
    /// Gives each rank's parcel.
    fn meet(&self, collective: &Collective, operands: Vec<Vec<u8>>) -> Result<Vec<Arc<Parcel>>> {
        let own = Parcel { exchange: collective.exchange.clone(), pieces: collective.pieces.clone(), operands };
        self.mailbox.meet(&self.group, &self.ids, own)
    }

    /// Lays `pieces` one after another in `result`.
    fn upload_in_turn<'a>(&self, pieces: impl IntoIterator<Item = &'a [u8]>, result: Region) -> Result<()> {
        let mut offset = result.offset();
        for piece in pieces {
            self.device.stream().upload(piece, Region::new(result.memory(), offset, piece.len()))?;
            offset += piece.len();
        }
        Ok(())
    }
}

impl Communicator for Rendezvous {
    fn exchange(
        &self,
        collective: &Collective,
        operands: &[Region],
        results: &[Region],
    ) -> Result<Option<Box<dyn Underway>>> {
        let (stream, Collective { exchange, pieces, .. }) = (self.device.stream(), collective);
        let download = |&operand: &Region| {
            let mut bytes = vec![0; operand.bytes()];
            stream.download(operand, &mut bytes).map(|()| bytes)
        };
        let operands = operands.iter().map(download).collect::<Result<_>>()?;
        let parcels = self.meet(collective, operands)?;

        let [takes_all, _] = exchange.has_all_pieces();
        for (index, (&(element, count), &result)) in pieces.iter().zip(results).enumerate() {
            let bytes = count * element.bytes();
            let start = if takes_all { self.rank * bytes } else { 0 };
            let received: Vec<_> = parcels.iter().map(|parcel| &parcel.operands[index][start..][..bytes]).collect();
            match exchange {
                Exchange::AllReduce(op) if bytes >= LEAST_SHARED_BYTES => {
                    let [from, to] =
                        [self.rank, self.rank + 1].map(|rank| rank * count / received.len() * element.bytes());
                    let shares: Vec<_> = received.iter().map(|piece| &piece[from..to]).collect();
                    let reduced = self.meet(collective, vec![reduce(*op, element, &shares)?])?;
                    self.upload_in_turn(reduced.iter().map(|parcel| &parcel.operands[0][..]), result)?;
                }
                Exchange::AllReduce(op) | Exchange::ReduceScatter(op) => {
                    stream.upload(&reduce(*op, element, &received)?, result)?;
                }
                Exchange::AllGather | Exchange::AllToAll => self.upload_in_turn(received, result)?,
                Exchange::Fetch(sources) => match sources[self.rank] {
                    Some(source) => stream.upload(received[source], result)?,
                    None => stream.upload(&vec![0; bytes], result)?,
                },
            }
        }
        Ok(None)
    }

    /// The others notice that the mailbox has closed.
    fn abort(&self, _: &Error) {}
}
