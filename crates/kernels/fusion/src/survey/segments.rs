//! The operands of a pipelined matmul, segment by segment.
//!
//! K is cut into segments where an operand is a concatenation, so that each part can be copied from where it lies. If
//! the left operand is computed from another narrow matmul, that one's segments come first, and form a chain.

use ferrox_device_model::Target;
use ferrox_ir::{Op, Value};
use ferrox_kernel_ir::VECTOR_BYTES;
use ferrox_tile::gemm::{MOST_CHAINED_K, Source, SourceKind};
use itertools::Itertools;

use super::copies::Copied;
use super::pipelined::SHARED_ACCESS_INSTRUCTIONS;
use super::raw::RawInputs;
use super::walk::Walker;
use super::{ElementWork, Matrix, Traffic, Variable};
use crate::group::Group;
use crate::index::{Frequency, Index};

/// Each segment has a copy of the loops of the producers and the consumers.
pub const MOST_SEGMENTS: usize = 8;

pub struct Segment {
    /// Each with the segment's own part of K.
    pub matrices: Vec<Matrix>,
    /// The rows and columns of those.
    pub lines: [usize; 2],
    /// The operand of side 0, and then that of side 1 for each matrix.
    pub sources: Vec<Source>,
    /// For each source, what it reads if it is read [raw](Source::raw).
    pub raws: Vec<Option<RawInputs>>,
    /// The inputs that they read, each with how many bytes.
    pub reads: Vec<(Value, f64)>,
}

impl Walker<'_> {
    /// Accounts for the operands of `matrices`. `batch` is the variable that runs over the `batches`.
    pub(super) fn segments(
        &mut self,
        matrices: &[Matrix],
        lines: [usize; 2],
        batch: (Index, usize),
    ) -> Option<Vec<Segment>> {
        matrices.iter().map(|matrix| matrix.k).all_equal_value().ok()?;
        let mut segments = Vec::new();
        for [start, end] in cuts(self.group, matrices, lines, batch.1) {
            let parts = matrices.iter().map(|&matrix| Matrix { first_k: start, k: end - start, ..matrix }).collect();
            self.add_segment(
                Segment { matrices: parts, lines, sources: Vec::new(), raws: Vec::new(), reads: Vec::new() },
                batch,
                &mut segments,
            )?;
        }
        (segments.len() <= MOST_SEGMENTS).then_some(segments)
    }

    /// Finds the sources of `segment`, and appends it after those that it is chained to.
    fn add_segment(
        &mut self,
        mut segment: Segment,
        (batch, batches): (Index, usize),
        all: &mut Vec<Segment>,
    ) -> Option<()> {
        let (Group { graph, is_input, .. }, first) = (self.group, segment.matrices[0]);
        let (k, groups) = (first.k, first.groups(graph));
        let outer = [batch, self.variable(Variable::Other, groups, Frequency::ONCE)];
        let position = self.variable(Variable::Column, k, Frequency { per_row: k as u64, spread: true });
        for (side, lines) in segment.lines.into_iter().enumerate() {
            let place = [self.variable(Variable::Row, lines, Frequency::ONCE), position];
            let operand = |matrix: &Matrix| matrix.operand(graph, &mut self.survey.indices, outer, side, place);
            let mut elements = segment.matrices.iter().map(operand).collect_vec();
            if side == 0 {
                elements = vec![elements.into_iter().all_equal_value().ok()?];
            }
            for (matrix, (value, index)) in segment.matrices.iter().zip(elements) {
                let work = self.element_work(|walker| walker.walk(value, index).map(drop))?;
                let mut source =
                    source(&work, Copied::of(graph, is_input, matrix, (batches, side), lines), self.target);
                let variables = [batch, place[0], place[1]];
                let (raw, inputs) = self.raw_inputs(&work, graph.ty(value).element, variables, [lines, k]).unzip();
                source.raw = raw;
                // A producer takes a run of K, so it too loads each word and scale once.
                if let Some(raw) = raw.filter(|raw| raw.packing[1] > 1 && source.k_is_minor) {
                    source.instructions = source.instructions.min(raw.instructions + 1.0);
                }
                segment.raws.push(inputs);
                if let Some((matmul, index)) = self.matmuls.pop() {
                    let element =
                        |matmul| graph.types(&graph.producer(matmul).operands[..2]).into_iter().map(|ty| ty.element);
                    let is_narrow = k <= MOST_CHAINED_K && segment.matrices.len() == 1 && first.ragged.is_none();
                    let is_alike =
                        element(matmul).chain(element(first.matmul)).all_equal_value().is_ok_and(|e| e.bytes() > 1);
                    if side == 1 || !self.matmuls.is_empty() || !is_narrow || !is_alike {
                        return None;
                    }
                    let inner = self.matrix(matmul, index, batch, place).filter(|inner| inner.ragged.is_none())?;
                    all.extend(self.segments(&[inner], [lines, k], (batch, batches))?);
                    source = Source { kind: SourceKind::Chained, k_is_minor: true, raw: None, ..source };
                }
                segment.sources.push(source);
                let count = if side == 1 { groups } else { 1 } * batches * lines * k;
                segment.reads.extend(work.loads.iter().map(|load| (load.value, (count * load.element_bytes) as f64)));
            }
        }
        let lie_alike = segment.sources[1..].iter().map(|source| source.k_is_minor).all_equal();
        all.push(segment);
        lie_alike.then_some(())
    }
}

