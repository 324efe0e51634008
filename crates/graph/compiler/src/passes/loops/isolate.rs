//! Takes a loop, or a fusion of factorisations, out of its graph, as a graph of its own that a kernel can be made of.

use ferrox_fusion::{is_updated_in_place, updated_parameter};
use ferrox_ir::{BinaryOp, Builder, Graph, Op, UnaryOp, Value, Values};

use crate::passes::updates::update::{Combiner, Update};

/// A kernel takes and gives the parts of a complex array apart.
const PARTS: [UnaryOp; 2] = [UnaryOp::Real, UnaryOp::Imag];

/// How the isolated graph's parameters and results stand for the loop's operands and results.
pub struct Interface {
    /// The positions of the operands that it takes.
    inputs: Vec<usize>,
    /// For each result that it gives, whether that is complex.
    outputs: Vec<Option<bool>>,
}

/// A graph of the loop alone. It makes constant carries itself, and leaves out the results that are not used. Neither
/// applies to an array that the loop only updates, which should stay in the caller's memory.
pub fn isolated(outer: &Graph, op: &Op, operands: &[Value], is_used: &[bool]) -> (Graph, Interface) {
    let (mut b, mut inputs) = (Builder::new(), Vec::new());
    let body = op.regions().last().copied().filter(|_| op.is_loop());
    let is_buffer =
        |carry| body.is_some_and(|body| is_updated_in_place(body, carry, carry) || is_only_overwritten(body, carry));
    let operand = |(position, &value): (usize, &Value)| match (outer.splat(value), outer.ty(value)) {
        (Some(scalar), ty) if !is_buffer(position) => b.filled(scalar.clone(), &ty.dims),
        (_, ty) if ty.element.is_complex() => {
            inputs.push(position);
            let [real, imaginary] = PARTS.map(|_| b.parameter(ty.with_element(ty.element.real())));
            b.binary(BinaryOp::Complex, real, imaginary)
        }
        (_, ty) => {
            inputs.push(position);
            b.parameter(ty.clone())
        }
    };
    let operands: Values = operands.iter().enumerate().map(operand).collect();
    let results = if let Op::Fusion(ops) = op { b.inline(ops, &operands) } else { b.push(op.clone(), &operands) };
    let results = results.into_iter().zip(is_used).enumerate();
    let kept: Vec<_> = results.map(|(at, (result, &is_used))| (is_used || is_buffer(at)).then_some(result)).collect();
    let outputs = kept.iter().map(|result| result.map(|result| b.element(result).is_complex())).collect();
    let results: Values = kept.into_iter().flatten().flat_map(|result| parts(&mut b, result)).collect();
    (b.finish(&results), Interface { inputs, outputs })
}

/// Whether the body changes the carry, and only by scatters that overwrite, its inner loops' included.
fn is_only_overwritten(body: &Graph, carry: usize) -> bool {
    let Some(&result) = body.results().get(carry).filter(|&&result| result != body.parameters()[carry]) else {
        return false;
    };
    let source = updated_parameter(body, result, |node, position| match &node.op {
        Op::While { body, .. } | Op::Repeat { body, .. } => is_only_overwritten(body, position).then_some(position),
        Op::Scatter { .. } => (Update::of(body, node.result())?.combiner()? == Combiner::Overwrite).then_some(0),
        _ => None,
    });
    source == Some(carry)
}

fn parts(b: &mut Builder, value: Value) -> Values {
    if b.element(value).is_complex() { PARTS.map(|part| b.unary(part, value))[..].into() } else { [value][..].into() }
}

impl Interface {
    /// The loop's results, from `kernel` applied to the loop's operands, and then any that the kernel adds. An unused
    /// carry is its initial value.
    pub fn call(&self, b: &mut Builder, kernel: Op, operands: &[Value]) -> Values {
        let inputs: Values = self.inputs.iter().flat_map(|&position| parts(b, operands[position])).collect();
        let mut parts = b.push(kernel, &inputs).into_iter();
        let mut part = || parts.next().expect("the kernel gives every part");
        let result = |(position, is_complex): (usize, &Option<bool>)| match is_complex {
            None => operands[position],
            Some(true) => b.binary(BinaryOp::Complex, part(), part()),
            Some(false) => part(),
        };
        let mut results: Values = self.outputs.iter().enumerate().map(result).collect();
        results.extend(parts);
        results
    }
}
