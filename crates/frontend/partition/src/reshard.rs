//! Moves an array from one partition spec to another, and completes partial results.

use ferrox_ir::{BinaryOp, Builder, Direction, ElementType, Exchange, MeshAxis, Monoid, Op, PartitionSpec, Value};
use itertools::{Itertools, iproduct};

use crate::mesh::Mesh;
use crate::pieces::{joined_along, pieces_along};

/// Each changes the finest cuts of an array's axes.
enum Step {
    /// Keeps the device's own part along an axis.
    Cut(usize, Vec<MeshAxis>),
    /// Keeps the reduction of all devices' values for that part.
    Scatter(usize, Vec<MeshAxis>),
    Reduce(Vec<MeshAxis>),
    Gather(usize, Vec<MeshAxis>),
    Move {
        from: usize,
        to: usize,
        axes: Vec<MeshAxis>,
    },
}

/// The steps from one partition spec to another, for an array of which the devices along `partial` hold partial results.
pub struct Route(Vec<Step>);

impl Route {
    pub fn new(from: &PartitionSpec, partial: &[MeshAxis], to: &PartitionSpec) -> Self {
        let (mut now, mut partial, mut steps) = (from.0.clone(), partial.to_vec(), Vec::new());
        while let Some(step) = next_step(&now, &partial, &to.0) {
            match &step {
                Step::Cut(axis, axes) | Step::Scatter(axis, axes) | Step::Move { to: axis, axes, .. } => {
                    now.iter_mut().chain([&mut partial]).for_each(|cuts| cuts.retain(|cut| !axes.contains(cut)));
                    now[*axis].extend(axes);
                }
                Step::Gather(axis, axes) => now[*axis].retain(|cut| !axes.contains(cut)),
                Step::Reduce(_) => partial.clear(),
            }
            steps.push(step);
        }
        Self(steps)
    }

    /// About what each device receives, if it starts with `bytes`.
    pub fn traffic(&self, mut bytes: f64) -> f64 {
        let received = |step: &Step| {
            let (Step::Cut(_, axes)
            | Step::Scatter(_, axes)
            | Step::Reduce(axes)
            | Step::Gather(_, axes)
            | Step::Move { axes, .. }) = step;
            let parts = MeshAxis::parts(axes) as f64;
            let others = bytes * (parts - 1.0) / parts;
            let (growth, received) = match step {
                Step::Cut(..) => (1.0 / parts, 0.0),
                Step::Scatter(..) => (1.0 / parts, others),
                Step::Reduce(_) => (1.0, 2.0 * others),
                Step::Gather(..) => (parts, parts * others),
                Step::Move { .. } => (1.0, others),
            };
            bytes *= growth;
            received
        };
        self.0.iter().map(received).sum()
    }

    pub fn gathers(&self) -> bool {
        self.0.iter().any(|step| matches!(step, Step::Gather(..)))
    }

    /// For an array that is whole, or whose partial results are summed.
    pub fn follow(&self, b: &mut Builder, mesh: &Mesh, value: Value) -> Value {
        Self::take(&self.0, b, mesh, value, BinaryOp::Add)
    }

    /// `op` combines partial results, which are rounded to `element` as soon as they are whole.
    pub fn complete(&self, b: &mut Builder, mesh: &Mesh, value: Value, op: BinaryOp, element: ElementType) -> Value {
        let last = self.0.iter().rposition(|step| matches!(step, Step::Scatter(..) | Step::Reduce(_)));
        let (combining, moving) = self.0.split_at(last.map_or(0, |last| last + 1));
        let whole = Self::take(combining, b, mesh, value, op);
        let rounded = b.convert(whole, element);
        Self::take(moving, b, mesh, rounded, op)
    }

