//! Implements the PJRT calls that concern the plugin as a whole, and those that create and query a client.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use ferrox::Backend;
use ferrox::unstable::{self, Cluster, DeviceChoice};
use parking_lot::Mutex;

use crate::abi::{Address, List, Out, Text};
use crate::description::Description;
use crate::device::{Device, Memory};
use crate::error::{Code, Error, Result};
use crate::named_value::NamedValue;
use crate::open_devices;
use crate::store::{Callback, Put, Store, TryGet};

/// That of the newest client of several processes.
static CLUSTER: Mutex<Option<Cluster>> = Mutex::new(None);

pub struct Client {
    /// Those of all processes, by id.
    devices: Devices,
    /// Those of this process.
    addressable: Devices,
    platform: &'static str,
    memory_addresses: Vec<Address<Memory>>,
    /// For groups that span cards or processes.
    pub connector: Arc<unstable::Connector>,
    process: i32,
    store: Option<Arc<Store>>,
}

struct Devices {
    list: Vec<Arc<Device>>,
    addresses: Vec<Address<Device>>,
}

impl Devices {
    fn new(list: Vec<Arc<Device>>) -> Self {
        Self { addresses: list.iter().map(|device| Address::of(&**device)).collect(), list }
    }
}

impl Client {
    pub fn device(&self, id: i64) -> Result<&Arc<Device>> {
        usize::try_from(id).ok().and_then(|id| self.devices.list.get(id)).ok_or_else(|| no_device(id))
    }

    /// The first of this process's devices, of which there is at least one.
    pub fn default_device(&self) -> &Arc<Device> {
        &self.addressable.list[0]
    }

    /// The ids of the devices that run a program of so many partitions, unless the caller chooses others.
    pub fn default_assignment(&self, partitions: i64) -> Result<Vec<i64>> {
        if partitions <= 1 {
            return Ok(vec![self.default_device().id.into()]);
        }
        self.device(partitions - 1)?;
        Ok((0..partitions).collect())
    }
}

fn no_device(id: i64) -> Error {
    Error::new(Code::NotFound, format!("there is no device {id}"))
}

impl Drop for Client {
    fn drop(&mut self) {
        self.store.iter().for_each(|store| store.close());
    }
}

pub fn initialize_plugin() -> Result<()> {
    // A panic reaches the caller as an error, so printing it too would be noise. The hook is this library's own.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    Ok(())
}

pub fn plugin_attributes(attributes: Out<List<NamedValue>>) -> Result<()> {
    static ATTRIBUTES: [NamedValue; 1] =
        [NamedValue::integers("stablehlo_current_version", &unstable::STABLEHLO_VERSION)];
    attributes.lend(&ATTRIBUTES);
    Ok(())
}

#[derive(Default)]
struct Options {
    process: usize,
    processes: usize,
    devices: DeviceChoice,
    answers_as_cuda: bool,
}

impl Options {
    /// `library_directories` lists, as PATH does, where to look first for NVIDIA's libraries. `visible_cards` is `all`,
    /// or numbers between commas. `cpu_devices` is how many devices the CPU has, unless a setting says otherwise. With
    /// `answers_as_cuda`, the platform of a GPU or of the simulator is named `cuda`.
    fn read(options: &[NamedValue]) -> Result<Self> {
        let mut read = Self::default();
        for option in options {
            let count = || usize::try_from(option.integer()?).map_err(|_| Error::invalid("a count is negative"));
            match option.name()? {
                b"library_directories" => {
                    let directories = std::env::split_paths(OsStr::from_bytes(option.text()?));
                    unstable::add_library_directories(directories.filter(|path| !path.as_os_str().is_empty()));
                }
                b"visible_cards" if option.text()? != b"all" => {
                    let list = String::from_utf8_lossy(option.text()?);
                    let refusal = || Error::invalid(format!("the visible cards, {list:?}, must be different numbers"));
                    for card in list.split(',') {
                        let card = card.trim().parse().ok().filter(|card| !read.devices.cards.contains(card));
                        read.devices.cards.push(card.ok_or_else(refusal)?);
                    }
                }
                b"cpu_devices" => read.devices.cpu_devices = Some(count()?),
                b"answers_as_cuda" => read.answers_as_cuda = count()? != 0,
                b"node_id" => read.process = count()?,
                b"num_nodes" => read.processes = count()?,
                _ => {}
            }
        }
        Ok(read)
    }
}

