//! Holds, as a graph of scalars, the elementwise functions that a program applies to each attention score. Such a
//! function may also read arrays that are no function of that score, its [`Input`]s.

use std::f64::consts::LN_2;

use cranelift_entity::EntityRef;
use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Literal, Op, TensorType, UnaryOp, Value, Values};
use rustc_hash::FxHashSet;

use super::axes::{Array, Axis};

/// The graph's parameters are the score, in f32, and then the inputs.
pub struct Scalars {
    pub b: Builder,
    inputs: Vec<Input>,
    /// By the index of each value.
    reads: Vec<Reads>,
}

#[derive(Clone, PartialEq)]
pub enum Input {
    /// A mask, a bias or the like, which the kernels read. The scalar is its negation if `negated` is set.
    Term { array: Array, negated: bool },
    /// A number for each row that follows from the scores, such as their maximum.
    Row(Array),
    /// A matmul as large as the scores, which meets the softmax: `dO Vᵀ`. This is its position among those.
    Cotangent(usize),
}

/// What a scalar depends on.
#[derive(Clone, Copy, Default)]
pub struct Reads {
    pub score: bool,
    pub row: bool,
    pub cotangent: bool,
    /// Whether it is a sum of multiples of which one has an exponential of the score as a factor.
    pub exponential: bool,
    /// A bit for the name of each axis along which its terms vary.
    axes: u64,
}

impl Reads {
    /// Whether a region can compute the scalar.
    pub fn is_pointwise(self) -> bool {
        !self.row && !self.cotangent
    }

    pub fn is_constant_along(self, keys: &[Axis]) -> bool {
        !self.score && !self.cotangent && keys.iter().all(|key| self.axes & 1 << key.name == 0)
    }
}

impl Scalars {
    pub fn new() -> Self {
        let b = Builder::with_parameters([TensorType::scalar(ElementType::F32)]).0;
        Self { b, inputs: Vec::new(), reads: vec![Reads { score: true, ..Reads::default() }] }
    }

    pub fn score(&self) -> Value {
        self.b.parameters()[0]
    }

    pub fn reads(&self, value: Value) -> Reads {
        self.reads[value.index()]
    }

    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The input that `value` is.
    pub fn as_input(&self, value: Value) -> Option<&Input> {
        self.inputs.get(self.b.parameter_position(value)?.checked_sub(1)?)
    }

    pub fn input(&mut self, input: Input, element: ElementType) -> Value {
        if let Some(position) = self.inputs.iter().position(|known| *known == input) {
            return self.b.parameters()[1 + position];
        }
        self.reads.push(match &input {
            Input::Term { array, .. } => {
                Reads { axes: array.order.iter().map(|axis| 1 << axis.name).sum(), ..Reads::default() }
            }
            Input::Row(_) => Reads { row: true, ..Reads::default() },
            Input::Cotangent(_) => Reads { cotangent: true, ..Reads::default() },
        });
        self.inputs.push(input);
        self.b.parameter(TensorType::scalar(element))
    }

