//! What a group would compute and read if its matmuls were the tile layer's [`Gemm`].
//!
//! The epilogue takes the results in units of 64 rows by 64 columns. So besides outputs as large as the result, it can
//! reduce each *piece* of 64 columns of a row, or of 64 rows of a column. The `split-epilogues` pass cuts longer
//! reductions into such pieces.

use ferrox_device_model::Target;
use ferrox_ir::{ElementType, NodeId, Op, Precision, Ragged, Value};
use ferrox_kernel_ir::MmaInput;
use ferrox_tile::gemm::{self, Epilogue, Gemm, Staged, UNIT};
use itertools::Itertools;

use super::walk::Walker;
use super::{
    Domain, LEAST_STRIDE, Matrix, Role, Segment, Survey, Traffic, Variable, column_sum_shape, domain, is_symmetric,
};
use crate::group::{Group, in_place_targets};
use crate::index::{Frequency, Index, Indices};

/// What the survey counts for each element that is loaded or stored, and vectors save.
pub(super) const SHARED_ACCESS_INSTRUCTIONS: f64 = 1.75;
/// For each element, its share of the shuffles that reduce a piece of a row.
const SHUFFLE_INSTRUCTIONS: f64 = 1.0;
/// The neighbouring rows that a warp takes together. In a transposed array they share a cache line.
const ROWS_IN_STEP: f64 = 4.0;
/// The widths of the windows that an epilogue may read results from. They hold the usual heads of attention.
const WINDOWS: [usize; 3] = [UNIT, 2 * UNIT, 4 * UNIT];

/// All that a pipelined kernel computes.
pub struct Pipelined {
    /// Its columns are neighbours in the outputs.
    pub domain: Domain,
    pub matrices: Vec<Matrix>,
    pub segments: Vec<Segment>,
    pub gemm: Gemm,
    /// The inputs that the epilogue reads in the order of its outputs.
    pub streamed: Vec<Value>,
}

/// The type in which the tensor cores take an element.
pub fn mma_input(element: ElementType) -> Option<MmaInput> {
    Some(match element {
        ElementType::F32 => MmaInput::Tf32,
        ElementType::Bf16 => MmaInput::Bf16,
        ElementType::F16 => MmaInput::F16,
        ElementType::F8E4M3Fn => MmaInput::E4m3,
        ElementType::F8E5M2 => MmaInput::E5m2,
        ElementType::I8 => MmaInput::S8,
        ElementType::U8 => MmaInput::U8,
        _ => return None,
    })
}

/// How a matmul's result of this type passes to the epilogue.
pub fn staged(result: ElementType) -> Option<Staged> {
    Some(match result {
        ElementType::Bf16 => Staged::Bf16,
        ElementType::F16 => Staged::F16,
        ElementType::F32 => Staged::F32,
        ElementType::I32 => Staged::I32,
        _ => return None,
    })
}

impl Domain {
    /// The ways in which the outputs might be laid over the group's last matmul, or over its transpose.
    pub fn pipelined_candidates(group: Group, nodes: &[NodeId]) -> Vec<Self> {
        let graph = group.graph;
        let Some(&last) = nodes.iter().filter(|&&id| graph.node(id).op.is_matmul()).max() else { return Vec::new() };
        let dims = &graph.ty(graph.node(last).result()).dims;
        let (batches, largest) = (dims[0], group.outputs.iter().map(|&v| domain(graph, v)).max().unwrap_or(0));
        let mut domains = Vec::new();
        for [rows, all_columns] in [[dims[1], dims[2]], [dims[2], dims[1]]] {
            // The outputs have fewer columns than the matmul if that is sliced into several matrices, or is reduced.
            let used =
                Some(largest / (batches * rows)).filter(|&used| used < all_columns && used * batches * rows == largest);
            for columns in used.into_iter().chain([all_columns]) {
                let orders = [[rows * columns, columns, 1], [columns, batches * columns, 1]];
                let domain =
                    |strides: [usize; 3]| Self { batches, lines: [rows, columns], strides: strides.map(|s| s as i64) };
                domains.extend(orders.into_iter().take(batches.min(2)).map(domain));
            }
        }
        domains
    }

    /// How many pieces the rows, and the columns, are cut into.
    pub fn pieces(&self) -> [usize; 2] {
        self.lines.map(|lines| lines.div_ceil(UNIT))
    }

    /// The index of a piece of a row, in an output that has an element for each.
    pub fn row_piece(&self, indices: &mut Indices, [batch, row, piece]: [Index; 3]) -> Index {
        let [batch_stride, row_stride, _] = self.strides.map(|stride| stride / self.lines[1] as i64);
        let row = indices.sum([(batch, batch_stride), (row, row_stride)]);
        indices.join(row, self.pieces()[1], piece)
    }

    /// The same for a piece of a column.
    pub fn column_piece(&self, indices: &mut Indices, [batch, piece, column]: [Index; 3]) -> Index {
        let piece = indices.join(batch, self.pieces()[0], piece);
        indices.join(piece, self.lines[1], column)
    }

