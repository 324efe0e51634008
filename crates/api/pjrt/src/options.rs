//! The few fields of XLA's `CompileOptionsProto` that Ferrox reads.

use prost::Message;

use crate::client::Client;
use crate::error::{Error, Result};

#[derive(Message)]
struct CompileOptions {
    #[prost(message, tag = 3)]
    build: Option<BuildOptions>,
}

#[derive(Message)]
struct BuildOptions {
    #[prost(int64, tag = 4)]
    replicas: i64,
    #[prost(int64, tag = 5)]
    partitions: i64,
    #[prost(message, tag = 9)]
    assignment: Option<DeviceAssignment>,
}

#[derive(Message)]
struct DeviceAssignment {
    #[prost(int32, tag = 1)]
    replicas: i32,
    #[prost(int32, tag = 2)]
    partitions: i32,
    #[prost(message, repeated, tag = 3)]
    devices: Vec<PartitionDevices>,
}

#[derive(Message)]
struct PartitionDevices {
    #[prost(int64, repeated, tag = 1)]
    ids: Vec<i64>,
}

/// JAX expresses all parallelism as partitions.
pub fn require_one_replica(replicas: i64) -> Result<()> {
    if replicas > 1 {
        return Err(Error::unimplemented(&format!("programs of {replicas} replicas")));
    }
    Ok(())
}

/// The id of each partition's device, as serialised options assign them.
pub fn assigned_devices(client: &Client, options: &[u8]) -> Result<Vec<i64>> {
    let options =
        CompileOptions::decode(options).map_err(|error| Error::invalid(format!("compile options: {error}")))?;
    let build = options.build.unwrap_or_default();
    require_one_replica(build.replicas)?;
    let ids: Vec<_> = build.assignment.unwrap_or_default().devices.into_iter().flat_map(|row| row.ids).collect();
    if ids.is_empty() { client.default_assignment(build.partitions) } else { Ok(ids) }
}

/// A serialised `DeviceAssignmentProto`.
pub fn assignment(ids: &[i64]) -> Vec<u8> {
    let devices = ids.iter().map(|&id| PartitionDevices { ids: vec![id] }).collect();
    DeviceAssignment { replicas: 1, partitions: ids.len() as i32, devices }.encode_to_vec()
}
