//! What a group with matmuls would compute and read if its outputs were cut into tiles.

use ferrox_device_model::Target;
use ferrox_ir::{Graph, NodeId, Op, Ragged, Value};
use itertools::Itertools;

use super::walk::Walker;
use super::{MOST_SHORT, Prologue, Role, Survey, Traffic, Variable, domain};
use crate::group::Group;
use crate::index::{Frequency, Index, Indices};

/// A matmul inside another's operand is unrolled along all of its K.
const MOST_INNER_K: usize = 128;
/// The longest run of lines or of K that is seen to share an element, as a group of quantised weights does a scale.
const MOST_SHARERS: usize = 256;
/// A matmul with at most this many rows, such as a decoder's, spends its time on reading its other operand.
const MOST_STREAMING_LINES: usize = 64;
/// An array of fewer bytes is not worth streaming: it arrives with the first loads of a kernel.
const LEAST_STREAMED_BYTES: usize = 128 << 10;

/// The outputs of a kernel, as batches of rows and columns. A *side* is 0 for the rows and 1 for the columns.
#[derive(Clone, Copy, Debug)]
pub struct Domain {
    pub batches: usize,
    pub lines: [usize; 2],
    /// How far apart in an output the batches, the rows and the columns are.
    pub strides: [i64; 3],
}

/// A matrix of a matmul's results that the kernel needs. A matmul that is sliced into gates has several.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub matmul: Value,
    /// The part of the contracting dimension that it sums over: where that starts, and its size.
    pub first_k: usize,
    pub k: usize,
    /// Where in the matmul it starts, and how far each of the kernel's batches moves that.
    pub start: i64,
    pub batch_stride: i64,
    /// Whether its rows are the matmul's columns.
    pub transposed: bool,
    pub ragged: Option<Ragged>,
}

/// What it takes to compute one element: of an output, or of an operand at one line and one position along K.
#[derive(Clone, Debug, Default)]
pub struct ElementWork {
    pub instructions: f64,
    /// For an operand, their rows are its lines and their columns its positions along K.
    pub loads: Vec<Traffic>,
}

/// What it takes to compute an element of a direct matmul's operand.
#[derive(Clone, Debug, Default)]
pub struct Operand {
    pub instructions: f64,
    pub loads: Vec<OperandLoad>,
}

#[derive(Clone, Copy, Debug)]
pub struct OperandLoad {
    pub value: Value,
    pub element_bytes: usize,
    /// Along the lines and along K: how many neighbours share an element, and how far the next element is from that
    /// one. For example, eight int4 weights in each s32 of a `[k / 8, n]` array have `sharers: [1, 8]` and `strides:
    /// [1, n]`.
    pub sharers: [usize; 2],
    pub strides: [f64; 2],
}

impl OperandLoad {
    /// Whether it takes new elements both along the lines and along K.
    pub fn is_streamed(&self) -> bool {
        self.strides.iter().all(|&stride| stride > 0.0)
    }
}

/// Matrices with the same size of K, which share a loop along it.
#[derive(Clone, Debug)]
pub struct KLoop {
    pub k: usize,
    pub matrices: Vec<Matrix>,
    pub operands: [Operand; 2],
    /// Matmuls that an operand is computed from. Their rows are its lines, and their columns its positions along K.
    pub inner: Option<(usize, Box<KLoop>)>,
}

/// All that a kernel with matmuls computes.
pub struct Matmuls {
    pub domain: Domain,
    pub prologue: Option<Box<Prologue>>,
    pub k_loops: Vec<KLoop>,
    /// The large arrays that a matmul with few rows streams.
    pub weights: Vec<Value>,
    /// The ops between the matmuls and the outputs.
    pub epilogue: ElementWork,
    /// The size of the operands' elements, which all matmuls share.
    pub element_bytes: usize,
}

/// Whether a matmul whose shorter side has `lines` streams an array of which it reads `bytes`.
pub fn is_streamed(lines: usize, bytes: usize) -> bool {
    lines <= MOST_STREAMING_LINES && bytes >= LEAST_STREAMED_BYTES
}

