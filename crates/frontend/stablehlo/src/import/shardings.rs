//! Imports the meshes and sharding annotations of Shardy, JAX's sharding dialect. They are ignored in a program for one
//! device.

use std::sync::Arc;

use ferrox_ir::{Manual, MeshAxis, Op, PartitionSpec, Sharding, TensorType, Value, Values, region};
use itertools::Itertools;

use super::scopes::Captures;
use super::{Failure, Importer};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::limits::MAX_DEVICES;
use crate::tree::{Attribute, Operation};

/// The axes of a mesh, by name.
type Mesh<'p> = Vec<(&'p str, MeshAxis)>;

pub(super) fn device_count(module: &Operation<'_>) -> Result<usize> {
    match ["mhlo.num_partitions", "mhlo.num_replicas"]
        .map(|name| module.attribute(name).and_then(Attribute::as_integer))
    {
        [_, Some(count @ 2..)] => {
            Err(unsupported!("the program has {count} replicas, and only partitions are supported"))
        }
        [Some(count), _] if count > MAX_DEVICES as i64 => {
            Err(unsupported!("the program has {count} partitions, and the limit is {MAX_DEVICES}"))
        }
        [count, _] => Ok(count.unwrap_or(1).max(1) as usize),
    }
}

fn field<'p, T>(
    attribute: &'p Attribute<'p>,
    name: &str,
    convert: impl FnOnce(&'p Attribute<'p>) -> Option<T>,
) -> Result<T> {
    attribute.get(name).and_then(convert).ok_or_else(|| unsupported!("a sharding or a mesh has no readable {name}"))
}

fn size(attribute: &Attribute<'_>) -> Option<usize> {
    attribute.as_integer().filter(|size| (1..=MAX_DEVICES as i64).contains(size)).map(|size| size as usize)
}

/// The axis, or the part of one, that a name or a reference stands for.
fn axis<'p>(mesh: &Mesh, reference: &'p Attribute<'p>) -> Result<MeshAxis> {
    let name = reference.as_str().map_or_else(|| field(reference, "name", Attribute::as_str), Ok)?;
    let whole = mesh.iter().find(|axis| axis.0 == name).ok_or_else(|| invalid!("the mesh has no axis {name:?}"))?.1;
    let Some(part) = reference.get("sub_axis_info") else { return Ok(whole) };
    let sizes = part.as_array().unwrap_or_default().iter().filter_map(size).collect_tuple();
    let sizes = sizes.filter(|(before, size)| whole.size.is_multiple_of(before * size));
    let (before, size) = sizes.ok_or_else(|| invalid!("a part of the axis {name:?} does not divide it"))?;
    Ok(MeshAxis { stride: whole.stride * whole.size / (before * size), size })
}

/// Less those that cut nothing.
fn axes<'p>(mesh: &Mesh, references: &'p [Attribute<'p>]) -> Result<Vec<MeshAxis>> {
    references.iter().map(|reference| axis(mesh, reference)).filter_ok(|axis| axis.size > 1).collect()
}

fn check_apart(axes: &[MeshAxis]) -> Result<()> {
    let is_apart = axes.iter().sorted().tuple_windows().all(|(fine, coarse)| fine.stride * fine.size <= coarse.stride);
    ensure!(is_apart, "an axis of the mesh is used twice");
    Ok(())
}