/// The start and the end of each segment of K.
fn cuts(group: Group, matrices: &[Matrix], lines: [usize; 2], batches: usize) -> Vec<[usize; 2]> {
    let (Group { graph, is_input, .. }, k) = (group, matrices[0].k);
    let mut ends = vec![0, k];
    for mut operand in graph.producer(matrices[0].matmul).operands[..2].iter().copied() {
        while !is_input(operand) && graph.producer(operand).op.is_view() {
            operand = graph.producer(operand).operands[0];
        }
        if let (Op::Concatenate(axis), false) = (&graph.producer(operand).op, is_input(operand)) {
            let sizes = graph.producer(operand).operands.iter().map(|&part| graph.ty(part).dims[*axis]);
            let mut total = 0;
            for size in sizes {
                total += size;
                ends.push(total * k / graph.ty(operand).dims[*axis]);
            }
        }
    }
    let cuts = ends.into_iter().sorted().dedup().tuple_windows().map(|(start, end)| [start, end]).collect_vec();
    let is_copied = |(&[start, end], (&matrix, side)): (&[usize; 2], (&Matrix, usize))| {
        let part = Matrix { first_k: start, k: end - start, ..matrix };
        let copied = Copied::of(graph, is_input, &part, (batches, side), lines[side]);
        part.ragged_axis(side) != Some(1) && copied.is_some_and(|copied| copied.kind != SourceKind::Computed)
    };
    let pays = (2..=MOST_SEGMENTS).contains(&cuts.len())
        && cuts.iter().cartesian_product(matrices.iter().cartesian_product(0..2)).all(is_copied);
    if pays { cuts } else { vec![[0, k]] }
}

fn source(work: &ElementWork, copied: Option<Copied>, target: &Target) -> Source {
    let streams = || work.loads.iter().filter(|load| load.is_streamed());
    let widest = streams().max_by_key(|load| load.element_bytes);
    let k_is_minor =
        copied.map_or(widest.is_none_or(|load| load.column_stride <= load.row_stride), |copied| copied.k_is_minor);
    let is_vectorised = |load: &&Traffic| {
        let strides = [load.row_stride, load.column_stride];
        let [minor, major] = if k_is_minor { [strides[1], strides[0]] } else { strides };
        let is_copied = copied.is_some_and(|copied| copied.kind == SourceKind::Gathered);
        is_copied || minor <= 1.0 && (major as usize * load.element_bytes).is_multiple_of(VECTOR_BYTES / 2)
    };
    let minor_stride = |load: &Traffic| if k_is_minor { load.column_stride } else { load.row_stride };
    let shared = SHARED_ACCESS_INSTRUCTIONS * work.loads.iter().filter(is_vectorised).count() as f64;
    // A load of its own takes a whole register for each element.
    let bytes = |load: &Traffic| if is_vectorised(&load) { load.element_bytes } else { load.element_bytes.max(4) };
    Source {
        kind: copied.map_or(SourceKind::Computed, |copied| copied.kind),
        k_is_minor,
        is_truncated: copied.is_some_and(|copied| copied.is_truncated),
        instructions: (work.instructions - shared).max(0.0),
        bytes: streams().map(bytes).sum::<usize>() as f64,
        strided_lines: streams().map(|load| load.strided_lines(minor_stride(load), target)).sum(),
        raw: None,
    }
}