impl Domain {
    /// The ways in which the outputs might be laid over the group's last matmul.
    pub fn candidates(group: Group, nodes: &[NodeId]) -> Vec<Self> {
        let graph = group.graph;
        let Some(&last) = nodes.iter().filter(|&&id| matches!(graph.node(id).op, Op::Dot(_))).max() else {
            return Vec::new();
        };
        let (dims, count) =
            (&graph.ty(graph.node(last).result()).dims, group.outputs.iter().map(|&v| domain(graph, v)));
        let (batches, rows, count) = (dims[0], dims[1], count.max().unwrap_or(0));
        let columns = count / (batches * rows);
        if batches * rows * columns != count || columns > dims[2] {
            return Vec::new();
        }
        let orders = [[rows * columns, columns, 1], [rows * columns, 1, rows], [columns, batches * columns, 1]];
        let domain = |strides: [usize; 3]| Self { batches, lines: [rows, columns], strides: strides.map(|s| s as i64) };
        orders.into_iter().take(if batches == 1 { 2 } else { 3 }).map(domain).collect()
    }

    pub fn count(&self) -> usize {
        self.batches * self.lines[0] * self.lines[1]
    }

    fn weights(&self, graph: &Graph, k_loops: &[KLoop]) -> Vec<Value> {
        let long = usize::from(self.lines[1] >= self.lines[0]);
        let read = k_loops.iter().flat_map(|k_loop| {
            let loads = k_loop.operands[long].loads.iter().filter(|load| load.is_streamed());
            let elements = self.batches * self.lines[long] * k_loop.k;
            loads.map(move |load| (load.value, elements / (load.sharers[0] * load.sharers[1])))
        });
        let is_weights = |&(value, count): &(Value, usize)| {
            let ty = graph.ty(value);
            is_streamed(self.lines[1 - long], count.min(ty.count()) * ty.element.bytes())
        };
        read.into_grouping_map().sum().into_iter().filter(is_weights).map(|(value, _)| value).sorted().collect()
    }
}

impl Matrix {
    pub fn new(graph: &Graph, matmul: Value, start: i64, batch_stride: i64, transposed: bool) -> Self {
        let node = graph.producer(matmul);
        let ragged = if let Op::RaggedDot(dot) = node.op { Some(dot.ragged) } else { None };
        Self { matmul, first_k: 0, k: graph.ty(node.operands[0]).dims[2], start, batch_stride, transposed, ragged }
    }

    /// All of a matmul.
    pub fn whole(graph: &Graph, matmul: Value) -> Self {
        let dims = &graph.ty(matmul).dims;
        Self::new(graph, matmul, 0, (dims[1] * dims[2]) as i64, false)
    }

    /// The index in the matmul, of `dims`, of the matrix's element at `lines`.
    pub fn index(&self, indices: &mut Indices, dims: &[usize], batch: Index, lines: [Index; 2]) -> Index {
        let [row, column] = if self.transposed { [lines[1], lines[0]] } else { lines };
        indices.sum([(batch, self.batch_stride), (row, dims[2] as i64), (column, 1)]).plus(self.start)
    }

    /// The operand that gives the lines of `side`, and the index in it of `line` at position `k`. With ragged rows, the
    /// `group` picks the matrix of the right operand.
    pub fn operand(
        &self,
        graph: &Graph,
        indices: &mut Indices,
        [batch, group]: [Index; 2],
        side: usize,
        [line, k]: [Index; 2],
    ) -> (Value, Index) {
        let (operand, dims) = (side ^ usize::from(self.transposed), &graph.ty(self.matmul).dims);
        let origin = self.index(indices, dims, batch, [Index::constant(0); 2]);
        let origin = indices.coordinates(origin, dims);
        let matrix = match (self.ragged, operand) {
            (None, _) => origin[0],
            (Some(Ragged::Rows), 1) => group,
            _ => Index::constant(0),
        };
        let (all_k, k) = (graph.ty(graph.producer(self.matmul).operands[0]).dims[2], k.plus(self.first_k as i64));
        let (along, across) = if operand == 0 { (all_k, 1) } else { (1, dims[2]) };
        let parts = [(matrix, dims[1 + operand] * all_k), (origin[1 + operand], along), (line, along), (k, across)];
        (
            graph.producer(self.matmul).operands[operand],
            indices.sum(parts.map(|(index, stride)| (index, stride as i64))),
        )
    }

