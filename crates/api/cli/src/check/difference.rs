//! Whether two evaluations of a program agree, up to rounding.

use std::fmt;

use ferrox_ir::{Callee, ElementType, Graph, Literal, Op, Precision, TensorType};
use itertools::Itertools;

/// The bits of a mantissa that tensor cores keep of an f32 operand.
const TF32_MANTISSA_BITS: u32 = 10;
/// The share of a mantissa's bits in which two evaluations must agree. The rest are left to the rounding errors that
/// a reordered sum gathers, and that later ops magnify.
const AGREEING_SHARE: f64 = 2.0 / 3.0;

/// The worst element of the first result that differs.
pub struct Difference {
    result: usize,
    index: usize,
    values: [String; 2],
    /// How many of the result's elements differ, and how many it has.
    counts: [usize; 2],
    allowed: f64,
    /// The later results that differ too.
    others: Vec<usize>,
}

impl Difference {
    /// Floats may differ by `tolerance` times the largest finite magnitude in their expected array.
    pub fn between(expected: &[Literal], actual: &[Literal], tolerance: f64) -> Option<Self> {
        let mut all = expected.iter().zip_eq(actual).enumerate().filter_map(|(result, (expected, actual))| {
            let [expected, actual] = [expected, actual].map(real_parts);
            let (count, is_float) = (expected.ty().count(), expected.ty().element.is_float());
            let magnitudes = (0..count).filter(|_| is_float).map(|index| expected.f64_at(index).abs());
            let allowed = tolerance * magnitudes.filter(|magnitude| magnitude.is_finite()).fold(0.0, f64::max);
            let errors = (0..count).map(|index| (index, error_at(&expected, &actual, index)));
            let errors = errors.filter(|&(_, error)| error > allowed).collect_vec();
            let &(index, _) = errors.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1))?;
            let text = |array: &Literal| match is_float {
                true => format!("{:e}", array.f64_at(index)),
                false => array.integer_at(index).to_string(),
            };
            Some(Self {
                result,
                index,
                values: [&expected, &actual].map(text),
                counts: [errors.len(), count],
                allowed,
                others: Vec::new(),
            })
        });
        let first = all.next()?;
        Some(Self { others: all.map(|difference| difference.result).collect(), ..first })
    }
}

/// The array as a vector, with each complex number as two.
fn real_parts(array: &Literal) -> Literal {
    let element = array.ty().element;
    match element {
        ElementType::Token => Literal::new(TensorType::new(ElementType::U8, &[0]), Vec::new()),
        _ => array
            .reinterpreted(TensorType::new(element.real(), &[array.ty().count() << usize::from(element.is_complex())])),
    }
}

fn error_at(expected: &Literal, actual: &Literal, index: usize) -> f64 {
    if !expected.ty().element.is_float() {
        return expected.integer_at(index).abs_diff(actual.integer_at(index)) as f64;
    }
    match (expected.f64_at(index), actual.f64_at(index)) {
        (x, y) if x == y || x.is_nan() && y.is_nan() => 0.0,
        (x, y) if x.is_nan() || y.is_nan() => f64::INFINITY,
        (x, y) => (x - y).abs(),
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { result, index, values: [expected, actual], counts: [wrong, all], allowed, others } = self;
        write!(f, "{wrong} of {all} numbers in result {result}; number {index} was {expected} and is {actual}")?;
        write!(f, ", where {allowed:.1e} is allowed")?;
        if others.is_empty() { Ok(()) } else { write!(f, "; also in results {}", others.iter().format(", ")) }
    }
}

/// The tolerance that suits the narrowest float in `graphs`. `on_tensor_cores` is for results from a device that
/// rounds the operands of matmuls to TF32, which the interpreter does not.
pub fn default_tolerance(graphs: &[&Graph], on_tensor_cores: bool) -> f64 {
    let bits = graphs.iter().map(|graph| fewest_mantissa_bits(graph, on_tensor_cores)).min().unwrap_or(u32::MAX);
    (-AGREEING_SHARE * f64::from(bits)).exp2()
}

fn fewest_mantissa_bits(graph: &Graph, on_tensor_cores: bool) -> u32 {
    let of_nodes = graph.nodes().flat_map(|(_, node)| {
        let formats = node.results().filter_map(|result| graph.ty(result).element.real().float_format());
        let takes_f32 = node.operands.iter().any(|&operand| graph.ty(operand).element == ElementType::F32);
        let rounding = match &node.op {
            Op::ReducePrecision { mantissa_bits, .. } => Some(*mantissa_bits),
            op => (on_tensor_cores && takes_f32 && precision(op) == Some(Precision::Default))
                .then_some(TF32_MANTISSA_BITS),
        };
        let inner = node.op.regions().into_iter().map(|region| fewest_mantissa_bits(region, on_tensor_cores));
        formats.map(|format| format.mantissa_bits).chain(rounding).chain(inner)
    });
    of_nodes.min().unwrap_or(u32::MAX)
}

fn precision(op: &Op) -> Option<Precision> {
    match op {
        Op::Dot(dot) => Some(dot.precision),
        Op::RaggedDot(dot) => Some(dot.precision),
        Op::Call(callee) if let Callee::Convolution(convolution) = &**callee => Some(convolution.precision),
        op => op.gemm().map(|gemm| gemm.precision),
    }
}
