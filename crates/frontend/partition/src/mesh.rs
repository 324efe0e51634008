//! One mesh that is as fine as all of a program's. Its axes have prime sizes, so that no two partly overlap.

use std::collections::BTreeSet;

use ferrox_ir::{Graph, MeshAxis, Op, PartitionSpec, Sharding};
use itertools::Itertools;

use crate::Unsupported;

pub struct Mesh {
    pub devices: usize,
    /// The coarsest first.
    pub axes: Vec<MeshAxis>,
    /// Those that the program names.
    named: BTreeSet<MeshAxis>,
}

impl Mesh {
    pub fn of(graph: &Graph, parameters: &[PartitionSpec], devices: usize) -> Result<Self, Unsupported> {
        let mut named = parameters.iter().flat_map(|spec| spec.0.concat()).collect();
        collect_axes(graph, &mut named);
        let bounds = named.iter().flat_map(|axis| [axis.stride, axis.stride * axis.size]).chain([1, devices]);
        let mut axes = Vec::new();
        for (mut stride, end) in bounds.sorted().dedup().tuple_windows() {
            if !end.is_multiple_of(stride) {
                return Err(Unsupported(format!(
                    "the program's meshes cut its {devices} devices in ways that do not nest"
                )));
            }
            while let Some(size) = (2..=end / stride).find(|&size| (end / stride).is_multiple_of(size)) {
                axes.push(MeshAxis { stride, size });
                stride *= size;
            }
        }
        axes.reverse();
        Ok(Self { devices, axes, named })
    }

    /// This mesh's axes that make up some of the program's.
    pub fn within(&self, named: &[MeshAxis]) -> Vec<MeshAxis> {
        let parts = |&MeshAxis { stride, size }| {
            self.axes.iter().copied().filter(move |axis| (stride..stride * size).contains(&axis.stride))
        };
        named.iter().flat_map(parts).collect()
    }

    pub fn refined(&self, spec: &PartitionSpec) -> PartitionSpec {
        PartitionSpec(spec.0.iter().map(|axes| self.within(axes)).collect())
    }

    /// The unreduced axes of a sharding, less those of the `manual` regions around it, in which a term is an array.
    pub fn unreduced_outside(&self, sharding: &Sharding, manual: &[MeshAxis]) -> Vec<MeshAxis> {
        without(&self.within(&sharding.unreduced), manual)
    }

    /// As much of a partition spec as the program's caller has names for.
    pub fn in_named_axes(&self, spec: &PartitionSpec) -> PartitionSpec {
        let named = self.named.iter().map(|&axis| self.within(&[axis])).collect_vec();
        let whole_axes = |axes: &Vec<MeshAxis>| {
            let mut ends = BTreeSet::from([0]);
            for start in 0..axes.len() {
                if ends.contains(&start) {
                    ends.extend(named.iter().filter(|run| axes[start..].starts_with(run)).map(|run| start + run.len()));
                }
            }
            axes[..ends.last().copied().unwrap_or(0)].to_vec()
        };
        PartitionSpec(spec.0.iter().map(whole_axes).collect())
    }

    pub fn groups(&self, axes: &[MeshAxis]) -> Vec<Vec<usize>> {
        MeshAxis::groups(axes, self.devices)
    }
}

pub fn without(axes: &[MeshAxis], excluded: &[MeshAxis]) -> Vec<MeshAxis> {
    axes.iter().copied().filter(|axis| !excluded.contains(axis)).collect()
}

fn collect_axes(graph: &Graph, axes: &mut BTreeSet<MeshAxis>) {
    let named = |sharding: &Sharding| [sharding.spec.0.concat(), sharding.unreduced.clone()].concat();
    for (_, node) in graph.nodes() {
        match &node.op {
            Op::Shard(sharding) => axes.extend(named(sharding)),
            Op::Manual { manual, .. } => {
                axes.extend(&manual.axes);
                axes.extend(manual.operands.iter().chain(&manual.results).flat_map(named));
            }
            _ => {}
        }
        node.op.regions().into_iter().for_each(|region| collect_axes(region, axes));
    }
}
