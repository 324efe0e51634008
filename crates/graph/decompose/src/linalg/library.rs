//! Decides which factorisations go to the solver library, and builds the calls to it.

use ferrox_ir::formula::Expr;
use ferrox_ir::{Callee, Method, Solver};

use super::matrix::Matrices;
use crate::{Options, routine};

/// Up to this rank the generated steps are unrolled, fuse with their neighbours, and load no library.
const SMALL: usize = 8;
/// On a GPU a call also breaks the graph around it, which a few more steps of elimination make up for.
const SMALL_ELIMINATION: usize = 16;
/// Where a GPU's library takes one matrix at a time, generated steps win from this many, up to this rank.
const LARGE_BATCH: (usize, usize) = (8, 64);

/// The routine that applies `method` to `matrices`, if that is the better way.
pub(super) fn choose(method: Method, matrices: Expr<'_>, options: &Options) -> Option<Callee> {
    let [batch, rows, columns] = matrices.shape();
    let rank = match method {
        Method::TriangularSolve(solve) if solve.left_side => rows,
        Method::TriangularSolve(_) => columns,
        Method::HouseholderProduct { reflectors } => reflectors,
        _ => rows.min(columns),
    };
    let solver = Solver { method, element: matrices.element(), batch, rows, columns };
    let is_small = match method {
        Method::Eig { .. } | Method::Schur => false,
        _ if !options.nvidia_libraries => rank <= SMALL,
        _ if !solver.is_batched_on_gpu() && batch >= LARGE_BATCH.0 => rank <= LARGE_BATCH.1,
        Method::Eigh | Method::Svd(_) => rank <= SMALL,
        _ => rank <= SMALL_ELIMINATION,
    };
    let routine = Callee::Solver(solver);
    let is_present = routine.library().is_none_or(|library| options.libraries.contains(library));
    (is_present && !is_small && routine.signature().is_some()).then_some(routine)
}

/// The results of a routine, to be taken in order.
pub(super) struct Results<'a>(std::vec::IntoIter<Expr<'a>>);

/// The operands are as the routine's signature has them, but for complex numbers and axes of one element.
pub(super) fn call<'a>(routine: Callee, operands: &[Expr<'a>]) -> Results<'a> {
    let values: Vec<_> = operands.iter().map(|operand| operand.value()).collect();
    Results(operands[0].build_all(|b| routine::call(b, routine, &values)).into_iter())
}

impl<'a> Results<'a> {
    /// Matrices as they lie, which makes them their own transposes.
    pub fn columns(&mut self, complex: bool) -> Expr<'a> {
        let array = self.0.next().expect("the signature has this result");
        if complex { array.build(|b| routine::joined(b, array.value())) } else { array }
    }

    pub fn matrix(&mut self, complex: bool) -> Expr<'a> {
        self.columns(complex).transposed()
    }

    pub fn row(&mut self, complex: bool) -> Expr<'a> {
        let array = self.columns(complex);
        array.reshaped(&[array.dims()[0], 1, array.dims()[1]])
    }

    pub fn success(&mut self) -> Expr<'a> {
        let status = self.columns(false);
        status.reshaped(&[status.dims()[0], 1, 1]).eq(0)
    }
}
