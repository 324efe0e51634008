//! Trigonometric functions.

use super::division::{divide, reciprocal};
use super::polynomial::{ATAN, COS, SIN, TAN};
use super::{HALF_PI, quadrant};
use crate::term::Term;

/// `value`, negated if `sign` is negative.
fn times_sign<'a>(value: Term<'a>, sign: Term<'a>) -> Term<'a> {
    (value.bits() ^ (sign.bits() & sign.like(-0.0).bits())).as_float()
}

/// The sine of `turns` quarter turns plus `rest`.
fn sine<'a>(turns: Term<'a>, rest: Term<'a>) -> Term<'a> {
    let square = rest * rest;
    let (sine, cosine) = ((SIN.at(square) * square).fma(rest, rest), COS.at(square).fma(square, 1.0));
    let value = sine.unless((turns & 1).ne(0), cosine);
    value.unless((turns & 2).ne(0), -value)
}

pub fn sin(x: Term) -> Term {
    let [turns, rest] = quadrant::reduce(x.abs());
    times_sign(sine(turns, rest), x)
}

pub fn cos(x: Term) -> Term {
    let [turns, rest] = quadrant::reduce(x.abs());
    sine(turns + 1, rest)
}

pub fn tan(x: Term) -> Term {
    let [turns, rest] = quadrant::reduce(x.abs());
    let square = rest * rest;
    let (cube, series) = (square * rest, TAN.at(square));
    let tangent = cube.fma(series, rest);
    // An odd quadrant needs -1 / tangent, corrected for the rounding of both steps.
    let (tangent_low, estimate) = (cube.fma(series, rest - tangent), reciprocal(-tangent));
    let inverse = tangent_low.fma(estimate, tangent.fma(estimate, 1.0)).fma(estimate, estimate);
    times_sign(tangent.unless((turns & 1).ne(0), inverse), x)
}

pub fn atan2<'a>(y: Term<'a>, x: Term<'a>) -> Term<'a> {
    let (rise, run) = (y.abs(), x.abs());
    let is_steep = rise.gt(run);
    let ratio = divide(rise.unless(is_steep, run), run.unless(is_steep, rise));
    // Two zeros or two infinities have no quotient.
    let ratio = ratio.unless(rise.eq(run), x.like(1.0).unless(rise.eq(0.0), 0.0));
    let square = ratio * ratio;
    let angle = (ATAN.at(square) * square).fma(ratio, ratio);

    // The angle is measured from the nearest axis.
    let is_behind = x.bits().lt(0);
    let turns = x.like(0.0).unless(is_behind, 2.0).unless(is_steep, 1.0);
    let (high, low) = HALF_PI.parts(x);
    turns.fma(high, turns.fma(low, angle.unless(is_steep ^ is_behind, -angle))).copy_sign(y)
}
