//! Axes with names, which keep their identity through transposes, reshapes, broadcasts, reductions and matmuls.
//!
//! Names cross an op along its [`Factor`]s. A reshape needs none: names are listed in the order of the elements, which
//! it keeps. So they survive even `[4,6] -> [6,4] -> [4,6]`, where neither step has factors for all of an axis.

use ferrox_fusion::StridedView;
use ferrox_ir::factors::{Factor, FactorKind};
use ferrox_ir::{Builder, Dims, Graph, Node, Op, Value, row_major_strides};
use itertools::Itertools;
use smallvec::SmallVec;

/// An axis of the scores, or the features. Only [`Axis::ONE_QUERY`] has size 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub name: usize,
    pub size: usize,
}

pub type Order = SmallVec<[Axis; 6]>;

/// A value whose elements, whatever its shape, lie in the order of these axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Array {
    pub value: Value,
    pub order: Order,
}

/// The factors of one op, each with the named axes that it runs over. That list is empty until the factor is named.
pub struct NamedFactors(Vec<(Factor, Order)>);

impl Axis {
    pub fn features(size: usize) -> Self {
        Self { name: usize::MAX, size }
    }

    /// Stands for the queries where there is only one. No value of the program has this axis.
    pub const ONE_QUERY: Self = Self { name: usize::MAX - 1, size: 1 };

    /// One axis in place of several, such as the rows and the columns of an image.
    pub fn merged(parts: &[Self]) -> Self {
        if let [only] = parts { *only } else { Self { name: usize::MAX - 2, size: sizes(parts).iter().product() } }
    }

    pub fn is_features(&self) -> bool {
        self.name == usize::MAX
    }
}

pub fn sizes(axes: &[Axis]) -> Dims {
    axes.iter().map(|axis| axis.size).collect()
}

/// The run of `order` that each of `dims` covers, unless one cuts an axis.
fn groups(dims: &[usize], order: &[Axis]) -> Option<Vec<Order>> {
    let mut axes = order.iter().copied();
    let cover = |&size: &usize| {
        let (mut group, mut covered) = (Order::new(), 1);
        while covered < size {
            group.push(axes.next()?);
            covered *= group[group.len() - 1].size;
        }
        (covered == size).then_some(group)
    };
    dims.iter().map(cover).collect()
}

/// An axis of `order` that `dims` cut in two, and the size of its major part.
pub fn cut(dims: &[usize], order: &[Axis]) -> Option<(Axis, usize)> {
    let bounds: Dims = (1..dims.len()).map(|count| dims[..count].iter().product()).collect();
    order.iter().enumerate().find_map(|(position, &axis)| {
        let before: usize = sizes(&order[..position]).iter().product();
        let majors = bounds.iter().filter(|bound| bound.is_multiple_of(before)).map(|bound| bound / before);
        majors
            .into_iter()
            .find(|&major| 1 < major && major < axis.size && axis.size.is_multiple_of(major))
            .map(|major| (axis, major))
    })
}

/// `order`, with `new` in place of all of `old` that it has, and where the first of those was.
pub fn replaced(order: &[Axis], old: &[Axis], new: &[Axis]) -> Order {
    let mut others: Order = order.iter().copied().filter(|axis| !old.contains(axis)).collect();
    if let Some(position) = order.iter().position(|axis| old.contains(axis)) {
        others.insert_from_slice(position, new);
    }
    others
}

pub fn joined<'a>(groups: impl IntoIterator<Item = &'a Order>) -> Order {
    groups.into_iter().flatten().copied().collect()
}

impl NamedFactors {
    /// Names the factors that `known` has, which is at `position` among the operands and then the results of `node`.
    /// `None` if a dimension of `known` cuts a named axis. `node` must not be a reshape.
    pub fn new(graph: &Graph, node: &Node, position: usize, known: &Array) -> Option<Self> {
        let groups = known.groups(graph)?;
        let named = |factor: Factor| {
            let names = factor.axis_in(position).map_or_else(Order::new, |axis| groups[axis].clone());
            (factor, names)
        };
        Some(Self(Factor::all_of(graph, node).into_iter().map(named).collect()))
    }

    /// The order of the array at `position`.
    pub fn order(&self, position: usize) -> Order {
        let axes = self.0.iter().filter_map(|(factor, names)| Some((factor.axis_in(position)?, names)));
        joined(axes.sorted_by_key(|&(axis, _)| axis).map(|(_, names)| names))
    }

    /// The named axes that the op reduces.
    pub fn reduced(&self) -> Order {
        joined(self.0.iter().filter(|(factor, _)| factor.kind == FactorKind::Reduced).map(|(_, names)| names))
    }

    /// The size of each factor that has no name yet, and the list that names it.
    pub fn unnamed(&mut self) -> impl Iterator<Item = (usize, &mut Order)> {
        self.0.iter_mut().filter(|(_, names)| names.is_empty()).map(|(factor, names)| (factor.size, names))
    }

