//! What a group would compute and read if its matmuls were the tile layer's [`Gemm`].
//!
//! The epilogue takes the results in units of 64 rows by 64 columns. So besides outputs as large as the result, it can
//! reduce each *piece* of 64 columns of a row, or of 64 rows of a column. The `split-epilogues` pass cuts longer
//! reductions into such pieces.

use ferrox_device_model::Target;
use ferrox_ir::{ElementType, NodeId, Op, Precision, Ragged, Value};
use ferrox_kernel_ir::{MmaInput, VECTOR_BYTES};
use ferrox_tile::gemm::{self, Epilogue, Gemm, Source, SourceKind, Staged, UNIT};
use itertools::Itertools;

use super::copies::Copied;
use super::walk::Walker;
use super::{Domain, ElementWork, Matrix, Role, Survey, Traffic, Variable, column_sum_shape, domain};
use crate::group::{Group, in_place_targets};
use crate::index::{Frequency, Index, Indices};

/// What the survey counts for each element that is loaded or stored, and vectors save.
const SHARED_ACCESS_INSTRUCTIONS: f64 = 1.75;
/// For each element, its share of the shuffles that reduce a piece of a row.
const SHUFFLE_INSTRUCTIONS: f64 = 1.0;

/// All that a pipelined kernel computes.
pub struct Pipelined {
    /// Its columns are neighbours in the outputs.
    pub domain: Domain,
    pub matrices: Vec<Matrix>,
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
        let met = std::mem::take(&mut walker.matmuls).into_iter();
        let matrices: Vec<_> =
            met.map(|(matmul, index)| walker.matrix(matmul, index, batch, lines)).collect::<Option<_>>()?;

        // No reduction in front of the matmul is staged, so no index may look like a piece of a row.
        walker.survey.row = Index::constant(-1);
        let (sources, operand_bytes) = walker.sources(&matrices, domain, batch)?;
        let (survey, graph) = (walker.survey, group.graph);
        let has_loops = survey.work.repeated_trips + survey.work.spread_trips > 0.0;
        if has_loops || survey.staged.iter().any(|staged| (staged.extent, staged.results_per_row) != (UNIT, 1)) {
            return None;
        }

        let (first, streams) =
            (graph.producer(matrices[0].matmul), || epilogue.loads.iter().filter(|load| is_streamed(load)));
        let tiled =
            || survey.stores.iter().zip(&roles).filter(|(_, role)| **role == Role::Tiled).map(|(store, _)| store);
        let reduces = [
            roles.iter().any(|role| matches!(role, Role::ColumnSums { .. })),
            !survey.staged.is_empty() || roles.contains(&Role::Narrow(1)),
        ];
        let accesses = (epilogue.loads.len() + tiled().count()) as f64;
        let each_element = streams().chain(tiled()).map(|traffic| traffic.element_bytes as f64).sum::<f64>();
        let reduced = group.outputs.iter().zip(&roles).filter(|(_, role)| **role != Role::Tiled);
        let format =
            |side: usize| mma_input(graph.ty(first.operands[side ^ usize::from(matrices[0].transposed)]).element);
        let gemm = Gemm {
            batches: domain.batches,
            lines: domain.lines,
            k: matrices[0].k,
            ragged: match matrices[0].ragged {
                Some(Ragged::Rows) => Some(gemm::Ragged::Rows(matrices[0].groups(graph))),
                ragged => ragged.map(|_| gemm::Ragged::K),
            },
            formats: [format(0)?, format(1)?],
            sources,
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
                streams: streams().next().is_some(),
                reduces,
            },
            bytes: operand_bytes
                + each_element * domain.count() as f64
                + reduced.map(|(&output, _)| graph.ty(output).bytes() as f64).sum::<f64>(),
        };
        let streamed = streams().filter(|load| load.index == index).map(|load| load.value).collect();
        let pipelined = Pipelined { domain, matrices, gemm, streamed };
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
        let lie_alike = self.gemm.sources[1..].iter().map(|source| source.k_is_minor).all_equal();
        are_alike && are_distinct && fits && lie_alike && self.matrices.iter().all(has_own_groups)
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

    /// The sources of the matrices, and the bytes of main memory that they read.
    fn sources(&mut self, matrices: &[Matrix], domain: Domain, batch: Index) -> Option<(Vec<Source>, f64)> {
        let (Group { graph, is_input, .. }, first) = (self.group, matrices.first()?);
        let (k, groups) = (matrices.iter().map(|matrix| matrix.k).all_equal_value().ok()?, first.groups(graph));
        let outer = [batch, self.variable(Variable::Other, groups, Frequency::ONCE)];
        let position = self.variable(Variable::Column, k, Frequency { per_row: k as u64, spread: true });
        let (mut sources, mut read) = (Vec::new(), Vec::new());
        for side in 0..2 {
            let place = [self.variable(Variable::Row, domain.lines[side], Frequency::ONCE), position];
            let elements =
                matrices.iter().map(|matrix| matrix.operand(graph, &mut self.survey.indices, outer, side, place));
            let elements = elements.collect_vec();
            if side == 0 && !elements.iter().all_equal() {
                return None;
            }
            for (matrix, &(value, index)) in matrices.iter().zip(&elements).take(if side == 0 { 1 } else { usize::MAX })
            {
                let work = self.element_work(|walker| walker.walk(value, index).map(drop))?;
                let copied = Copied::of(graph, is_input, matrix, (domain.batches, side), domain.lines[side]);
                sources.push(source(&work, copied));
                let count = if side == 1 { groups } else { 1 } * domain.batches * domain.lines[side] * k;
                read.extend(work.loads.iter().map(|load| (load.value, (count * load.element_bytes) as f64)));
            }
        }
        if let Some(&offsets) = graph.producer(first.matmul).operands.get(2) {
            let group = self.variable(Variable::Other, graph.ty(offsets).count(), Frequency::ONCE);
            self.walk(offsets, group)?;
        }
        let read = read.into_iter().into_grouping_map().sum().into_iter().sorted_by_key(|&(value, _)| value);
        let bytes = read.map(|(value, bytes)| bytes.min(graph.ty(value).bytes() as f64)).sum();
        self.matmuls.is_empty().then_some((sources, bytes))
    }
}

fn source(work: &ElementWork, copied: Option<Copied>) -> Source {
    let streams = || work.loads.iter().filter(|load| is_streamed(load));
    let widest = streams().max_by_key(|load| load.element_bytes);
    let k_is_minor =
        copied.map_or(widest.is_none_or(|load| load.column_stride <= load.row_stride), |copied| copied.k_is_minor);
    let is_vectorised = |load: &&Traffic| {
        let strides = [load.row_stride, load.column_stride];
        let [minor, major] = if k_is_minor { [strides[1], strides[0]] } else { strides };
        minor <= 1.0 && (major as usize * load.element_bytes).is_multiple_of(VECTOR_BYTES / 2)
    };
    let shared = SHARED_ACCESS_INSTRUCTIONS * work.loads.iter().filter(is_vectorised).count() as f64;
    // A load of its own takes a whole register for each element.
    let bytes = |load: &Traffic| if is_vectorised(&load) { load.element_bytes } else { load.element_bytes.max(4) };
    Source {
        kind: copied.map_or(SourceKind::Computed, |copied| copied.kind),
        k_is_minor,
        instructions: (work.instructions - shared).max(0.0),
        bytes: streams().map(bytes).sum::<usize>() as f64,
    }
}

/// Whether a load takes a new element in each row and in each column.
fn is_streamed(load: &Traffic) -> bool {
    load.row_stride > 0.0 && load.column_stride > 0.0
}
