//! Converts `PartitionSpec`s to XLA's `OpSharding`s, from which JAX learns how a program's arrays are sharded.

use ferrox::unstable::{MeshAxis, PartitionSpec, Partitioning};
use prost::Message;

use crate::abi::{Address, Extension, Out, slot};
use crate::error::Result;
use crate::executable::Executable;

/// `OpSharding::OTHER`. The default is to replicate.
const TILED: i32 = 3;
const REPLICATED: i32 = 0;
const UNREDUCED: i32 = 6;

#[derive(Message, PartialEq)]
struct OpSharding {
    #[prost(int32, tag = 1)]
    kind: i32,
    #[prost(uint64, repeated, tag = 3)]
    parts: Vec<u64>,
    /// Device indices, as a row-major array of the shape `parts`.
    #[prost(uint64, repeated, tag = 4)]
    devices: Vec<u64>,
    /// If so, `parts` has one more axis than the array, along which devices have the same part.
    #[prost(bool, tag = 6)]
    has_copies: bool,
    /// Otherwise `parts` has one more axis for each of these, which says what the devices along it have.
    #[prost(int32, repeated, tag = 8)]
    subgroups: Vec<i32>,
}

impl OpSharding {
    fn of(spec: &PartitionSpec, unreduced: &[MeshAxis], devices: usize) -> Self {
        let axes = [&spec.0.concat()[..], unreduced].concat();
        let (terms, copies) = (MeshAxis::parts(unreduced), devices / MeshAxis::parts(&axes));
        if copies == devices {
            return Self::default();
        }
        let mut order: Vec<_> = (0..devices as u64).collect();
        order.sort_by_key(|&device| MeshAxis::part_of(&axes, device as usize));
        let further = [(terms, UNREDUCED), (copies, REPLICATED)].into_iter().filter(|&(count, _)| count > 1);
        let parts = spec.parts().into_iter().chain(further.clone().map(|(count, _)| count));
        Self {
            kind: TILED,
            parts: parts.map(|count| count as u64).collect(),
            devices: order,
            has_copies: copies > 1 && terms == 1,
            subgroups: further.filter(|_| terms > 1).map(|(_, kind)| kind).collect(),
        }
    }
}

/// Those of a program's parameters or results, with the arrays that are lent to the caller.
pub struct Shardings {
    _encoded: Vec<Vec<u8>>,
    starts: Vec<Address<u8>>,
    lengths: Vec<usize>,
}

impl Shardings {
    pub fn of_parameters(all: &Partitioning) -> Self {
        Self::new(&all.parameters, &all.unreduced[0], all.devices)
    }

    /// jaxlib takes no results for an empty tuple, and demands a sharding for that.
    pub fn of_results(all: &Partitioning) -> Self {
        match all.results.is_empty() {
            true => Self::new(&[PartitionSpec::replicated(0)], &[Vec::new()], all.devices),
            false => Self::new(&all.results, &all.unreduced[1], all.devices),
        }
    }

    fn new(specs: &[PartitionSpec], unreduced: &[Vec<MeshAxis>], devices: usize) -> Self {
        let encode = |(spec, unreduced): (_, &Vec<_>)| OpSharding::of(spec, unreduced, devices).encode_to_vec();
        let encoded: Vec<_> = specs.iter().zip(unreduced).map(encode).collect();
        let (starts, lengths) = encoded.iter().map(|bytes| (Address(bytes.as_ptr()), bytes.len())).unzip();
        Self { _encoded: encoded, starts, lengths }
    }
}

pub static SHARDINGS: Extension<2> = Extension::new(19, Address::NULL, [slot!(parameters), slot!(outputs)]);

fn parameters(
    executable: &Executable,
    count: Out<usize>,
    starts: Out<Address<Address<u8>>>,
    lengths: Out<Address<usize>>,
) -> Result<()> {
    lend(executable.parameter_shardings.as_ref(), count, starts, lengths)
}

fn outputs(
    executable: &Executable,
    count: Out<usize>,
    starts: Out<Address<Address<u8>>>,
    lengths: Out<Address<usize>>,
) -> Result<()> {
    lend(executable.output_shardings.as_ref(), count, starts, lengths)
}

fn lend(
    shardings: Option<&Shardings>,
    count: Out<usize>,
    starts: Out<Address<Address<u8>>>,
    lengths: Out<Address<usize>>,
) -> Result<()> {
    count.set(shardings.map_or(0, |shardings| shardings.starts.len()));
    starts.set(shardings.map_or(Address::NULL, |shardings| Address(shardings.starts.as_ptr())));
    lengths.set(shardings.map_or(Address::NULL, |shardings| Address(shardings.lengths.as_ptr())));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_listed_by_their_parts_and_copies_last() {
        let [rows, columns] = [MeshAxis { stride: 3, size: 2 }, MeshAxis { stride: 1, size: 3 }];
        let tiled = |parts: &[u64], devices: [u64; 6], has_copies| OpSharding {
            kind: TILED,
            parts: parts.into(),
            devices: devices.into(),
            has_copies,
            subgroups: Vec::new(),
        };
        let of = |axes: [&[MeshAxis]; 2]| OpSharding::of(&PartitionSpec(axes.map(Vec::from).into()), &[], 6);
        assert_eq!(of([&[], &[]]), OpSharding::default());
        assert_eq!(of([&[rows], &[columns]]), tiled(&[2, 3], [0, 1, 2, 3, 4, 5], false));
        assert_eq!(of([&[], &[columns, rows]]), tiled(&[1, 6], [0, 3, 1, 4, 2, 5], false));
        assert_eq!(of([&[columns], &[]]), tiled(&[3, 1, 2], [0, 3, 1, 4, 2, 5], true));
    }
}
