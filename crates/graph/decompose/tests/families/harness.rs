//! Seeded operands, and the comparison of a graph with its decomposition.

use std::sync::Arc;

use ferrox_decompose::{Options, decompose, is_core};
use ferrox_interp::evaluate;
use ferrox_ir::{Builder, Dims, ElementType, Graph, Literal, Op, Region, TensorType, Value, verify};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

pub struct Random(SmallRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    pub fn size(&mut self, least: usize, greatest: usize) -> usize {
        self.0.random_range(least..=greatest)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.size(0, choices.len() - 1)]
    }

    pub fn coin(&mut self) -> bool {
        self.0.random()
    }

    pub fn permutation(&mut self, length: usize) -> Dims {
        let mut axes: Dims = (0..length).collect();
        axes.shuffle(&mut self.0);
        axes
    }

    /// Whole numbers, whose sums are exact in any order.
    pub fn integers(&mut self, element: ElementType, dims: &[usize], least: i64, greatest: i64) -> Literal {
        array(element, dims, |_| self.0.random_range(least..=greatest) as f64)
    }

    pub fn floats(&mut self, element: ElementType, dims: &[usize]) -> Literal {
        array(element, dims, |_| self.0.random_range(-1.0..1.0))
    }

    pub fn bits(&mut self, element: ElementType, dims: &[usize]) -> Literal {
        Literal::from_bits(TensorType::new(element, dims), (0..dims.iter().product()).map(|_| self.0.random()))
    }
}

/// An array from its numbers, of which a complex element takes two.
pub fn array(element: ElementType, dims: &[usize], number: impl FnMut(usize) -> f64) -> Literal {
    let ty = TensorType::new(element, dims);
    let parts = packed_type(&ty);
    Literal::from_f64(parts.clone(), (0..parts.count()).map(number)).reinterpreted(ty)
}

fn packed_type(ty: &TensorType) -> TensorType {
    let parts: &[usize] = if ty.element.is_complex() { &[2] } else { &[] };
    TensorType::new(ty.element.real(), &[&ty.dims[..], parts].concat())
}

fn packed(literal: &Literal) -> Literal {
    literal.reinterpreted(packed_type(literal.ty()))
}

pub fn graph_of(arguments: &[Literal], body: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) -> Graph {
    let (mut b, parameters) = Builder::with_parameters(arguments.iter().map(|argument| argument.ty().clone()));
    let results = body(&mut b, &parameters);
    b.finish(&results)
}

pub fn single(op: Op, arguments: &[Literal]) -> Graph {
    graph_of(arguments, |b, parameters| b.push(op, parameters).to_vec())
}

pub fn region(elements: &[ElementType], body: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) -> Region {
    Arc::new(graph_of(&elements.iter().map(|&element| Literal::integer(element, 0)).collect::<Vec<_>>(), body))
}

pub fn decomposed(graph: &Graph, few_threads: bool) -> Graph {
    let core = decompose(graph, &Options { few_threads, ..Options::default() }).unwrap();
    verify(&core).unwrap();
    assert!(!core.any_node(&|graph, node| !is_core(graph, node)), "{core}");
    core
}

pub fn count_of(graph: &Graph, name: &str) -> usize {
    graph.nodes().filter(|(_, node)| node.op.name() == name).count()
}

/// Each result of `core`, and what `graph` gives in its place.
pub fn outcomes(graph: &Graph, core: &Graph, arguments: &[Literal]) -> Vec<(Literal, Literal)> {
    let actual = evaluate(core, &arguments.iter().map(packed).collect::<Vec<_>>()).unwrap();
    let expected = evaluate(graph, arguments).unwrap();
    assert_eq!(actual.len(), expected.len());
    actual.into_iter().zip(expected.iter().map(packed)).inspect(|(a, e)| assert_eq!(a.ty(), e.ty())).collect()
}

/// Floats may differ by `tolerance` times the greatest in their array; everything else must be equal.
pub fn check_against(graph: &Graph, core: &Graph, arguments: &[Literal], tolerance: f64) {
    for (actual, expected) in outcomes(graph, core, arguments) {
        let offsets = 0..expected.ty().count();
        let greatest =
            offsets.clone().map(|at| expected.f64_at(at).abs()).filter(|x| x.is_finite()).fold(0.0, f64::max);
        for at in offsets.filter(|&at| actual.bits_at(at) != expected.bits_at(at)) {
            let (a, e) = (actual.f64_at(at), expected.f64_at(at));
            let close = (a - e).abs() <= tolerance * greatest || (a.is_nan() && e.is_nan());
            assert!(close && actual.ty().element.is_float(), "{a} is not {e} at {at} of {graph}");
        }
    }
}

/// Returns the decomposed graph.
pub fn check(op: Op, arguments: &[Literal], tolerance: f64) -> Graph {
    let graph = single(op, arguments);
    let core = decomposed(&graph, false);
    check_against(&graph, &core, arguments, tolerance);
    core
}
