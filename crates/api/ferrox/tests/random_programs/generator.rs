//! Random graphs whose results are exact in any order of evaluation: integers wrap, and floats hold small integers.

mod control;
mod convolution;
mod matmul;
mod pipelined;
mod reductions;

use std::sync::Arc;

use ferrox_ir::ElementType::{self, Bf16, Bool, F16, F32, F64, I8, I32, I64, U16};
use ferrox_ir::{BinaryOp, Builder, Dims, Direction, Donation, Dot, Indexing, Literal, Monoid, Op, PadAxis};
use ferrox_ir::{Precision, SliceAxis, TensorType, Value, WindowAxis, other_axes};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

pub use self::convolution::convolution;
pub use self::matmul::matmul;
pub use self::pipelined::pipelined;
pub use self::reductions::{exponentials, reductions};
use crate::case::Case;

const SIZES: &[usize] = &[1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 33, 64, 100, 128, 520, 1500, 4096];
const ELEMENTS: &[ElementType] = &[I32, I32, I32, F32, F32, Bf16, F16, F64, I8, U16, I64, Bool];

/// A mixture of all kinds of op.
pub fn mixed(seed: u64) -> Case {
    let mut random = SmallRng::seed_from_u64(seed);
    // Wide accesses, tiles and split reductions appear only in programs that fill the GPU.
    let limit = if seed % 25 == 24 { 300_000 } else { *[60, 2000, 20_000].choose(&mut random).unwrap() };
    let (mut generator, mut arguments) = (Generator::new(&mut random, limit), Vec::new());
    let mut dims = generator.dims();
    for _ in 0..generator.random.random_range(1..4) {
        if generator.random.random_bool(0.3) {
            dims = generator.dims();
        }
        let element = generator.pick(ELEMENTS);
        generator.parameter(element, &dims, &mut arguments);
    }
    let steps = generator.random.random_range(2..if limit > 20_000 { 9 } else { 24 });
    generator.grow(steps);
    generator.finish(arguments, 3)
}

struct Generator<'a> {
    b: Builder,
    pool: Vec<Value>,
    random: &'a mut SmallRng,
    /// The most elements in an array.
    limit: usize,
    /// How many loops and branches are around the graph.
    depth: usize,
}

impl<'a> Generator<'a> {
    fn new(random: &'a mut SmallRng, limit: usize) -> Self {
        Self { b: Builder::new(), pool: Vec::new(), random, limit, depth: 0 }
    }

    /// Adds a parameter to the graph and to the pool, and its random value to `arguments`.
    fn parameter(&mut self, element: ElementType, dims: &[usize], arguments: &mut Vec<Literal>) -> Value {
        let ty = TensorType::new(element, dims);
        arguments.push(Literal::from_f64(ty.clone(), (0..ty.count()).map(|_| self.random.random_range(-7..8).into())));
        let parameter = self.b.parameter(ty);
        self.pool.push(parameter);
        parameter
    }

    /// The program returns the newest value of the pool, and up to `most_others` more.
    fn finish(mut self, arguments: Vec<Literal>, most_others: i32) -> Case {
        let mut results: Vec<_> = (0..self.random.random_range(0..most_others + 1)).map(|_| self.any()).collect();
        results.extend(self.pool.last());
        let donation = |_| if self.random.random() { Donation::Donated } else { Donation::Kept };
        let donations = arguments.iter().map(donation).collect();
        Case::exact(self.b.finish(&results), donations, arguments)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(self.random).unwrap()
    }

    fn grow(&mut self, steps: usize) {
        for _ in 0..steps {
            let x = self.any();
            let value = match self.random.random_range(0..24) {
                _ if self.b.ty(x).rank() == 0 => {
                    let model = self.any();
                    self.arithmetic(model)
                }
                0..6 => self.arithmetic(x),
                6..9 => self.reduction(x),
                9..11 => self.normalisation(x),
                11..14 => self.view(x),
                14 => self.pad_or_concatenate(x),
                15..17 => self.dynamic_window(x),
                17 => self.gather_or_scatter(x),
                18 => self.dot(x),
                19 => self.sort_or_window(x),
                20 => self.column_sums(x),
                21 if self.depth < 2 && self.limit <= 20_000 && self.b.ty(x).dims[0] <= 33 => self.scan(x),
                _ if self.depth < 2 && self.limit <= 20_000 => self.control_flow(x),
                _ => self.view(x),
            };
            if self.b.ty(value).count() <= 2 * self.limit {
                self.pool.push(value);
            }
        }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random.random_range(0..limit)
    }

