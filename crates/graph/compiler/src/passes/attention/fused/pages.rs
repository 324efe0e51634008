//! Finds a matrix whose place is known only at run time: one layer of a stacked cache, or the pages that a table lists.
//!
//! A dynamic slice or a gather copies **chunks**, runs of neighbouring elements. The kernels need no such copy if they are
//! told where each chunk starts, and the same op gives that when it is applied to an array of positions.

use ferrox_fusion::StridedView;
use ferrox_ir::row_major_strides;
use ferrox_ir::{
    Attention, AttentionInput, BinaryOp, Builder, Dims, ElementType, Graph, Matrix, Node, Op, Role, Value,
};

use super::super::axes::{Array, Axis, Order, sizes};
use super::Problem;

/// The rows that a page may have, if there are several. The least is what a warpgroup copies at once.
const PAGE_ROWS: [usize; 7] = [1024, 512, 256, 128, 64, 32, 16];

pub struct Paged {
    /// The dynamic slice or the gather, and the elements of a chunk.
    node: Node,
    chunk: usize,
    /// The matrix within a chunk, and its pages among the chunks.
    matrix: AttentionInput,
    pages: AttentionInput,
}

impl Paged {
    /// `array` is the problem's `matrix`, as the kernels read it. Only keys and values may have several pages.
    pub fn find(graph: &Graph, problem: &Problem, matrix: Matrix, array: &Array, has_one_page: bool) -> Option<Self> {
        let length = problem.length_of(matrix);
        let several = PAGE_ROWS.into_iter().filter(|&rows| !has_one_page && length.size.is_multiple_of(rows));
        [length.size]
            .into_iter()
            .chain(several)
            .find_map(|rows| Self::with_pages_of(graph, problem, matrix, array, rows))
    }

    fn with_pages_of(graph: &Graph, problem: &Problem, matrix: Matrix, array: &Array, rows: usize) -> Option<Self> {
        let (length, features) = (problem.length_of(matrix), array.features()?);
        let [pages, within] =
            [(usize::MAX - 1, length.size / rows), (length.name, rows)].map(|(name, size)| Axis { name, size });
        let order: Order = array
            .order
            .iter()
            .flat_map(|&axis| if axis == length { vec![pages, within] } else { vec![axis] })
            .collect();
        let own = StridedView { holder: array.value, offset: 0, strides: row_major_strides(&sizes(&order)) };
        let view = ferrox_fusion::strided_views(graph, array.value, &sizes(&order)).pop().unwrap_or(own);
        let (node, array) = (graph.producer(view.holder), Array { value: array.value, order });
        let chunk = chunk(graph, node)?;
        let strides: Dims = array
            .order
            .iter()
            .zip(&view.strides)
            .map(|(axis, &stride)| if axis.size > 1 { stride } else { 0 })
            .collect();
        let inner: Dims = strides.iter().map(|&stride| if stride % chunk == 0 { 0 } else { stride }).collect();
        let outer: Dims = strides.iter().zip(&inner).map(|(stride, inner)| (stride - inner) / chunk).collect();
        let last = view.offset % chunk
            + array.order.iter().zip(&inner).map(|(axis, stride)| (axis.size - 1) * stride).sum::<usize>();
        let is_split =
            array.strides(&inner, &[pages])[0] == 0 && array.strides(&outer, &[within, features])[..] == [0, 0];
        let input = |role, offset, strides: &[usize], axes: &[Axis]| AttentionInput {
            role,
            offset,
            strides: array.strides(strides, &problem.batch_and(axes)),
        };
        (last < chunk && is_split).then(|| Self {
            node: node.clone(),
            chunk,
            matrix: input(Role::Matrix(matrix), view.offset % chunk, &inner, &[within, features]),
            pages: input(Role::Pages(matrix, rows), view.offset / chunk, &outer, &[pages]),
        })
    }

    pub fn matrix(&self) -> &AttentionInput {
        &self.matrix
    }

    /// The matrix and its pages.
    pub fn operands(self, b: &mut Builder) -> Vec<(Value, AttentionInput)> {
        let (source, mut operands) = (self.node.operands[0], self.node.operands.clone());
        let (dims, unit) = (b.dims(source), Attention::PAGE_UNIT / b.element(source).bytes());
        operands[0] = b.filled(ferrox_ir::Literal::integer(ElementType::I32, 0), &dims);
        for (axis, stride) in row_major_strides(&dims).into_iter().enumerate().filter(|(_, stride)| stride % unit == 0)
        {
            let index = b.iota(ElementType::I32, &dims, axis);
            let distance = b.binary_with(BinaryOp::Mul, index, (stride / unit) as f64);
            operands[0] = b.add(operands[0], distance);
        }
        let positions = b.op(self.node.op, &operands);
        let chunks = b.reshape(positions, &[b.ty(positions).count() / self.chunk, self.chunk]);
        vec![(source, self.matrix), (b.slice_axis(chunks, 1, 0, 1), self.pages)]
    }
}

/// The elements of each chunk that `node` copies. `None` if it copies none, or if they may not be aligned.
fn chunk(graph: &Graph, node: &Node) -> Option<usize> {
    let (sizes, together) = match &node.op {
        Op::DynamicSlice(sizes) => (sizes, sizes.iter().product()),
        Op::Gather { indexing, sizes } => {
            let last = graph.ty(node.result()).dims.iter().enumerate().rev();
            (
                sizes,
                last.take_while(|(axis, _)| indexing.window_axes.contains(axis))
                    .map(|(_, size)| size)
                    .product::<usize>(),
            )
        }
        _ => return None,
    };
    let source = graph.ty(node.operands[0]);
    let cut = sizes.iter().zip(&source.dims).rposition(|(size, whole)| size != whole)?;
    let (whole, unit) = (sizes[cut + 1..].iter().product::<usize>(), Attention::PAGE_UNIT / source.element.bytes());
    let chunk = if together.is_multiple_of(whole * sizes[cut]) { whole * sizes[cut] } else { whole };
    (together.is_multiple_of(chunk) && whole.is_multiple_of(unit) && source.count() / unit <= i32::MAX as usize)
        .then_some(chunk)
}