pub fn create(
    options: &[NamedValue],
    _blocking_get: Out<[usize; 2]>,
    put: &mut MaybeUninit<Callback<Put>>,
    client: Out<Box<Client>>,
    try_get: &mut MaybeUninit<Callback<TryGet>>,
) -> Result<()> {
    let Options { process, processes, devices, answers_as_cuda } = Options::read(options)?;
    let inner = unstable::open_client(&devices)?;
    let first = &inner.devices()[0];
    let platform = if answers_as_cuda && first.backend() != Backend::Cpu { "cuda" } else { "ferrox" };
    // SAFETY: the caller of a client of several processes sets the store's callbacks.
    let store =
        (processes > 1).then(|| Arc::new(unsafe { Store::new(put.assume_init_read(), try_get.assume_init_read()) }));
    let cluster = match &store {
        Some(store) => CLUSTER.lock().insert(Cluster::join(store.clone(), process, processes)?).clone(),
        None => Cluster::alone()?,
    };
    let (all, process) = (cluster.share_devices(inner.devices())?, cluster.process());
    let mut own = local_ids(inner.devices()).into_iter().zip(inner.devices().iter().cloned());
    let device = |(id, (owner, name)): (i32, &(usize, String))| {
        let local = if *owner == process { own.next() } else { None };
        // Of another process's device only the name is known, which tells whether it is like the first of this one.
        let model = local.as_ref().map(|(_, inner)| inner).or((first.name() == name).then_some(first));
        let description = Description::new(id, platform, name, model, local.is_some());
        Device::new(id, *owner as i32, description, local)
    };
    let devices: Vec<_> = (0..).zip(&all).map(device).collect();
    let addressable: Vec<_> = devices.iter().filter(|device| device.inner().is_ok()).cloned().collect();
    open_devices::set(&addressable);
    let memories = addressable.iter().flat_map(|device| &device.memories);
    client.set(Box::new(Client {
        memory_addresses: memories.map(|memory| Address::of(&**memory)).collect(),
        addressable: Devices::new(addressable),
        devices: Devices::new(devices),
        platform,
        connector: cluster.connector(all.into_iter().map(|(owner, _)| owner).collect()),
        process: process as i32,
        store,
    }));
    Ok(())
}

/// DLPack names a card by CUDA's number for it, and JAX takes that for the local id. Devices that share a card, or have
/// none, are counted instead.
fn local_ids(devices: &[ferrox::Device]) -> Vec<i32> {
    let cards: BTreeSet<_> = devices.iter().filter_map(unstable::card).collect();
    let card = |device| unstable::card(device).filter(|_| cards.len() == devices.len());
    devices.iter().enumerate().map(|(index, device)| card(device).unwrap_or(index) as i32).collect()
}

/// Whether the processes can no longer all meet.
#[unsafe(no_mangle)]
extern "C" fn ferrox_has_lost_a_process() -> bool {
    CLUSTER.lock().as_ref().is_some_and(Cluster::has_failed)
}

/// The caller aborts if this is refused. Its news of a death comes only after its own long timeout, so a roll call
/// finds lost processes instead.
pub fn update_processes() -> Result<()> {
    Ok(())
}

pub fn process_index(client: &Client, index: Out<i32>) -> Result<()> {
    index.set(client.process);
    Ok(())
}

pub fn platform_name(client: &Client, name: Out<Text>) -> Result<()> {
    name.lend(client.platform.as_bytes());
    Ok(())
}

/// JAX hashes this into the keys of its cache, and looks in it for `cuda` to tell NVIDIA's GPUs from others.
pub fn platform_version(client: &Client, version: Out<Text>) -> Result<()> {
    version.lend(match client.default_device().inner()?.backend() {
        Backend::Cpu => concat!("ferrox ", env!("CARGO_PKG_VERSION")).as_bytes(),
        _ => concat!("ferrox ", env!("CARGO_PKG_VERSION"), " on cuda").as_bytes(),
    });
    Ok(())
}

pub fn devices(client: &Client, devices: Out<List<Address<Device>>>) -> Result<()> {
    devices.lend(&client.devices.addresses);
    Ok(())
}

pub fn addressable_devices(client: &Client, devices: Out<List<Address<Device>>>) -> Result<()> {
    devices.lend(&client.addressable.addresses);
    Ok(())
}

pub fn memories(client: &Client, memories: Out<List<Address<Memory>>>) -> Result<()> {
    memories.lend(&client.memory_addresses);
    Ok(())
}

pub fn look_up_device(client: &Client, id: i32, device: Out<Address<Device>>) -> Result<()> {
    device.set(Address::of(&**client.device(id.into())?));
    Ok(())
}

pub fn look_up_addressable_device(client: &Client, local_id: i32, device: Out<Address<Device>>) -> Result<()> {
    let found = client.addressable.list.iter().find(|device| device.local_id() == Some(local_id));
    device.set(Address::of(&**found.ok_or_else(|| no_device(local_id.into()))?));
    Ok(())
}

pub fn default_device_assignment(
    client: &Client,
    replicas: i32,
    partitions: i32,
    capacity: usize,
    first: Address<i32>,
) -> Result<()> {
    crate::options::require_one_replica(replicas.into())?;
    let ids = client.default_assignment(partitions.into())?;
    if capacity < ids.len() {
        return Err(Error::invalid("there is no room for a device assignment"));
    }
    // SAFETY: the caller's array has `capacity` elements.
    unsafe { first.fill(ids.into_iter().map(|id| id as i32)) }
}
