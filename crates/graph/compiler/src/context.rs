//! What a pass is given besides its graph: the target, leave to rewrite, and a place to record its decisions.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::{Location, Node};
use ferrox_program::{Remark, Topic};

/// The context of one run of one pass.
pub struct Context<'a> {
    pub target: &'a Target,
    /// How many rewrites the pass may make.
    allowance: usize,
    rewrites: RefCell<Vec<Rewrite>>,
    remarks: RefCell<Vec<Remark>>,
}

/// An optional change that a pass has made to a graph.
#[derive(Clone, Debug)]
pub struct Rewrite {
    /// What was done, such as "fold constants".
    pub rule: &'static str,
    /// The name and the source of the op that it was done to, unless it concerns a whole graph.
    pub subject: Option<(&'static str, Option<Arc<Location>>)>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(target: &'a Target, allowance: usize) -> Self {
        Self { target, allowance, rewrites: RefCell::default(), remarks: RefCell::default() }
    }

    /// A context that allows everything and whose records are dropped. A pass uses it to run other passes on a
    /// candidate, which then counts as one rewrite if it is taken.
    pub(crate) fn trial(&self) -> Self {
        Self::new(self.target, usize::MAX)
    }

    /// Whether the pass may apply `rule` to `node`, or to a whole graph if that is `None`.
    ///
    /// A pass asks once it has found an optional rewrite, and makes it only if the answer is yes. The answer is no if
    /// the pass is switched off or the compilation has reached its limit of rewrites, so the graph must be valid and
    /// mean the same either way.
    #[must_use]
    pub fn allows<'n>(&self, rule: &'static str, node: impl Into<Option<&'n Node>>) -> bool {
        let mut rewrites = self.rewrites.borrow_mut();
        let is_allowed = rewrites.len() < self.allowance;
        if is_allowed {
            rewrites.push(Rewrite { rule, subject: node.into().map(|node| (node.op.name(), node.location.clone())) });
        }
        is_allowed
    }

    /// Records what was decided about the loop `node`, for `ferrox inspect`.
    pub(crate) fn remark(&self, node: &Node, text: impl Display) {
        self.remarks.borrow_mut().push(Remark::new(Topic::Loop, node.location.as_deref(), text));
    }

    /// Records why the result of the matmul `scores` is stored. The layers of a model share one remark.
    pub(crate) fn remark_on_attention(&self, scores: &Node, text: impl Display) {
        self.remark_once(Topic::Attention, scores, text);
    }

    /// Records why a Pallas kernel is slower than its author meant it to be.
    pub(crate) fn remark_on_grid(&self, grid: &Node, text: impl Display) {
        self.remark_once(Topic::Grid, grid, text);
    }

    fn remark_once(&self, topic: Topic, node: &Node, text: impl Display) {
        let (mut remarks, remark) = (self.remarks.borrow_mut(), Remark::new(topic, node.location.as_deref(), text));
        if !remarks.contains(&remark) {
            remarks.push(remark);
        }
    }

    pub(crate) fn into_records(self) -> (Vec<Rewrite>, Vec<Remark>) {
        (self.rewrites.into_inner(), self.remarks.into_inner())
    }
}

impl Display for Rewrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subject {
            None => f.write_str(self.rule),
            Some((op, None)) => write!(f, "{}, on {op}", self.rule),
            Some((op, Some(location))) => write!(f, "{}, on {op} at {location}", self.rule),
        }
    }
}
