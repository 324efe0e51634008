//! One matmul: its three matrices, and the microkernels that compute it.

use super::microkernels::{DOT_ROWS, Microkernels};
use super::vector::Element;
use super::walk::Matrix;

/// Dot products need this many neighbouring elements along K.
const SHORTEST_DOT_RUN: usize = 32;

#[derive(Clone, Copy)]
pub struct Matmul<E: Element, R> {
    pub lhs: Matrix<E>,
    pub rhs: Matrix<E>,
    pub result: Matrix<R>,
    /// Whether the output is added to what the result holds.
    pub accumulates: bool,
    pub microkernels: &'static Microkernels<E>,
}

impl<E: Element, R> Matmul<E, R> {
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
