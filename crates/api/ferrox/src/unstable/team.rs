//! Runs one executable on a team: the devices, in this process or others, over which it is partitioned.

use std::sync::Arc;

use ferrox_ir::Partitioning;
use ferrox_runtime as runtime;
use ferrox_runtime::communicator::Connector;

use super::{Adapter, HostChannels};
use crate::error::guarded;
use crate::{Buffer, Device, Event, Executable, Result};

/// An executable, loaded on each of its devices that is in this process.
pub struct Team(runtime::Team);

/// What an execution gives one device.
pub struct Call<C> {
    pub arguments: Vec<Buffer>,
    pub channels: Option<C>,
}

impl Team {
    /// `members` has, for each device index, the device's id among all processes, and the device if it is in this one.
    pub fn new<'a>(
        executable: &Executable,
        members: impl IntoIterator<Item = (usize, Option<&'a Device>)>,
        connector: Option<Arc<Connector>>,
    ) -> Result<Self> {
        let member =
            |(id, device): (_, Option<&Device>)| runtime::Member { id, device: device.map(|d| d.inner.clone()) };
        let members = members.into_iter().map(member).collect();
        guarded(|| runtime::Team::new(&executable.0.loaded, members, connector)).map(Self)
    }

    /// Like [`Executable::execute`], with a call for each device in this process, each of which gives its results and
    /// an event for the whole. A failure leaves the arguments as they were.
    pub fn execute(&self, calls: &mut [Call<impl HostChannels>]) -> Result<Vec<(Vec<Buffer>, Event)>> {
        let inner = calls.iter_mut().map(|call| runtime::Call {
            arguments: std::mem::take(&mut call.arguments).into_iter().map(|argument| argument.0).collect(),
            channels: call.channels.take().map(|channels| Arc::new(Adapter(channels)) as _),
        });
        let mut inner: Vec<_> = inner.collect();
        let executions = guarded(|| self.0.execute(&mut inner));
        for (call, inner) in calls.iter_mut().zip(inner) {
            call.arguments = inner.arguments.into_iter().map(Buffer).collect();
        }
        let outcome = |runtime::Execution { results, done }| (results.into_iter().map(Buffer).collect(), Event(done));
        Ok(executions?.into_iter().map(outcome).collect())
    }
}

/// How the program's arrays are shared out, if it is for several devices.
pub fn partitioning(executable: &Executable) -> Option<&Partitioning> {
    executable.0.loaded.program().partitioning.as_ref()
}

/// Refuses a program for several devices.
pub fn for_one_device(executable: Executable) -> Result<Executable> {
    guarded(|| executable.0.loaded.require_one_device()).map(|()| executable)
}
