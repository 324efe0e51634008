//! Builds the replacement for a matched [`Site`]: its attention ops, with their operands in the layouts that the
//! kernels need, or on the CPU its loops over blocks.

use ferrox_device_model::Target;
use ferrox_ir::{Attention, AttentionInput, BinaryOp, Builder, Dims, ElementType, Literal, Matrix, Op, Role};
use ferrox_ir::{UnaryOp, Value, Values, row_major_strides};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::axes::{Array, Axis, Order, sizes};
use super::site::Site;
use super::skipping::LiveTiles;
use super::translation::{Translation, translated};
use super::{blocks, masks};

type Operand = (Value, AttentionInput);

pub struct Emitter {
    site: Site,
    /// The results of each of the site's ops, once it is built.
    results: Vec<Option<Values>>,
    /// On the CPU, the outputs of the loops that have been built in place of those ops.
    looped: Option<FxHashMap<Option<Matrix>, Array>>,
}

impl Emitter {
    pub fn new(site: Site, target: &Target) -> Self {
        Self { results: vec![None; site.ops.len()], looped: (!target.has_warps()).then(FxHashMap::default), site }
    }

    /// The values that this replaces.
    pub fn exits(&self) -> impl Iterator<Item = Value> {
        self.site.exits.iter().map(|exit| exit.result.value)
    }

    /// The replacement for one of [`Emitter::exits`].
    pub fn exit(&mut self, b: &mut Builder, exit: usize, translate: Translation) -> Value {
        let part = self.site.exits[exit].output.gradient_of;
        let mut output = self.output(b, part, translate);
        let exit = &self.site.exits[exit];
        let summed: Dims = output.order.iter().positions(|&axis| !exit.result.has(axis)).collect();
        if !summed.is_empty() {
            output.value = b.reduce(BinaryOp::Add, output.value, &summed);
            output.order.retain(|axis| exit.result.has(*axis));
        }
        output.value = b.convert(output.value, exit.ty.element);
        let arranged = output.spread(b, &exit.result.order);
        b.reshape(arranged, &exit.ty.dims)
    }

    fn output(&mut self, b: &mut Builder, part: Option<Matrix>, translate: Translation) -> Array {
        if let Some(looped) = &mut self.looped {
            if !looped.contains_key(&part) {
                looped.extend(blocks::outputs(b, &self.site, part.is_some(), translate));
            }
            return looped[&part].clone();
        }
        let places = self.site.ops.iter().map(|op| op.outputs.iter().position(|output| output.gradient_of == part));
        let (index, position) =
            places.enumerate().find_map(|(index, position)| Some((index, position?))).expect("each part has an op");
        let value = self.results(b, index, translate)[position];
        let (site, op) = (&self.site, &self.site.ops[index]);
        let mut order = site.batch.clone();
        order.insert(op.outputs[position].row_axis, site.length_of(part.unwrap_or(Matrix::Query)));
        order.push(Axis::features(op.features(op.outputs[position].summed())));
        Array { value, order }
    }

    fn results(&mut self, b: &mut Builder, index: usize, translate: Translation) -> Values {
        if let Some(results) = &self.results[index] {
            return results.clone();
        }
        let op = self.site.ops[index].clone();
        let roles = op.roles().into_iter();
        let mut operands: Vec<Operand> = roles.map(|role| self.operand(b, &op, role, translate)).collect();
        let (site, mut lengths) = (&self.site, [self.site.query, self.site.key]);
        let terms = site.terms.iter().map(|term| {
            let array = translated(&term.array, translate);
            Array { value: if term.negated { b.unary(UnaryOp::Not, array.value) } else { array.value }, ..array }
        });
        let terms = terms.collect_vec();
        let live = LiveTiles::find(b, site, &op, &terms, translate);
        lengths.rotate_left(usize::from(op.rows_are_keys()));
        for term in terms {
            let (array, axes) = match b.element(term.value) {
                ElementType::Bool => masks::packed(b, &term, &site.batch_of(&term), lengths),
                _ => (term, lengths),
            };
            operands.push(self.located(b, Role::Term, &array, &axes));
        }
        if let Some(live) = live {
            let (bounds, rows) = live.ranges(b, op.rows_are_keys());
            operands.extend(
                [Role::Start, Role::End]
                    .into_iter()
                    .zip(bounds)
                    .map(|(role, array)| self.located(b, role, &array, &[rows])),
            );
        }
        let (values, inputs): (Vec<_>, _) = operands.into_iter().unzip();
        self.results[index].insert(b.push(Op::Attention(Box::new(Attention { inputs, ..op })), &values)).clone()
    }

