//! Says why attention cannot be fused, in words for the program's author.

use std::sync::Arc;

use ferrox_ir::{Location, Node, TensorType};

/// The op that prevents a fusion.
#[derive(Clone)]
pub struct Obstacle {
    location: Option<Arc<Location>>,
    op: &'static str,
    reason: Reason,
}

pub type Result<T> = std::result::Result<T, Obstacle>;

#[derive(Clone, Copy)]
pub enum Reason {
    Returned,
    NeedsScores,
    NotSoftmax,
    NotLinear,
    GradientOfMaximum,
    TooLong,
    Operands,
    Precision,
    TooManyTerms,
    Sizes,
    Cycle,
}

impl Obstacle {
    /// A sentence about the `scores` that this keeps in memory.
    pub fn remark(&self, scores: &TensorType) -> String {
        let place = self.location.as_ref().map(|location| format!(" at {location}")).unwrap_or_default();
        format!("its scores, {scores}, are stored because the {}{place} {}", self.op, self.reason.text())
    }
}

impl Reason {
    pub fn at(self, node: &Node) -> Obstacle {
        Obstacle { location: node.location.clone(), op: node.op.name(), reason: self }
    }

    /// What completes a sentence that starts with the op.
    fn text(self) -> &'static str {
        match self {
            Self::Returned => "gives an array of their size that is returned, or that a loop carries or saves",
            Self::NeedsScores => "needs all of them, and is no part of a softmax",
            Self::NotSoftmax => "does something other than a softmax along the keys",
            Self::NotLinear => "sums something that is not linear in the softmax",
            Self::GradientOfMaximum => {
                "takes a gradient through the row maximum that is not provably zero; try lax.stop_gradient"
            }
            Self::TooLong => "ends too long a computation on each score",
            Self::Operands => "has operands that are not matrices of queries or keys by features",
            Self::Precision => "needs more precision, or another type, than the fused kernels have",
            Self::TooManyTerms => "is followed by too many masks and biases",
            Self::Sizes => "has sizes that the fused kernels do not fit, or would be slower for",
            Self::Cycle => "leads to results that the same kernel would have to both read and write",
        }
    }
}
