//! Keeps the features last between convolutions, however the program lays them out.
//!
//! A convolution's result is transposed back to the program's layout. That transpose sinks through the ops after it, until
//! the next convolution's own transpose cancels it.
//!
//! ```text
//! y = pool (relu (transpose c))      =>      y = transpose (pool (relu c))
//! ```

use ferrox_ir::{Builder, Convolution, Dims, Op, Value, Values, inverse_permutation, other_axes};
use itertools::{Itertools, chain};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

/// The transposes that are on their way down.
#[derive(Default)]
pub struct Sinking(FxHashSet<Value>);

impl Sinking {
    /// Starts the transpose that gives `value`, if one does.
    pub fn start(&mut self, b: &Builder, value: Value) {
        self.0.extend(matches!(&b.producer(value).op, Op::Transpose(order) if !order.is_sorted()).then_some(value));
    }

    /// The array behind a sinking transpose, and that transpose's order.
    fn source(&self, b: &Builder, value: Value) -> Option<(Value, Dims)> {
        let node = b.producer(value);
        let Op::Transpose(order) = &node.op else { return None };
        self.0.contains(&value).then(|| (node.operands[0], order.clone()))
    }

    pub fn transposed(&mut self, b: &mut Builder, value: Value, order: &[usize]) -> Value {
        let result = b.transpose(value, order);
        self.start(b, result);
        result
    }

    /// A convolution that reads its operands where they lie, and the order in which its result must then be transposed.
    pub fn reach_convolution(
        &self,
        b: &Builder,
        spec: &Convolution,
        operands: &[Value],
    ) -> (Convolution, Values, Dims) {
        let (mut new, mut operands) = (spec.clone(), Values::from_slice(operands));
        let mut result_order = (0..spec.output_layout.len()).collect();
        for (position, layout) in [&mut new.input_layout, &mut new.kernel_layout].into_iter().enumerate() {
            let Some((source, order)) = self.source(b, operands[position]) else { continue };
            (operands[position], *layout) = (source, layout.iter().map(|&axis| order[axis]).collect());
            if position == 0 && spec.output_layout == spec.input_layout {
                (new.output_layout, result_order) = (layout.clone(), order);
            }
        }
        (new, operands, result_order)
    }

    /// The results of `op`, if it reads a sinking transpose and can come before that.
    pub fn through(&mut self, b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Values> {
        let (source, order) = operands.iter().find_map(|&operand| self.source(b, operand))?;
        let (undo, mut result_order) = (inverse_permutation(&order), order.clone());
        fn stored_order<T: Clone>(each_axis: &[T], undo: &[usize]) -> Vec<T> {
            undo.iter().map(|&axis| each_axis[axis].clone()).collect()
        }
        let stored_axes = |axes: &[usize]| axes.iter().map(|&axis| order[axis]).sorted().collect::<Dims>();
        let mut op = op.clone();
        match &mut op {
            Op::Reshape(dims) => return Some(smallvec![self.reshaped(b, source, &order, dims)?]),
            Op::Pad(axes) => *axes = stored_order(axes, &undo),
            Op::Slice(axes) => *axes = stored_order(axes, &undo),
            Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => {
                *window = stored_order(window, &undo)
            }
            Op::Reverse(axes) => *axes = stored_axes(axes),
            Op::Concatenate(axis) => *axis = order[*axis],
            Op::Reduce { axes, .. } => {
                let kept = other_axes(order.len(), &[axes]).iter().map(|&axis| order[axis]).collect_vec();
                result_order = kept.iter().map(|axis| kept.iter().filter(|other| *other < axis).count()).collect();
                *axes = stored_axes(axes);
            }
            op if op.is_elementwise() => {}
            _ => return None,
        }
        let stored = |&operand: &Value| match self.source(b, operand) {
            Some((source, own)) if own == order => source,
            _ if b.ty(operand).rank() == order.len() => b.transpose(operand, &undo),
            _ => operand,
        };
        let operands: Values = operands.iter().map(stored).collect();
        Some(b.push(op, &operands).into_iter().map(|result| self.transposed(b, result, &result_order)).collect())
    }

    /// A reshape that splits or joins axes within the batch, within the features or within the image, as a group norm does.
    fn reshaped(&mut self, b: &mut Builder, source: Value, order: &[usize], dims: &[usize]) -> Option<Value> {
        let with_features_last =
            |rank: usize, [start, end]: [usize; 2]| chain!(0..start, end..rank, start..end).collect::<Dims>();
        let start = order.iter().enumerate().position(|(axis, &stored)| stored != axis)?;
        let end = start + order.len() - order[start];
        if inverse_permutation(order) != with_features_last(order.len(), [start, end]) {
            return None;
        }
        let shown = b.ty(source).sizes_of(order);
        let boundary = |before: usize| {
            let count: usize = shown[..before].iter().product();
            (0..=dims.len()).find(|&axes| dims[..axes].iter().product::<usize>() == count)
        };
        let undo = with_features_last(dims.len(), [boundary(start)?, boundary(end)?]);
        let stored = b.reshape(source, &undo.iter().map(|&axis| dims[axis]).collect::<Dims>());
        Some(self.transposed(b, stored, &inverse_permutation(&undo)))
    }
}
