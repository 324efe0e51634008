//! How the devices of a group exchange arrays.
//!
//! A group whose devices are all in this process, and on one card or on the host, needs no [`Connector`].

use std::sync::Arc;

use ferrox_ir::Collective;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::cluster::{Cluster, Party};
use crate::memory::Region;
use crate::{Device, Error, Result};

/// One device's end of a group. It is used from that device's own thread, by one execution at a time.
pub trait Communicator: Send + Sync {
    /// Issues this device's part: to its stream, or else behind that stream's work so far, to be joined later. The
    /// regions hold the types of the collective's signature.
    fn exchange(
        &self,
        collective: &Collective,
        operands: &[Region],
        results: &[Region],
    ) -> Result<Option<Box<dyn Underway>>>;

    /// The execution has failed on this device, which will reach no more of its collectives. The others must not
    /// wait for it for ever.
    fn abort(&self, cause: &Error);
}

/// A collective or a transfer that runs beside its device's stream.
pub trait Underway {
    /// Has the stream's later work wait for it.
    fn join(self: Box<Self>) -> Result<()>;
}

/// Makes the communicators of groups that span cards or processes, and keeps them.
pub struct Connector {
    cluster: Arc<Cluster>,
    /// The process of each device id.
    owners: Vec<usize>,
    made: Mutex<FxHashMap<Seat, Arc<dyn Communicator>>>,
}

/// A group's device ids, and a rank.
type Seat = (Vec<usize>, usize);

/// A group that spans cards or processes, as one of its devices sees it.
pub struct Group {
    cluster: Arc<Cluster>,
    party: Party,
    rank: usize,
}

impl Connector {
    pub fn new(cluster: Arc<Cluster>, owners: Vec<usize>) -> Self {
        Self { cluster, owners, made: Mutex::default() }
    }

    /// The communicator of `device`, whose id is `ids[rank]`. Ids count the devices of all processes.
    ///
    /// All members ask in the same order, each from its own thread, and the first time they wait for each other.
    pub(crate) fn connect(&self, device: &Device, ids: &[usize], rank: usize) -> Result<Arc<dyn Communicator>> {
        let seat = (ids.to_vec(), rank);
        if let Some(communicator) = self.made.lock().get(&seat) {
            return Ok(communicator.clone());
        }
        let owners = ids.iter().map(|&id| self.owners[id]).collect();
        let party = Party { subject: format!("a collective of devices {ids:?}"), owners };
        let communicator = device.executor().connect(Group { cluster: self.cluster.clone(), party, rank })?;
        self.made.lock().insert(seat, communicator.clone());
        Ok(communicator)
    }
}

impl Group {
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.party.owners.len()
    }

    /// Gives every rank what `make` gives the first. A group may do this once.
    pub fn broadcast(&self, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        if self.rank == 0 {
            self.cluster.put(&self.party.subject, &make()?)?;
        }
        self.wait_for(|| self.cluster.get(&self.party.subject))
    }

    /// Polls for something that needs the other ranks. If that fails or takes too long, the error names those missing.
    pub fn wait_for<T>(&self, poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        self.cluster.wait_for(&self.party, poll)
    }

    /// The error for a failure that may be another rank's doing.
    pub fn fail(&self, cause: &Error) -> Error {
        self.cluster.fail(&self.party, cause.message())
    }

    /// Tells the others of a failure that is this rank's own.
    pub fn leave(&self, cause: &Error) -> Error {
        self.cluster.leave(cause)
    }
}
