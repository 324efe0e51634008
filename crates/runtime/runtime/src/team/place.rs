//! Holds one device's part in an execution of a team, with the communicators that its collectives use.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrox_ir::Collective;

use super::Member;
use super::rendezvous::{Mailbox, Parcel, Rendezvous};
use crate::communicator::{Communicator, Connector, Underway};
use crate::device_time::DeviceType;
use crate::handlers::next_run_id;
use crate::memory::Region;
use crate::{Device, Error, Result, ffi};

/// A back end loads code and builds graphs in the first executions of a program, up to this many.
const BUILDING_EXECUTIONS: usize = 2;

pub(super) struct Roster {
    /// By device index.
    pub members: Vec<Member>,
    connector: Option<Arc<Connector>>,
    executions: AtomicUsize,
}

impl Roster {
    pub fn new(members: Vec<Member>, connector: Option<Arc<Connector>>) -> Self {
        Self { members, connector, executions: AtomicUsize::new(0) }
    }
}

pub(crate) struct Place {
    roster: Arc<Roster>,
    index: usize,
    run_id: i64,
    is_building: bool,
    mailbox: Arc<Mailbox>,
    /// Each with its group's device indices.
    communicators: Vec<(Vec<usize>, Arc<dyn Communicator>)>,
}

impl Place {
    /// For one execution, the place of each member that is in this process.
    pub(super) fn all(roster: &Arc<Roster>) -> impl Iterator<Item = Self> {
        let present = (0..roster.members.len()).filter(|&index| roster.members[index].device.is_some());
        let (mailboxes, run_id) = (Mailbox::linked(present.collect()).into_iter(), next_run_id());
        let is_building = roster.executions.fetch_add(1, Ordering::Relaxed) < BUILDING_EXECUTIONS;
        mailboxes.map(move |(index, mailbox)| Self {
            roster: roster.clone(),
            index,
            run_id,
            is_building,
            mailbox: Arc::new(mailbox),
            communicators: Vec::new(),
        })
    }

    pub fn alone(device: &Device) -> Option<Self> {
        let members = vec![Member { id: 0, device: Some(device.clone()) }];
        Self::all(&Arc::new(Roster::new(members, None))).next()
    }

    pub fn index(&self) -> usize {
        self.index
    }

    /// The execution, as foreign calls see it.
    pub fn run(&self) -> ffi::Run {
        ffi::Run { id: self.run_id, partition: self.index, partitions: self.roster.members.len() }
    }

    /// Finds a communicator for this device's group in each of `groupings`.
    pub fn connect(&mut self, device: &Device, groupings: &[Vec<Vec<usize>>]) -> Result<()> {
        for group in groupings.iter().flatten() {
            let Some(rank) = group.iter().position(|&index| index == self.index) else { continue };
            if self.communicators.iter().all(|(known, _)| known != group) {
                self.communicators.push((group.clone(), self.communicator(device, group, rank)?));
            }
        }
        Ok(())
    }

    fn communicator(&self, device: &Device, group: &[usize], rank: usize) -> Result<Arc<dyn Communicator>> {
        let members = || group.iter().map(|&index| &self.roster.members[index]);
        let is_on_host = device.executor().device_type() == DeviceType::Cpu;
        let is_near = |other: &Device| is_on_host || other.ordinal() == device.ordinal();
        let ids: Vec<_> = members().map(|member| member.id).collect();
        match &self.roster.connector {
            Some(connector) if !members().all(|member| member.device.as_ref().is_some_and(is_near)) => {
                connector.connect(device, &ids, rank)
            }
            _ if members().all(|member| member.device.is_some()) => {
                let (device, mailbox) = (device.clone(), self.mailbox.clone());
                Ok(Arc::new(Rendezvous { device, mailbox, group: group.to_vec(), ids, rank }))
            }
            _ => Err(Error::unavailable(format!("nothing connects devices {ids:?}, which are in several processes"))),
        }
    }

    /// Waits until the devices of this process have all loaded their code and built their graphs. The driver may hang
    /// if one card does that while another is already in a collective with it.
    pub fn wait_for_initialisation(&self) -> Result<()> {
        let present = self.roster.members.iter().enumerate().filter(|(_, member)| member.device.is_some());
        let (group, ids): (Vec<_>, Vec<_>) = present.map(|(index, member)| (index, member.id)).unzip();
        if self.is_building { self.mailbox.meet(&group, &ids, Parcel::empty()).map(drop) } else { Ok(()) }
    }

    pub fn exchange(
        &self,
        collective: &Collective,
        operands: &[Region],
        results: &[Region],
    ) -> Result<Option<Box<dyn Underway>>> {
        let found = self.communicators.iter().find(|(group, _)| collective.groups.contains(group));
        let (_, communicator) = found.ok_or_else(|| Error::internal("no communicator was requested"))?;
        communicator.exchange(collective, operands, results)
    }

    pub fn abort(&self, cause: &Error) {
        self.mailbox.fail(self.roster.members[self.index].id, cause);
        self.communicators.iter().for_each(|(_, communicator)| communicator.abort(cause));
    }
}
