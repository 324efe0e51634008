//! Random graphs whose results are exact in any order of evaluation: integers wrap, and floats hold small integers.

use std::sync::Arc;

use ferrox_ir::ElementType::{self, Bf16, Bool, F16, F32, F64, I8, I32, I64, U16};
use ferrox_ir::{BinaryOp, Builder, Dims, Direction, Donation, Dot, Indexing, Literal, Module, Monoid, Op, PadAxis};
use ferrox_ir::{Precision, Region, SliceAxis, TensorType, Value, WindowAxis, other_axes};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

const SIZES: &[usize] = &[1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 33, 64, 100, 128, 520, 1500, 4096];
const ELEMENTS: &[ElementType] = &[I32, I32, I32, F32, F32, Bf16, F16, F64, I8, U16, I64, Bool];

pub fn program(seed: u64) -> (Module, Vec<Literal>) {
    let mut random = SmallRng::seed_from_u64(seed);
    // Wide accesses, tiles and split reductions appear only in programs that fill the GPU.
    let limit = if seed % 25 == 24 { 300_000 } else { *[60, 2000, 20_000].choose(&mut random).unwrap() };
    let mut generator = Generator { b: Builder::new(), pool: Vec::new(), random: &mut random, limit, depth: 0 };
    let mut arguments = Vec::new();
    let mut dims = generator.dims();
    for _ in 0..generator.random.random_range(1..4) {
        if generator.random.random_bool(0.3) {
            dims = generator.dims();
        }
        let ty = TensorType::new(*ELEMENTS.choose(generator.random).unwrap(), &dims);
        arguments
            .push(Literal::from_f64(ty.clone(), (0..ty.count()).map(|_| generator.random.random_range(-7..8).into())));
        generator.pool.push(generator.b.parameter(ty));
    }
    let steps = generator.random.random_range(2..if limit > 20_000 { 9 } else { 24 });
    generator.grow(steps);
    let mut results: Vec<_> = (0..generator.random.random_range(0..4)).map(|_| generator.any()).collect();
    results.extend(generator.pool.last());
    let main = generator.b.finish(&results);
    let donations =
        arguments.iter().map(|_| if random.random() { Donation::Donated } else { Donation::Kept }).collect();
    (Module { name: format!("seed_{seed}"), main, donations, partitioning: None }, arguments)
}

struct Generator<'a> {
    b: Builder,
    pool: Vec<Value>,
    random: &'a mut SmallRng,
    /// The most elements in an array.
    limit: usize,
    depth: usize,
}

