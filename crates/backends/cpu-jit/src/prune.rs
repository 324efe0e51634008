//! Removes the ops and the parameters that no store or branch needs.

use cranelift_entity::{EntitySet, SecondaryMap};

use crate::ir::{Exit, Function, Op, Value, Values};

pub fn prune(function: &mut Function) {
    let Function { nodes, blocks, .. } = function;
    let mut sources = SecondaryMap::<Value, Values>::new();
    let mut pending = blocks.values().next().expect("there is a first block").parameters.clone();
    for block in blocks.values() {
        pending.extend(block.body.iter().filter(|&&value| matches!(nodes[value].op, Op::Store(_))));
        match &block.exit {
            Exit::Return => {}
            Exit::Jump(target, values) => {
                blocks[*target].parameters.iter().zip(values).for_each(|(&to, &from)| sources[to].push(from))
            }
            Exit::Branch(_, operands, _) => pending.extend(operands),
        }
    }
    let mut needed = EntitySet::with_capacity(nodes.len());
    while let Some(value) = pending.pop() {
        if needed.insert(value) {
            pending.extend(nodes[value].operands.iter().chain(&sources[value]));
        }
    }
    for block in blocks.keys() {
        if let Exit::Jump(target, values) = &blocks[block].exit {
            let passed = blocks[*target].parameters.iter().zip(values).filter(|(to, _)| needed.contains(**to));
            blocks[block].exit = Exit::Jump(*target, passed.map(|(_, &value)| value).collect());
        }
    }
    for block in blocks.values_mut() {
        block.body.retain(|&value| needed.contains(value));
        block.parameters.retain(|&value| needed.contains(value));
    }
}