    fn dims(&mut self) -> Dims {
        loop {
            let dims: Dims = (0..self.random.random_range(1..4)).map(|_| self.pick(SIZES)).collect();
            if (self.limit / 8..=self.limit).contains(&dims.iter().product()) {
                return dims;
            }
        }
    }

    /// More often a recent value than an old one.
    fn any(&mut self) -> Value {
        let position = self.below(self.pool.len()).max(self.below(self.pool.len()));
        self.pool[position]
    }

    /// Some value of the pool, cut or repeated to `dims`.
    fn some(&mut self, element: ElementType, dims: &[usize]) -> Value {
        let alike: Vec<_> = self.pool.iter().copied().filter(|&value| self.b.ty(value).dims[..] == *dims).collect();
        let source =
            alike.choose(self.random).copied().filter(|_| self.random.random_bool(0.8)).unwrap_or_else(|| self.any());
        let (have, wanted) = (self.b.ty(source).count(), dims.iter().product::<usize>());
        let flat = self.b.reshape(source, &[have]);
        let repeated = self.b.broadcast(flat, &[wanted.div_ceil(have), have], &[1]);
        let flat = self.b.reshape(repeated, &[wanted.next_multiple_of(have)]);
        let cut = self.b.slice_axis(flat, 0, 0, wanted);
        let shaped = self.b.reshape(cut, dims);
        self.small(shaped, element)
    }

    /// `value` as an `element`, wrapped to a range in which every float is exact.
    fn small(&mut self, value: Value, element: ElementType) -> Value {
        if self.b.element(value) == element && !element.is_float() {
            return value;
        }
        let integer = self.b.convert(value, I32);
        let wrapped = self.b.binary_with(BinaryOp::Rem, integer, if element == Bool { 2.0 } else { 7.0 });
        self.b.convert(wrapped, element)
    }

    /// `value` in a type whose sums are exact.
    fn summable(&mut self, value: Value) -> Value {
        let element = self.b.element(value);
        self.small(value, if element.is_float() && element.bits() < 32 { F32 } else { element })
    }

    fn monoid(&mut self, value: Value) -> Monoid {
        let op = self.pick(&[BinaryOp::Add, BinaryOp::Add, BinaryOp::Max, BinaryOp::Min]);
        Monoid::new(op, self.b.element(value)).unwrap()
    }

    fn arithmetic(&mut self, x: Value) -> Value {
        let (element, dims) = (self.pick(ELEMENTS), self.b.dims(x));
        let (x, y) = (self.small(x, element), self.some(element, &dims));
        match self.below(6) {
            0 => {
                let less = self.b.compare(Direction::Lt, x, y);
                let other = self.some(element, &dims);
                self.b.select(less, x, other)
            }
            1 if !dims.is_empty() => {
                let axis = self.below(dims.len());
                let (iota, x) = (self.b.iota(I32, &dims, axis), self.small(x, I32));
                self.b.xor(iota, x)
            }
            2 => self.b.mul(x, y),
            3 => self.b.max(x, y),
            _ => self.b.add(x, y),
        }
    }

    fn axes(&mut self, rank: usize) -> Dims {
        let certain = self.below(rank);
        (0..rank).filter(|&axis| axis == certain || self.random.random_bool(0.2)).collect()
    }

    fn reduction(&mut self, x: Value) -> Value {
        let x = self.summable(x);
        let axes = self.axes(self.b.ty(x).rank());
        self.reduce_along(x, axes)
    }

    /// A sum, an extremum or an argmax, of a value that is [summable](Self::summable).
    fn reduce_along(&mut self, x: Value, axes: Dims) -> Value {
        if self.random.random_bool(0.75) {
            let op = self.monoid(x).op;
            return self.b.reduce(op, x, &axes);
        }
        self.argmax(x, axes)
    }

