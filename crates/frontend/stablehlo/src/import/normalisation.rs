//! Expands the batch normalisation ops into reductions and elementwise ops.

use ferrox_ir::{BinaryOp, Builder, Dims, ElementType, TensorType, UnaryOp, Value, Values, other_axes};
use smallvec::smallvec;

use super::emitter::Emitter;
use crate::error::{Result, ensure};
use crate::tree::Attribute;

type Formula = fn(&mut Features<'_>, &[Value]) -> Values;

impl Emitter<'_> {
    pub(super) fn normalisation(&mut self) -> Result<Option<Values>> {
        // Which operands have the input's shape; the others have one number for each feature.
        let (is_full, formula): (&[bool], Formula) = match self.op.name {
            "batch_norm_inference" => (&[true, false, false, false, false], inference),
            "batch_norm_training" => (&[true, false, false], training),
            "batch_norm_grad" => (&[true, false, false, false, true], gradient),
            _ => return Ok(None),
        };
        ensure!(self.operands.len() == is_full.len(), "it takes {} operands", is_full.len());
        let (input, axis) = (self.builder.ty(self.operands[0]).clone(), self.op.size("feature_index")?);
        ensure!(input.element.is_float() && axis < input.rank(), "it takes floats that have an axis {axis}");
        let per_feature = TensorType::new(input.element, &[input.dims[axis]]);
        for (&operand, &is_full) in self.operands.iter().zip(is_full) {
            let expected = if is_full { &input } else { &per_feature };
            ensure!(self.builder.ty(operand) == expected, "an operand is {}, not {expected}", self.builder.ty(operand));
        }
        let epsilon = self.op.required("epsilon", Attribute::as_float)?;

        let wide = input.element.max(ElementType::F32);
        let operands: Values = self.operands.iter().map(|&operand| self.builder.convert(operand, wide)).collect();
        let others = other_axes(input.rank(), &[&[axis]]);
        let results = formula(&mut Features { b: self.builder, dims: input.dims, axis, others, epsilon }, &operands);
        Ok(Some(results.into_iter().map(|result| self.builder.convert(result, input.element)).collect()))
    }
}

struct Features<'b> {
    b: &'b mut Builder,
    dims: Dims,
    axis: usize,
    others: Dims,
    epsilon: f64,
}

impl Features<'_> {
    /// `full op per_feature`.
    fn apply(&mut self, op: BinaryOp, full: Value, per_feature: Value) -> Value {
        let spread = self.b.broadcast(per_feature, &self.dims, &[self.axis]);
        self.b.binary(op, full, spread)
    }

    fn sum(&mut self, full: Value) -> Value {
        self.b.reduce(BinaryOp::Add, full, &self.others)
    }

    fn mean(&mut self, full: Value) -> Value {
        let (sum, count) = (self.sum(full), self.others.iter().map(|&axis| self.dims[axis] as f64).product());
        self.b.binary_with(BinaryOp::Div, sum, count)
    }

    fn deviation(&mut self, variance: Value) -> Value {
        let padded = self.b.binary_with(BinaryOp::Add, variance, self.epsilon);
        self.b.unary(UnaryOp::Sqrt, padded)
    }

    fn standardise(&mut self, input: Value, mean: Value, variance: Value) -> Value {
        let (centred, deviation) = (self.apply(BinaryOp::Sub, input, mean), self.deviation(variance));
        self.apply(BinaryOp::Div, centred, deviation)
    }
}

fn inference(features: &mut Features<'_>, operands: &[Value]) -> Values {
    let [input, scale, offset, mean, variance] = std::array::from_fn(|index| operands[index]);
    let standard = features.standardise(input, mean, variance);
    let scaled = features.apply(BinaryOp::Mul, standard, scale);
    smallvec![features.apply(BinaryOp::Add, scaled, offset)]
}

fn training(features: &mut Features<'_>, operands: &[Value]) -> Values {
    let [input, scale, offset] = std::array::from_fn(|index| operands[index]);
    let mean = features.mean(input);
    let centred = features.apply(BinaryOp::Sub, input, mean);
    let squares = features.b.mul(centred, centred);
    let variance = features.mean(squares);
    smallvec![inference(features, &[input, scale, offset, mean, variance])[0], mean, variance]
}

fn gradient(features: &mut Features<'_>, operands: &[Value]) -> Values {
    let [input, scale, mean, variance, cotangent] = std::array::from_fn(|index| operands[index]);
    let standard = features.standardise(input, mean, variance);
    let weighted = features.b.mul(cotangent, standard);
    let (shift, slope) = (features.mean(cotangent), features.mean(weighted));
    let centred = features.apply(BinaryOp::Sub, cotangent, shift);
    let along_input = features.apply(BinaryOp::Mul, standard, slope);
    let residual = features.b.sub(centred, along_input);
    let deviation = features.deviation(variance);
    let gain = features.b.div(scale, deviation);
    smallvec![features.apply(BinaryOp::Mul, residual, gain), features.sum(weighted), features.sum(cotangent)]
}
