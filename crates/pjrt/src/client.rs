//! The plugin as a whole, and its clients.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use ferrox::unstable;

use crate::abi::{Address, List, Out, Text, Unused};
use crate::device::{Device, Memory};
use crate::error::{Code, Error, Result};
use crate::named_value::NamedValue;
use crate::scopes;

pub struct Client {
    devices: Vec<Arc<Device>>,
    device_addresses: Vec<Address<Device>>,
    memory_addresses: Vec<Address<Memory>>,
}

impl Client {
    pub fn device(&self, id: i64) -> Result<&Arc<Device>> {
        let device = usize::try_from(id).ok().and_then(|id| self.devices.get(id));
        device.ok_or_else(|| Error::new(Code::NotFound, format!("there is no device {id}")))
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

/// The option `library_directories` lists, as PATH does, where to look first for NVIDIA's libraries.
pub fn create(options: &[NamedValue], _key_value_store: Out<[usize; 4]>, client: Out<Box<Client>>) -> Result<()> {
    for option in options {
        match option.name()? {
            b"library_directories" => {
                let directories = std::env::split_paths(OsStr::from_bytes(option.text()?));
                unstable::add_library_directories(directories.filter(|path| !path.as_os_str().is_empty()));
            }
            b"num_nodes" if option.integer()? > 1 => return Err(Error::unimplemented("running in several processes")),
            _ => {}
        }
    }
    let inner = ferrox::Client::new()?;
    let devices: Vec<_> = (0..).zip(inner.devices()).map(|(id, device)| Device::new(id, device.clone())).collect();
    scopes::set_device(&devices[0]);
    client.set(Box::new(Client {
        device_addresses: devices.iter().map(|device| Address::of(&**device)).collect(),
        memory_addresses: devices
            .iter()
            .flat_map(|device| &device.memories)
            .map(|memory| Address::of(&**memory))
            .collect(),
        devices,
    }));
    Ok(())
}

pub fn platform_name(_client: Unused, name: Out<Text>) -> Result<()> {
    name.lend(b"ferrox");
    Ok(())
}

pub fn platform_version(_client: Unused, version: Out<Text>) -> Result<()> {
    version.lend(concat!("ferrox ", env!("CARGO_PKG_VERSION")).as_bytes());
    Ok(())
}

pub fn devices(client: &Client, devices: Out<List<Address<Device>>>) -> Result<()> {
    devices.lend(&client.device_addresses);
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

pub fn default_device_assignment(
    _client: Unused,
    replicas: i32,
    partitions: i32,
    capacity: usize,
    first: Address<i32>,
) -> Result<()> {
    crate::options::require_one_device(replicas.into(), partitions.into())?;
    if capacity == 0 {
        return Err(Error::invalid("there is no room for a device assignment"));
    }
    // SAFETY: the caller's array has `capacity` elements.
    unsafe { first.fill([0]) }
}
