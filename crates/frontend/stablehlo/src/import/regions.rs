//! Imports the operations that have regions: control flow, and those that apply a function to elements.

use std::sync::Arc;

use ferrox_ir::{Builder, Dims, Direction, ElementType, Graph, Literal, MAX_ELEMENTS, Node, Op, Region, TensorType};
use ferrox_ir::{Value, Values, region, rewrite};
use smallvec::smallvec;

use super::combiners::Combiner;
use super::emitter::Emitter;
use super::scopes::Captures;
use super::{Failure, Importer};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::limits::MAX_SIZE;
use crate::tree::{Block, Operation};

const SCATTER_NUMBERS: [&str; 5] = [
    "update_window_dims",
    "inserted_window_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
    "scatter_dims_to_operand_dims",
];

impl<'p> Importer<'p> {
    pub(super) fn repeat(
        &mut self,
        op: &'p Operation<'p>,
        carries: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        let (regions, captured) = self.siblings(&op.regions)?;
        let [condition, body] = regions.try_into().map_err(|_| invalid!("it needs a condition and a body"))?;
        ensure!(body.results().len() == carries.len(), "the body must return its {} arguments", carries.len());
        Ok(self.emitter(op, &[carries, &captured].concat(), declared).apply(Op::While { condition, body })?)
    }

    pub(super) fn branch(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        let (mut branches, captured) = self.siblings(&op.regions)?;
        let mut emitter = self.emitter(op, operands, declared);
        let [mut index] = emitter.exactly()?;
        if op.name == "if" {
            let is_boolean = emitter.builder.element(index) == ElementType::Bool;
            ensure!(is_boolean && branches.len() == 2, "it takes a boolean and two branches");
            index = emitter.convert(index, ElementType::I32)?;
            branches.reverse();
        }
        Ok(emitter.push(Op::Case(branches), &[&[index][..], &captured].concat())?)
    }

    /// Imports the regions of one operation. After its own arguments each takes the values that any of them captures,
    /// which are returned too.
    pub(super) fn siblings(&mut self, blocks: &'p [Block<'p>]) -> Result<(Vec<Region>, Vec<Value>), Failure> {
        let mut captures = Captures::default();
        let mut unfinished = Vec::with_capacity(blocks.len());
        for block in blocks {
            let arguments = self.scopes.open(&self.leaves(block.arguments.clone())?, captures);
            let results = self.block(block, &arguments)?;
            let builder;
            (builder, captures) = self.scopes.close();
            unfinished.push((builder, results, captures.values.len()));
            self.size += captures.values.len();
        }
        self.size += blocks.len() * captures.values.len();
        self.check_size()?;
        let finish = |(mut builder, results, taken): (Builder, Values, usize)| {
            self.scopes.add_parameters(&mut builder, &captures.values[taken..]);
            Arc::new(builder.finish(&results))
        };
        Ok((unfinished.into_iter().map(finish).collect(), captures.values))
    }

    /// Imports a region that is applied to elements, and gives the values from outside that it takes after those.
    fn element_region(&mut self, block: &'p Block<'p>) -> Result<(Region, Vec<Value>), Failure> {
        let (mut regions, captured) = self.siblings(std::slice::from_ref(block))?;
        let mut region = regions.remove(0);
        if region.any_node(&|_, node| matches!(node.op, Op::Case(_))) {
            region = Arc::new(rewrite(&region, &mut select_branch));
        }
        Ok((region, captured))
    }

    /// The same, for an op that takes only regions of scalar ops.
    pub(super) fn scalar_region(&mut self, block: &'p Block<'p>) -> Result<Region, Failure> {
        let (region, captured) = self.element_region(block)?;
        if !captured.is_empty() {
            return Err(unsupported!("its region reads a value from outside that is not a constant").into());
        }
        if let Some((_, node)) = region.nodes().find(|(_, node)| !is_scalar(&region, node)) {
            return Err(unsupported!("its region holds a {} that is not an op on scalars", node.op.name()).into());
        }
        Ok(region)
    }

    pub(super) fn apply_regions(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        if op.name == "sort" {
            let comparator = self.scalar_region(op.region(0)?)?;
            return Ok(self.emitter(op, operands, declared).sort(
                op.integer_or("dimension", -1)?,
                comparator,
                operands,
            )?);
        }
        if op.name == "select_and_scatter" {
            let (select, scatter) = (self.scalar_region(op.region(0)?)?, self.scalar_region(op.region(1)?)?);
            return Ok(self.emitter(op, operands, declared).select_and_scatter(select, scatter)?);
        }
        let (body, captured) = self.element_region(op.region(0)?)?;
        if captured.is_empty() && body.nodes().all(|(_, node)| is_scalar(&body, node)) {
            return Ok(self.emitter(op, operands, declared).with_scalar_region(body)?);
        }
        self.size += MOST_COPIES * size_of_region(&body);
        self.check_size()?;
        Ok(self.emitter(op, operands, declared).with_combiner(&Combiner { body: &body, captured: &captured })?)
    }
}