    /// A constant or an elementwise op. Masking twice by one condition is masking once.
    pub fn apply(&mut self, op: &Op, operands: &[Value]) -> Value {
        let mut operands = Values::from(operands);
        if *op == Op::Select
            && let Some([condition, kept, _]) = self.selection(operands[1])
            && condition == operands[0]
        {
            operands[1] = kept;
        }
        let value = self.b.op(op.clone(), &operands);
        if value.index() == self.reads.len() {
            let of: Vec<Reads> = operands.iter().map(|&operand| self.reads(operand)).collect();
            let any = |test: fn(&Reads) -> bool| of.iter().any(test);
            let exponential = match op {
                Op::Unary(UnaryOp::Exp) => of[0].score,
                Op::Convert(_) | Op::Unary(UnaryOp::Neg) | Op::Binary(BinaryOp::Div) => of[0].exponential,
                Op::Select | Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul) => any(|of| of.exponential),
                _ => false,
            };
            let (score, row, cotangent) = (any(|of| of.score), any(|of| of.row), any(|of| of.cotangent));
            self.reads.push(Reads {
                score,
                row,
                cotangent,
                exponential,
                axes: of.iter().fold(0, |all, of| all | of.axes),
            });
        }
        value
    }

    pub fn convert(&mut self, value: Value, element: ElementType) -> Value {
        if self.b.element(value) == element { value } else { self.apply(&Op::Convert(element), &[value]) }
    }

    /// Written as an exponential, in at least f32.
    pub fn power_of_two(&mut self, exponent: Value) -> Value {
        let element = self.b.element(exponent);
        let wide = if is_wide(element) { ElementType::F32 } else { ElementType::F64 };
        let factors = [self.convert(exponent, wide), self.apply(&Op::Constant(Literal::scalar(wide, LN_2)), &[])];
        let natural = self.apply(&Op::Binary(BinaryOp::Mul), &factors);
        let power = self.apply(&Op::Unary(UnaryOp::Exp), &[natural]);
        self.convert(power, element)
    }

    pub fn number(&self, value: Value) -> Option<f64> {
        self.b.splat(value).filter(|literal| literal.ty().element.is_float()).map(|literal| literal.f64_at(0))
    }

    /// `value` as another times a positive number.
    pub fn multiple(&self, value: Value) -> Option<(Value, f64)> {
        let node = self.b.producer(value);
        let (inner, factor) = match (&node.op, &node.operands[..]) {
            (Op::Binary(BinaryOp::Mul), &[lhs, rhs]) => {
                [(lhs, rhs), (rhs, lhs)].into_iter().find_map(|(inner, factor)| Some((inner, self.number(factor)?)))?
            }
            (Op::Binary(BinaryOp::Div), &[lhs, rhs]) => (lhs, 1.0 / self.number(rhs)?),
            _ => return None,
        };
        (factor > 0.0 && factor.is_finite()).then_some((inner, factor))
    }

    /// The number by which `value` multiplies the score, if it otherwise only adds terms to it.
    pub fn slope(&self, value: Value) -> Option<f64> {
        let value = self.without_converts(value);
        match self.b.operands_of(value, &Op::Binary(BinaryOp::Add)) {
            _ if value == self.score() => Some(1.0),
            Some(&[lhs, rhs]) if self.reads(lhs).score != self.reads(rhs).score => {
                self.slope(if self.reads(lhs).score { lhs } else { rhs })
            }
            _ => self.multiple(value).and_then(|(inner, factor)| Some(factor * self.slope(inner)?)),
        }
    }

    /// The condition outside which `value` is minus infinity.
    pub fn support(&self, value: Value) -> Option<Value> {
        let [condition, _, filler] = self.selection(self.without_converts(value))?;
        (self.number(filler)? == f64::NEG_INFINITY).then_some(condition)
    }

    pub fn selection(&self, value: Value) -> Option<[Value; 3]> {
        self.b.operands_of(value, &Op::Select)?.try_into().ok()
    }

    pub fn without_converts(&self, value: Value) -> Value {
        without_converts(&self.b, value)
    }

    /// The parameters, other than the score, that `values` depend on.
    pub fn parameters_of(&self, values: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let (mut pending, mut seen) = (Vec::from_iter(values), FxHashSet::default());
        while let Some(value) = pending.pop() {
            if seen.insert(value) {
                pending.extend(&self.b.producer(value).operands);
            }
        }
        self.b.parameters()[1..].iter().copied().filter(|parameter| seen.contains(parameter)).collect()
    }
}

/// Whether rounding to `element` is a matter of precision, and not what the program is about.
pub fn is_wide(element: ElementType) -> bool {
    matches!(element, ElementType::Bf16 | ElementType::F16 | ElementType::F32)
}

/// The operand of `value`, if that only changes its precision.
pub fn unconverted(graph: &Graph, value: Value) -> Option<Value> {
    let node = graph.producer(value);
    let Op::Convert(to) = node.op else { return None };
    (is_wide(to) && is_wide(graph.ty(node.operands[0]).element)).then_some(node.operands[0])
}

pub fn without_converts(graph: &Graph, value: Value) -> Value {
    unconverted(graph, value).map_or(value, |operand| without_converts(graph, operand))
}

/// The origin of `array`, through any changes of precision too.
pub fn source(graph: &Graph, array: &Array) -> Array {
    let origin = array.origin(graph);
    unconverted(graph, origin.value).map_or(origin.clone(), |operand| source(graph, &origin.with(operand)))
}