    /// How many groups of rows there are.
    pub fn groups(&self, graph: &Graph) -> usize {
        if self.ragged == Some(Ragged::Rows) { graph.ty(graph.producer(self.matmul).operands[1]).dims[0] } else { 1 }
    }

    /// Whether the lines of a side (0) or its K dimension (1) are cut into groups.
    pub fn ragged_axis(&self, side: usize) -> Option<usize> {
        match self.ragged? {
            Ragged::Rows => (side == usize::from(self.transposed)).then_some(0),
            Ragged::Contraction => Some(1),
        }
    }
}

impl Survey {
    /// `None` if an output is not on the tiles of `domain`, or needs a matmul anywhere but in its own place.
    pub fn of_matmuls(group: Group, nodes: &[NodeId], domain: Domain, target: &Target) -> Option<(Self, Matmuls)> {
        let (graph, prologue) = (group.graph, Prologue::find(group, nodes, target).map(Box::new));
        let shared = prologue.as_ref().map(|prologue| prologue.value);
        let group = Group { is_input: &|value| Some(value) == shared || (group.is_input)(value), ..group };
        let role = |&output: &Value| match super::domain(graph, output) {
            _ if matches!(graph.producer(output).op, Op::Update(_)) => None,
            _ if prologue.as_ref().is_some_and(|prologue| prologue.outputs.contains(&output)) => Some(Role::InPrologue),
            count if count == domain.count() => Some(Role::Tiled),
            count => (count <= MOST_SHORT).then_some(Role::Short),
        };
        let roles: Vec<_> = group.outputs.iter().map(role).collect::<Option<_>>()?;
        let mut walker = Walker::new(group, domain.batches * domain.lines[0], roles.clone(), &[], target);
        let batch = walker.variable(Variable::Other, domain.batches, Frequency::ONCE);
        let lines =
            [walker.variable(Variable::Row, domain.lines[0], Frequency::ONCE), walker.column(domain.lines[1], 0)];
        let index = walker.survey.indices.sum([batch, lines[0], lines[1]].into_iter().zip(domain.strides));
        // What is evaluated for a reduction of the whole row is not staged here, so no index may look like that row.
        walker.survey.row = Index::constant(-1);
        let epilogue = walker.element_work(|walker| {
            group.outputs.iter().zip(roles).try_for_each(|(&output, role)| match role {
                Role::Tiled => walker.elements(output, index, 1),
                Role::InPrologue => {
                    let store = walker.traffic(output, Index::constant(0));
                    walker.survey.stores.push(store);
                    Some(())
                }
                _ => walker.output(output, role),
            })
        })?;
        walker.has_neighbours = true;
        let k_loops = walker.k_loops(batch, lines, domain.lines, true)?;
        // Every block reads these, so no index may look like that of a thread's own output.
        let read_by_all = prologue.iter().flat_map(|prologue| &prologue.survey.loads);
        walker.survey.loads.extend(read_by_all.map(|&load| Traffic { index: Index::constant(-1), ..load }));

        let (work, matmuls) = (walker.survey.work, k_loops.iter().flat_map(KLoop::all_matrices));
        let element =
            matmuls.map(|matrix| graph.ty(graph.producer(matrix.matmul).operands[0]).element).all_equal_value();
        let weights = domain.weights(graph, &k_loops);
        let matmuls = Matmuls { domain, prologue, weights, epilogue, element_bytes: element.ok()?.bytes(), k_loops };
        (work.repeated_trips + work.spread_trips == 0.0).then_some((walker.survey, matmuls))
    }
}

impl KLoop {
    fn all_matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.matrices.iter().chain(self.inner.iter().flat_map(|(_, inner)| &inner.matrices))
    }
}

