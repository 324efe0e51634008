//! An instantiated graph, and keeping its nodes pointed at each execution's memory.

use std::collections::{BTreeMap, VecDeque};

use ferrox_ir::Callee;
use ferrox_program::Slice;
use ferrox_runtime::Result;
use ferrox_runtime::memory::Bindings;
use rustc_hash::FxHashMap;

use crate::calls::{Addresses, addresses};
use crate::code::Code;
use crate::driver::code::{Arguments, Grid};
use crate::driver::graph::{Chain, Graph, Instance, Node};
use crate::driver::stream::Stream;
use crate::memory::Block;

/// A training loop's arrays go round a few sets of addresses, and capturing a call costs far more than updating it.
const KEPT_CAPTURES: usize = 8;

#[derive(Clone, Copy)]
pub enum Argument {
    Slice(Slice),
    Value(u64),
}

/// The nodes of a graph that refer to a program's allocations.
#[derive(Default)]
pub struct Nodes {
    nodes: Vec<(Node, Work)>,
    /// For each allocation, the indices of its nodes.
    users: BTreeMap<usize, Vec<usize>>,
    captures: Captures,
}

enum Work {
    Kernel(Grid, Vec<Argument>),
    /// A library's kernel arguments are opaque, so a call is a child graph that is replaced as a whole.
    Call(Call),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Call {
    pub callee: Callee,
    /// The operands, and then the results.
    pub slices: Vec<Slice>,
}

/// Each call's graphs, for the addresses that it has lately had.
#[derive(Default)]
struct Captures(FxHashMap<Call, VecDeque<(Addresses, Graph)>>);

pub struct BoundGraph {
    instance: Instance,
    nodes: Vec<(Node, Work)>,
    allocations: Vec<BoundAllocation>,
    captures: Captures,
    _counters: Vec<Block>,
}

struct BoundAllocation {
    index: usize,
    /// Where its nodes believe it to be.
    address: u64,
    users: Vec<usize>,
}

impl Nodes {
    pub fn add_kernel(
        &mut self,
        chain: &mut Chain,
        grid: Grid,
        arguments: Vec<Argument>,
        bindings: &Bindings,
        overlaps: bool,
    ) -> Result<()> {
        let add = if overlaps { Chain::overlapping_kernel } else { Chain::kernel };
        let node = add(chain, &grid, &resolve(&arguments, bindings))?;
        for argument in &arguments {
            if let Argument::Slice(slice) = argument {
                self.next_uses(slice);
            }
        }
        self.nodes.push((node, Work::Kernel(grid, arguments)));
        Ok(())
    }

    pub fn add_call(&mut self, chain: &mut Chain, code: &Code, call: Call, bindings: &Bindings) -> Result<()> {
        let node = chain.child(self.captures.get(code, &call, bindings)?)?;
        call.slices.iter().for_each(|slice| self.next_uses(slice));
        self.nodes.push((node, Work::Call(call)));
        Ok(())
    }

    fn next_uses(&mut self, slice: &Slice) {
        self.users.entry(slice.allocation).or_default().push(self.nodes.len());
    }
}

impl Captures {
    fn get(&mut self, code: &Code, call: &Call, bindings: &Bindings) -> Result<&Graph> {
        let addresses = addresses(&call.slices, bindings);
        let captures = self.0.entry(call.clone()).or_default();
        if let Some(position) = captures.iter().position(|(captured, _)| *captured == addresses) {
            return Ok(&captures[position].1);
        }
        captures.truncate(KEPT_CAPTURES - 1);
        let graph = code.calls.capture(&call.callee, &addresses)?;
        captures.push_front((addresses, graph));
        Ok(&captures[0].1)
    }
}

impl BoundGraph {
    /// `bindings` are those that the nodes were added with.
    pub fn new(instance: Instance, nodes: Nodes, counters: Vec<Block>, bindings: &Bindings) -> Self {
        let Nodes { nodes, users, captures } = nodes;
        let bind = |(index, users)| BoundAllocation { index, address: bindings.address(index), users };
        Self { instance, nodes, allocations: users.into_iter().map(bind).collect(), captures, _counters: counters }
    }

    /// Updates the nodes whose memory has moved. After a failure the graph must not be used.
    pub fn rebind(&mut self, code: &Code, bindings: &Bindings) -> Result<()> {
        let mut stale = Vec::new();
        for allocation in &mut self.allocations {
            let address = bindings.address(allocation.index);
            if std::mem::replace(&mut allocation.address, address) != address {
                stale.extend_from_slice(&allocation.users);
            }
        }
        stale.sort_unstable();
        stale.dedup();
        stale.into_iter().try_for_each(|index| match &self.nodes[index] {
            (node, Work::Kernel(grid, arguments)) => {
                self.instance.update_kernel(*node, grid, &resolve(arguments, bindings))
            }
            (node, Work::Call(call)) => self.instance.update_child(*node, self.captures.get(code, call, bindings)?),
        })
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.instance.launch(stream)
    }
}

fn resolve(arguments: &[Argument], bindings: &Bindings) -> Arguments {
    let value = |argument: &Argument| match *argument {
        Argument::Slice(slice) => bindings.region(slice).address(),
        Argument::Value(value) => value,
    };
    arguments.iter().map(value).collect()
}
