//! Writes well-typed StableHLO whose sizes and attributes lie near the ends of integers' ranges. Mutating text hardly
//! ever finds such programs, because every type that depends on a number must change with it.

use std::sync::Arc;

use arbitrary::{Error, Result, Unstructured};
use ferrox_ir::ElementType::{self, *};
use ferrox_ir::{
    BinaryOp, Builder, Convolution, Dims, Direction, Dot, FftKind, Indexing, Linalg, MAX_ELEMENTS, Monoid, Op, PadAxis,
};
use ferrox_ir::{Precision, Region, RngAlgorithm, SliceAxis, TensorType, UnaryOp, Value, WindowAxis, other_axes};
use itertools::{Itertools, chain};

const MOST_STEPS: usize = 6;
const ELEMENTS: [(ElementType, &str); 8] = [
    (F32, "f32"),
    (I32, "i32"),
    (Bf16, "bf16"),
    (I8, "i8"),
    (F64, "f64"),
    (I64, "i64"),
    (U64, "ui64"),
    (C64, "complex<f32>"),
];

pub fn extreme_program(choices: &mut Unstructured<'_>) -> Result<String> {
    let mut writer = Writer { choices, builder: Builder::new(), text: String::new() };
    let (element, rank) = (writer.choices.choose(&ELEMENTS)?.0, writer.choices.int_in_range(1..=4)?);
    let mut dims = Vec::new();
    for _ in 0..rank {
        dims.push(writer.size_beside(&dims)?);
    }
    let mut value = writer.leaf(element, &dims)?;
    for _ in 0..writer.choices.int_in_range(1..=MOST_STEPS)? {
        // An empty array ends all work before it, so few are kept.
        let keeps_empty = writer.choices.ratio(1, 16)?;
        let next = writer.step(value).ok().filter(|&next| keeps_empty || writer.builder.ty(next).count() > 0);
        value = next.unwrap_or(value);
    }
    let Writer { builder, text, .. } = writer;
    let parameters = builder.parameters().iter().map(|&value| format!("{value}: {}", spelled(builder.ty(value))));
    let (parameters, ty) = (parameters.format(", "), spelled(builder.ty(value)));
    Ok(format!("func.func @main({parameters}) -> {ty} {{\n{text}return {value} : {ty}\n}}\n"))
}

fn spelled(ty: &TensorType) -> String {
    let name = ELEMENTS.iter().find(|known| known.0 == ty.element).map_or("complex<f64>", |known| known.1);
    format!("tensor<{}{name}>", ty.dims.iter().map(|size| format!("{size}x")).format(""))
}

/// A region of two scalars, as the IR has it and as text.
fn region(element: ElementType, compares: bool) -> (Region, String) {
    let ty = spelled(&TensorType::scalar(element));
    let text = |op: &str, result: &str| {
        format!(
            "{{ ^b(%a: {ty}, %b: {ty}): %c = stablehlo.{op} %a, %b : ({ty}, {ty}) -> {result} stablehlo.return %c : {result} }}"
        )
    };
    if !compares {
        return (Monoid { op: BinaryOp::Add, element }.region(), text("add", &ty));
    }
    let (mut builder, pair) = Builder::with_parameters(vec![TensorType::scalar(element); 2]);
    let is_less = builder.compare(Direction::Lt, pair[0], pair[1]);
    (Arc::new(builder.finish(&[is_less])), text("compare LT,", "tensor<i1>"))
}

fn listed<T, U: ToString>(items: &[T], field: impl Fn(&T) -> U) -> String {
    format!("[{}]", items.iter().map(|item| field(item).to_string()).format(", "))
}

fn window_text(window: &[WindowAxis], [spread, dilations]: [&str; 2]) -> String {
    format!(
        "window_dimensions = {}, window_strides = {}, {spread} = {}, {dilations} = {}, padding = {}",
        listed(window, |axis| axis.size),
        listed(window, |axis| axis.stride),
        listed(window, |axis| axis.padding.interior + 1),
        listed(window, |axis| axis.dilation),
        listed(window, |axis| format!("[{}, {}]", axis.padding.low, axis.padding.high)),
    )
}

/// The builder only infers types, and names values.
struct Writer<'w, 'a> {
    choices: &'w mut Unstructured<'a>,
    builder: Builder,
    text: String,
}