impl Walker<'_> {
    pub(super) fn element_work(&mut self, walk: impl FnOnce(&mut Self) -> Option<()>) -> Option<ElementWork> {
        let (code, loads) = (self.survey.work.column_code, self.survey.loads.len());
        walk(self)?;
        Some(ElementWork {
            instructions: self.survey.work.column_code - code,
            loads: self.survey.loads[loads..].to_vec(),
        })
    }

    /// Accounts for the matmuls that have been met since the last call, which must all have been met at `lines`.
    fn k_loops(&mut self, batch: Index, lines: [Index; 2], sizes: [usize; 2], is_outer: bool) -> Option<Vec<KLoop>> {
        let met = std::mem::take(&mut self.matmuls);
        let matrices: Vec<_> =
            met.into_iter().map(|(matmul, index)| self.matrix(matmul, index, batch, lines)).collect::<Option<_>>()?;
        // The emitter tells the matrices of one matmul apart by their starts alone.
        let walks = matrices.iter().map(|matrix| (matrix.matmul, matrix.batch_stride, matrix.transposed));
        walks.unique().map(|(matmul, ..)| matmul).all_unique().then_some(())?;
        let ks = matrices.iter().map(|matrix| matrix.k).unique().collect_vec();
        let k_loop = |k| {
            let matrices = matrices.iter().copied().filter(|matrix| matrix.k == k).collect_vec();
            let position = self.variable(Variable::Column, k, Frequency { per_row: k as u64, spread: true });
            let (mut operands, mut inner) = <([Operand; 2], Option<_>)>::default();
            for side in 0..2 {
                let place = [self.variable(Variable::Row, sizes[side], Frequency::ONCE), position];
                let ElementWork { instructions, loads } =
                    self.element_work(|walker| walker.operands(&matrices, batch, side, place))?;
                operands[side] =
                    Operand { instructions, loads: loads.iter().map(|load| self.operand_load(load)).collect() };
                if !self.matmuls.is_empty() {
                    let found =
                        (is_outer && inner.is_none()).then(|| self.k_loops(batch, place, [sizes[side], k], false));
                    let found = found??.into_iter().exactly_one().ok().filter(|inner| inner.k <= MOST_INNER_K);
                    inner = Some((side, Box::new(found?)));
                }
            }
            Some(KLoop { k, matrices, operands, inner })
        };
        ks.into_iter().map(k_loop).collect()
    }

    fn operand_load(&self, load: &Traffic) -> OperandLoad {
        let along = |axis: usize| {
            let at = |steps: usize| self.survey.probe(load.index, (steps * (1 - axis)) as i64, (steps * axis) as i64);
            let sharers = (0..=MOST_SHARERS.ilog2()).map(|power| 1 << power).find(|&steps| at(steps) != at(0));
            match sharers {
                Some(sharers @ 2..) => (sharers, (at(sharers) - at(0)).abs() as f64),
                _ => (1, [load.row_stride, load.column_stride][axis]),
            }
        };
        let axes = [0, 1].map(along);
        OperandLoad {
            value: load.value,
            element_bytes: load.element_bytes,
            sharers: axes.map(|axis| axis.0),
            strides: axes.map(|axis| axis.1),
        }
    }

    fn operands(&mut self, matrices: &[Matrix], batch: Index, side: usize, place: [Index; 2]) -> Option<()> {
        let graph = self.group.graph;
        matrices.iter().try_for_each(|matrix| {
            let outer = [batch, Index::constant(0)];
            let (operand, index) = matrix.operand(graph, &mut self.survey.indices, outer, side, place);
            self.walk(operand, index).map(drop)
        })
    }

    /// The matrix whose element at `lines` is the matmul's at `index`.
    pub(super) fn matrix(&mut self, matmul: Value, index: Index, batch: Index, lines: [Index; 2]) -> Option<Matrix> {
        let (graph, indices) = (self.group.graph, &mut self.survey.indices);
        let dims = &graph.ty(matmul).dims;
        // The batch is the first variable.
        let [start, next] = [0, 1].map(|batch| indices.evaluate(index, &|number| if number == 0 { batch } else { 0 }));
        let found = indices.coordinates(index, dims);
        let matrices = [false, true].map(|transposed| Matrix::new(graph, matmul, start, next - start, transposed));
        matrices.into_iter().find(|matrix| {
            let origin = matrix.index(indices, dims, batch, [Index::constant(0); 2]);
            let mut expected = indices.coordinates(origin, dims);
            for (side, line) in lines.into_iter().enumerate() {
                let axis = 1 + (side ^ usize::from(matrix.transposed));
                expected[axis] = indices.sum([(expected[axis], 1), (line, 1)]);
            }
            expected == found
        })
    }
}
