//! Joins this process to a job of several processes, which tell each other about their devices.

use std::sync::Arc;

use ferrox_runtime::cluster::{self, Store};
use ferrox_runtime::communicator::Connector;

use crate::error::guarded;
use crate::{Device, Result};

#[derive(Clone)]
pub struct Cluster(Arc<cluster::Cluster>);

impl Cluster {
    pub fn alone() -> Result<Self> {
        guarded(cluster::Cluster::alone).map(|inner| Self(Arc::new(inner)))
    }

    /// As the `process`th of `processes`, which share `store`.
    pub fn join(store: Arc<dyn Store>, process: usize, processes: usize) -> Result<Self> {
        guarded(|| cluster::Cluster::join(store, process, processes)).map(|inner| Self(Arc::new(inner)))
    }

    pub fn process(&self) -> usize {
        self.0.process()
    }

    /// Whether a process has been lost, or this one has left the others waiting.
    pub fn has_failed(&self) -> bool {
        self.0.has_failed()
    }

    /// Waits for every process, and gives the process and the name of each device, in the order of their ids.
    pub fn share_devices(&self, own: &[Device]) -> Result<Vec<(usize, String)>> {
        let names = own.iter().map(Device::name).collect::<Vec<_>>().join("\n");
        let lists = guarded(|| self.0.gather("the exchange of devices", names.as_bytes()))?;
        let devices = |(process, names): (usize, &Vec<u8>)| -> Vec<_> {
            String::from_utf8_lossy(names).lines().map(|name| (process, name.into())).collect()
        };
        Ok(lists.iter().enumerate().flat_map(devices).collect())
    }

    /// `owners` has the process of each device id.
    pub fn connector(&self, owners: Vec<usize>) -> Arc<Connector> {
        Arc::new(Connector::new(self.0.clone(), owners))
    }
}