impl Writer<'_, '_> {
    fn size(&mut self) -> Result<usize> {
        Ok(match self.choices.int_in_range(0..=7)? {
            0..=3 => *self.choices.choose(&[1, 1, 2, 2, 3, 3, 4, 0, 7, 8, 16, 32, 64, 100, 128, 1024])?,
            4 => 1 << self.choices.int_in_range(0..=62)?,
            _ => {
                let power = *self.choices.choose(&[12, 16, 20, 24, 28, 30, 31, 32, 33, 40, 48, 51, 55, 62, 63])?;
                ((1 << power) + self.choices.int_in_range(0..=2)? - 1usize).min(i64::MAX as usize)
            }
        })
    }

    /// The size of one more axis of an array, which stays within the limits.
    fn size_beside(&mut self, others: &[usize]) -> Result<usize> {
        let room = others.iter().fold(MAX_ELEMENTS, |room, &size| room / size.max(1));
        let size = self.size()?;
        Ok(if size <= room { size } else { room.min(size % 5 + 2) })
    }

    fn factor(&mut self) -> Result<usize> {
        Ok(if self.choices.ratio(1, 3)? { self.size()?.max(1) } else { 1 })
    }

    fn at_most(&mut self, limit: usize) -> Result<usize> {
        let size = self.size()?.min(limit);
        Ok(if self.choices.arbitrary()? { size } else { limit - size })
    }

