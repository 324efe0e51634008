//! Runs a partitioned program on a [`Team`]: the devices that execute it together and exchange arrays by collectives.

mod place;
mod reduce;
mod rendezvous;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::place::Place;
use self::place::Roster;
use crate::communicator::Connector;
use crate::{Buffer, Device, Error, Execution, HostChannels, LoadedProgram, Result, queue};

/// A program, loaded on those of its devices that are in this process.
pub struct Team {
    roster: Arc<Roster>,
    /// In the order of their device indices.
    loaded: Vec<LoadedProgram>,
}

/// One of a team's devices.
#[derive(Clone)]
pub struct Member {
    /// Its number among the devices of all processes.
    pub id: usize,
    /// `None` if it is in another process.
    pub device: Option<Device>,
}

/// What an execution gives one device.
pub struct Call {
    pub arguments: Vec<Buffer>,
    pub channels: Option<Arc<dyn HostChannels>>,
}

/// Held to submit work that involves several devices. All queues then have such work in one order, so that no two jobs
/// wait for each other.
pub(crate) fn in_order() -> MutexGuard<'static, ()> {
    static ORDER: Mutex<()> = Mutex::new(());
    ORDER.lock()
}

impl Team {
    /// Loads the program of `loaded` on the other devices. `members` are in the order of their device indices.
    pub fn new(loaded: &LoadedProgram, members: Vec<Member>, connector: Option<Arc<Connector>>) -> Result<Self> {
        let program = loaded.program();
        let (name, wanted, given) = (&program.name, program.devices(), members.len());
        if wanted != given {
            return Err(Error::invalid_argument(format!("{name} is a program for {wanted} devices, not for {given}")));
        }
        let is_repeated = |&index: &usize| members[..index].iter().any(|other| other.id == members[index].id);
        if let Some(index) = (0..given).find(is_repeated) {
            return Err(Error::invalid_argument(format!("device {} is assigned twice", members[index].id)));
        }
        let load = |device: &Device| match device == loaded.device() {
            true => Ok(loaded.clone()),
            false => device.load(program.clone()),
        };
        let loaded = members.iter().flat_map(|member| &member.device).map(load).collect::<Result<_>>()?;
        Ok(Self { roster: Arc::new(Roster::new(members, connector)), loaded })
    }

    /// Like [`LoadedProgram::execute`], with a call for each device in this process. It starts on all, or on none.
    pub fn execute(&self, calls: &mut [Call]) -> Result<Vec<Execution>> {
        let (wanted, given) = (self.loaded.len(), calls.len());
        if wanted != given {
            return Err(Error::invalid_argument(format!("a program on {wanted} devices got arguments for {given}")));
        }
        if let ([loaded], [call], 1) = (&self.loaded[..], &mut *calls, self.roster.members.len()) {
            return Ok(vec![loaded.execute(&mut call.arguments, call.channels.take())?]);
        }
        if queue::is_in_handler() {
            return Err(Error::invalid_argument("a host callback cannot run a program on several devices"));
        }
        let starts = self.loaded.iter().zip(&mut *calls).zip(Place::all(&self.roster));
        let jobs =
            starts.map(|((loaded, call), place)| loaded.job(&mut call.arguments, call.channels.take(), Some(place)));
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        calls.iter_mut().for_each(|call| call.arguments.clear());
        let _order = in_order();
        Ok(self.loaded.iter().zip(jobs).map(|(loaded, job)| loaded.submit(job, false)).collect())
    }
}
