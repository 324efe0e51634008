//! The reference interpreter, which evaluates a graph of `ferrox-ir` on the host, one op at a time.
//!
//! It is not a back end, and no compiled program runs through it. The tests and `ferrox check` compare compiled
//! programs with its results, and the compiler calls it for constant folding. The entry point is [`evaluate`].
//!
//! Every op rounds to its element type, and ops that move elements keep their bits. Within one op, float sums and
//! products are accumulated in f64.

mod array;
mod attention;
mod calls;
mod complex;
mod elementwise;
mod fft;
mod linalg;
mod matmul;
mod movement;
mod number;
mod random;
mod regions;
mod slices;

use cranelift_entity::EntityRef;
use ferrox_ir::{Graph, Literal, Op, TensorType};
use itertools::Itertools;

pub use self::calls::correlate;

/// Why a graph has no value.
#[derive(Clone, Debug, thiserror::Error)]
pub enum EvalError {
    #[error("{0} takes its value from outside the graph, so it cannot be evaluated")]
    External(&'static str),
    #[error("{0}")]
    Unsupported(String),
    #[error("the graph takes ({expected}), but was given ({given})")]
    Arguments { expected: String, given: String },
}

/// The results of `graph` for `arguments`.
pub fn evaluate(graph: &Graph, arguments: &[Literal]) -> Result<Vec<Literal>, EvalError> {
    evaluate_iteration(graph, arguments, 0)
}

/// `iteration` counts the runs of a loop's body, which an [`Op::Part`] in it steps by.
fn evaluate_iteration(graph: &Graph, arguments: &[Literal], iteration: u64) -> Result<Vec<Literal>, EvalError> {
    let (mut expected, mut given) =
        (graph.parameters().iter().map(|&p| graph.ty(p)), arguments.iter().map(Literal::ty));
    if !expected.clone().eq(given.clone()) {
        return Err(EvalError::Arguments { expected: expected.join(", "), given: given.join(", ") });
    }

    let uses = graph.use_counts();
    let mut uses_left = uses.clone();
    let mut values: Vec<Option<Literal>> = Vec::with_capacity(graph.value_count());
    let mut consume = |values: &mut [Option<Literal>], value| {
        uses_left[value] -= 1;
        let slot = &mut values[EntityRef::index(value)];
        if uses_left[value] == 0 { slot.take() } else { slot.clone() }.expect("a value lives until its last use")
    };
    for (_, node) in graph.nodes() {
        if let Op::Parameter(index, _) = node.op {
            values.push(Some(arguments[index].clone()));
            continue;
        }
        let operands = node.operands.iter().map(|&operand| consume(&mut values, operand)).collect_vec();
        let types = node.results().map(|result| graph.ty(result).clone()).collect_vec();
        let results = match &node.op {
            Op::Part(part) => vec![movement::part(part, iteration, &operands[0], &types[0])],
            // JAX receives an array that it never uses from a callback that returns nothing.
            Op::Recv { .. } if node.results().all(|result| uses[result] == 0 || graph.ty(result).bytes() == 0) => {
                types.iter().map(|ty| Literal::new(ty.clone(), vec![0; ty.bytes()])).collect()
            }
            op => evaluate_op(op, &operands, &types)?,
        };
        values.extend(results.into_iter().map(Some));
    }
    Ok(graph.results().iter().map(|&result| consume(&mut values, result)).collect())
}

/// The results of one well-typed op, whose types are `results`.
pub fn evaluate_op(op: &Op, operands: &[Literal], results: &[TensorType]) -> Result<Vec<Literal>, EvalError> {
    Ok(match op {
        Op::Parameter(..) | Op::Manual { .. } | Op::Access(_) | Op::Recv { .. } => {
            return Err(EvalError::External(op.name()));
        }
        Op::Constant(literal) => vec![literal.clone()],
        Op::Barrier | Op::Shard(_) | Op::Place { .. } => operands.to_vec(),
        // Nobody listens to what is sent, and a token has no contents.
        Op::AfterAll | Op::Send { .. } => vec![Literal::new(results[0].clone(), vec![0; results[0].bytes()])],
        // Contents that show in the results, if a pass is wrong to think that nothing reads them.
        Op::Undefined(ty) => {
            let poison = Literal::scalar(ty.element, if ty.element.is_float() { f64::NAN } else { 1.0 });
            vec![Literal::new(ty.clone(), poison.bytes().repeat(ty.count()))]
        }
        Op::Fusion(body) => evaluate(body, operands)?,
        Op::Batch { count, body } => {
            let each = body.parameters().len();
            let results = (0..*count).map(|index| evaluate(body, &operands[index * each..][..each]));
            results.collect::<Result<Vec<_>, _>>()?.concat()
        }
        Op::Slices { slicing, body } => slices::slices(slicing, body, operands, results)?,
        Op::Grid(grid) => {
            let (mut b, arrays) = ferrox_ir::Builder::with_parameters(operands.iter().map(|array| array.ty().clone()));
            let results = ferrox_decompose::grid::in_waves(&mut b, grid, &arrays, 1);
            evaluate(&b.finish(&results), operands)?
        }
        Op::Part(part) => vec![movement::part(part, 0, &operands[0], &results[0])],
        Op::Case(branches) => {
            let index = usize::try_from(operands[0].integer_at(0)).unwrap_or(usize::MAX);
            evaluate(&branches[index.min(branches.len() - 1)], &operands[1..])?
        }
        Op::Repeat { count, body } | Op::Stencil { steps: count, body, .. } => {
            let mut state = operands.to_vec();
            for iteration in 0..*count {
                let carries = evaluate_iteration(body, &state, iteration)?;
                state.splice(..carries.len(), carries);
            }
            state.truncate(results.len());
            state
        }
        Op::While { condition, body } => {
            let mut state = operands.to_vec();
            while evaluate(condition, &state)?[0].bits_at(0) != 0 {
                let carries = evaluate(body, &state)?;
                state.splice(..carries.len(), carries);
            }
            state.truncate(results.len());
            state
        }

        Op::Reduce { axes, body } => regions::reduce(axes, body, operands, results),
        Op::ReduceWindow { window, body } => regions::reduce_window(window, body, operands, results),
        Op::SelectAndScatter { window, select, scatter } => {
            vec![regions::select_and_scatter(window, select, scatter, operands)]
        }
        Op::Scatter { indexing, body, .. } => regions::scatter(indexing, body, operands),
        Op::Update(body) => regions::update(body, operands),
        Op::SegmentedReduce(body) => regions::segmented_reduce(body, operands),
        Op::Sort { axis, comparator } => regions::sort(*axis, comparator, operands),
        Op::TopK(k) => regions::top_k(*k, &operands[0], results),

        Op::Dot(spec) => vec![matmul::dot(spec, operands, &results[0])],
        Op::RaggedDot(spec) => vec![matmul::ragged_dot(spec.ragged, [false; 2], operands, &results[0])],
        Op::Call(callee) => calls::call(callee, operands, results)?,
        Op::Convolution(spec) => vec![matmul::convolution(spec, operands, &results[0])],
        Op::Dft(_) => fft::dft(&operands[0], &operands[1]),
        Op::Fft { kind, lengths } => vec![fft::fft(*kind, lengths, &operands[0], &results[0])],
        Op::Cholesky { lower } => vec![linalg::cholesky(*lower, &operands[0])],
        Op::TriangularSolve(solve) => vec![linalg::triangular_solve(solve, &operands[0], &operands[1])],
        Op::Linalg(_) => linalg::by_expansion(op, operands, results)?,
        Op::Attention(op) => attention::attention(op, operands, results),
        Op::RngBits { algorithm, ty } => random::bits(*algorithm, &operands[0], ty),

        _ if op.is_elementwise() => vec![elementwise::map(op, operands, &results[0])],
        _ => vec![movement::evaluate(op, operands, &results[0])],
    })
}
