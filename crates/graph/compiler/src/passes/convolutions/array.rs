//! Records the transposes, reshapes and pads that bring an array of a convolution into the library's layout, so that
//! they can be applied to an operand or undone on the result.

use ferrox_ir::{Builder, Convolution, Dims, Literal, Op, PadAxis, SliceAxis, Value, inverse_permutation};
use itertools::{Itertools, chain};

use super::{INPUT, KERNEL, OUTPUT};

/// One of a convolution's arrays, on its way to the form in which the library has it.
pub struct Array {
    pub dims: Dims,
    /// As in [`Convolution`], until the array is arranged.
    pub layout: Dims,
    /// For each of its two named axes, the array that lacks that axis.
    names: [usize; 2],
    /// Which of the two runs over the groups as well.
    grouped: usize,
    /// Each with the op that undoes it.
    steps: Vec<[Op; 2]>,
}

impl Array {
    pub fn all(spec: &Convolution, [input, kernel, output]: [&[usize]; 3]) -> [Self; 3] {
        [
            (input, &spec.input_layout, [KERNEL, OUTPUT], usize::from(spec.batch_groups == 1)),
            (kernel, &spec.kernel_layout, [INPUT, OUTPUT], 0),
            (output, &spec.output_layout, [KERNEL, INPUT], 1),
        ]
        .map(|(dims, layout, names, grouped)| Self {
            dims: dims.into(),
            layout: layout.clone(),
            names,
            grouped,
            steps: Vec::new(),
        })
    }

    /// Takes an operand to the library's form.
    pub fn apply(&self, b: &mut Builder, operand: Value) -> Value {
        self.steps.iter().fold(operand, |value, [step, _]| take_step(b, step, value))
    }

    /// Takes the library's result back.
    pub fn undo(&self, b: &mut Builder, result: Value) -> Value {
        self.steps.iter().rfold(result, |value, [_, undo]| take_step(b, undo, value))
    }

    pub fn count(&self) -> f64 {
        self.dims.iter().map(|&size| size as f64).product()
    }

    pub fn spatial_sizes(&self) -> Dims {
        self.layout[2..].iter().map(|&axis| self.dims[axis]).collect()
    }

    /// Of an array that has been arranged.
    pub fn spatial(&self) -> &[usize] {
        &self.dims[1..self.dims.len() - 1]
    }

    pub fn reverse(&mut self) {
        let reversal = Op::Reverse(self.layout[2..].into());
        self.steps.push([reversal.clone(), reversal]);
    }

    pub fn spread(&mut self, spacings: &[usize]) {
        let mut padding = vec![PadAxis::default(); self.dims.len()];
        self.layout[2..].iter().zip(spacings).for_each(|(&axis, spacing)| padding[axis].interior = spacing - 1);
        self.pad(padding);
    }

    /// Puts one named axis before the spatial ones and the other after them, and the groups with one of the two.
    pub fn arrange(&mut self, groups: usize, first: usize, last: usize, groups_first: bool) {
        let named = |name| self.layout[usize::from(self.names[1] == name)];
        let mut order: Dims = chain!([named(first)], self.layout[2..].iter().copied(), [named(last)]).collect();
        let mut sizes = self.dims.clone();
        if groups > 1 {
            let split = self.layout[self.grouped];
            sizes[split] /= groups;
            self.reshape([&sizes[..split], &[groups], &sizes[split..]].concat().into());
        }
        let mut merged: Dims = order.iter().map(|&axis| sizes[axis]).collect();
        if groups > 1 {
            let (split, place) = (self.layout[self.grouped], if groups_first { 0 } else { order.len() - 1 });
            order.iter_mut().for_each(|axis| *axis += usize::from(*axis >= split));
            order.insert(place, split);
            merged[place] *= groups;
        }
        self.transpose(order);
        self.reshape(merged);
    }

    pub fn round_up(&mut self, axis: usize, unit: usize) {
        let mut padding = vec![PadAxis::default(); self.dims.len()];
        padding[axis].high = (self.dims[axis].next_multiple_of(unit) - self.dims[axis]) as i64;
        self.pad(padding);
    }

    /// Only an operand is ever spread, so interior padding needs no undoing.
    pub fn pad(&mut self, padding: Vec<PadAxis>) {
        self.dims.iter_mut().zip(&padding).for_each(|(size, axis)| *size = axis.padded(*size).max(0) as usize);
        let undo = padding.iter().map(|axis| PadAxis { low: -axis.low, high: -axis.high, interior: 0 }).collect();
        self.steps.push([Op::Pad(padding), Op::Pad(undo)]);
    }

    fn reshape(&mut self, dims: Dims) {
        self.steps.push([Op::Reshape(dims.clone()), Op::Reshape(std::mem::replace(&mut self.dims, dims))]);
    }

    fn transpose(&mut self, order: Dims) {
        self.dims = order.iter().map(|&axis| self.dims[axis]).collect();
        let undo = inverse_permutation(&order);
        self.steps.push([Op::Transpose(order), Op::Transpose(undo)]);
    }
}

/// A gradient's kernel comes reversed, so reversals cancel here; the simplifier cancels the other steps.
fn take_step(b: &mut Builder, step: &Op, value: Value) -> Value {
    match (step, &b.producer(value).op) {
        (Op::Reverse(axes), Op::Reverse(before)) if axes.iter().sorted().eq(before.iter().sorted()) => {
            b.producer(value).operands[0]
        }
        (Op::Pad(padding), _) if padding.iter().all(|axis| axis.low.max(axis.high) <= 0 && axis.interior == 0) => {
            let kept = |(axis, size): (&PadAxis, usize)| {
                SliceAxis::range(axis.low.unsigned_abs() as usize, size - axis.high.unsigned_abs() as usize)
            };
            b.op(Op::Slice(padding.iter().zip(b.dims(value)).map(kept).collect()), &[value])
        }
        (Op::Pad(_), _) => {
            let zero = b.constant(Literal::integer(b.element(value), 0));
            b.op(step.clone(), &[value, zero])
        }
        _ => b.op(step.clone(), &[value]),
    }
}