    fn each<T, U>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut choose: impl FnMut(&mut Self, T) -> Result<U>,
    ) -> Result<Vec<U>> {
        items.into_iter().map(|item| choose(self, item)).collect()
    }

    /// Often the ends cancel each other, or the dilation, so that vast attributes give a small array.
    fn padding(&mut self, size: usize) -> Result<PadAxis> {
        let (low, interior) = ((self.factor()? - 1) as i64 * *self.choices.choose(&[1, -1])?, self.factor()? - 1);
        let reached = PadAxis { low, high: 0, interior }.padded(size);
        let high = (self.factor()? - 1) as i128 - if self.choices.arbitrary()? { reached } else { 0 };
        Ok(PadAxis { low, high: i64::try_from(high).unwrap_or(0), interior })
    }

    fn window(&mut self, dims: &[usize]) -> Result<Vec<WindowAxis>> {
        self.each(dims, |writer, &size| {
            let (padding, stride, dilation) = (writer.padding(size)?, writer.factor()?, writer.factor()?);
            Ok(WindowAxis { size: writer.factor()?, stride, dilation, padding })
        })
    }

    fn leaf(&mut self, element: ElementType, dims: &[usize]) -> Result<Value> {
        let ty = Some(TensorType::new(element, dims)).filter(TensorType::is_within_limits);
        let ty = ty.ok_or(Error::IncorrectFormat)?;
        if dims.is_empty() || self.choices.arbitrary()? {
            return Ok(self.builder.parameter(ty));
        }
        let axis = self.choices.choose_index(dims.len())?;
        self.write("iota", Op::Iota { ty, axis }, &[], &format!("{{iota_dimension = {axis}}}"))
    }

    /// Adds an op, and gives its last result. `details` are its regions and attributes.
    fn write(&mut self, name: &str, op: Op, operands: &[Value], details: &str) -> Result<Value> {
        let known = self.builder.value_count();
        let results = self.builder.try_push(op, operands).map_err(|_| Error::IncorrectFormat)?;
        if self.builder.value_count() > known {
            let types = |values: &[Value]| values.iter().map(|&value| spelled(self.builder.ty(value))).join(", ");
            let (names, operand_names) = (results.iter().format(", "), operands.iter().format(", "));
            let name = if name == "top_k" { "chlo.top_k".into() } else { format!("stablehlo.{name}") };
            let signature = format!("({}) -> ({})", types(operands), types(&results));
            self.text += &format!("{names} = \"{name}\"({operand_names}) {details} : {signature}\n");
        }
        Ok(results[results.len() - 1])
    }

    fn step(&mut self, x: Value) -> Result<Value> {
        match self.choices.int_in_range(0..=3)? {
            0 | 1 => self.movement(x),
            2 => self.combination(x),
            _ => self.numeric(x),
        }
    }

    fn movement(&mut self, x: Value) -> Result<Value> {
        let TensorType { element, mut dims } = self.builder.ty(x).clone();
        let (rank, axis) = (dims.len(), self.choices.choose_index(dims.len().max(1))?);
        match self.choices.int_in_range(0..=9)? {
            0 => {
                dims.insert(axis, self.size_beside(&dims)?);
                let axes = other_axes(rank + 1, &[&[axis]]);
                let text = format!("{{broadcast_dimensions = {axes:?}}}");
                self.write("broadcast_in_dim", Op::Broadcast { dims, axes }, &[x], &text)
            }
            1 => {
                let (count, rows) = (self.builder.ty(x).count(), self.factor()?);
                let dims: &[usize] = if rows > 1 { &[rows, count / rows] } else { &[count] };
                self.write("reshape", Op::Reshape(dims.into()), &[x], "")
            }
            2 => {
                let order: Dims = chain(axis..rank, 0..axis).collect();
                self.write("transpose", Op::Transpose(order.clone()), &[x], &format!("{{permutation = {order:?}}}"))
            }
            3 => self.write("reverse", Op::Reverse([axis][..].into()), &[x], &format!("{{dimensions = [{axis}]}}")),
            4 => {
                let axes = self.each(dims, |writer, size| {
                    let limit = writer.at_most(size)?;
                    Ok(SliceAxis { start: writer.at_most(limit)?, limit, stride: writer.factor()? })
                })?;
                let (starts, limits) = (listed(&axes, |axis| axis.start), listed(&axes, |axis| axis.limit));
                let strides = listed(&axes, |axis| axis.stride);
                let text = format!("{{start_indices = {starts}, limit_indices = {limits}, strides = {strides}}}");
                self.write("slice", Op::Slice(axes), &[x], &text)
            }
            5 => {
                let (axes, filler) = (self.each(dims, Self::padding)?, self.leaf(element, &[])?);
                let (low, high) = (listed(&axes, |axis| axis.low), listed(&axes, |axis| axis.high));
                let gaps = listed(&axes, |axis| axis.interior);
                let text =
                    format!("{{edge_padding_low = {low}, edge_padding_high = {high}, interior_padding = {gaps}}}");
                self.write("pad", Op::Pad(axes), &[x, filler], &text)
            }
            6 if rank > 0 => {
                dims[axis] = self.size()?;
                let other = self.leaf(element, &dims)?;
                self.write("concatenate", Op::Concatenate(axis), &[x, other, x], &format!("{{dimension = {axis}}}"))
            }
            7 => {
                let (sizes, starts) = (self.each(dims, Self::at_most)?, vec![self.index(&[])?; rank]);
                let (operands, text) = ([&[x], &starts[..]].concat(), format!("{{slice_sizes = {sizes:?}}}"));
                self.write("dynamic_slice", Op::DynamicSlice(sizes.into()), &operands, &text)
            }
            8 => {
                let (sizes, starts) = (self.each(dims, Self::at_most)?, vec![self.index(&[])?; rank]);
                let operands = [&[x, self.leaf(element, &sizes)?], &starts[..]].concat();
                self.write("dynamic_update_slice", Op::DynamicUpdateSlice, &operands, "")
            }
            _ => self.indexed(x, axis),
        }
    }

    fn index(&mut self, dims: &[usize]) -> Result<Value> {
        let element = *self.choices.choose(&[I32, I64, I8, U64])?;
        self.leaf(element, dims)
    }

    /// Gathers or scatters windows along `axis`.
    fn indexed(&mut self, x: Value, axis: usize) -> Result<Value> {
        let TensorType { element, dims } = self.builder.ty(x).clone();
        let (count, sizes) = (self.size()?, self.each(dims, Self::at_most)?);
        let (indices, window_axes): (_, Dims) = (self.index(&[count])?, (1..=sizes.len()).collect());
        let numbers =
            |[window, map]: [&str; 2]| format!("{window} = {window_axes:?}, {map} = [{axis}], index_vector_dim = 1");
        let (window_axes, indexed_axes) = (window_axes.clone(), [axis][..].into());
        let indexing = Box::new(Indexing { window_axes, indexed_axes, index_vector_axis: 1, ..Indexing::default() });
        if self.choices.arbitrary()? {
            let text = format!("{{{}, slice_sizes = {sizes:?}}}", numbers(["offset_dims", "start_index_map"]));
            return self.write("gather", Op::Gather { indexing, sizes: sizes.into() }, &[x, indices], &text);
        }
        let (updates, unique) = (self.leaf(element, &[&[count], &sizes[..]].concat())?, self.choices.arbitrary()?);
        let ((body, sum), numbers) =
            (region(element, false), numbers(["update_window_dims", "scatter_dims_to_operand_dims"]));
        let text = format!("({sum}) {{{numbers}, unique_indices = {unique}}}");
        self.write("scatter", Op::Scatter { indexing, unique, body }, &[x, indices, updates], &text)
    }

    fn combination(&mut self, x: Value) -> Result<Value> {
        const DILATIONS: [&str; 2] = ["base_dilations", "window_dilations"];
        let TensorType { element, dims } = self.builder.ty(x).clone();
        let axis = self.choices.choose_index(dims.len())?;
        let ((body, sum), (comparator, less)) = (region(element, false), region(element, true));
        match self.choices.int_in_range(0..=8)? {
            0 => {
                let other = self.leaf(element, &dims)?;
                self.write("multiply", Op::Binary(BinaryOp::Mul), &[x, other], "")
            }
            1 => self.write("exponential", Op::Unary(UnaryOp::Exp), &[x], ""),
            2 => {
                let element = self.choices.choose(&ELEMENTS)?.0;
                self.write("bitcast_convert", Op::Bitcast(element), &[x], "")
            }
            3 => {
                let (initial, text) = (self.leaf(element, &[])?, format!("({sum}) {{dimensions = [{axis}]}}"));
                self.write("reduce", Op::Reduce { axes: [axis][..].into(), body }, &[x, initial], &text)
            }
            4 => {
                let (mut window, initial) = (self.window(&dims)?, self.leaf(element, &[])?);
                if self.choices.arbitrary()? {
                    // A cumulative sum.
                    window.fill(WindowAxis::sliding(1));
                    (window[axis].size, window[axis].padding.low) = (dims[axis], dims[axis] as i64 - 1);
                }
                let text = format!("({sum}) {{{}}}", window_text(&window, DILATIONS));
                self.write("reduce_window", Op::ReduceWindow { window, body }, &[x, initial], &text)
            }
            5 => {
                let window = self.window(&dims)?;
                let positions = window.iter().zip(dims).map(|(axis, size)| axis.positions(size)).collect_vec();
                let operands = [x, self.leaf(element, &positions)?, self.leaf(element, &[])?];
                let text = format!("({less}, {sum}) {{{}}}", window_text(&window, DILATIONS));
                let op = Op::SelectAndScatter { window, select: comparator, scatter: body };
                self.write("select_and_scatter", op, &operands, &text)
            }
            6 => self.write("sort", Op::Sort { axis, comparator }, &[x], &format!("({less}) {{dimension = {axis}}}")),
            7 => {
                let k = self.at_most(dims[dims.len() - 1])?;
                self.write("top_k", Op::TopK(k), &[x], &format!("{{k = {k}}}"))
            }
            _ => self.counted_loop(x),
        }
    }

    /// A loop whose body is one step, and that keeps its first value if that step changes the type.
    fn counted_loop(&mut self, x: Value) -> Result<Value> {
        let (ty, count) = (self.builder.ty(x).clone(), self.size()?);
        let fresh = |writer: &mut Self| writer.builder.op(Op::Undefined(ty.clone()), &[]);
        let (carry, outer) = (fresh(self), std::mem::take(&mut self.text));
        let next = self.step(carry).ok().filter(|&next| *self.builder.ty(next) == ty).unwrap_or(carry);
        let (body, result, ty) = (std::mem::replace(&mut self.text, outer), fresh(self), spelled(&ty));
        self.text += &format!(
            "{carry}.0 = stablehlo.constant dense<0> : tensor<i64>
{result}.i, {result} = stablehlo.while({carry}.i = {carry}.0, {carry} = {x}) : tensor<i64>, {ty} cond {{
%n = stablehlo.constant dense<{count}> : tensor<i64>
%more = stablehlo.compare LT, {carry}.i, %n : (tensor<i64>, tensor<i64>) -> tensor<i1>
stablehlo.return %more : tensor<i1>
}} do {{
{body}%one = stablehlo.constant dense<1> : tensor<i64>
%i = stablehlo.add {carry}.i, %one : tensor<i64>
stablehlo.return %i, {next} : tensor<i64>, {ty}
}}\n"
        );
        Ok(result)
    }

    fn numeric(&mut self, x: Value) -> Result<Value> {
        let TensorType { element, dims } = self.builder.ty(x).clone();
        let (rank, axis) = (dims.len(), self.choices.choose_index(dims.len())?);
        match self.choices.int_in_range(0..=5)? {
            0 => {
                let batch: Dims = (0..self.choices.int_in_range(0..=axis)?).collect();
                let sizes = [&dims[..batch.len()], &[dims[axis], self.size()?]].concat();
                let text = format!(
                    "{{lhs_batching_dimensions = {batch:?}, rhs_batching_dimensions = {batch:?}, \
                     lhs_contracting_dimensions = [{axis}], rhs_contracting_dimensions = [{}]}}",
                    batch.len()
                );
                let (lhs_contracting, rhs_contracting) = ([axis][..].into(), [batch.len()][..].into());
                let (lhs_batch, precision) = (batch.clone(), Precision::Default);
                let dot =
                    Dot { lhs_batch, rhs_batch: batch, lhs_contracting, rhs_contracting, precision, result: element };
                let other = self.leaf(element, &sizes)?;
                self.write("dot_general", Op::Dot(dot.into()), &[x, other], &text)
            }
            1 if rank > 2 => self.convolution(x),
            2 => {
                let (kind, name) =
                    if element == C64 { (FftKind::Forward, "FFT") } else { (FftKind::RealForward, "RFFT") };
                let text = format!("{{fft_type = {name}, fft_length = {:?}}}", &dims[axis..]);
                self.write("fft", Op::Fft { kind, lengths: dims[axis..].into() }, &[x], &text)
            }
            3 => {
                let (state, ty) = (self.leaf(U64, &[2])?, TensorType { element, dims });
                let (algorithm, name) =
                    *self.choices.choose(&[(RngAlgorithm::Philox, "PHILOX"), (RngAlgorithm::ThreeFry, "THREE_FRY")])?;
                self.write(
                    "rng_bit_generator",
                    Op::RngBits { algorithm, ty },
                    &[state],
                    &format!("{{rng_algorithm = {name}}}"),
                )
            }
            4 => {
                let square = self.leaf(element, &[&dims[..], &dims[rank - 1..]].concat())?;
                self.write("cholesky", Op::Cholesky { lower: true }, &[square], "{lower = true}")
            }
            _ => {
                let (op, name) = *self.choices.choose(&[
                    (Linalg::Lu, "ferrox.lu"),
                    (Linalg::Qr, "Qr"),
                    (Linalg::Eigh, "ferrox.eigh"),
                    (Linalg::Svd(ferrox_ir::SingularVectors::Thin), "ferrox.svd_thin"),
                ])?;
                self.write("custom_call", Op::Linalg(op), &[x], &format!("{{call_target_name = {name:?}}}"))
            }
        }
    }

    fn convolution(&mut self, x: Value) -> Result<Value> {
        let TensorType { element, dims } = self.builder.ty(x).clone();
        let (window, layout): (_, Dims) = (self.window(&dims[2..])?, (0..dims.len()).collect());
        let (groups, features) =
            if self.choices.arbitrary()? { (dims[1], [dims[1], 1]) } else { (1, [self.size()?, dims[1]]) };
        let kernel = self.leaf(element, &chain(features, window.iter().map(|axis| axis.size)).collect_vec())?;
        let spatial = (0..window.len()).join(", ");
        let text = format!(
            "{{dimension_numbers = #stablehlo.conv<[b, f, {spatial}]x[o, i, {spatial}]->[b, f, {spatial}]>, {}, \
             feature_group_count = {groups}, batch_group_count = 1}}",
            window_text(&window, ["lhs_dilation", "rhs_dilation"])
        );
        let convolution = Convolution {
            input_layout: layout.clone(),
            kernel_layout: layout.clone(),
            output_layout: layout,
            window,
            feature_groups: groups,
            batch_groups: 1,
            precision: Precision::Default,
            result: element,
        };
        self.write("convolution", Op::Convolution(convolution.into()), &[x, kernel], &text)
    }
}
