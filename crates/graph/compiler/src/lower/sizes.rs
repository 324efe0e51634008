//! On a GPU, the kernels of a small program take their sizes as arguments.
//!
//! Op-by-op code compiles such a program for each op at each new shape. Assembling a kernel takes as long as thousands
//! of launches, and calling a small program takes longer than running it, so generality there is nearly free.

use ferrox_ir::{Graph, Op};

use super::kernels::Generated;

const MOST_OPS: usize = 4;
/// What a small program may lose in all, which is a fraction of the cost of calling it.
const SPARE_SECONDS: f64 = 3e-6;
/// An op with no estimate, such as a sort, is short-running if no array in the program is larger.
const MOST_ELEMENTS: usize = 1 << 13;

/// The time that each kernel may lose by being general. `None` unless the program is a few ops, without loops.
pub fn spare_seconds(graph: &Graph) -> Option<f64> {
    let works = |op: &&Op| !matches!(op, Op::Parameter(..) | Op::Constant(_) | Op::Reshape(_));
    let ops: Vec<_> = graph.nodes().map(|(_, node)| &node.op).filter(works).take(MOST_OPS + 1).collect();
    let loops =
        ops.iter().any(|op| op.is_control_flow() || matches!(op, Op::Slices { .. } | Op::Stencil { .. } | Op::Grid(_)));
    (!loops && (1..=MOST_OPS).contains(&ops.len())).then(|| SPARE_SECONDS / ops.len() as f64)
}

/// Makes arguments of the sizes in each short-running kernel, and says whether that was all of them.
pub fn lift(graph: &Graph, generated: &mut [Generated]) -> bool {
    let has_small_arrays =
        graph.nodes().flat_map(|(_, node)| node.results()).all(|v| graph.ty(v).count() <= MOST_ELEMENTS);
    let mut all = true;
    for Generated { sequence, estimate, .. } in generated {
        for step in &mut sequence.steps {
            let is_short_running = match estimate {
                None => has_small_arrays,
                Some(_) => step.kernel.is_short_running,
            };
            match is_short_running.then(|| step.kernel.with_sizes_as_arguments(&step.scalars)).flatten() {
                Some((kernel, scalars)) => (step.kernel, step.scalars) = (kernel.into(), scalars),
                None => all = false,
            }
        }
    }
    all
}