impl<'p> Importer<'p> {
    /// The mesh that an attribute's field of that name is, or names.
    fn mesh_of(&self, attribute: &'p Attribute<'p>) -> Result<Mesh<'p>> {
        self.read_mesh(match field(attribute, "mesh", Some)? {
            Attribute::String(name) => {
                self.meshes.get(&**name).copied().ok_or_else(|| invalid!("there is no mesh @{name}"))?
            }
            mesh => mesh,
        })
    }

    fn read_mesh(&self, mesh: &'p Attribute<'p>) -> Result<Mesh<'p>> {
        let (mut axes, mut stride) = (Mesh::new(), 1);
        for axis in field(mesh, "axes", Attribute::as_array)?.iter().rev() {
            let size = field(axis, "size", size)?;
            axes.push((field(axis, "name", Attribute::as_str)?, MeshAxis { stride, size }));
            stride = stride.saturating_mul(size);
        }
        ensure!(
            axes.is_empty() || stride == self.devices,
            "a mesh has {stride} devices, and the program {}",
            self.devices
        );
        let ids = field(mesh, "device_ids", Attribute::as_array)?.iter().map(Attribute::as_integer);
        match axes.is_empty() || ids.is_sorted() {
            true => Ok(axes),
            false => Err(unsupported!("meshes that order the program's devices differently are not supported")),
        }
    }

    /// The axes that an attribute lists, with their mesh.
    pub(super) fn listed_axes(&self, attribute: &'p Attribute<'p>) -> Result<Vec<MeshAxis>> {
        let listed = axes(&self.mesh_of(attribute)?, field(attribute, "axes", Attribute::as_array)?)?;
        check_apart(&listed).map(|()| listed)
    }

    fn sharding(&self, attribute: &'p Attribute<'p>, rank: usize) -> Result<Sharding> {
        let (mesh, dimensions) = (self.mesh_of(attribute)?, field(attribute, "dimensions", Attribute::as_array)?);
        if field(attribute, "is_sum", Attribute::as_integer)? == 0 {
            return Err(unsupported!("an unreduced sharding must leave a sum, and not a maximum or a minimum"));
        }
        // That of an op on one device lists no dimensions.
        if mesh.is_empty() && dimensions.is_empty() {
            return Ok(Sharding::closed(PartitionSpec::replicated(rank)));
        }
        ensure!(dimensions.len() == rank, "a sharding of {} dimensions is for an array of {rank}", dimensions.len());
        let cuts = dimensions.iter().map(|dimension| axes(&mesh, field(dimension, "axes", Attribute::as_array)?));
        let is_open = dimensions.iter().map(|dimension| Ok(field(dimension, "is_closed", Attribute::as_integer)? == 0));
        let unreduced = axes(&mesh, field(attribute, "unreduced", Attribute::as_array)?)?;
        let sharding =
            Sharding { spec: PartitionSpec(cuts.try_collect()?), is_open: is_open.collect::<Result<_>>()?, unreduced };
        check_apart(&[&sharding.spec.0.concat()[..], &sharding.unreduced].concat()).map(|()| sharding)
    }

    /// The sharding in each entry of a function's `arg_attrs` or `res_attrs`.
    fn annotated(
        &self,
        function: &'p Operation<'p>,
        name: &str,
        count: usize,
    ) -> Result<Vec<Option<&'p Attribute<'p>>>> {
        let entries = function.attribute(name).and_then(Attribute::as_array).unwrap_or_default();
        if entries.iter().any(|entry| entry.get("mhlo.sharding").is_some()) {
            return Err(unsupported!("GSPMD's shardings are not supported; leave jax_use_shardy_partitioner on"));
        }
        ensure!(entries.is_empty() || entries.len() == count, "with several devices, it may not take or give tuples");
        Ok((0..count).map(|position| entries.get(position)?.get("sdy.sharding")).collect())
    }

    pub(super) fn parameter_shardings(&self, entry: &'p Operation<'p>, types: &[TensorType]) -> Result<Vec<Sharding>> {
        let sharding = |(annotation, ty): (Option<_>, &TensorType)| match annotation {
            Some(sharding) => self.sharding(sharding, ty.rank()),
            None => Ok(Sharding::closed(PartitionSpec::replicated(ty.rank()))),
        };
        self.annotated(entry, "arg_attrs", types.len())?.into_iter().zip(types).map(sharding).collect()
    }

    /// The array that a parameter stands for. If that is unreduced, each device has passed one term of it.
    pub(super) fn parameter_as(&mut self, parameter: Value, sharding: &Sharding) -> Value {
        self.reinterpreted(parameter, [&Sharding::closed(sharding.spec.clone()), sharding])
    }

    /// If a result is unreduced, each device returns one term of it. Gives the unreduced axes of each too.
    pub(super) fn constrain_results(
        &mut self,
        entry: &'p Operation<'p>,
        results: &[Value],
    ) -> Result<(Values, Vec<Vec<MeshAxis>>)> {
        let annotations = self.annotated(entry, "res_attrs", results.len())?;
        let constrain = |(&value, annotation): (&Value, Option<_>)| {
            let rank = self.scopes.builder().ty(value).rank();
            let sharding = annotation.map(|sharding| self.sharding(sharding, rank)).transpose()?;
            let Some(sharding) = sharding.filter(|sharding| !sharding.unreduced.is_empty()) else {
                return Ok((self.constrain(value, annotation)?, Vec::new()));
            };
            let as_stored = Sharding::closed(sharding.spec.clone());
            let terms = self.reinterpreted(value, [&sharding, &as_stored]);
            Ok((self.scopes.builder().op(Op::Shard(Box::new(as_stored)), &[terms]), sharding.unreduced))
        };
        results.iter().zip(annotations).map(constrain).collect()
    }

    /// Takes each device's part under one sharding for its part under another, which differs in being unreduced.
    fn reinterpreted(&mut self, value: Value, [from, to]: [&Sharding; 2]) -> Value {
        let (b, axes) = (self.scopes.builder(), [&from.unreduced[..], &to.unreduced].concat());
        if axes.is_empty() {
            return value;
        }
        let manual = Box::new(Manual { axes, operands: vec![from.clone()], results: vec![to.clone()] });
        let body = region([b.ty(value).clone()], |_, parts| parts.into());
        b.op(Op::Manual { manual, body }, &[value])
    }

    /// Applies the shardings that an operation states for its results.
    pub(super) fn constrain_all(&mut self, op: &'p Operation<'p>, results: &[Value]) -> Result<Values> {
        let stated = match op.dialect {
            "sdy" => op.attribute("sharding").map(std::slice::from_ref),
            _ => op.attribute("sdy.sharding").and_then(Attribute::as_array),
        };
        let stated = stated.filter(|stated| stated.len() == results.len()).unwrap_or_default();
        results.iter().enumerate().map(|(position, &value)| self.constrain(value, stated.get(position))).collect()
    }

    fn constrain(&mut self, value: Value, sharding: Option<&'p Attribute<'p>>) -> Result<Value> {
        let rank = self.scopes.builder().ty(value).rank();
        let Some(sharding) = sharding.map(|sharding| self.sharding(sharding, rank)).transpose()? else {
            return Ok(value);
        };
        let says_nothing = sharding.unreduced.is_empty()
            && sharding.is_open.iter().zip(&sharding.spec.0).all(|(&is_open, cuts)| is_open && cuts.is_empty());
        Ok(if says_nothing { value } else { self.scopes.builder().op(Op::Shard(Box::new(sharding)), &[value]) })
    }

    pub(super) fn manual_computation(&mut self, op: &'p Operation<'p>, operands: &[Value]) -> Result<Values, Failure> {
        let list = |name| op.required(name, Attribute::as_array);
        let (inputs, outputs) = (list("in_shardings")?, list("out_shardings")?);
        let names = list("manual_axes")?;
        let manual_axes = match inputs.iter().chain(outputs).next() {
            Some(sharding) => axes(&self.mesh_of(sharding)?, names)?,
            // With no arrays to name a mesh, it is whichever has those axes.
            None => {
                let mut meshes = self.meshes.values().filter_map(|mesh| self.read_mesh(mesh).ok());
                meshes
                    .find_map(|mesh| axes(&mesh, names).ok())
                    .ok_or_else(|| invalid!("no mesh has its manual axes"))?
            }
        };
        let mut manual = Manual { axes: manual_axes, operands: Vec::new(), results: Vec::new() };
        let wholes = self.scopes.builder().types(operands);
        manual.operands = self.boundary(inputs, &wholes, &manual.axes)?;
        let parts = manual.operands.iter().zip(&wholes).map(|(sharding, whole)| manual.cuts(sharding).part(whole));

        let arguments = self.scopes.open(&parts.collect_vec(), Captures::default());
        let results = self.block(op.region(0)?, &arguments)?;
        let body = self.scopes.close().0.finish(&results);
        manual.results = self.boundary(outputs, &body.types(body.results()), &manual.axes)?;
        let manual = Op::Manual { manual: Box::new(manual), body: Arc::new(body) };
        Ok(self.emitter(op, operands, &[]).apply(manual)?)
    }

    fn boundary(
        &self,
        shardings: &'p [Attribute<'p>],
        types: &[TensorType],
        manual: &[MeshAxis],
    ) -> Result<Vec<Sharding>> {
        ensure!(shardings.len() == types.len(), "it has {} shardings for {} arrays", shardings.len(), types.len());
        let read = |(attribute, ty): (_, &TensorType)| {
            let sharding = self.sharding(attribute, ty.rank())?;
            let is_in_order = sharding.spec.0.iter().all(|cuts| cuts.is_sorted_by_key(|cut| !manual.contains(cut)));
            ensure!(is_in_order, "a manual axis follows one that is not");
            Ok(sharding)
        };
        shardings.iter().zip(types).map(read).collect()
    }
}