    fn role(&self, group: Group, output: Value) -> Option<Role> {
        let (graph, [rows, columns], pieces) = (group.graph, self.lines, self.pieces());
        let (node, count) = (graph.producer(output), domain(graph, output));
        match node.op {
            Op::Update(_) => None,
            _ if count == self.count() => Some(Role::Tiled),
            _ if column_sum_shape(graph, node) == Some([self.batches * pieces[0], UNIT, columns]) => {
                Some(Role::ColumnSums { rows: UNIT, columns })
            }
            _ => (count == self.batches * rows * pieces[1] && in_place_targets(graph, node).is_empty())
                .then_some(Role::Narrow(1)),
        }
    }
}

impl Survey {
    /// `None` unless every output lies on the units of `domain`, and the matmuls share their first operand.
    pub fn of_pipelined(group: Group, domain: Domain, target: &Target) -> Option<(Self, Pipelined)> {
        let roles: Vec<_> = group.outputs.iter().map(|&output| domain.role(group, output)).collect::<Option<_>>()?;
        let pieces = domain.pieces();
        let mut walker = Walker::new(group, domain.batches * domain.lines[0] * pieces[1], roles.clone(), &[], target);
        walker.has_neighbours = true;
        let [batch, row_piece, column_piece] = [domain.batches, pieces[0], pieces[1]]
            .map(|extent| walker.variable(Variable::Other, extent, Frequency::ONCE));
        let in_unit = [walker.variable(Variable::Row, UNIT, Frequency::ONCE), walker.column(UNIT, 0)];
        let indices = &mut walker.survey.indices;
        let lines = [(0, row_piece), (1, column_piece)].map(|(side, piece)| {
            let line = indices.join(piece, UNIT, in_unit[side]);
            indices.confine(line, domain.lines[side])
        });
        let index = indices.sum([batch, lines[0], lines[1]].into_iter().zip(domain.strides));
        let in_column_sums = domain.column_piece(indices, [batch, row_piece, lines[1]]);
        walker.survey.row = domain.row_piece(indices, [batch, lines[0], column_piece]);
        let epilogue = walker.element_work(|walker| {
            group.outputs.iter().zip(&roles).try_for_each(|(&output, &role)| match role {
                Role::Tiled => walker.elements(output, index, 1),
                Role::ColumnSums { .. } => walker.column_sum(output, in_column_sums, in_unit[0]),
                _ => walker.output(output, role),
            })
        })?;
        let met = std::mem::take(&mut walker.matmuls);
        let (matrices, window) =
            match met.iter().map(|&(matmul, index)| walker.matrix(matmul, index, batch, lines)).collect() {
                Some(matrices) => (matrices, None),
                None => walker
                    .window(&met, domain, [batch, lines[0], lines[1]])
                    .map(|(matrix, width)| (vec![matrix], Some(width)))?,
            };

        // No reduction in front of the matmul is staged, so no index may look like a piece of a row.
        walker.survey.row = Index::constant(-1);
        let segments = walker.segments(&matrices, domain.lines, (batch, domain.batches))?;
        if let Some(&offsets) = group.graph.producer(matrices[0].matmul).operands.get(2) {
            let position = walker.variable(Variable::Other, group.graph.ty(offsets).count(), Frequency::ONCE);
            walker.walk(offsets, position).filter(|_| walker.matmuls.is_empty())?;
        }
        let (survey, graph) = (walker.survey, group.graph);
        let has_loops = survey.work.repeated_trips + survey.work.spread_trips > 0.0;
        if has_loops || survey.staged.iter().any(|staged| (staged.extent, staged.results_per_row) != (UNIT, 1)) {
            return None;
        }

        let (first, streams) =
            (graph.producer(matrices[0].matmul), || epilogue.loads.iter().filter(|load| load.is_streamed()));
        let tiled =
            || survey.stores.iter().zip(&roles).filter(|(_, role)| **role == Role::Tiled).map(|(store, _)| store);
        let reduces = [
            roles.iter().any(|role| matches!(role, Role::ColumnSums { .. })),
            !survey.staged.is_empty() || roles.contains(&Role::Narrow(1)),
        ];
        let accesses = (epilogue.loads.len() + tiled().count()) as f64;
        let each_element = streams().chain(tiled()).map(|traffic| traffic.element_bytes as f64).sum::<f64>();
        let strided_lines = |traffic: &Traffic| {
            let sharers = if traffic.row_stride < LEAST_STRIDE { ROWS_IN_STEP } else { 1.0 };
            traffic.strided_lines(traffic.column_stride, target) / sharers
        };
        let reduced = group.outputs.iter().zip(&roles).filter(|(_, role)| **role != Role::Tiled);
        let format =
            |side: usize| mma_input(graph.ty(first.operands[side ^ usize::from(matrices[0].transposed)]).element);
        let reads = segments.iter().flat_map(|segment| segment.reads.iter().copied()).into_grouping_map().sum();
        let reads = reads.into_iter().sorted_by_key(|&(value, _)| value);
        let operand_bytes: f64 = reads.map(|(value, bytes)| bytes.min(graph.ty(value).bytes() as f64)).sum();
        let is_whole = matrices[0].start == 0 && graph.ty(first.result()).count() == domain.count();
        let common = Gemm {
            batches: domain.batches,
            lines: domain.lines,
            k: 0,
            sources: Vec::new(),
            earlier: Vec::new(),
            is_symmetric: matrices.len() == 1 && segments.len() == 1 && is_whole && is_symmetric(graph, first.result()),
            ragged: match matrices[0].ragged {
                Some(Ragged::Rows) => Some(gemm::Ragged::Rows(matrices[0].groups(graph))),
                ragged => ragged.map(|_| gemm::Ragged::K),
            },
            formats: [format(0)?, format(1)?],
            needs_full_sums: match &first.op {
                Op::Dot(dot) => dot.precision,
                Op::RaggedDot(dot) => dot.precision,
                _ => unreachable!("a matrix is part of a matmul"),
            } != Precision::Default,
            staged: staged(graph.ty(first.result()).element)?,
            epilogue: Epilogue {
                instructions: (epilogue.instructions - SHARED_ACCESS_INSTRUCTIONS * accesses).max(0.0)
                    + SHUFFLE_INSTRUCTIONS * survey.accumulator_words() as f64,
                bytes: each_element,
                strided_lines: streams().chain(tiled()).map(strided_lines).sum(),
                streams: streams().next().is_some(),
                reduces,
                window,
            },
            bytes: operand_bytes
                + each_element * domain.count() as f64
                + reduced.map(|(&output, _)| graph.ty(output).bytes() as f64).sum::<f64>(),
        };
        let of_segment = |Segment { matrices, lines, sources, .. }: &Segment| Gemm {
            k: matrices[0].k,
            lines: *lines,
            sources: sources.clone(),
            ..common.clone()
        };
        let (last, earlier) = segments.split_last()?;
        let gemm = Gemm { earlier: earlier.iter().map(of_segment).collect(), ..of_segment(last) };
        let streamed = streams().filter(|load| load.index == index).map(|load| load.value).collect();
        let pipelined = Pipelined { domain, matrices, segments, gemm, streamed };
        pipelined.is_legal(group).then_some((survey, pipelined))
    }
}

