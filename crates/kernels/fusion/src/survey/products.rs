//! What a group with products would compute and read if its outputs were cut into tiles.

use ferrox_device_model::Target;
use ferrox_ir::{NodeId, Op, Value};
use itertools::Itertools;

use super::{Role, Survey, Traffic, Variable, Walker, domain};
use crate::group::Group;
use crate::index::{Frequency, Index, Indices};

/// A product inside another's operand is unrolled along its whole depth.
const MOST_INNER_DEPTH: usize = 128;

/// The outputs of a kernel, as batches of rows and columns. A *side* is 0 for the rows and 1 for the columns.
#[derive(Clone, Copy, Debug)]
pub struct Domain {
    pub batches: usize,
    pub lines: [usize; 2],
    /// How far apart in an output the batches, the rows and the columns are.
    pub strides: [i64; 3],
}

/// A matrix of a product's results that the kernel needs. A product that is sliced into gates has several.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub product: Value,
    pub depth: usize,
    /// Where in the product it starts, and how far each of the kernel's batches moves that.
    pub start: i64,
    pub batch_stride: i64,
    /// Whether its rows are the product's columns.
    pub transposed: bool,
}

/// The making of one element: of an output, or of an operand at one line and one depth.
#[derive(Clone, Debug, Default)]
pub struct Effort {
    pub instructions: f64,
    /// For an operand, their rows are its lines and their columns its depth.
    pub loads: Vec<Traffic>,
}

/// Matrices of one depth, which share a loop along it.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub depth: usize,
    pub matrices: Vec<Matrix>,
    pub operands: [Effort; 2],
    /// Products that an operand is computed from. Their rows are its lines, and their columns its depth.
    pub inner: Option<(usize, Box<Sweep>)>,
}

pub struct Products {
    pub domain: Domain,
    pub sweeps: Vec<Sweep>,
    pub epilogue: Effort,
    /// The size of the operands' elements, which all products share.
    pub element_bytes: usize,
}

impl Domain {
    /// The ways in which the outputs might be laid over the group's last product.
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
}

impl Matrix {
    /// The index in the product, of `dims`, of the matrix's element at `lines`.
    pub fn index(&self, indices: &mut Indices, dims: &[usize], batch: Index, lines: [Index; 2]) -> Index {
        let [row, column] = if self.transposed { [lines[1], lines[0]] } else { lines };
        indices.sum([(batch, self.batch_stride), (row, dims[2] as i64), (column, 1)]).plus(self.start)
    }

    /// Which of the product's operands gives the lines of `side`, and the index in it of `line` at `depth`.
    pub fn operand(
        &self,
        indices: &mut Indices,
        dims: &[usize],
        batch: Index,
        side: usize,
        [line, depth]: [Index; 2],
    ) -> (usize, Index) {
        let operand = side ^ usize::from(self.transposed);
        let origin = self.index(indices, dims, batch, [Index::constant(0); 2]);
        let origin = indices.coordinates(origin, dims);
        let (along, across) = if operand == 0 { (self.depth, 1) } else { (1, dims[2]) };
        let parts =
            [(origin[0], dims[1 + operand] * self.depth), (origin[1 + operand], along), (line, along), (depth, across)];
        (operand, indices.sum(parts.map(|(index, stride)| (index, stride as i64))))
    }
}

impl Survey {
    /// `None` if an output is not on the tiles of `domain`, or needs a product anywhere but in its own place.
    pub fn of_products(group: Group, domain: Domain, target: &Target) -> Option<(Self, Products)> {
        let graph = group.graph;
        let role = |&output: &Value| match super::domain(graph, output) {
            _ if matches!(graph.producer(output).op, Op::Update(_)) => None,
            count if count == domain.count() => Some(Role::Tiled),
            count => (count <= 32).then_some(Role::Short),
        };
        let roles: Vec<_> = group.outputs.iter().map(role).collect::<Option<_>>()?;
        let mut walker = Walker::new(group, domain.batches * domain.lines[0], roles.clone(), &[], target);
        let batch = walker.variable(Variable::Other, domain.batches, Frequency::ONCE);
        let lines =
            [walker.variable(Variable::Row, domain.lines[0], Frequency::ONCE), walker.column(domain.lines[1], 0)];
        let index = walker.survey.indices.sum([batch, lines[0], lines[1]].into_iter().zip(domain.strides));
        // What is evaluated for a reduction of the whole row is not staged here, so no index may look like that row.
        walker.survey.row = Index::constant(-1);
        let epilogue = walker.effort(|walker| {
            group.outputs.iter().zip(roles).try_for_each(|(&output, role)| match role {
                Role::Tiled => walker.elements(output, index, 1),
                _ => walker.output(output, role),
            })
        })?;
        let sweeps = walker.sweeps(batch, lines, domain.lines, true)?;

        let (work, products) = (walker.survey.work, sweeps.iter().flat_map(Sweep::all_matrices));
        let element =
            products.map(|matrix| graph.ty(graph.producer(matrix.product).operands[0]).element).all_equal_value();
        let products = Products { domain, epilogue, element_bytes: element.ok()?.bytes(), sweeps };
        (work.repeated_trips + work.spread_trips == 0.0).then_some((walker.survey, products))
    }
}

