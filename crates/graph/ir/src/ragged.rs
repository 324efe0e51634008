//! Describes matmuls whose rows, or whose K dimension, are cut into groups with sizes that only the running program knows.

use serde::{Deserialize, Serialize};

use crate::{ElementType, Precision};

/// Which dimension of a [`RaggedDot`] is cut into `g` groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Ragged {
    /// `[1, m, k]` by `[g, k, n]` into `[1, m, n]`. The rows of group `i` are multiplied by matrix `i` of the right
    /// operand. Rows after the last group are zeros.
    Rows,
    /// `[1, m, k]` by `[1, k, n]` into `[g, m, n]`. Matrix `i` of the result sums over group `i` of the K dimension, so
    /// an empty group gives zeros.
    Contraction,
}

/// A matmul for each group, as a mixture of experts does. It takes the two operands and s32 offsets `[g + 1]`.
///
/// Group `i` is `offsets[i]..offsets[i + 1]`. The offsets start at 0, never decrease and never exceed the size of the
/// ragged dimension. Whoever builds the op guarantees that, so kernels may trust them. What lies outside a group does
/// not affect that group's result, even if it is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RaggedDot {
    pub ragged: Ragged,
    pub precision: Precision,
    /// Floats narrower than f32 are accumulated in f32, and rounded once.
    pub result: ElementType,
}

impl Ragged {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rows => "rows",
            Self::Contraction => "contraction",
        }
    }

    /// How many matrices the right operand and the result have.
    pub fn matrices(self, groups: usize) -> [usize; 2] {
        match self {
            Self::Rows => [groups, 1],
            Self::Contraction => [1, groups],
        }
    }

    /// The axis of the left operand that is cut into groups.
    pub fn lhs_axis(self) -> usize {
        match self {
            Self::Rows => 1,
            Self::Contraction => 2,
        }
    }
}
