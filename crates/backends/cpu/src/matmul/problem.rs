//! One matmul: its three matrices, and the microkernels that compute it.

use super::microkernels::{DOT_ROWS, Microkernels};
use super::vector::Element;
use super::walk::Matrix;

/// Dot products need this many neighbouring elements along K.
const SHORTEST_DOT_RUN: usize = 32;

#[derive(Clone, Copy)]
pub struct Matmul<L: Element, E: Element, R> {
    pub lhs: Matrix<L>,
    pub rhs: Matrix<E>,
    pub result: Matrix<R>,
    /// Whether the output is added to what the result holds.
    pub accumulates: bool,
    /// For the same vectors as `microkernels`. They only pack the left operand.
    pub lhs_microkernels: &'static Microkernels<L>,
    pub microkernels: &'static Microkernels<E>,
}

impl<L: Element, E: Element, R> Matmul<L, E, R> {
    /// The matmul that gives the same result from the transposed operands, in the other order.
    pub fn transposed(self) -> Matmul<E, L, R> {
        Matmul {
            lhs: self.rhs.transposed(),
            rhs: self.lhs.transposed(),
            result: self.result.transposed(),
            accumulates: self.accumulates,
            lhs_microkernels: self.microkernels,
            microkernels: self.lhs_microkernels,
        }
    }

    /// M, N and K.
    pub fn sizes(&self) -> [usize; 3] {
        [self.lhs.rows.count(), self.rhs.columns.count(), self.lhs.columns.count()]
    }

    /// Whether it is computed as dot products, with vectors along K and not along the result's rows, because too few
    /// rows would share the cost of transposing the right operand.
    pub fn uses_dot_products(&self) -> bool {
        self.lhs.rows.count() <= DOT_ROWS && self.rhs.rows.run() >= SHORTEST_DOT_RUN
    }
}
