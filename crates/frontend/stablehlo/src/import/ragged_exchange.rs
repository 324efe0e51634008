//! Imports `ragged_all_to_all`, by which each device sends runs of rows of any length to the others.
//!
//! The lengths are known only on the devices, and a collective's sizes are fixed. So every device gathers all the rows,
//! learns from an ordinary all-to-all which are meant for it, and picks those out.

use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, ElementType, Exchange, Value, are_groups};
use itertools::Itertools;

use super::Importer;
use super::custom_call::setting;
use crate::error::{Result, ensure, invalid};
use crate::tree::{Attribute, Operation};

impl<'p> Importer<'p> {
    pub(super) fn ragged_all_to_all(&mut self, op: &'p Operation<'p>, operands: &[Value]) -> Result<Value> {
        let Some(Attribute::Dense(table)) = setting(op, "replica_groups") else {
            return Err(invalid!("it has no replica_groups"));
        };
        let members = table.integers().into_iter().flatten().map(|device| device as usize).collect_vec();
        let size = table.ty.dims.last().copied().unwrap_or(1).max(1);
        let groups = self.covering(members.chunks(size).map(Vec::from).collect())?;
        let &[input, output, starts, lengths, destinations, _] = operands else {
            return Err(invalid!("it takes six operands"));
        };
        let b = self.scopes.builder();
        let (from, to, runs) = (b.dims(input), b.dims(output), b.ty(starts).count());
        let is_list = |&list: &Value| b.ty(list).dims[..] == [runs] && b.element(list).is_integer();
        ensure!(
            are_groups(&groups) && runs.is_multiple_of(size) && [starts, lengths, destinations].iter().all(is_list),
            "it needs as many offsets and sizes for each device of a group"
        );
        ensure!(
            !from.is_empty() && from.get(1..) == to.get(1..) && b.element(input) == b.element(output),
            "the rows of its input and its output differ"
        );
        if [from[0], to[0], runs].contains(&0) {
            return Ok(output);
        }

        let index = ElementType::index_for((size * from[0]).max(to[0]));
        let lists = [starts, lengths, destinations].map(|list| {
            let list = b.convert(list, index);
            b.reshape(list, &[size, 1, runs / size])
        });
        let lists = b.concatenate(&lists, 1);
        let lists = b.exchange(&Exchange::AllToAll, &groups, lists);
        let [starts, lengths, destinations] = [0, 1, 2].map(|list| b.slice_axis(lists, 1, list, list + 1));
        let [senders, rows] = [0, 1].map(|axis| b.iota(index, &[size, to[0], runs / size], axis));
        let candidates =
            formula(b, [senders, rows, starts, lengths, destinations], |[sender, row, start, length, first]| {
                (row.ge(first) & row.lt(first + length)).select(sender * from[0] + start + row - first, -1.0)
            });
        let sources = b.reduce(BinaryOp::Max, candidates, &[0, 2]);

        let all = b.exchange(&Exchange::AllGather, &groups, input);
        let all = b.reshape(all, &[&[size * from[0]], &from[1..]].concat());
        let (received, sources) = (b.take(all, sources), b.broadcast(sources, &to, &[0]));
        Ok(formula(b, [sources, received, output], |[source, received, old]| source.ge(0).select(received, old)))
    }
}