/// A reduction batches its region once for each halving of its length, and once for its initial values.
const MOST_COPIES: usize = MAX_ELEMENTS.ilog2() as usize + 1;

/// Batching a loop copies its condition into its body.
fn size_of_region(region: &Graph) -> usize {
    let size = |node: &Node| {
        let inner = node.op.regions().into_iter().map(|inner| size_of_region(inner)).fold(0, usize::saturating_add);
        inner.saturating_mul(2).saturating_add(1 + node.operands.len())
    };
    region.nodes().map(|(_, node)| size(node)).fold(0, usize::saturating_add).min(MAX_SIZE)
}

fn is_scalar(region: &Graph, node: &Node) -> bool {
    let is_plain = matches!(node.op, Op::Parameter(..) | Op::Constant(_) | Op::Broadcast { .. } | Op::Reshape(_));
    let is_number = |ty: &TensorType| ty.rank() == 0 && ty.element != ElementType::Token;
    (is_plain || node.op.is_elementwise()) && node.results().all(|value| is_number(region.ty(value)))
}

/// Refuses a region of which an array would pass a limit, if there were one for each element of `members`.
fn check_batch(body: &Graph, members: Dims) -> Result<()> {
    let is_too_large = |region: &Graph, node: &Node| {
        let batched =
            |value| TensorType::new(ElementType::Bool, &[&[1], &members[..], &region.ty(value).dims].concat());
        !node.results().all(|value| batched(value).is_within_limits())
    };
    match body.any_node(&is_too_large) {
        true => Err(unsupported!("the arrays in its region, for all elements together, pass the limits of an array")),
        false => Ok(()),
    }
}

/// Replaces a choice between scalar branches: all are computed, and the results of one selected.
fn select_branch(builder: &mut Builder, op: &Op, operands: &[Value]) -> Option<Values> {
    let (Op::Case(branches), [index, arguments @ ..]) = (op, operands) else { return None };
    if !branches.iter().all(|branch| branch.nodes().all(|(_, node)| is_scalar(branch, node))) {
        return None;
    }
    let (last, others) = branches.split_last()?;
    let mut results = builder.inline(last, arguments);
    for (position, branch) in others.iter().enumerate() {
        let is_taken = builder.compare_with(Direction::Eq, *index, position as f64);
        for (result, choice) in results.iter_mut().zip(builder.inline(branch, arguments)) {
            *result = builder.select(is_taken, choice, *result);
        }
    }
    Some(results)
}

