//! The eigenproblem of a 2 by 2 block on the diagonal.

use faer::c64;

use crate::Scalar;

/// The eigenvalues, each near its own diagonal entry, and an eigenvector of the first.
pub struct Corner {
    pub values: [c64; 2],
    pub vector: [c64; 2],
}

impl Corner {
    pub fn new([[a, b], [c, d]]: [[c64; 2]; 2]) -> Self {
        let half_gap = (a - d) * 0.5;
        let size = half_gap.l1_norm().max(b.l1_norm().sqrt() * c.l1_norm().sqrt());
        if size == 0.0 {
            return Self { values: [d, a], vector: [c64::ZERO, c] };
        }
        let scaled = half_gap / size;
        let discriminant = scaled * scaled + (b / size) * (c / size);
        if discriminant.re < 0.0 && discriminant.im == 0.0 && half_gap.im == 0.0 {
            let (mean, root) = ((a + d) * 0.5, c64::I * ((-discriminant.re).sqrt() * size));
            return Self { values: [mean + root, mean - root], vector: [half_gap + root, c] };
        }
        // Of the two roots, this one does not cancel.
        let root = discriminant.sqrt();
        let offset = half_gap + root * size.copysign((root * scaled.conj()).re);
        let change = b.quotient(offset) * c;
        Self { values: [a + change, d - change], vector: [offset, c] }
    }
}