impl Sweep {
    fn all_matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.matrices.iter().chain(self.inner.iter().flat_map(|(_, inner)| &inner.matrices))
    }
}

impl Walker<'_> {
    fn effort(&mut self, walk: impl FnOnce(&mut Self) -> Option<()>) -> Option<Effort> {
        let (code, loads) = (self.survey.work.column_code, self.survey.loads.len());
        walk(self)?;
        Some(Effort { instructions: self.survey.work.column_code - code, loads: self.survey.loads[loads..].to_vec() })
    }

    /// Accounts for the products that have been met since the last call, which must all have been met at `lines`.
    fn sweeps(&mut self, batch: Index, lines: [Index; 2], sizes: [usize; 2], is_outer: bool) -> Option<Vec<Sweep>> {
        let met = std::mem::take(&mut self.products);
        let matrices: Vec<_> =
            met.into_iter().map(|(product, index)| self.matrix(product, index, batch, lines)).collect::<Option<_>>()?;
        // The emitter tells the matrices of one product apart by their starts alone.
        let walks = matrices.iter().map(|matrix| (matrix.product, matrix.batch_stride, matrix.transposed));
        walks.unique().map(|(product, ..)| product).all_unique().then_some(())?;
        let depths = matrices.iter().map(|matrix| matrix.depth).unique().collect_vec();
        let sweep = |depth| {
            let matrices = matrices.iter().copied().filter(|matrix| matrix.depth == depth).collect_vec();
            let position = self.variable(Variable::Column, depth, Frequency { per_row: depth as u64, spread: true });
            let (mut operands, mut inner) = <([Effort; 2], Option<_>)>::default();
            for side in 0..2 {
                let place = [self.variable(Variable::Row, sizes[side], Frequency::ONCE), position];
                operands[side] = self.effort(|walker| walker.operands(&matrices, batch, side, place))?;
                if !self.products.is_empty() {
                    let found =
                        (is_outer && inner.is_none()).then(|| self.sweeps(batch, place, [sizes[side], depth], false));
                    let found = found??.into_iter().exactly_one().ok().filter(|inner| inner.depth <= MOST_INNER_DEPTH);
                    inner = Some((side, Box::new(found?)));
                }
            }
            Some(Sweep { depth, matrices, operands, inner })
        };
        depths.into_iter().map(sweep).collect()
    }

    fn operands(&mut self, matrices: &[Matrix], batch: Index, side: usize, place: [Index; 2]) -> Option<()> {
        let graph = self.group.graph;
        matrices.iter().try_for_each(|matrix| {
            let dims = &graph.ty(matrix.product).dims;
            let (operand, index) = matrix.operand(&mut self.survey.indices, dims, batch, side, place);
            self.walk(graph.producer(matrix.product).operands[operand], index).map(drop)
        })
    }

    /// The matrix whose element at `lines` is the product's at `index`.
    fn matrix(&mut self, product: Value, index: Index, batch: Index, lines: [Index; 2]) -> Option<Matrix> {
        let (graph, indices) = (self.group.graph, &mut self.survey.indices);
        let (dims, depth) = (&graph.ty(product).dims, graph.ty(graph.producer(product).operands[0]).dims[2]);
        // The batch is the first variable.
        let [start, next] = [0, 1].map(|batch| indices.evaluate(index, &|number| if number == 0 { batch } else { 0 }));
        let found = indices.coordinates(index, dims);
        let matrices =
            [false, true].map(|transposed| Matrix { product, depth, start, batch_stride: next - start, transposed });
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
