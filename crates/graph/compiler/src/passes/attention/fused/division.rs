//! Shares a task's results among attention ops that fit the device.

use ferrox_device_model::Target;
use ferrox_ir::{Attention, AttentionOutput, AttentionPart, AttentionTiling, Dims, Matrix, Scale, Term};
use itertools::Itertools;

use super::super::axes::{Order, sizes};
use super::regrouping::FEATURE_STEP;
use super::{Part, Problem, Task};

/// An op without its inputs.
pub struct Plan {
    /// The task's problem, with the axes of the batch in the op's order.
    pub problem: Problem,
    pub op: Attention,
    /// Which of the task's results each output is.
    pub results: Vec<usize>,
}

pub struct Division<'a> {
    pub task: &'a Task,
    /// Gives the op's terms, for a problem and an op that has none yet.
    pub terms: &'a dyn Fn(&Problem, &Attention) -> Vec<Term>,
    pub target: &'a Target,
}

/// Which ops can give a result.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Those whose rows are queries, or keys.
    OfQueries,
    OfKeys,
    /// dQ, and a sum that keeps both queries and keys. Either kind of op can give those.
    QueryGradient,
    OfScores,
}

impl Division<'_> {
    /// As few ops as fit, since each computes the scores. `None` if some result fits in no op.
    pub fn plans(&self) -> Option<Vec<Plan>> {
        let of =
            |kinds: &[Kind]| (0..self.task.wanted.len()).filter(|&at| kinds.contains(&self.kind(at))).collect_vec();
        let (keys, scores) = (of(&[Kind::OfKeys]), of(&[Kind::OfScores]));
        let mut plans = Vec::new();
        if !keys.is_empty() {
            let with_query = of(&[Kind::OfKeys, Kind::QueryGradient]);
            let with_scores = [&with_query[..], &scores[..scores.len().min(1)]].concat();
            // If the scores are computed for sums of queries anyway, that op gives dQ.
            let tries =
                if of(&[Kind::OfQueries]).is_empty() { vec![with_scores, with_query, keys] } else { vec![keys] };
            plans.extend(tries.into_iter().dedup().find_map(|results| self.plan(results, true)));
        }
        let mut rest =
            (0..self.task.wanted.len()).filter(|at| !plans.iter().any(|plan| plan.results.contains(at))).collect_vec();
        let queries = rest
            .iter()
            .copied()
            .filter(|&at| matches!(self.kind(at), Kind::OfQueries | Kind::QueryGradient))
            .collect_vec();
        if !queries.is_empty() {
            rest.retain(|at| !queries.contains(at));
            plans.push(self.plan(queries, false)?);
        }
        for at in rest {
            plans.push(self.plan(vec![at], self.kind(at) == Kind::OfKeys)?);
        }
        Some(plans)
    }

    fn kind(&self, result: usize) -> Kind {
        let Problem { query, key, .. } = &self.task.problem;
        match &self.task.wanted[result].part {
            Part::Matrix { gradient_of: None, .. } => Kind::OfQueries,
            Part::Matrix { gradient_of: Some(Matrix::Query), .. } => Kind::QueryGradient,
            Part::ScoreSum { kept, .. } if kept.contains(query) && kept.contains(key) => Kind::OfScores,
            Part::ScoreSum { kept, .. } if kept.contains(query) => Kind::OfQueries,
            _ => Kind::OfKeys,
        }
    }

    fn plan(&self, results: Vec<usize>, rows_are_keys: bool) -> Option<Plan> {
        let (mut problem, mut summed) = (self.task.problem.clone(), Order::new());
        if let Some(&sums) = results.iter().find(|&&at| self.kind(at) == Kind::OfScores)
            && let Part::ScoreSum { kept, .. } = &self.task.wanted[sums].part
        {
            // A run is of neighbouring heads.
            problem.batch.sort_by_key(|axis| !kept.contains(axis));
            summed.extend(problem.batch.iter().copied().filter(|axis| !kept.contains(axis)));
        }
        let output = |&at: &usize| {
            let wanted = &self.task.wanted[at];
            let (part, axes) = match wanted.part.clone() {
                Part::Matrix { gradient_of, row_axis } => {
                    let place = |axis| problem.batch.iter().position(|own| own == axis).expect("it is in the batch");
                    let mut axes: Dims = self.task.problem.batch.iter().map(place).collect();
                    axes.insert(row_axis, problem.batch.len());
                    (gradient_of.map_or(AttentionPart::Output, AttentionPart::Gradient), axes)
                }
                Part::ScoreSum { factor, .. } if self.kind(at) == Kind::OfScores => {
                    (AttentionPart::RunSums(factor), Dims::new())
                }
                Part::ScoreSum { factor, .. } => (AttentionPart::RowSums(factor), Dims::new()),
            };
            AttentionOutput { part, element: wanted.element, scale: Scale(wanted.scale), axes }
        };
        let features = |matrix| problem.features(matrix).size.next_multiple_of(FEATURE_STEP);
        let mut op = Attention {
            batch: sizes(&problem.batch),
            queries: problem.query.size,
            keys: problem.key.size,
            key_features: features(Matrix::Key),
            value_features: features(Matrix::Value),
            rows_are_keys,
            element: problem.element,
            scale: Scale(problem.scale),
            logits: problem.logits.clone(),
            weights: problem.weights.clone(),
            gradient: problem.gradient.clone(),
            terms: Vec::new(),
            tiling: AttentionTiling::default(),
            inputs: Vec::new(),
            outputs: results.iter().map(output).collect(),
        };
        op.terms = (self.terms)(&problem, &op);
        op.tiling = ferrox_attention::tiling(&op, sizes(&summed).iter().product(), self.target)?;
        op.terms = (self.terms)(&problem, &op);
        Some(Plan { problem, op, results })
    }
}
