//! The operands of a `dot`, with the part that each of their axes plays.

use ferrox_ir::{Dims, Dot, Graph, Op, Value, other_axes};

#[derive(PartialEq)]
pub struct Factor {
    pub value: Value,
    pub batch: Dims,
    pub contracting: Dims,
    /// In the order of the result.
    pub free: Dims,
}

impl Factor {
    /// The left operand and the right.
    pub fn both(graph: &Graph, dot: &Dot, operands: &[Value]) -> [Self; 2] {
        let sides = [(&dot.lhs_batch, &dot.lhs_contracting), (&dot.rhs_batch, &dot.rhs_contracting)];
        [0, 1].map(|side| {
            let (value, (batch, contracting)) = (operands[side], sides[side]);
            let free = other_axes(graph.ty(value).rank(), &[batch, contracting]);
            Self { value, batch: batch.clone(), contracting: contracting.clone(), free }
        })
    }

    /// The batch, M, N and K of their product.
    pub fn sizes(graph: &Graph, [lhs, rhs]: [&Self; 2]) -> [usize; 4] {
        [(lhs, &lhs.batch), (lhs, &lhs.free), (rhs, &rhs.free), (lhs, &lhs.contracting)]
            .map(|(factor, axes)| factor.count(graph, axes))
    }

    /// The operand as it lies in memory: a transpose in front of it is absorbed into the lists of axes.
    pub fn untransposed(self, graph: &Graph) -> Self {
        let node = graph.producer(self.value);
        let Op::Transpose(order) = &node.op else { return self };
        let [batch, contracting, free] =
            [self.batch, self.contracting, self.free].map(|axes| axes.iter().map(|&axis| order[axis]).collect());
        Self { value: node.operands[0], batch, contracting, free }
    }

    pub fn count(&self, graph: &Graph, axes: &[usize]) -> usize {
        graph.ty(self.value).sizes_of(axes).iter().product()
    }

    /// Whether neighbouring elements in memory are along a contracted axis.
    pub fn contracts_minor_axis(&self, graph: &Graph) -> bool {
        let mut dims = graph.ty(self.value).dims.iter().enumerate();
        let minor = dims.rposition(|(axis, &size)| size > 1 && !self.batch.contains(&axis));
        minor.is_some_and(|axis| self.contracting.contains(&axis))
    }
}