    fn take(steps: &[Step], b: &mut Builder, mesh: &Mesh, value: Value, op: BinaryOp) -> Value {
        steps.iter().fold(value, |value, step| match step {
            Step::Cut(axis, axes) => {
                let mut sizes = b.dims(value);
                let index = ElementType::index_for(sizes[*axis]);
                sizes[*axis] /= MeshAxis::parts(axes);
                let start = start_of_part(b, axes, sizes[*axis], index);
                let mut operands = vec![b.like(start, 0.0); 1 + sizes.len()];
                (operands[0], operands[1 + axis]) = (value, start);
                b.op(Op::DynamicSlice(sizes), &operands)
            }
            Step::Scatter(axis, axes) => {
                let pieces = pieces_along(b, value, *axis, MeshAxis::parts(axes));
                b.exchange(&Exchange::ReduceScatter(op), &mesh.groups(axes), pieces)
            }
            Step::Reduce(axes) => b.exchange(&Exchange::AllReduce(op), &mesh.groups(axes), value),
            Step::Gather(axis, axes) => {
                let pieces = b.exchange(&Exchange::AllGather, &mesh.groups(axes), value);
                joined_along(b, pieces, *axis)
            }
            Step::Move { from, to, axes } => {
                let pieces = pieces_along(b, value, *to, MeshAxis::parts(axes));
                let pieces = b.exchange(&Exchange::AllToAll, &mesh.groups(axes), pieces);
                joined_along(b, pieces, *from)
            }
        })
    }
}

/// Whatever makes the array smaller comes first, and gathering comes last.
fn next_step(now: &[Vec<MeshAxis>], partial: &[MeshAxis], to: &[Vec<MeshAxis>]) -> Option<Step> {
    let wanted = |axis: usize| to[axis].strip_prefix(&now[axis][..]).unwrap_or_default();
    let run = |test: &dyn Fn(&MeshAxis) -> bool| {
        let runs = (0..now.len()).map(|axis| (axis, wanted(axis).iter().copied().take_while(test).collect_vec()));
        runs.into_iter().find(|(_, axes)| !axes.is_empty())
    };
    let is_free = |cut: &MeshAxis| !partial.contains(cut) && !now.iter().any(|cuts| cuts.contains(cut));
    let surplus = |axis: usize| &now[axis][now[axis].iter().zip(&to[axis]).take_while(|(a, b)| a == b).count()..];
    let moved = |(from, to): (usize, usize)| {
        let axes =
            (0..surplus(from).len()).map(|start| &surplus(from)[start..]).find(|axes| wanted(to).starts_with(axes))?;
        Some(Step::Move { from, to, axes: axes.to_vec() })
    };
    (run(&is_free).map(|(axis, axes)| Step::Cut(axis, axes)))
        .or_else(|| run(&|cut| partial.contains(cut)).map(|(axis, axes)| Step::Scatter(axis, axes)))
        .or_else(|| (!partial.is_empty()).then(|| Step::Reduce(partial.to_vec())))
        .or_else(|| iproduct!(0..now.len(), 0..now.len()).find_map(moved))
        .or_else(|| {
            (0..now.len())
                .find(|&axis| !surplus(axis).is_empty())
                .map(|axis| Step::Gather(axis, surplus(axis).to_vec()))
        })
}

/// `value` on the first device along `partial`, and the identity on the others.
pub fn counted_once(b: &mut Builder, value: Value, monoid: Monoid, partial: &[MeshAxis]) -> Value {
    if b.splat(value) == Some(&monoid.identity()) {
        return value;
    }
    let (dims, rank) = (b.dims(value), start_of_part(b, partial, 1, ElementType::U32));
    let is_first = b.compare_with(Direction::Eq, rank, 0.0);
    let (is_first, nothing) = (b.broadcast(is_first, &dims, &[]), b.filled(monoid.identity(), &dims));
    b.select(is_first, value, nothing)
}

/// One term of a sum along `unreduced`, which comes to `value`.
pub fn as_term(b: &mut Builder, value: Value, unreduced: &[MeshAxis]) -> Value {
    let sum = Monoid::new(BinaryOp::Add, b.element(value)).filter(|_| !unreduced.is_empty());
    sum.map_or(value, |sum| counted_once(b, value, sum, unreduced))
}

/// Where this device's part starts, if `axes` make parts of `size`.
pub fn start_of_part(b: &mut Builder, axes: &[MeshAxis], size: usize, element: ElementType) -> Value {
    let device = b.device_index();
    let part = axes.iter().fold(b.like(device, 0.0), |part, axis| {
        let above = b.binary_with(BinaryOp::Div, device, axis.stride as f64);
        let digit = b.binary_with(BinaryOp::Rem, above, axis.size as f64);
        let shifted = b.binary_with(BinaryOp::Mul, part, axis.size as f64);
        b.binary(BinaryOp::Add, shifted, digit)
    });
    let part = b.convert(part, element);
    b.binary_with(BinaryOp::Mul, part, size as f64)
}