    fn operand(&mut self, b: &mut Builder, op: &Attention, role: Role, translate: Translation) -> Operand {
        let order: Order = self.site.batch.iter().copied().chain([self.site.query]).collect();
        let value = match role {
            Role::Matrix(matrix) => return self.rows(b, op, matrix, translate),
            Role::Transposed(matrix) => return self.columns(b, op, matrix, translate),
            Role::RowMax => self.results(b, 0, translate)[1],
            Role::LogSum => self.results(b, 0, translate)[2],
            _ => self.correction(b, translate).spread(b, &order),
        };
        self.located(b, role, &Array { value, order }, &[self.site.query])
    }

    fn correction(&mut self, b: &mut Builder, translate: Translation) -> Array {
        let Array { value: output, mut order } = self.output(b, None, translate);
        // Rounded as the kernels see it, so that a row's gradients sum to zero.
        let cotangent = self.matrix(b, &self.site.ops[0], Matrix::Cotangent, translate).spread(b, &order);
        let [output, cotangent] = [output, cotangent].map(|value| b.convert(value, ElementType::F32));
        let product = b.mul(output, cotangent);
        order.pop();
        let sum = b.reduce(BinaryOp::Add, product, &[order.len()]);
        Array { value: b.binary_with(BinaryOp::Mul, sum, 1.0 / self.site.ops[0].outputs[0].scale.0), order }
    }

    /// A matrix in the op's element.
    fn matrix(&self, b: &mut Builder, op: &Attention, matrix: Matrix, translate: Translation) -> Array {
        let array = translated(&self.site.matrices[&matrix], translate);
        let value = match b.element(array.value) {
            ElementType::F32 => b.op(Op::ReducePrecision { exponent_bits: 8, mantissa_bits: 10 }, &[array.value]),
            _ => b.convert(array.value, op.element),
        };
        Array { value, ..array }
    }

    /// The matrix where it lies, if its rows are dense and aligned, and otherwise a copy.
    fn rows(&self, b: &mut Builder, op: &Attention, matrix: Matrix, translate: Translation) -> Operand {
        let array = self.matrix(b, op, matrix, translate);
        let axes = [self.site.length_of(matrix), Axis::features(op.features(matrix))];
        let (value, input) = self.located(b, Role::Matrix(matrix), &array, &axes);
        if let [others @ .., 1] = &input.strides[..]
            && others.iter().chain([&input.offset]).all(|distance| (distance * op.element.bytes()).is_multiple_of(16))
        {
            return (value, input);
        }
        let order: Order = self.site.batch_of(&array).into_iter().chain(axes).collect();
        let copy = Array { value: array.spread(b, &order), order };
        self.dense(Role::Matrix(matrix), &copy, &axes)
    }

    fn columns(&self, b: &mut Builder, op: &Attention, matrix: Matrix, translate: Translation) -> Operand {
        let (array, length) = (self.matrix(b, op, matrix, translate), self.site.length_of(matrix));
        let (batch, features) = (self.site.batch_of(&array), Axis::features(op.features(matrix)));
        let padded = Axis { size: length.size.next_multiple_of(Attention::PADDING), ..length };
        let (arranged, zero) = (
            array.spread(b, &[&batch[..], &[length, features]].concat()),
            b.constant(Literal::scalar(op.element, 0.0)),
        );
        let whole = b.pad_axis(arranged, zero, batch.len(), 0, padded.size - length.size);
        let eights = b.reshape(whole, &[sizes(&batch).iter().product(), padded.size / 8, 4, 2, features.size]);
        let value = b.transpose(eights, &[0, 4, 1, 3, 2]);
        let order = batch.into_iter().chain([features, padded]).collect();
        self.dense(Role::Transposed(matrix), &Array { value, order }, &[features, padded])
    }

    fn located(&self, b: &Builder, role: Role, array: &Array, axes: &[Axis]) -> Operand {
        let (value, offset, strides) = array.located(b, &[&self.site.batch[..], axes].concat());
        (value, AttentionInput { role, offset, strides })
    }

    fn dense(&self, role: Role, array: &Array, axes: &[Axis]) -> Operand {
        let own = row_major_strides(&sizes(&array.order));
        let strides = array.strides(&own, &[&self.site.batch[..], axes].concat());
        (array.value, AttentionInput { role, offset: 0, strides })
    }
}
