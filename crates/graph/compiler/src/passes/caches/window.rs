//! Where a layer lies in its stack, and how an update of the layer is applied to the stack.

use ferrox_ir::formula::formula;
use ferrox_ir::{Builder, Dims, ElementType, Graph, Literal, Node, Op, Value, Values};
use itertools::{Itertools, izip};

/// What a window takes of one axis of the stack.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    All,
    At(usize),
    /// The position that this signed scalar gives, once it is clamped.
    Chosen(Value),
}

#[derive(Clone, PartialEq)]
pub struct Window(pub Vec<Extent>);

impl Window {
    /// The part of its first operand that a slice or a dynamic slice reads, or that a dynamic update replaces. `None`
    /// unless it has one position, or all of them, along each axis.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let chosen = |start: &Value, limit: usize| match graph.splat(*start) {
            Some(start) => Some(Extent::At(start.integer_at(0).clamp(0, limit as i128 - 1) as usize)),
            None => matches!(graph.ty(*start).element, ElementType::I32 | ElementType::I64)
                .then_some(Extent::Chosen(*start)),
        };
        let dims = &graph.ty(*node.operands.first()?).dims;
        let (part, points): (_, Vec<_>) = match &node.op {
            Op::Slice(axes) => (node.result(), axes.iter().map(|axis| Some(Extent::At(axis.start))).collect()),
            Op::DynamicSlice(_) => {
                (node.result(), izip!(&node.operands[1..], dims).map(|(s, &n)| chosen(s, n)).collect())
            }
            Op::DynamicUpdateSlice => {
                (node.operands[1], izip!(&node.operands[2..], dims).map(|(s, &n)| chosen(s, n)).collect())
            }
            _ => return None,
        };
        let extent = |(size, limit, point): (&usize, &usize, Option<Extent>)| {
            if size == limit { Some(Extent::All) } else { point.filter(|_| *size == 1) }
        };
        izip!(&graph.ty(part).dims, dims, points).map(extent).collect::<Option<_>>().map(Self)
    }

    pub fn is_apart_from(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|pair| matches!(pair, (Extent::At(a), Extent::At(b)) if a != b))
    }

    /// The same window in a copy of its graph.
    pub fn translated(&self, translate: impl Fn(Value) -> Value) -> Self {
        let extent =
            |&extent| if let Extent::Chosen(start) = extent { Extent::Chosen(translate(start)) } else { extent };
        Self(self.0.iter().map(extent).collect())
    }

    /// Whether [`Window::update`] can restate `update`, whose target has the window's elements.
    pub fn admits(&self, graph: &Graph, stack: Value, update: &Node) -> bool {
        let is_long = |size: &usize| *size > 1;
        match update.op {
            Op::Update(_) => update.results().len() == 1,
            _ => {
                let target = graph.ty(update.result()).dims.iter().copied();
                target.filter(is_long).eq(self.sizes(graph, stack).filter(is_long))
                    && update.operands[2..].iter().map(|&start| graph.ty(start).element).all(|e| e != ElementType::U64)
            }
        }
    }

    pub fn read(&self, b: &mut Builder, stack: Value) -> Value {
        let starts = self.starts(b, Vec::new());
        b.op(Op::DynamicSlice(self.sizes(b, stack).collect()), &[&[stack], &starts[..]].concat())
    }

    /// The stack, after the update that `op` makes to its window.
    ///
    /// With `keeps_part`, it selects between new elements and those that were there, which are now read from the stack.
    pub fn update(&self, b: &mut Builder, stack: Value, op: &Op, operands: &[Value], keeps_part: bool) -> Value {
        if let Op::Update(_) = op {
            let offsets = self.offsets(b, stack, operands[1]);
            return b.op(op.clone(), &[stack, offsets, operands[2]]);
        }
        // The target differs from the window only by axes of one element.
        let (target, new) = (b.dims(operands[0]), b.dims(operands[1]));
        let mut long = izip!(target, new, &operands[2..]).filter(|&(limit, ..)| limit > 1);
        let parts = self.sizes(b, stack).map(|size| if size > 1 { long.next() } else { None }).collect_vec();
        let sizes: Dims = parts.iter().map(|part| part.map_or(1, |part| part.1)).collect();
        let starts = self.starts(b, parts.iter().map(|part| part.map(|part| *part.2)).collect());
        let mut new = b.reshape(operands[1], &sizes);
        if keeps_part {
            let [condition, chosen] =
                [0, 1].map(|at| b.producer(operands[1]).operands[at]).map(|value| b.reshape(value, &sizes));
            let old = b.op(Op::DynamicSlice(sizes), &[&[stack], &starts[..]].concat());
            new = b.select(condition, chosen, old);
        }
        b.op(Op::DynamicUpdateSlice, &[&[stack, new], &starts[..]].concat())
    }

    fn sizes(&self, graph: &Graph, stack: Value) -> impl Iterator<Item = usize> {
        izip!(&self.0, &graph.ty(stack).dims).map(|(extent, &size)| if *extent == Extent::All { size } else { 1 })
    }

    /// A start for each axis, all of one type. Those that `inside` gives replace the window's own.
    fn starts(&self, b: &mut Builder, inside: Vec<Option<Value>>) -> Values {
        let start = |(axis, extent): (usize, &Extent)| match (inside.get(axis).copied().flatten(), *extent) {
            (Some(start), _) | (_, Extent::Chosen(start)) => start,
            (_, Extent::At(at)) => b.constant(Literal::integer(ElementType::index_for(at + 1), at as i128)),
            (_, Extent::All) => b.constant(Literal::integer(ElementType::I32, 0)),
        };
        let starts = self.0.iter().enumerate().map(start).collect_vec();
        let is_narrow = starts.iter().all(|&start| b.element(start).integer_range().1 <= i32::MAX.into());
        let element = if is_narrow { ElementType::I32 } else { ElementType::I64 };
        starts.into_iter().map(|start| b.convert(start, element)).collect()
    }

    /// Flat offsets in the window, as offsets in the stack. Those outside the window become -1.
    fn offsets(&self, b: &mut Builder, stack: Value, offsets: Value) -> Value {
        let (dims, sizes) = (b.dims(stack), self.sizes(b, stack).collect_vec());
        let element = ElementType::index_for(b.ty(stack).count() + 1);
        let (starts, mut moved) = (self.starts(b, Vec::new()), b.convert(offsets, element));
        for axis in (0..dims.len()).rev().filter(|&axis| self.0[axis] != Extent::All) {
            let stride: usize = dims[axis + 1..].iter().product();
            let is_outermost = sizes[..axis].iter().all(|&size| size == 1);
            moved = formula(b, [moved, starts[axis]], |[offset, start]| {
                let spread = if is_outermost { offset } else { offset + offset / stride * (stride * (dims[axis] - 1)) };
                spread + start.max(0).min(dims[axis] - 1).convert(element) * stride
            });
        }
        let last = sizes.iter().product::<usize>() - 1;
        formula(b, [offsets, moved], |[offset, moved]| (offset.ge(0) & offset.le(last)).select(moved, -1.0))
    }
}
