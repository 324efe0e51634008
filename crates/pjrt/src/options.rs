//! The few fields of XLA's `CompileOptionsProto` that Ferrox reads.

use prost::Message;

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

pub fn require_one_device(replicas: i64, partitions: i64) -> Result<()> {
    if replicas > 1 || partitions > 1 {
        return Err(Error::unimplemented(&format!("programs of {replicas} replicas and {partitions} partitions")));
    }
    Ok(())
}

/// The device that serialised options assign, or the first.
pub fn assigned_device(options: &[u8]) -> Result<i64> {
    let options =
        CompileOptions::decode(options).map_err(|error| Error::invalid(format!("compile options: {error}")))?;
    let build = options.build.unwrap_or_default();
    require_one_device(build.replicas, build.partitions)?;
    Ok(build
        .assignment
        .into_iter()
        .flat_map(|assignment| assignment.devices)
        .flat_map(|row| row.ids)
        .next()
        .unwrap_or(0))
}

/// A serialised `DeviceAssignmentProto`.
pub fn assignment(device: i64) -> Vec<u8> {
    DeviceAssignment { replicas: 1, partitions: 1, devices: vec![PartitionDevices { ids: vec![device] }] }
        .encode_to_vec()
}
