//! Builds the replacement for each matmul of a matched [`Site`].

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Builder, Dims, Matrix, UnaryOp, Value};
use itertools::Itertools;

use super::axes::Array;
use super::fused::{Part, Problem, Statistics};
use super::site::Site;

/// Gives the new graph's value for one of the old.
pub type Translation<'a> = &'a dyn Fn(Value) -> Value;

pub struct Emitter<'a> {
    site: Site,
    target: &'a Target,
    forward: Option<(Array, Statistics)>,
    gradients: Option<Vec<Array>>,
}

impl<'a> Emitter<'a> {
    pub fn new(site: Site, target: &'a Target) -> Self {
        Self { site, target, forward: None, gradients: None }
    }

    /// The values that this replaces.
    pub fn exits(&self) -> impl Iterator<Item = Value> {
        self.site.exits.iter().map(|exit| exit.result.value)
    }

    /// The replacement for one of [`Emitter::exits`].
    pub fn exit(&mut self, b: &mut Builder, exit: usize, translate: Translation) -> Value {
        let mut output = self.output(b, self.site.exits[exit].gradient_of, translate);
        let exit = &self.site.exits[exit];
        let summed: Dims = output.order.iter().positions(|&axis| !exit.result.has(axis)).collect();
        if !summed.is_empty() {
            output.value = output.spread(b, &output.order);
            output.value = b.reduce(BinaryOp::Add, output.value, &summed);
            output.order.retain(|axis| exit.result.has(*axis));
        }
        output.value = b.convert(output.value, exit.ty.element);
        let arranged = output.spread(b, &exit.result.order);
        b.reshape(arranged, &exit.ty.dims)
    }

    fn output(&mut self, b: &mut Builder, part: Option<Matrix>, translate: Translation) -> Array {
        let (site, target, problem) = (&self.site, self.target, self.problem(b, part.is_some(), translate));
        let (output, statistics) =
            self.forward.get_or_insert_with(|| problem.forward(b, &site.output, &site.gradients, target));
        if part.is_none() {
            return output.clone();
        }
        let gradients = self.gradients.get_or_insert_with(|| {
            let correction = problem.correction(b, output, site.output.scale, target);
            problem.gradients(b, statistics, &correction, &site.gradients, target)
        });
        let is_part = |own: &Part| matches!(own, Part::Matrix { gradient_of, .. } if *gradient_of == part);
        gradients[site.gradients.iter().position(|wanted| is_part(&wanted.part)).expect("each exit is wanted")].clone()
    }

    fn problem(&self, b: &mut Builder, has_cotangent: bool, translate: Translation) -> Problem {
        let mut problem = self.site.problem.clone();
        problem.matrices.retain(|&matrix, _| has_cotangent || matrix != Matrix::Cotangent);
        problem = problem.translated(translate);
        for (array, _) in problem.terms.iter_mut().zip(&self.site.terms).filter(|(_, term)| term.negated) {
            array.value = b.unary(UnaryOp::Not, array.value);
        }
        problem
    }
}
