//! Inlines calls and composites.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use ferrox_ir::{Location, Op, TensorType, UnaryOp, Value, Values};
use rustc_hash::FxHashMap;

use super::{Failure, Importer, flatten};
use crate::error::{Result, invalid, unsupported};
use crate::limits::MAX_DEPTH;
use crate::tree::{Attribute, Block, LocationId, Operation, Type};

/// The calls being inlined.
#[derive(Default)]
pub struct CallSites<'p> {
    /// Each function, and where it was called from.
    active: Vec<(&'p Operation<'p>, Option<Arc<Location>>)>,
    /// The location of an operation as seen through a call. No location is freed meanwhile, so addresses are keys.
    joined: FxHashMap<(*const Location, LocationId), Arc<Location>>,
}

impl<'p> Importer<'p> {
    pub(super) fn function(&self, name: &str) -> Result<&'p Operation<'p>> {
        self.functions.get(name).copied().ok_or_else(|| invalid!("there is no function @{name}"))
    }

    /// What inlining `op` adds to the size at the least, so that a program which is far too large is refused before
    /// any of it is built. Recursion and missing functions are left for the importer to report.
    pub(super) fn least_size(
        &self,
        op: &'p Operation<'p>,
        depth: usize,
        known: &mut FxHashMap<&'p str, usize>,
    ) -> usize {
        let mut size = 1 + op.operands.len() + op.results.len();
        if depth > 2 * MAX_DEPTH {
            return size;
        }
        for inner in op.regions.iter().flat_map(|block| &block.operations) {
            size = size.saturating_add(self.least_size(inner, depth + 1, known));
        }
        let callee = (op.name == "call").then(|| op.attribute("callee")?.as_str()).flatten();
        let Some((&name, function)) = callee.and_then(|name| self.functions.get_key_value(name)) else { return size };
        if let Entry::Vacant(slot) = known.entry(name) {
            slot.insert(0);
            let inlined = self.least_size(function, depth + 1, known);
            known.insert(name, inlined);
        }
        size.saturating_add(known[name])
    }

    pub(super) fn call(&mut self, op: &Operation<'_>, name: &str, arguments: &[Value]) -> Result<Values, Failure> {
        let site = self.location(op);
        self.inline(self.function(name)?, arguments, site)
    }

    pub(super) fn inline(
        &mut self,
        function: &'p Operation<'p>,
        arguments: &[Value],
        site: Option<Arc<Location>>,
    ) -> Result<Values, Failure> {
        let body = self.callable_body(function, arguments)?;
        self.calls.active.push((function, site));
        let results = self.block(body, arguments)?;
        self.calls.active.pop();
        if let Some(Attribute::Type(Type::Function(declared))) = function.attribute("function_type") {
            self.check("the returned values", &results, &flatten(declared)?)?;
        }
        Ok(results)
    }

    fn callable_body(&mut self, function: &'p Operation<'p>, arguments: &[Value]) -> Result<&'p Block<'p>> {
        let name = function.string("sym_name")?;
        if self.calls.active.iter().any(|(active, _)| std::ptr::eq(*active, function)) {
            return Err(unsupported!("@{name} calls itself, and recursion is not supported"));
        }
        let body = function.regions.first().filter(|body| !body.operations.is_empty());
        let body = body.ok_or_else(|| invalid!("@{name} has no body"))?;
        self.check("the arguments", arguments, &self.leaves(body.arguments.clone())?)?;
        Ok(body)
    }

    pub(super) fn composite(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        let mut emitter = self.emitter(op, operands, declared);
        let native = match (op.string("name")?, declared) {
            ("chlo.erf", _) => emitter.apply(Op::Unary(UnaryOp::Erf)).ok(),
            ("chlo.erfc", _) => emitter.apply(Op::Unary(UnaryOp::Erfc)).ok(),
            (name @ ("chlo.lgamma" | "chlo.digamma"), _) => emitter.chlo_function(&name["chlo.".len()..]),
            ("chlo.top_k", [values, _]) => values.dims.last().and_then(|&k| emitter.apply(Op::TopK(k)).ok()),
            ("chlo.scan", _) => emitter.scan_of_sums(),
            ("chlo.ragged_dot", _) => emitter.ragged_dot_composite(),
            _ => None,
        };
        // On operands that the IR's op does not take, the decomposition still says what is meant.
        match native {
            Some(results) => Ok(results),
            None => self.call(op, op.string("decomposition")?, operands),
        }
    }

    /// JAX names an operation relative to its function, and gives no frame to one that came from its own library.
    pub(super) fn location(&mut self, op: &Operation<'_>) -> Option<Arc<Location>> {
        let own = self.program.locations[op.location].as_ref();
        let site = self.calls.active.last().and_then(|(_, site)| site.as_ref());
        let (Some(own), Some(site)) = (own, site) else { return own.or(site).cloned() };
        if site.name.is_empty() && !own.file.is_empty() {
            return Some(own.clone());
        }
        let joined = self.calls.joined.entry((Arc::as_ptr(site), op.location)).or_insert_with(|| {
            let name = match (&*site.name, &*own.name) {
                (_, "") => site.name.clone(),
                (outer, inner) if inner.starts_with(outer) => own.name.clone(),
                (outer, inner) => format!("{outer}/{inner}").into(),
            };
            self.size += name.len() / 64;
            Arc::new(Location { name, ..Location::clone(if own.file.is_empty() { site } else { own }) })
        });
        Some(joined.clone())
    }
}