impl Emitter<'_> {
    /// Converts `values` to the types of the parameters of `body`, which may compute in wider ones.
    fn promote(&mut self, values: &[Value], body: &Graph) -> Result<Values> {
        let count = body.parameters().len();
        ensure!(values.len() == count, "its region takes {count} arguments, not {}", values.len());
        values.iter().zip(body.parameters()).map(|(&value, &to)| self.convert(value, body.ty(to).element)).collect()
    }

    fn with_scalar_region(&mut self, body: Region) -> Result<Values> {
        match self.op.name {
            "map" => self.map(&body),
            "scatter" => self.scatter(body),
            _ => self.reduce(body),
        }
    }

    /// Checks the operation with a stand-in region of the same signature, and then writes it out.
    fn with_combiner(&mut self, combiner: &Combiner) -> Result<Values> {
        let Combiner { body, captured } = *combiner;
        let (arguments, results) = (&body.parameters()[..body.parameters().len() - captured.len()], body.results());
        let is_number = |&value: &Value| body.ty(value).rank() == 0 && body.ty(value).element != ElementType::Token;
        ensure!(
            !results.is_empty() && arguments.iter().chain(results).all(is_number),
            "its region must map scalars to scalars"
        );
        if body.any_node(&|region, node| node.results().any(|value| region.ty(value).element == ElementType::Token))
            || body.any_node(&|_, node| matches!(node.op, Op::Call(_) | Op::Manual { .. } | Op::Shard(_)))
        {
            return Err(unsupported!("its region calls the host, or involves other devices"));
        }
        let stand_in = region(body.types(arguments), |b, _| {
            results.iter().map(|&result| b.constant(Literal::integer(body.ty(result).element, 0))).collect()
        });
        let checked = self.with_scalar_region(stand_in)?;
        if self.op.name == "map" {
            check_batch(body, self.builder.dims(checked[0]))?;
            return Ok(combiner.map(self.builder, self.operands));
        }
        let node = self.builder.producer(checked[0]).clone();
        let members = match &node.op {
            Op::ReduceWindow { window, .. } => {
                self.builder.dims(checked[0]).into_iter().chain(window.iter().map(|axis| axis.size)).collect()
            }
            Op::Scatter { .. } => self.builder.dims(node.operands[node.operands.len() - 1]),
            _ => self.builder.dims(node.operands[0]),
        };
        check_batch(body, members)?;
        Ok(combiner.expand(self.builder, &node))
    }

    fn reduce(&mut self, body: Region) -> Result<Values> {
        let operands = self.promote(self.operands, &body)?;
        let op = if self.op.name == "reduce" {
            let mut axes = self.op.sizes("dimensions")?;
            axes.sort_unstable();
            Op::Reduce { axes, body }
        } else {
            let window = self.op.window(&self.op.sizes("window_dimensions")?, "base_dilations", "window_dilations")?;
            Op::ReduceWindow { window, body }
        };
        self.push(op, &operands)
    }

    fn scatter(&mut self, body: Region) -> Result<Values> {
        ensure!(self.operands.len() % 2 == 1, "it takes targets, indices and as many updates as targets");
        let mut arrays = Values::from(self.operands);
        let middle = arrays.len() / 2;
        let indices = arrays.remove(middle);
        let mut operands = self.promote(&arrays, &body)?;
        operands.insert(middle, indices);
        let (indexing, unique) = (self.op.indexing(SCATTER_NUMBERS)?, self.op.flag("unique_indices")?);
        self.push(Op::Scatter { indexing, unique, body }, &operands)
    }

    fn select_and_scatter(&mut self, mut select: Region, scatter: Region) -> Result<Values> {
        let [operand, source, initial] = self.exactly()?;
        let mut operands = self.promote(&[source, initial], &scatter)?;
        let (narrow, wide) = (self.builder.element(operand), self.builder.element(operands[0]));
        operands.insert(0, self.convert(operand, wide)?);
        if narrow != wide {
            let pair = [TensorType::scalar(narrow), TensorType::scalar(narrow)];
            ensure!(select.types(select.parameters()) == pair, "the selecting region must take two of {narrow}");
            let (mut builder, arguments) = Builder::with_parameters(pair.map(|ty| ty.with_element(wide)));
            let arguments: Values = arguments.into_iter().map(|argument| builder.convert(argument, narrow)).collect();
            let results = builder.inline(&select, &arguments);
            select = Arc::new(builder.finish(&results));
        }
        let mut sizes = self.op.sizes("window_dimensions")?;
        if sizes.is_empty() {
            sizes = smallvec![1; self.builder.ty(operand).rank()];
        }
        let window = self.op.window(&sizes, "base_dilations", "window_dilations")?;
        self.push(Op::SelectAndScatter { window, select, scatter }, &operands)
    }

    /// A negative axis counts from the end.
    pub(super) fn sort(&mut self, axis: i64, comparator: Region, operands: &[Value]) -> Result<Values> {
        let rank = operands.first().map_or(0, |&operand| self.builder.ty(operand).rank());
        let resolved = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis });
        let axis = resolved.map_err(|_| invalid!("axis {axis} is out of range for rank {rank}"))?;
        self.push(Op::Sort { axis, comparator }, operands)
    }

    fn map(&mut self, body: &Graph) -> Result<Values> {
        let dims = &self.result(0)?.dims;
        let expected = body.parameters().iter().map(|&parameter| TensorType::new(body.ty(parameter).element, dims));
        let fits = !self.operands.is_empty() && expected.eq(self.builder.types(self.operands));
        ensure!(fits, "the operands do not match its region and its result");
        Ok(self.builder.map(body, self.operands))
    }
}
