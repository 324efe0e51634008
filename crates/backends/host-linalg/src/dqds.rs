//! The singular values of a bidiagonal matrix, by Fernando and Parlett's differential qd algorithm with shifts.
//!
//! It works on squares and subtracts nothing but the shift, so each value is accurate to its own size.

use crate::scalar::{CEILING, power_of_two};

/// A square that is this much smaller than another does not change the values.
const NEGLIGIBLE: f64 = f64::EPSILON * f64::EPSILON / 4.0;
/// The most steps for each row. Shifts close in on a cluster of m values by 1/m a step, so it takes about 36 m steps.
const MOST_STEPS: usize = 300;

/// The squares of a diagonal entry and of the one to its right.
#[derive(Clone, Copy)]
struct Row {
    diagonal: f64,
    beside: f64,
}

/// The falling values, from the magnitudes of each row's two entries, or `None` if they do not converge.
pub fn singular_values(entries: &[[f64; 2]]) -> Option<Vec<f64>> {
    let unit = power_of_two(entries.as_flattened().iter().fold(0.0, |greatest, &entry| entry.max(greatest)));
    let squared = |entry: f64| (entry / unit * CEILING).powi(2);
    let mut rows = Vec::from_iter(entries.iter().map(|&[a, b]| Row { diagonal: squared(a), beside: squared(b) }));
    // What has been subtracted from the eigenvalues of each row's block.
    let mut shifts = vec![0.0; rows.len()];
    let (mut end, mut steps) = (rows.len(), 0..MOST_STEPS * rows.len());
    while end > 1 {
        let shift = shifts[end - 1];
        let start = (1..end).rfind(|&at| rows[at - 1].beside <= NEGLIGIBLE * shift).unwrap_or(0);
        if start > 0 {
            rows[start - 1].beside = 0.0;
        }
        if start == end - 1 || rows[end - 2].beside <= NEGLIGIBLE * (shift + rows[end - 1].diagonal) {
            end -= 1;
            continue;
        }
        steps.next()?;
        let more = lower_bound(&rows[start..end]);
        transform(&mut rows[start..end], more);
        shifts[start..end].fill(shift + more);
    }
    let mut values = Vec::from_iter(rows.iter().zip(shifts).map(|(row, shift)| (row.diagonal + shift).sqrt()));
    values.iter_mut().for_each(|value| *value = *value / CEILING * unit);
    values.sort_by(|a, b| b.total_cmp(a));
    Some(values)
}

/// A step of Newton's method from zero towards the least eigenvalue, which is the reciprocal of the inverse's trace.
fn lower_bound(block: &[Row]) -> f64 {
    let (mut trace, mut carried) = (0.0, 0.0);
    for row in block {
        let term = (1.0 + carried) * row.diagonal.recip();
        (trace, carried) = (trace + term, term * row.beside);
    }
    // A transform can move an eigenvalue by a few roundings for each row, and must not move it below the shift.
    (1.0 - 8.0 * f64::EPSILON * block.len() as f64) / trace
}

/// Replaces the block by one whose eigenvalues are less by `shift`, and whose last rows are nearer to diagonal.
fn transform(block: &mut [Row], shift: f64) {
    let mut pivot = (block[0].diagonal - shift).max(0.0);
    for at in 0..block.len() - 1 {
        let next = block[at + 1].diagonal;
        let beside = if block[at].beside <= NEGLIGIBLE * pivot { 0.0 } else { block[at].beside };
        let diagonal = pivot + beside;
        block[at] = Row { diagonal, beside: next * (beside / diagonal) };
        pivot = (next * (pivot / diagonal) - shift).max(0.0);
    }
    block[block.len() - 1].diagonal = pivot;
}
