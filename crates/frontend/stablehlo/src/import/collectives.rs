//! Imports the collectives of a program for several devices, as the IR's exchanges of pieces of arrays.

use ferrox_ir::formula::formula;
use ferrox_ir::{
    Builder, ElementType, Exchange, Literal, MeshAxis, Monoid, Op, Region, TensorType, Value, Values, are_groups,
};
use ferrox_partition::{joined_along, pieces_along};
use itertools::Itertools;

use super::{Failure, Importer};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::tree::{Attribute, Operation};

type Groups = Vec<Vec<usize>>;

pub const NAMES: [&str; 7] = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "collective_broadcast",
    "collective_permute",
    "collective_reduce",
    "reduce_scatter",
];

impl<'p> Importer<'p> {
    pub(super) fn collective(&mut self, op: &'p Operation<'p>, operands: &[Value]) -> Result<Values, Failure> {
        let reducer = op.regions.first().map(|block| self.scalar_region(block)).transpose()?;
        let groups = self.groups(op)?;
        if !are_groups(&groups) && op.name != "all_reduce" {
            return Err(unsupported!("its groups must be of one size").into());
        }
        let b = self.emitter(op, operands, &[]).builder;
        let (operands, roots) = operands.split_at(operands.len().saturating_sub(op.flag("has_dynamic_root")?.into()));
        let exchange = |(position, &operand): (usize, &Value)| {
            ensure!(b.element(operand) != ElementType::Token, "a token is not an array");
            let size = groups[0].len();
            match (op.name, &reducer, roots) {
                ("all_gather", ..) => {
                    let (axis, all) = (
                        axis(b, op, "all_gather_dim", operand, 1)?,
                        b.exchange(&Exchange::AllGather, &groups, operand),
                    );
                    Ok(joined_along(b, all, axis))
                }
                ("all_to_all", ..) => {
                    let (split, joined) =
                        (axis(b, op, "split_dimension", operand, size)?, axis(b, op, "concat_dimension", operand, 1)?);
                    let pieces = pieces_along(b, operand, split, size);
                    let pieces = b.exchange(&Exchange::AllToAll, &groups, pieces);
                    Ok(joined_along(b, pieces, joined))
                }
                ("all_reduce", Some(reducer), _) if !are_groups(&groups) => {
                    reduce_unevenly(b, &groups, reducer, operand)
                }
                ("all_reduce", Some(reducer), _) => reduce(b, &groups, reducer, operand, false),
                ("reduce_scatter", Some(reducer), _) => {
                    let axis = axis(b, op, "scatter_dimension", operand, size)?;
                    let pieces = pieces_along(b, operand, axis, size);
                    reduce(b, &groups, reducer, pieces, true)
                }
                ("collective_permute", ..) => Ok(b.exchange(&Exchange::Fetch(sources(op, size)?), &groups, operand)),
                ("collective_broadcast", _, []) => {
                    Ok(b.exchange(&Exchange::Fetch(vec![Some(0); size]), &groups, operand))
                }
                ("collective_broadcast", _, &[roots]) => {
                    ensure!(
                        b.ty(roots).dims[..] == [operands.len()] && b.element(roots).is_integer(),
                        "it needs a root for each array"
                    );
                    let (all, root) = (
                        b.exchange(&Exchange::AllGather, &groups, operand),
                        b.slice_axis(roots, 0, position, position + 1),
                    );
                    let root = b.reshape(root, &[]);
                    Ok(b.take(all, root))
                }
                _ => Err(unsupported!("the operation is not supported on several devices")),
            }
        };
        Ok(operands.iter().enumerate().map(exchange).collect::<Result<_>>()?)
    }

    /// There is one replica, so a collective that does not name partitions is among all of them or none.
    fn groups(&self, op: &'p Operation<'p>) -> Result<Groups> {
        let all = || vec![(0..self.devices).collect()];
        let names_replicas =
            matches!(op.name, "all_gather" | "all_reduce" | "reduce_scatter") && !op.flag("use_global_device_ids")?;
        let groups = match op.attribute("replica_groups") {
            _ if op.integer_or("channel_id", 0)? <= 0 => MeshAxis::groups(&[], self.devices),
            _ if names_replicas || op.name == "collective_permute" => all(),
            Some(axes @ Attribute::Dictionary(_)) => MeshAxis::groups(&self.listed_axes(axes)?, self.devices),
            Some(Attribute::Dense(table))
                if let &[_, size] = &table.ty.dims[..]
                    && table.ty.count() > 0 =>
            {
                // Shorter groups are padded with -1.
                let members = |row: &[i64]| row.iter().filter_map(|&device| device.try_into().ok()).collect();
                op.integers("replica_groups")?.chunks(size).map(members).collect()
            }
            Some(Attribute::Dense(_)) => all(),
            _ => return Err(unsupported!("its replica_groups cannot be read")),
        };
        self.covering(groups)
    }

