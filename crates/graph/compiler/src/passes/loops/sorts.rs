//! Rewrites a short sort as reductions, which a loop's kernel can hold. An element's position in the result is the
//! number of elements that sort before it.

use ferrox_ir::{BinaryOp, Builder, Dims, Direction, ElementType, Graph, Op, UnaryOp, Value, Values, rewrite_graph};

/// The work is quadratic, so the estimates refuse most sorts of this length.
const LONGEST: usize = 512;

pub fn by_counting(graph: &Graph) -> Graph {
    rewrite_graph(graph, |b, node, operands| match &node.op {
        Op::Sort { axis, comparator } if is_short(b, operands[0], *axis) => sort(b, *axis, comparator, operands),
        op => b.push(op.with_bodies(by_counting), operands),
    })
}

fn is_short(graph: &Graph, array: Value, axis: usize) -> bool {
    let ty = graph.ty(array);
    ty.count().saturating_mul(ty.dims[axis]) <= LONGEST * LONGEST && ty.rank() < ferrox_ir::MAX_RANK
}

fn sort(b: &mut Builder, axis: usize, comparator: &Graph, operands: &[Value]) -> Values {
    // Each element is paired with every other of its row, along a new last axis.
    let dims = b.dims(operands[0]);
    let (last, pairs) = (dims.len(), [&dims[..], &[dims[axis]]].concat());
    let own_axes: Dims = (0..last).collect();
    let other_axes: Dims = (0..last).map(|other| if other == axis { last } else { other }).collect();
    let less = |b: &mut Builder, sides: [&Dims; 2]| {
        let arguments: Values =
            operands.iter().flat_map(|&array| sides.map(|axes| b.broadcast(array, &pairs, axes))).collect();
        b.map(comparator, &arguments)[0]
    };
    let [own, other] = [axis, last].map(|axis| b.iota(ElementType::I32, &pairs, axis));
    let (is_less, is_greater) = (less(b, [&other_axes, &own_axes]), less(b, [&own_axes, &other_axes]));
    let (is_earlier, not_greater) = (b.compare(Direction::Lt, other, own), b.unary(UnaryOp::Not, is_greater));
    let precedes = b.select(is_earlier, not_greater, is_less);
    let precedes = b.convert(precedes, ElementType::I32);
    let places = b.reduce(BinaryOp::Add, precedes, &[last]);

    let count = dims.iter().product();
    let offsets = b.iota(ElementType::I32, &[count], 0);
    let offsets = b.reshape(offsets, &dims);
    let [places, offsets] = [places, offsets].map(|array| b.broadcast(array, &pairs, &other_axes));
    let (belongs_here, zero) = (b.compare(Direction::Eq, places, own), b.like(offsets, 0.0));
    let sources = b.select(belongs_here, offsets, zero);
    let sources = b.reduce(BinaryOp::Max, sources, &[last]);
    let sorted = |&array: &Value| {
        let flat = b.reshape(array, &[count]);
        b.take(flat, sources)
    };
    operands.iter().map(sorted).collect()
}
