//! The GPU kernel of a [`Grid`]: a block for each cell, whose threads share out every **tile**, or array of the body.
//!
//! Matmuls, reductions, loops, branches and stores are emitted in the body's order, and their results are **held** in
//! registers. Everything else is evaluated on demand, for the elements that its user has in each thread.
//!
//! | Module | Its job |
//! | --- | --- |
//! | `spread` | Which thread has which elements of a tile, and how views change that |
//! | `preference` | The spread in which each value costs least |
//! | `integers` | The alignment and range of indices, by which accesses become vectors and lose their bounds checks |
//! | `values` | Evaluation on demand |
//! | `accesses` | Loads and stores, and the barriers between them |
//! | `shared` | Shared memory, and moving a tile between threads through it |
//! | `reductions` | Reductions within a thread, then a warp, then the block |
//! | `matmuls`, `operands` | Matmuls on the tensor cores, and the tiles that they read from shared memory |
//! | `control` | Regions, branches, and loops that copy their matmuls' operands some steps ahead |

mod accesses;
mod control;
mod integers;
mod matmuls;
mod operands;
mod preference;
mod reductions;
mod shared;
mod spread;
mod values;

use ferrox_device_model::{Architecture, Capability, Target};
use ferrox_ir::{Graph, Grid, Interval, Node, Op, TensorType, row_major_strides};
use ferrox_kernel_ir::{Access, Address, Array, Builder, Kernel, Regs, Sequence, Slot, Step, VECTOR_BYTES};
use ferrox_kernel_ir::{WARP, WARPGROUP, WARPGROUP_ROWS};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use self::accesses::Touched;
use self::integers::Integers;
use self::shared::Pool;
use self::spread::Spread;
use self::values::{Argument, Frame};

/// Why a grid cannot be one kernel.
pub type Obstacle = &'static str;

/// The elements of one tile that a thread may have before the block gets more threads than its author asked for: a
/// quarter of a thread's registers, or with matmuls, whose accumulators have to stay, a half.
const USUAL_ELEMENTS: [usize; 2] = [64, 128];
/// A kernel that needs a larger share than this would keep its tiles in local memory.
const MOST_ELEMENTS: usize = 256;
/// The accumulators of one region that leave a thread's 255 registers room for addresses and fragments.
const MOST_ACCUMULATORS: usize = 160;
/// With more warpgroups, a thread would have too few registers for its accumulators.
const MOST_WARPGROUPS: usize = 2;
/// `cp.async.wait_group` is given the stages less two, and more than a few hide no more latency.
const MOST_STAGES: usize = 6;

/// How a block's threads share out tiles.
#[derive(Clone, Copy)]
struct Shape {
    threads: usize,
    /// The neighbouring elements that a thread takes, so that the narrowest array is read in whole vectors.
    vector: usize,
}

struct Emitter<'a> {
    b: Builder,
    shape: Shape,
    stages: usize,
    arrays: Vec<Array>,
    frames: Vec<Frame<'a>>,
    integers: Integers,
    pool: Pool,
    /// What has been done to each array since the last barrier.
    touched: Vec<Touched>,
    /// The vectors of read-only arrays that have been loaded, by their address and length.
    loaded: FxHashMap<(Address, usize), Regs>,
    /// How deep evaluation has recursed.
    nesting: usize,
}

/// The launch of a grid whose cells do not depend on one another. Its results take the place of the written operands.
pub fn launch(grid: &Grid, operands: &[TensorType], target: &Target) -> Result<Sequence, Obstacle> {
    let Architecture::Gpu(capability) = target.architecture else { return Err("the device is no GPU") };
    check(grid, operands, target)?;
    let shape = Shape::of(grid)?;
    for stages in (1..=grid.stages.clamp(1, MOST_STAGES)).rev() {
        let kernel = emit(grid, operands, shape, stages, target)?;
        if kernel.shared_bytes() <= capability.shared_bytes_per_block(1) {
            let slot = |array| grid.written.binary_search(&array).map_or(Slot::Input(array), Slot::Output);
            let (blocks, buffers) = (grid.cells() as u32, (0..operands.len()).map(slot).collect());
            let step = Step { kernel: kernel.into(), blocks, buffers, scalars: Vec::new() };
            return Ok(Sequence { steps: vec![step], scratch_bytes: Vec::new() });
        }
    }
    Err("its tiles do not fit in shared memory")
}

fn check(grid: &Grid, operands: &[TensorType], target: &Target) -> Result<(), Obstacle> {
    let has_tile = |test: fn(&TensorType) -> bool| {
        grid.body.any_node(&|graph, node| node.results().any(|value| test(graph.ty(value))))
    };
    Err(match () {
        _ if operands.len() > Capability::MOST_ARGUMENTS => "it has too many arrays",
        _ if operands.iter().any(|ty| ty.count() > i32::MAX as usize) => "an array has 2³¹ elements or more",
        _ if operands.iter().any(|ty| ty.element.is_complex()) || has_tile(|ty| ty.element.is_complex()) => {
            "it has complex numbers"
        }
        _ if has_tile(|ty| !ty.count().is_power_of_two()) => "the size of a tile is no power of two",
        _ if has_matmuls(&grid.body) && target.tensor_cores().is_none() => "the card is older than sm_80",
        _ => return Ok(()),
    })
}