    fn argmax(&mut self, x: Value, axes: Dims) -> Value {
        let (element, dims) = (self.b.element(x), self.b.dims(x));
        let (mut body, p) = Builder::with_parameters([element, I32, element, I32].map(TensorType::scalar));
        let [greater, equal, earlier] =
            [(Direction::Gt, 0), (Direction::Eq, 0), (Direction::Lt, 1)].map(|(d, i)| body.compare(d, p[i], p[i + 2]));
        let tie = body.and(equal, earlier);
        let keeps = body.or(greater, tie);
        let picked = [0, 1].map(|i| body.select(keeps, p[i], p[i + 2]));
        let iota = self.b.iota(I32, &dims, axes[0]);
        let initial = [(BinaryOp::Max, element), (BinaryOp::Min, I32)]
            .map(|(op, e)| self.b.constant(Monoid::new(op, e).unwrap().identity()));
        let results =
            self.b.push(Op::Reduce { axes, body: Arc::new(body.finish(&picked)) }, &[x, iota, initial[0], initial[1]]);
        self.pool.push(results[0]);
        results[1]
    }

    /// A reduction that is combined with its own input, as in a softmax.
    fn normalisation(&mut self, x: Value) -> Value {
        let (x, dims) = (self.summable(x), self.b.dims(x));
        let axes = if self.random.random() { self.axes(dims.len()) } else { [dims.len() - 1][..].into() };
        let op = self.monoid(x).op;
        let total = self.b.reduce(op, x, &axes);
        self.pool.push(total);
        let spread = self.b.broadcast(total, &dims, &other_axes(dims.len(), &[&axes]));
        self.b.add(x, spread)
    }

    /// Sums over both axes of a tall matrix, as in the gradient of a norm.
    fn column_sums(&mut self, x: Value) -> Value {
        let columns = self.pick(&[32, 40, 96]);
        let tall = self.some(self.b.element(x), &[(self.limit / columns).max(1).next_multiple_of(16), columns]);
        let normalised = self.normalisation(tall);
        self.pool.push(normalised);
        let summable = self.summable(normalised);
        self.b.reduce(BinaryOp::Add, summable, &[0])
    }

    fn view(&mut self, x: Value) -> Value {
        let mut dims = self.b.dims(x);
        let axis = self.below(dims.len());
        match self.below(5) {
            0 => {
                let mut permutation: Dims = (0..dims.len()).collect();
                permutation.shuffle(self.random);
                self.b.transpose(x, &permutation)
            }
            1 => {
                dims.shuffle(self.random);
                self.b.reshape(x, &dims)
            }
            2 => self.b.op(Op::Reverse([axis][..].into()), &[x]),
            3 if dims.len() < 4 => {
                let place = self.below(dims.len() + 1);
                dims.insert(place, 1 + self.below(4));
                self.b.broadcast(x, &dims, &other_axes(dims.len(), &[&[place]]))
            }
            _ => {
                let mut slice: Vec<_> = dims.iter().map(|&size| SliceAxis::range(0, size)).collect();
                let start = self.below(dims[axis].div_ceil(2));
                slice[axis] = SliceAxis {
                    start,
                    limit: dims[axis] - self.below(dims[axis] - start),
                    stride: 1 + self.below(5) / 3,
                };
                self.b.op(Op::Slice(slice), &[x])
            }
        }
    }

    fn pad_or_concatenate(&mut self, x: Value) -> Value {
        let (element, mut dims) = (self.b.element(x), self.b.dims(x));
        let axis = self.below(dims.len());
        if self.random.random() {
            let mut padding = vec![PadAxis::default(); dims.len()];
            let low = self.random.random_range(1 - dims[axis].min(3) as i64..9);
            padding[axis] = PadAxis { low, high: self.random.random_range(0..5), interior: self.below(4) / 3 };
            let filler = self.some(element, &[]);
            return self.b.op(Op::Pad(padding), &[x, filler]);
        }
        let mut pieces = vec![x];
        for _ in 0..self.pick(&[1, 1, 2, 6]) {
            dims[axis] = if self.random.random() { dims[axis] } else { 1 + self.below(dims[axis]) };
            pieces.push(self.some(element, &dims));
        }
        self.b.concatenate(&pieces, axis)
    }

