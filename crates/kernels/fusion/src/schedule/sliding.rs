//! The schedule for reductions over windows that overlap, such as a depthwise filter, its gradient, or pooling.
//!
//! A thread takes a tile of rows along an axis on which the window slides, and unrolls a run of taps along the same axis.
//! Row `i` at tap `j + 1` is then the element that row `i + 1` has at tap `j`, which the emitter computes only once. With
//! eight rows and seven taps, a thread loads 14 elements for 56 multiply-adds.

use ferrox_device_model::Target;
use ferrox_ir::{Graph, Op, WindowAxis};
use itertools::Itertools;

use super::gpu::{MOST_JAM, block_threads, vector_length};
use super::{RegisterTile, Schedule, power_of_two_in};
use crate::survey::{Role, Survey};

/// The rows of a tile along the sliding axis. With [`MOST_JAM`] neighbours each, their totals take 32 registers.
const MOST_HEIGHT: usize = 8;
/// The taps that are unrolled along that axis.
const MOST_RUN: usize = 12;
/// The multiply-adds in one trip of a thread's loop, which bounds the time to assemble it.
const MOST_TERMS: usize = 400;
/// Neighbouring rows save less than a tile's height does, so a thread takes them only if this many times more are plentiful.
const SPARE_THREADS: usize = 4;
/// Threads with many registers fill a multiprocessor best in small blocks.
const MOST_SLIDING_THREADS: usize = 128;

/// One axis of a view of windows, of which one half lies among the kernel's rows and the other among its columns.
#[derive(Clone, Copy)]
struct Slide {
    /// The distance between rows that are neighbours along the axis, and how many such rows there are.
    stride: usize,
    extent: usize,
    /// The columns along the axis.
    taps: usize,
    /// How far the window's operand moves on for each of those rows, and for each of those columns.
    steps: [usize; 2],
}

impl Schedule {
    /// `None` unless the kernel does nothing but reduce overlapping windows, and compute on each total. A thread takes
    /// no more rows than are `plentiful`.
    pub(super) fn sliding(mut self, graph: &Graph, survey: &Survey, plentiful: usize, target: &Target) -> Option<Self> {
        let columns = survey.extents().all_equal_value().ok()?;
        let is_plain = survey.roles.iter().all(|role| matches!(role, Role::Narrow(1) | Role::Short));
        if !is_plain || survey.stages() != 1 || survey.work.has_lone_loops || survey.work.has_uneven_loops {
            return None;
        }
        // A reducer with several results, such as that of an argmax, has several comparisons and choices for each.
        let most_terms = MOST_TERMS / survey.accumulator_words().pow(2).max(1);
        let (slides, is_gradient) = slides(graph, survey)?;
        // Along the minor axis, neighbouring threads would lie a tile apart. Another axis needs all the taps unrolled.
        let (slide, run) = match slides[..] {
            [.., outer, Slide { stride: 1, .. }] if !is_gradient && columns * MOST_HEIGHT <= most_terms => {
                (outer, columns)
            }
            [.., inner] => (inner, run_length(inner.taps, columns)),
            [] => return None,
        };
        let tiles = slide.extent.div_ceil(MOST_HEIGHT.min(plentiful).max(1));
        let height = Some(slide.extent.div_ceil(tiles)).filter(|&height| height > 1)?;
        let most_jam = vector_length(survey)
            .min(MOST_JAM)
            .min(plentiful / (height * SPARE_THREADS))
            .min(most_terms / (height * run));
        self.jam = power_of_two_in(slide.stride, most_jam);
        self.unroll = if columns * height * self.jam <= most_terms { columns } else { run };
        self.tile = Some(RegisterTile {
            stride: slide.stride,
            extent: slide.extent,
            height,
            patch: [slide.stride / self.jam, 1],
        });
        let taps = slide.taps.min(run);
        let distinct = (height - 1) * slide.steps[0] + (taps - 1) * slide.steps[1] + 1;
        self.reuse = ((height * taps) as f64 / distinct as f64).max(1.0);
        // With several lines of taps unrolled, those share their bounds checks too.
        self.sharing = self.reuse * (self.jam * if self.unroll > slide.taps { 2 } else { 1 }) as f64;
        self.slots = block_threads(self.groups(), target).min(MOST_SLIDING_THREADS);
        self.rows.is_multiple_of(slide.stride * slide.extent).then_some(self)
    }
}

/// The axes on which the kernel's one view of windows overlaps, the minor one last. In a filter's gradient, the taps of
/// that view are among the rows, and its positions are summed.
fn slides(graph: &Graph, survey: &Survey) -> Option<(Vec<Slide>, bool)> {
    let view = survey.windows.iter().map(|&id| graph.node(id)).unique_by(|node| &node.op).exactly_one().ok()?;
    let (Op::Windows(axes), dims) = (&view.op, &graph.ty(view.result()).dims) else {
        unreachable!("it is a view of windows")
    };
    let (positions, taps) = dims.split_at(axes.len());
    let is_gradient = positions.iter().product::<usize>() != survey.rows;
    let [kept, reduced] = if is_gradient { [taps, positions] } else { [positions, taps] };
    let slide = |(axis, &WindowAxis { stride, dilation, .. }): (usize, &WindowAxis)| Slide {
        stride: kept[axis + 1..].iter().product(),
        extent: kept[axis],
        taps: reduced[axis],
        steps: if is_gradient { [dilation, stride] } else { [stride, dilation] },
    };
    Some((axes.iter().enumerate().map(slide).filter(|slide| slide.extent.min(slide.taps) > 1).collect(), is_gradient))
}

/// How many of its `columns` a thread unrolls, if `taps` of them lie along the axis. A run that crossed to the next line of
/// taps would need a division for each, so only the last run of a single line may be short.
fn run_length(taps: usize, columns: usize) -> usize {
    let lengths = (1..=MOST_RUN.min(taps)).rev();
    match taps == columns {
        true => lengths.take(MOST_RUN / 2).min_by_key(|&run| taps.next_multiple_of(run)),
        false => lengths.into_iter().find(|&run| taps.is_multiple_of(run) && columns.is_multiple_of(run)),
    }
    .unwrap_or(1)
}
