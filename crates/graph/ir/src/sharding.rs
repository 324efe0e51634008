//! Describes how arrays are sharded over a mesh of devices.

use serde::{Deserialize, Serialize};

use crate::{Dims, TensorType};

/// An axis of a mesh, as a digit of the device's index: device `d` is at `d / stride % size` along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MeshAxis {
    pub stride: usize,
    pub size: usize,
}

/// For each axis of an array, the axes of the mesh that cut it into equal parts, the coarsest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PartitionSpec(pub Vec<Vec<MeshAxis>>);

/// What a program asks of an array's partition spec.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sharding {
    pub spec: PartitionSpec,
    /// For each axis of the array, whether it may be cut further.
    pub is_open: Vec<bool>,
    /// The axes of the mesh along which each device holds one term of a sum, which is the array.
    pub unreduced: Vec<MeshAxis>,
}

/// How a region in which each device sees only its own part meets the program around it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Manual {
    /// Those along which devices are told apart. They come first in any list of a sharding.
    pub axes: Vec<MeshAxis>,
    pub operands: Vec<Sharding>,
    pub results: Vec<Sharding>,
}

/// A program that several devices run, each on its own parts of the arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partitioning {
    pub devices: usize,
    pub parameters: Vec<PartitionSpec>,
    /// Empty until the program has been partitioned.
    pub results: Vec<PartitionSpec>,
    /// For each parameter, and for each result, the axes along which a device has [one term](Sharding::unreduced) of
    /// it.
    pub unreduced: [Vec<Vec<MeshAxis>>; 2],
    /// A description of each op whose operands had to be gathered.
    pub gathered: Vec<String>,
}

impl MeshAxis {
    /// How many parts `axes` make together.
    pub fn parts(axes: &[Self]) -> usize {
        axes.iter().map(|axis| axis.size).product()
    }

    /// Which of those parts a device has.
    pub fn part_of(axes: &[Self], device: usize) -> usize {
        axes.iter().fold(0, |part, axis| part * axis.size + device / axis.stride % axis.size)
    }

    /// The groups of devices that differ only along `axes`, each in the order of its parts.
    pub fn groups(axes: &[Self], devices: usize) -> Vec<Vec<usize>> {
        let members = |first: usize| {
            let step = |members: Vec<usize>, axis: &Self| {
                members.iter().flat_map(|member| (0..axis.size).map(move |at| member + at * axis.stride)).collect()
            };
            axes.iter().fold(vec![first], step)
        };
        (0..devices).filter(|&device| Self::part_of(axes, device) == 0).map(members).collect()
    }
}

impl PartitionSpec {
    pub fn replicated(rank: usize) -> Self {
        Self(vec![Vec::new(); rank])
    }

    /// How many parts each axis is cut into.
    pub fn parts(&self) -> Dims {
        self.0.iter().map(|axes| MeshAxis::parts(axes)).collect()
    }

    /// The type of one part of a `whole` array.
    pub fn part(&self, whole: &TensorType) -> TensorType {
        TensorType {
            element: whole.element,
            dims: whole.dims.iter().zip(self.parts()).map(|(size, n)| size / n).collect(),
        }
    }

    pub fn whole(&self, part: &TensorType) -> TensorType {
        let dims = part.dims.iter().zip(self.parts()).map(|(size, n)| size.saturating_mul(n)).collect();
        TensorType { element: part.element, dims }
    }

    /// The partition spec with only the mesh's axes that pass `test`.
    pub fn filtered(&self, test: impl Fn(&MeshAxis) -> bool) -> Self {
        Self(self.0.iter().map(|axes| axes.iter().copied().filter(&test).collect()).collect())
    }
}

impl Sharding {
    /// Exactly this partition spec, with nothing left to sum.
    pub fn closed(spec: PartitionSpec) -> Self {
        Self { is_open: vec![false; spec.0.len()], spec, unreduced: Vec::new() }
    }
}

impl Manual {
    /// The cuts that the region's own shapes already show.
    pub fn cuts(&self, sharding: &Sharding) -> PartitionSpec {
        sharding.spec.filtered(|axis| self.axes.contains(axis))
    }
}