impl Generator<'_> {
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
                18 => self.product(x),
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
            let dims: Dims = (0..self.random.random_range(1..4)).map(|_| *SIZES.choose(self.random).unwrap()).collect();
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
        let op = *[BinaryOp::Add, BinaryOp::Add, BinaryOp::Max, BinaryOp::Min].choose(self.random).unwrap();
        Monoid::new(op, self.b.element(value)).unwrap()
    }

    fn arithmetic(&mut self, x: Value) -> Value {
        let (element, dims) = (*ELEMENTS.choose(self.random).unwrap(), self.b.dims(x));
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
        let (x, dims) = (self.summable(x), self.b.dims(x));
        let axes = self.axes(dims.len());
        if self.random.random_bool(0.75) {
            let op = self.monoid(x).op;
            return self.b.reduce(op, x, &axes);
        }
        let element = self.b.element(x);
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
        let columns = *[32, 40, 96].choose(self.random).unwrap();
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
        for _ in 0..*[1, 1, 2, 6].choose(self.random).unwrap() {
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
        let count =
            (*[1, 5, 40, 300].choose(self.random).unwrap()).min(self.limit * dims[0] / self.b.ty(x).count()).max(1);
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

    fn product(&mut self, x: Value) -> Value {
        let (element, dims) = (*[F32, F32, Bf16, I32].choose(self.random).unwrap(), self.b.dims(x));
        let mut axes: Dims = (0..dims.len()).collect();
        axes.shuffle(self.random);
        let batch: Dims = axes[1..].iter().copied().take(self.below(2)).collect();
        let others = self.b.ty(x).count() / dims[axes[0]];
        let free = (*[1, 3, 16, 130].choose(self.random).unwrap()).min(self.limit / others.max(dims[axes[0]])).max(1);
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

    fn control_flow(&mut self, x: Value) -> Value {
        let like_x = self.some(self.b.element(x), &self.b.dims(x));
        let (counter, bound) = (self.b.constant(Literal::integer(I32, 0)), self.some(I32, &[]));
        let bound = if self.random.random() {
            self.b.binary_with(BinaryOp::And, bound, 3.0)
        } else {
            self.b.like(bound, self.random.random_range(0..7).into())
        };
        let state = [counter, x, like_x, self.any(), self.any(), bound];
        let types = self.b.types(&state);
        let results = if self.random.random_bool(0.3) {
            let branches = (0..2 + self.below(2)).map(|_| self.region(&types)).collect();
            self.b.push(Op::Case(branches), &[&[bound], &state[..]].concat())
        } else {
            let (mut condition, p) = Builder::with_parameters(types.clone());
            let goes_on = condition.compare(Direction::Lt, p[0], p[5]);
            let op = Op::While { condition: Arc::new(condition.finish(&[goes_on])), body: self.region(&types) };
            self.b.push(op, &state)
        };
        self.pool.extend(&results[2..]);
        results[1]
    }

    /// Takes the slices of `x` in turn, with a state, two stacked outputs and a sum of outer products.
    fn scan(&mut self, x: Value) -> Value {
        let (dims, is_reversed) = (self.b.dims(x), self.random.random_bool(0.5));
        let (rows, width) = (1 + self.below(4), 1 + self.below(24));
        let stacked = [dims[0], rows, width];
        let counter = self.b.constant(Literal::integer(I32, 0));
        let [state, first, second, sum, weights] =
            [&[rows, width][..], &stacked, &stacked, &[width, width], &[2 * width, width]].map(|d| self.some(F32, d));
        let operands = [counter, state, first, second, sum, weights, self.some(F32, &stacked), x];

        let (mut b, p) = Builder::with_parameters(self.b.types(&operands));
        let last = b.like(p[0], dims[0] as f64 - 1.0);
        let starts = [vec![if is_reversed { b.sub(last, p[0]) } else { p[0] }], vec![b.like(p[0], 0.0); 8]].concat();
        let [input, slice] = [p[6], p[7]].map(|array| {
            let sizes: Dims = [&[1], &b.dims(array)[1..]].concat().into();
            let slice = b.op(Op::DynamicSlice(sizes.clone()), &[&[array], &starts[..sizes.len()]].concat());
            b.reshape(slice, &sizes[1..])
        });
        let product = |b: &mut Builder, operands: [Value; 2], axis: usize| {
            let (lhs_batch, rhs_batch, precision) = (Dims::new(), Dims::new(), Precision::Default);
            let (lhs_contracting, rhs_contracting) = ([axis][..].into(), [0][..].into());
            let dot = Dot { lhs_batch, rhs_batch, lhs_contracting, rhs_contracting, precision, result: F32 };
            b.op(Op::Dot(Box::new(dot)), &operands)
        };
        let joined = b.concatenate(&[input, p[1]], 1);
        let pool = vec![p[5], p[1], input, slice, product(&mut b, [joined, p[5]], 1)];
        let mut inner = Generator { b, pool, random: self.random, limit: self.limit, depth: self.depth + 1 };
        let steps = inner.below(7);
        inner.grow(steps);
        let next = inner.some(F32, &[rows, width]);
        let choices = [p[1], input, next, inner.some(F32, &[rows, width])];
        let [first, second, left, right] = [(); 4].map(|_| choices[inner.below(4)]);
        let b = &mut inner.b;
        let mut results = vec![b.binary_with(BinaryOp::Add, p[0], 1.0), next];
        for (target, value) in [(p[2], first), (p[3], second)] {
            let update = b.reshape(value, &[1, rows, width]);
            results.push(b.op(Op::DynamicUpdateSlice, &[&[target, update], &starts[..3]].concat()));
        }
        let term = product(b, [left, right], 0);
        results.push(b.add(p[4], term));
        let body = Arc::new(inner.b.finish(&results));
        let results = self.b.push(Op::Repeat { count: dims[0] as u64, body }, &operands);
        self.pool.extend(&results[1..4]);
        results[4]
    }

    /// Counts up its first parameter, and passes on, swaps or replaces the next three.
    fn region(&mut self, types: &[TensorType]) -> Region {
        let (b, pool) = Builder::with_parameters(types.to_vec());
        let mut inner = Generator { b, pool, random: self.random, limit: self.limit, depth: self.depth + 1 };
        let steps = inner.below(7);
        inner.grow(steps);
        let mut results = vec![inner.b.binary_with(BinaryOp::Add, inner.pool[0], 1.0)];
        for ty in &types[1..4] {
            let same: Vec<_> = inner.pool.iter().copied().filter(|&value| inner.b.ty(value) == ty).collect();
            let chosen = *same.choose(inner.random).unwrap();
            results.push(if inner.random.random() { chosen } else { inner.some(ty.element, &ty.dims) });
        }
        Arc::new(inner.b.finish(&results))
    }
}