impl Pipelined {
    fn is_legal(&self, group: Group) -> bool {
        let (graph, Domain { batches, lines, .. }) = (group.graph, self.domain);
        let nodes = || self.matrices.iter().map(|matrix| graph.producer(matrix.matmul));
        let are_alike =
            nodes().map(|node| (&node.op, graph.ty(node.operands[1]).element, node.operands.get(2))).all_equal();
        // The emitter tells the matrices of one matmul apart by their starts alone.
        let are_distinct = self.matrices.iter().map(|matrix| (matrix.matmul, matrix.start)).all_unique()
            && self.matrices.iter().map(|matrix| matrix.transposed).all_equal();
        // The work order finds groups by the kernel's own rows or batches, so those must be the matmul's.
        let has_own_groups = |matrix: &Matrix| {
            let dims = &graph.ty(matrix.matmul).dims;
            match matrix.ragged {
                Some(Ragged::Rows) => !matrix.transposed && lines[0] == dims[1] && !self.gemm.epilogue.reduces[0],
                Some(Ragged::Contraction) => {
                    batches == dims[0] && (batches == 1 || matrix.batch_stride == (dims[1] * dims[2]) as i64)
                }
                None => true,
            }
        };
        let fits = [batches, lines[0], lines[1], self.gemm.k].iter().all(|&size| size < 1 << 30);
        are_alike && are_distinct && fits && self.matrices.iter().all(has_own_groups)
    }
}

impl Walker<'_> {
    /// Accounts for the input at `position` of the reduction that gives `output` at `index`.
    fn column_sum(&mut self, output: Value, index: Index, position: Index) -> Option<()> {
        let (graph, node) = (self.group.graph, self.group.graph.producer(output));
        let source = self.survey.indices.reduction_source(graph, node, index, position);
        self.all(&node.operands[..node.results().len()], source)?;
        self.count(source, 1.0);
        let store = self.traffic(output, index);
        self.survey.stores.push(store);
        Some(())
    }

    /// If every element that was `met` is of one whole matmul, in the row of `lines` and near its column: that matmul,
    /// and the width of the narrowest window that holds them.
    fn window(
        &mut self,
        met: &[(Value, Index)],
        domain: Domain,
        [batch, row, column]: [Index; 3],
    ) -> Option<(Matrix, usize)> {
        let (graph, indices) = (self.group.graph, &mut self.survey.indices);
        let matmul = met.iter().map(|&(matmul, _)| matmul).all_equal_value().ok()?;
        let dims = Some(&graph.ty(matmul).dims)
            .filter(|dims| dims[..] == [domain.batches, domain.lines[0], domain.lines[1]])?;
        let holds_all = |&width: &usize| {
            let holds = |&(_, index): &(Value, Index)| {
                let found = indices.coordinates(index, dims);
                found[..2] == [batch, row] && indices.div(found[2], width as i64) == indices.div(column, width as i64)
            };
            dims[2].is_multiple_of(width) && met.iter().all(holds)
        };
        Some((Matrix::whole(graph, matmul), WINDOWS.into_iter().find(holds_all)?))
    }
}
