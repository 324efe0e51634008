//! Infers the result types of matrix factorisations.

use smallvec::smallvec;

use super::{Rule, Types, exactly};
use crate::{ElementType, Linalg, SingularVectors, TensorType};

pub(super) fn results(op: Linalg, operands: &[&TensorType]) -> Rule<Types> {
    if let Linalg::Permutation { size } = op {
        let mut order = exactly::<1>(operands)?[0].clone();
        ensure!(order.element == ElementType::I32, "the pivots must be s32");
        ensure!(order.dims.pop().is_some_and(|count| count <= size), "there are more pivots than rows");
        order.dims.push(size);
        return Ok(smallvec![order]);
    }
    let matrix = if op == Linalg::TridiagonalSolve { operands.last() } else { operands.first() };
    let matrix = *matrix.ok_or("it takes matrices")?;
    let [ref batch @ .., rows, columns] = matrix.dims[..] else { return Err("it takes matrices".into()) };
    let (element, rank) = (matrix.element, rows.min(columns));
    let complex = element.complex().ok_or("it takes f32, f64 or complex numbers")?;
    let each = |element, dims: &[usize]| TensorType::new(element, &[batch, dims].concat());
    Ok(match (op, operands) {
        (Linalg::Eigh | Linalg::Eig { .. } | Linalg::Schur, _) if rows != columns => {
            return Err("the matrices must be square".into());
        }
        (Linalg::Lu, [_]) => smallvec![matrix.clone(), each(ElementType::I32, &[rank])],
        (Linalg::Qr, [_]) => smallvec![matrix.clone(), each(element, &[rank])],
        (Linalg::HouseholderProduct, &[_, scales]) => {
            let count = scales.dims.last().copied().unwrap_or(0);
            ensure!(*scales == each(element, &[count]), "the operands differ in type or batch");
            ensure!(count <= columns && columns <= rows, "it needs rows >= columns >= reflectors");
            smallvec![matrix.clone()]
        }
        (Linalg::Eigh, [_]) => smallvec![matrix.clone(), each(element.real(), &[rank])],
        (Linalg::Svd(SingularVectors::None), [_]) => smallvec![each(element.real(), &[rank])],
        (Linalg::Svd(vectors), [_]) => {
            let (left, right) = if vectors == SingularVectors::Full { (rows, columns) } else { (rank, rank) };
            smallvec![each(element.real(), &[rank]), each(element, &[rows, left]), each(element, &[right, columns])]
        }
        (Linalg::Eig { left, right }, [_]) => {
            let vectors = vec![matrix.with_element(complex); usize::from(left) + usize::from(right)];
            [each(complex, &[rank])].into_iter().chain(vectors).collect()
        }
        (Linalg::Schur, [_]) => smallvec![matrix.clone(), matrix.clone()],
        (Linalg::TridiagonalSolve, [diagonals @ .., _]) if diagonals.len() == 3 => {
            ensure!(diagonals.iter().all(|&ty| *ty == each(element, &[rows])), "the diagonals do not fit the sides");
            smallvec![matrix.clone()]
        }
        _ => return Err("it has the wrong number of operands".into()),
    })
}
