//! Decides how each Pallas kernel runs.
//!
//! The axes along which cells may depend on one another become loops within a cell. On a GPU the grid then stays, to be one
//! kernel, if its body fits one. Otherwise it becomes ordinary ops on waves of cells.
//!
//! ```text
//! grid [4, 8] (i, k) { out[i] += .. }      =>      grid [4] (i) { for k in 0..8 { out[i] += .. } }
//! ```

mod footprints;
mod order;

use ferrox_decompose::grid::{in_waves, with_loops};
use ferrox_ir::{AccessKind, Graph, Grid, Op, Values, rewrite_graph};

use super::form_fma;
use crate::Context;

/// A wave's largest tiles take at most this part of the last-level cache, so that a few of them stay there.
const CACHE_SHARE: usize = 4;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&|_, node| matches!(node.op, Op::Grid(_))) {
        return graph.clone();
    }
    rewrite_graph(graph, |b, node, operands| {
        let Op::Grid(grid) = &node.op else { return b.push(node.op.with_bodies(|body| run(body, cx)), operands) };
        let ordered = order::ordered_axes(grid);
        if let Some(reason) = &ordered.reason {
            cx.remark_on_grid(node, format!("its cells run in order along axes {:?}, because {reason}", ordered.axes));
        }
        let grid = with_loops(grid, &ordered.axes);
        if cx.target.compiles_to_ptx() {
            let fused = Grid { body: form_fma::run(&grid.body, &cx.trial()).into(), ..grid.clone() };
            match ferrox_grid::launch(&fused, &b.types(operands), cx.target) {
                Ok(_) if cx.allows("run a grid as one kernel", node) => {
                    let mut operands = Values::from_slice(operands);
                    let accesses = grid.body.accesses();
                    let is_read = |array| accesses.iter().any(|own| own.array == array && own.kind == AccessKind::Load);
                    for &array in grid.written.iter().filter(|&&array| grid.unset.contains(&array) && !is_read(array)) {
                        operands[array] = b.op(Op::Undefined(b.ty(operands[array]).clone()), &[]);
                    }
                    return b.push(Op::Grid(Box::new(fused)), &operands);
                }
                Ok(_) => {}
                Err(obstacle) => cx.remark_on_grid(node, format!("it is not one kernel, because {obstacle}")),
            }
        }
        let most = (cx.target.last_level_cache_bytes / CACHE_SHARE / largest_tile_bytes(&grid.body)).max(1);
        in_waves(b, &grid, operands, grid.cells().div_ceil(grid.cells().div_ceil(most)))
    })
}

fn largest_tile_bytes(graph: &Graph) -> usize {
    let own = graph.nodes().flat_map(|(_, node)| node.results()).map(|value| graph.ty(value).bytes());
    let inner = graph.nodes().flat_map(|(_, node)| node.op.regions()).map(|region| largest_tile_bytes(region));
    own.chain(inner).fold(1, usize::max)
}