    pub(super) fn covering(&self, groups: Groups) -> Result<Groups> {
        match groups.concat().into_iter().sorted().eq(0..self.devices) {
            true => Ok(groups),
            false => Err(unsupported!("its groups must hold each of the {} devices once", self.devices)),
        }
    }
}

/// All devices take part in one reduction, of an array that has a row for each group.
fn reduce_unevenly(b: &mut Builder, groups: &Groups, reducer: &Region, operand: Value) -> Result<Value> {
    let monoid = Monoid::of(reducer).filter(|monoid| monoid.element == b.element(operand));
    let monoid =
        monoid.ok_or_else(|| unsupported!("groups of different sizes can only sum, multiply or take extrema"))?;
    let numbered =
        groups.iter().enumerate().flat_map(|(number, group)| group.iter().map(move |&device| (device, number)));
    let (devices, numbers): (Vec<_>, Vec<_>) =
        numbered.sorted().map(|(device, number)| (device, number as f64)).unzip();
    let numbers = b.constant(Literal::from_f64(TensorType::new(ElementType::I32, &[devices.len()]), numbers));
    let (device, dims) = (b.device_index(), [&[groups.len()], &b.dims(operand)[..]].concat());
    let own = b.take(numbers, device);
    let (rows, spread) =
        (b.iota(ElementType::I32, &dims, 0), b.broadcast(operand, &dims, &(1..dims.len()).collect_vec()));
    let identity = b.constant(monoid.identity());
    let terms =
        formula(b, [rows, own, spread, identity], |[row, own, term, nothing]| row.eq(own).select(term, nothing));
    let totals = b.exchange(&Exchange::AllReduce(monoid.op), &[devices], terms);
    Ok(b.take(totals, own))
}

/// An axis of `operand` whose size `parts` divides.
fn axis(b: &Builder, op: &Operation<'_>, name: &str, operand: Value, parts: usize) -> Result<usize> {
    let (axis, ty) = (op.size(name)?, b.ty(operand));
    ensure!(ty.dims.get(axis).is_some_and(|size| size.is_multiple_of(parts)), "{name} {axis} does not fit {ty}");
    Ok(axis)
}

fn sources(op: &Operation<'_>, devices: usize) -> Result<Vec<Option<usize>>> {
    let mut sources = vec![None; devices];
    for (source, target) in op.sizes("source_target_pairs")?.into_iter().tuples() {
        ensure!(source.max(target) < devices, "there is no device {}", source.max(target));
        ensure!(sources[target].replace(source).is_none(), "device {target} has two sources");
    }
    Ok(sources)
}

/// If it `scatters`, the operand has a piece for each rank.
fn reduce(b: &mut Builder, groups: &Groups, reducer: &Region, operand: Value, scatters: bool) -> Result<Value> {
    let scalar = reducer.results().iter().map(|&result| reducer.ty(result).clone()).exactly_one().ok();
    let scalar = scalar.filter(|ty| reducer.types(reducer.parameters()) == [ty.clone(), ty.clone()]);
    let TensorType { element, .. } =
        scalar.ok_or_else(|| invalid!("its region must combine two scalars into a third"))?;
    let operand =
        if b.element(operand) == element { operand } else { b.try_push(Op::Convert(element), &[operand])?[0] };
    if let Some(Monoid { op, .. }) = Monoid::of(reducer) {
        return Ok(b.exchange(
            &if scatters { Exchange::ReduceScatter(op) } else { Exchange::AllReduce(op) },
            groups,
            operand,
        ));
    }
    let all = b.exchange(if scatters { &Exchange::AllToAll } else { &Exchange::AllGather }, groups, operand);
    let piece = |b: &mut Builder, rank: usize| {
        let rank = b.constant(Literal::integer(ElementType::I32, rank as i128));
        b.take(all, rank)
    };
    let first = piece(b, 0);
    Ok((1..groups[0].len()).fold(first, |total, rank| {
        let next = piece(b, rank);
        b.map(reducer, &[total, next])[0]
    }))
}
