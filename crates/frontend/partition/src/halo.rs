//! Cuts an op along an axis over which it slides a window. Each device fetches the **halo** of its part: those elements
//! of its neighbours that its own windows reach.
//!
//! ```text
//! windows of 3, on device 1 of 3:      a b c | d e f | g h i      =>      c d e f g
//! ```

use std::ops::Range;

use ferrox_ir::factors::ArrayAxis;
use ferrox_ir::formula::formula;
use ferrox_ir::{Builder, ElementType, Exchange, Graph, Literal, MeshAxis, Node, Op, PadAxis, PartitionSpec};
use ferrox_ir::{Value, WindowAxis};
use itertools::Itertools;
use num_integer::Integer;

use crate::mesh::Mesh;
use crate::reshard::start_of_part;

/// An axis that can be cut alike in an op's inputs and in some other arrays.
pub struct Sliding {
    /// The number of parts must divide this.
    pub size: usize,
    /// The first is the input's.
    pub axes: Vec<ArrayAxis>,
    /// Which of the op's windows lies along it.
    index: usize,
    window: WindowAxis,
    positions: usize,
    /// Whether the window's taps are shared out, as in the gradient of a convolution's kernel, and not its positions.
    cuts_taps: bool,
}

/// An axis qualifies if the positions, or else the taps, cover the input evenly, and the other of the two reach less
/// than half of it. So a cumulative sum does not.
pub fn slidings(graph: &Graph, node: &Node) -> Vec<Sliding> {
    let arrays = node.operands.iter().copied().chain(node.results()).map(|value| &graph.ty(value).dims).collect_vec();
    let sliding = |index: usize, window: WindowAxis, axes: Vec<ArrayAxis>, cuts_taps: bool| {
        let length = arrays[0][axes[0].1];
        let (spread, positions) = (length * (window.padding.interior + 1), window.positions(length));
        let mut extents = [(positions, window.stride), (window.size, window.dilation)];
        extents.rotate_left(cuts_taps.into());
        let [(count, spacing), (others, step)] = extents;
        let qualifies = count * spacing == spread && 2 * (others - 1) * step < spread;
        qualifies.then(|| Sliding { size: length.gcd(&count), axes, index, window, positions, cuts_taps })
    };
    let in_place = |(axis, window): (usize, WindowAxis)| {
        let axes = (0..arrays.len()).filter(|&array| !arrays[array].is_empty()).map(|array| (array, axis)).collect();
        sliding(axis, window, axes, false).filter(|_| window != WindowAxis::sliding(1))
    };
    match &node.op {
        Op::Pad(axes) => {
            let as_window = |&padding| WindowAxis { padding, ..WindowAxis::sliding(1) };
            axes.iter().map(as_window).enumerate().filter_map(in_place).collect()
        }
        Op::ReduceWindow { window, .. } => window.iter().copied().enumerate().filter_map(in_place).collect(),
        Op::SelectAndScatter { window, .. } => {
            let needs_no_halo = |(_, axis): &(usize, WindowAxis)| {
                *axis == WindowAxis { stride: axis.size, ..WindowAxis::sliding(axis.size) }
            };
            window.iter().copied().enumerate().filter(needs_no_halo).filter_map(in_place).collect()
        }
        Op::Convolution(conv) => {
            let along = |(index, &window): (usize, &WindowAxis)| {
                let [input, kernel, output] =
                    [&conv.input_layout, &conv.kernel_layout, &conv.output_layout].map(|layout| layout[index + 2]);
                sliding(index, window, vec![(0, input), (2, output)], false)
                    .or_else(|| sliding(index, window, vec![(0, input), (1, kernel)], true))
            };
            conv.window.iter().enumerate().filter_map(along).collect()
        }
        _ => Vec::new(),
    }
}

/// Adds their halos to the parts in `operands`, which have `specs`, and gives the op that takes them.
pub fn exchange(
    b: &mut Builder,
    mesh: &Mesh,
    (graph, node): (&Graph, &Node),
    operands: &mut [Value],
    specs: &[PartitionSpec],
) -> Op {
    let mut op = node.op.clone();
    if specs.first().is_none_or(|spec| spec.0.concat().is_empty()) {
        return op;
    }
    for Sliding { axes, index, mut window, mut positions, cuts_taps, .. } in slidings(graph, node) {
        let (axis, cuts) = (axes[0].1, &specs[0].0[axes[0].1]);
        if cuts.is_empty() {
            continue;
        }
        *(if cuts_taps { &mut window.size } else { &mut positions }) /= MeshAxis::parts(cuts);
        // These are places in the input with its interior padding, from the first element of the device's part.
        let (first, spacing) = (-window.padding.low, window.padding.interior as i64 + 1);
        let last = first + ((positions - 1) * window.stride + (window.size - 1) * window.dilation) as i64;
        let start = Integer::div_ceil(&first, &spacing);
        let elements = start..start.max(last.div_euclid(spacing)) + 1;
        window.padding =
            PadAxis { low: start * spacing - first, high: last - (elements.end - 1) * spacing, ..window.padding };

        let fillers = match &mut op {
            Op::Pad(padding) => {
                padding[index] = window.padding;
                vec![operands[1]]
            }
            Op::ReduceWindow { window: all, .. } => {
                all[index] = window;
                operands[operands.len() / 2..].to_vec()
            }
            Op::Convolution(conv) => {
                conv.window[index] = window;
                vec![b.constant(Literal::integer(b.element(operands[0]), 0))]
            }
            _ => Vec::new(),
        };
        for (input, filler) in operands.iter_mut().zip(fillers) {
            *input = Neighbours { mesh, cuts, axis, part: *input, filler }.fetch(b, elements.clone());
        }
    }
    op
}

/// The parts of one array along an axis. Beyond the first and the last is `filler`.
struct Neighbours<'a> {
    mesh: &'a Mesh,
    cuts: &'a [MeshAxis],
    axis: usize,
    part: Value,
    filler: Value,
}

impl Neighbours<'_> {
    /// `elements` are counted from the first of the device's own part.
    fn fetch(&self, b: &mut Builder, elements: Range<i64>) -> Value {
        let size = b.dims(self.part)[self.axis] as i64;
        let pieces = (elements.start.div_euclid(size)..=(elements.end - 1).div_euclid(size)).map(|distance| {
            let [start, end] = [elements.start, elements.end].map(|at| (at - distance * size).clamp(0, size) as usize);
            let own = b.slice_axis(self.part, self.axis, start, end);
            if distance == 0 { own } else { self.at_distance(b, own, distance) }
        });
        let pieces = pieces.collect_vec();
        b.concatenate(&pieces, self.axis)
    }

    /// What the device that is so many parts further on has for `own`.
    fn at_distance(&self, b: &mut Builder, own: Value, distance: i64) -> Value {
        let (parts, nothing) = (MeshAxis::parts(self.cuts), b.broadcast(self.filler, &b.dims(own), &[]));
        let source = |rank: usize| rank.checked_add_signed(distance as isize).filter(|&source| source < parts);
        if distance.unsigned_abs() as usize >= parts {
            return nothing;
        }
        let fetched = b.exchange(&Exchange::Fetch((0..parts).map(source).collect()), &self.mesh.groups(self.cuts), own);
        let rank = start_of_part(b, self.cuts, 1, ElementType::I32);
        formula(b, [rank, fetched, nothing], |[rank, fetched, nothing]| {
            let source = rank + distance as f64;
            (source.ge(0) & source.lt(parts)).select(fetched, nothing)
        })
    }
}
