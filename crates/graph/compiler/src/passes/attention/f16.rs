//! Whether the softmax weights of attention in f16 can stay in f16.
//!
//! The program rounds `c · w · p` to f16, where `p` is the softmax, `w` is a factor such as dropout's mask, and `c` is a
//! constant. The kernels round `w` times an exponential that is not yet normalised, and may be as great as 55, and they
//! apply `c` to the output. That loses nothing only if `c` and `w` are known to be near one.

use std::ops::RangeInclusive;

use ferrox_ir::{ElementType, Graph, Literal, Matrix};
use itertools::Itertools;

use super::fused::{Part, Wanted};

/// This admits dropout at a rate of up to 0.93, and costs at most four bits of f16's range.
const MODERATE: RangeInclusive<f64> = 1.0 / 16.0..=16.0;
/// The factor is evaluated for every combination of its masks. Dropout has one.
const MOST_MASKS: usize = 4;

/// `weights` is the problem's region of that name.
pub fn holds_weights(weights: &Graph, outputs: &[Wanted]) -> bool {
    let is_weighed =
        |output: &&Wanted| matches!(output.part, Part::Matrix { gradient_of: None | Some(Matrix::Value), .. });
    let is_moderate = |factor: f64| factor == 0.0 || MODERATE.contains(&factor.abs());
    outputs.iter().filter(is_weighed).all(|output| is_moderate(output.scale))
        && factors(weights).is_some_and(|factors| factors.into_iter().all(is_moderate))
}

/// Every number by which the region may multiply, if that depends on masks alone.
fn factors(weights: &Graph) -> Option<Vec<f64>> {
    let uses = weights.use_counts();
    let candidates = weights.parameters().iter().enumerate().map(|(position, &parameter)| {
        let element = weights.ty(parameter).element;
        let numbers: &[f64] = match element {
            _ if position == 0 || uses[parameter] == 0 => &[1.0],
            ElementType::Bool => &[0.0, 1.0],
            _ => return None,
        };
        Some(numbers.iter().map(|&number| Literal::scalar(element, number)).collect_vec())
    });
    let candidates: Vec<_> = candidates.collect::<Option<_>>()?;
    if candidates.iter().filter(|numbers| numbers.len() > 1).count() > MOST_MASKS {
        return None;
    }
    let factor = |arguments: Vec<Literal>| Some(ferrox_interp::evaluate(weights, &arguments).ok()?[0].f64_at(0));
    candidates.into_iter().multi_cartesian_product().map(factor).collect()
}