fn emit(
    grid: &Grid,
    operands: &[TensorType],
    shape: Shape,
    stages: usize,
    target: &Target,
) -> Result<Kernel, Obstacle> {
    let mut b = Builder::new("pallas_kernel", shape.threads as u32, target.has_special_functions());
    let declare = |(array, ty): (usize, &TensorType)| {
        let access = if grid.written.contains(&array) { Access::ReadWrite } else { Access::Read };
        b.buffer(ferrox_elementwise::storage(ty.element), access)
    };
    let arrays = operands.iter().enumerate().map(declare).collect_vec();
    let (touched, (frames, integers, pool, loaded)) = (vec![Touched::default(); arrays.len()], Default::default());
    let mut e = Emitter { b, shape, stages, arrays, frames, integers, pool, touched, loaded, nesting: 0 };

    let (mut rest, mut positions) = (e.b.block(), vec![None; grid.counts.len()]);
    for axis in grid.launch_order.iter().copied() {
        let (count, position) = (grid.counts[axis], &mut positions[axis]);
        let (quotient, remainder) = ferrox_tile::divide(&mut e.b, rest, count);
        let remainder = e.integers.bounded(&mut e.b, remainder, Interval::new(0, count as i128 - 1));
        (rest, *position) = (quotient, Some(Argument::Held(Spread::whole(shape, 1), vec![remainder])));
    }
    let frame = e.enter(&grid.body, positions.into_iter().flatten().collect());
    e.run(frame)?;
    let mut kernel = Kernel { starts_early: false, is_short_running: false, ..e.b.finish() };
    if has_matmuls(&grid.body) || kernel.shared_bytes() > Capability::MOST_STATIC_SHARED_BYTES {
        kernel.resident_blocks = Some(1);
    }
    Ok(kernel)
}

fn has_matmuls(graph: &Graph) -> bool {
    graph.any_node(&|_, node| matches!(node.op, Op::Dot(_)))
}

impl Shape {
    fn of(grid: &Grid) -> Result<Self, Obstacle> {
        let is_matmul = |node: &Node| matches!(node.op, Op::Dot(_));
        let greatest = |measure: &dyn Fn(&Graph, &Node) -> usize| {
            greatest_in_regions(&grid.body, &|graph| graph.nodes().map(|(_, node)| measure(graph, node)).max())
        };
        let largest = greatest(&|graph, node| node.results().map(|value| graph.ty(value).count()).max().unwrap_or(1));
        let rows = greatest(&|graph, node| match is_matmul(node) {
            true => graph.ty(node.result()).dims.first().copied().unwrap_or(1),
            false => 0,
        });
        let accumulators = greatest_in_regions(&grid.body, &|graph| {
            Some(
                graph
                    .nodes()
                    .filter(|(_, node)| is_matmul(node))
                    .map(|(_, node)| graph.ty(node.result()).count())
                    .sum(),
            )
        });
        let asked = WARP * grid.warps.clamp(1, WARP).next_power_of_two();
        let needed = (largest / USUAL_ELEMENTS[usize::from(rows > 0)]).max(accumulators.div_ceil(MOST_ACCUMULATORS));
        let threads = asked.max(needed.next_power_of_two());
        let threads = match rows {
            0 => threads.min(largest).clamp(WARP, Capability::MOST_THREADS as usize),
            _ => WARPGROUP * (threads / WARPGROUP).min(rows / WARPGROUP_ROWS).clamp(1, MOST_WARPGROUPS),
        };
        if largest / threads > if rows == 0 { USUAL_ELEMENTS[0] } else { MOST_ELEMENTS } {
            return Err("its tiles do not fit in registers");
        }
        let vector = greatest(&|graph, node| match &node.op {
            Op::Access(access) if graph.ty(node.operands[0]).count() > 1 => VECTOR_BYTES / access.ty.element.bytes(),
            _ => 1,
        });
        Ok(Self { threads, vector: vector.max(1) })
    }
}

fn greatest_in_regions(graph: &Graph, measure: &dyn Fn(&Graph) -> Option<usize>) -> usize {
    let regions = graph.nodes().flat_map(|(_, node)| node.op.regions());
    regions.map(|region| greatest_in_regions(region, measure)).chain(measure(graph)).max().unwrap_or(0)
}

/// The position along each axis of the element at a row-major `index`.
fn coordinates(index: usize, dims: &[usize]) -> impl Iterator<Item = usize> {
    row_major_strides(dims).into_iter().zip(dims).map(move |(stride, size)| index / stride % size)
}