    /// Takes the one unnamed factor for the features. `None` unless there is exactly one.
    fn with_features(mut self) -> Option<Self> {
        let (size, names) = self.unnamed().exactly_one().ok().filter(|&(size, _)| size > 1)?;
        names.push(Axis::features(size));
        Some(self)
    }

    /// The origin of an operand of `node`.
    fn origin(&self, graph: &Graph, node: &Node, operand: usize) -> Array {
        Array { value: node.operands[operand], order: self.order(operand) }.origin(graph)
    }
}

impl Array {
    pub fn groups(&self, graph: &Graph) -> Option<Vec<Order>> {
        groups(&graph.ty(self.value).dims, &self.order)
    }

    pub fn has(&self, axis: Axis) -> bool {
        self.order.contains(&axis)
    }

    pub fn has_any(&self, axes: &[Axis]) -> bool {
        axes.iter().any(|&axis| self.has(axis))
    }

    pub fn has_all(&self, axes: &[Axis]) -> bool {
        axes.iter().all(|&axis| self.has(axis))
    }

    pub fn features(&self) -> Option<Axis> {
        self.order.iter().copied().find(Axis::is_features)
    }

    /// What this is a transpose, a reshape or a broadcast of.
    pub fn origin(&self, graph: &Graph) -> Self {
        let node = graph.producer(self.value);
        match node.op {
            Op::Reshape(_) => Self { value: node.operands[0], order: self.order.clone() }.origin(graph),
            Op::Transpose(_) | Op::Broadcast { .. } if let Some(named) = NamedFactors::new(graph, node, 1, self) => {
                named.origin(graph, node, 0)
            }
            _ => self.clone(),
        }
    }

    /// The origin of an operand of the elementwise op that makes this.
    pub fn operand(&self, graph: &Graph, position: usize) -> Self {
        self.with(graph.producer(self.value).operands[position]).origin(graph)
    }

    /// Another value whose elements lie in the same order.
    pub fn with(&self, value: Value) -> Self {
        Self { value, order: self.order.clone() }
    }

    /// The result of `node`, if that only rearranges this array, which is its operand.
    pub fn viewed_by(&self, graph: &Graph, node: &Node) -> Option<Self> {
        match node.op {
            Op::Reshape(_) => Some(self.with(node.result())),
            Op::Transpose(_) | Op::Broadcast { .. }
                if graph.ty(node.result()).count() == graph.ty(self.value).count() =>
            {
                Some(Self { value: node.result(), order: NamedFactors::new(graph, node, 0, self)?.order(1) })
            }
            _ => None,
        }
    }

    /// The origins of the operands of the matmul that this is, which must sum over one axis: their features.
    pub fn factors(&self, graph: &Graph) -> Option<[Self; 2]> {
        let node = graph.producer(self.value);
        let Op::Dot(_) = node.op else { return None };
        let named = NamedFactors::new(graph, node, 2, self)?.with_features()?;
        Some([0, 1].map(|side| named.origin(graph, node, side)))
    }

    /// For a `matmul` of which this is the operand on `side`: the origin of the other operand, whose one free axis is
    /// its features, and the result.
    pub fn partner(&self, graph: &Graph, matmul: &Node, side: usize) -> Option<(Self, Self)> {
        let named = NamedFactors::new(graph, matmul, side, self)?.with_features()?;
        Some((named.origin(graph, matmul, 1 - side), Self { value: matmul.result(), order: named.order(2) }))
    }

    /// The array, with one dimension for each of `axes`, which include its own.
    pub fn spread(&self, b: &mut Builder, axes: &[Axis]) -> Value {
        let places = |of: &[Axis], within: &[Axis]| -> Dims {
            of.iter().filter_map(|axis| within.iter().position(|other| other == axis)).collect()
        };
        let separate = b.reshape(self.value, &sizes(&self.order));
        match axes.len() == self.order.len() {
            true => b.transpose(separate, &places(axes, &self.order)),
            false => b.broadcast(separate, &sizes(axes), &places(&self.order, axes)),
        }
    }

    /// The array that holds this one, through any views; where this starts in it; and the stride of each of `axes`.
    pub fn located(&self, graph: &Graph, axes: &[Axis]) -> (Value, usize, Dims) {
        let views = ferrox_fusion::strided_views(graph, self.value, &sizes(&self.order));
        // The kernels copy rows whose elements are neighbours, and count elements in 32 bits.
        let is_usable = |view: &StridedView| {
            view.strides.last().is_none_or(|&stride| stride <= 1) && graph.ty(view.holder).count() <= i32::MAX as usize
        };
        match views.into_iter().rfind(is_usable) {
            Some(StridedView { holder, offset, strides }) => (holder, offset, self.strides(&strides, axes)),
            None => (self.value, 0, self.strides(&row_major_strides(&sizes(&self.order)), axes)),
        }
    }

    /// The stride of each of `axes`, given those of the array's own.
    pub fn strides(&self, own: &[usize], axes: &[Axis]) -> Dims {
        axes.iter()
            .map(|axis| self.order.iter().position(|other| other == axis).map_or(0, |position| own[position]))
            .collect()
    }
}