    fn dynamic_window(&mut self, x: Value) -> Value {
        let sizes: Dims = self.b.dims(x).iter().map(|&size| [size, 1, 1 + self.below(size)][self.below(3)]).collect();
        let starts: Vec<_> = sizes.iter().map(|_| self.some(I32, &[])).collect();
        let old = self.b.op(Op::DynamicSlice(sizes.clone()), &[&[x], &starts[..]].concat());
        let update = match self.below(3) {
            0 => return old,
            1 => self.b.max(old, old),
            _ => self.some(self.b.element(x), &sizes),
        };
        let update = if self.random.random() { self.arithmetic(update) } else { update };
        let update = self.small(update, self.b.element(x));
        self.b.op(Op::DynamicUpdateSlice, &[&[x, update], &starts[..]].concat())
    }

    fn gather_or_scatter(&mut self, x: Value) -> Value {
        let (x, mut dims) = (self.summable(x), self.b.dims(x));
        let count = self.pick(&[1, 5, 40, 300]).min(self.limit * dims[0] / self.b.ty(x).count()).max(1);
        let indices = self.some(I32, &[count]);
        if self.random.random() {
            return self.b.take(x, indices);
        }
        dims[0] = count;
        let updates = self.some(self.b.element(x), &dims);
        let first: Dims = [0][..].into();
        let indexing = Indexing {
            window_axes: (1..dims.len()).collect(),
            collapsed_axes: first.clone(),
            indexed_axes: first,
            index_vector_axis: 1,
            ..Indexing::default()
        };
        let body = self.monoid(x).region();
        self.b.op(Op::Scatter { indexing: Box::new(indexing), unique: false, body }, &[x, indices, updates])
    }

    fn dot(&mut self, x: Value) -> Value {
        let (element, dims) = (self.pick(&[F32, F32, Bf16, I32]), self.b.dims(x));
        let mut axes: Dims = (0..dims.len()).collect();
        axes.shuffle(self.random);
        let batch: Dims = axes[1..].iter().copied().take(self.below(2)).collect();
        let others = self.b.ty(x).count() / dims[axes[0]];
        let free = self.pick(&[1, 3, 16, 130]).min(self.limit / others.max(dims[axes[0]])).max(1);
        let contracting = batch.len() + self.below(2);
        let mut other_dims = self.b.ty(x).sizes_of(&batch);
        other_dims.push(free);
        other_dims.insert(contracting, dims[axes[0]]);
        let (x, other) = (self.small(x, I8), self.some(I8, &other_dims));
        let operands = [x, other].map(|operand| self.small(operand, element));
        let dot = Dot {
            rhs_batch: (0..batch.len()).collect(),
            lhs_batch: batch,
            lhs_contracting: axes[..1].into(),
            rhs_contracting: [contracting][..].into(),
            precision: Precision::Default,
            result: if element == I32 { I32 } else { F32 },
        };
        self.b.op(Op::Dot(Box::new(dot)), &operands)
    }

    fn sort_or_window(&mut self, x: Value) -> Value {
        let (x, dims) = (self.summable(x), self.b.dims(x));
        let (element, axis) = (self.b.element(x), self.below(dims.len()));
        if self.random.random() {
            let (mut body, p) = Builder::with_parameters([element, element, I32, I32].map(TensorType::scalar));
            let less = body.compare(Direction::Lt, p[0], p[1]);
            let iota = self.b.iota(I32, &dims, axis);
            return self.b.push(Op::Sort { axis, comparator: Arc::new(body.finish(&[less])) }, &[x, iota])[1];
        }
        let mut window = vec![WindowAxis::sliding(1); dims.len()];
        let size = if dims[axis] <= 128 && self.random.random() { dims[axis] } else { 3 };
        window[axis] =
            WindowAxis { padding: PadAxis { low: size as i64 - 1, ..PadAxis::default() }, ..WindowAxis::sliding(size) };
        let monoid = self.monoid(x);
        let identity = self.b.constant(monoid.identity());
        self.b.op(Op::ReduceWindow { window, body: monoid.region() }, &[x, identity])
    }
}
