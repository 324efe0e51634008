//! Imports matmuls, convolutions, Fourier transforms and matrix factorisations.

use ferrox_ir::{Convolution, Dims, Dot, ElementType, FftKind, Op, Precision, RngAlgorithm, Transposition};
use ferrox_ir::{TriangularSolve, Value, Values};

use super::emitter::{Emitter, one};
use crate::error::{Result, ensure, invalid};
use crate::tree::{Attribute, Type};

const FFT_KINDS: &[(&str, FftKind)] = {
    use FftKind::*;
    &[("FFT", Forward), ("IFFT", Inverse), ("RFFT", RealForward), ("IRFFT", RealInverse)]
};

const TRANSPOSITIONS: &[(&str, Transposition)] = {
    use Transposition::*;
    &[("NO_TRANSPOSE", None), ("TRANSPOSE", Transpose), ("ADJOINT", Adjoint)]
};

const RNG_ALGORITHMS: &[(&str, RngAlgorithm)] = {
    use RngAlgorithm::*;
    &[("DEFAULT", Philox), ("PHILOX", Philox), ("THREE_FRY", ThreeFry)]
};

impl Emitter<'_> {
    pub(super) fn numeric(&mut self) -> Result<Option<Values>> {
        let source = self.op;
        let op = match source.name {
            "dot" | "dot_general" => return self.dot().map(one),
            "convolution" => return self.convolution().map(one),
            "fft" => Op::Fft { kind: source.case("fft_type", FFT_KINDS)?, lengths: source.sizes("fft_length")? },
            "cholesky" => Op::Cholesky { lower: source.flag("lower")? },
            "triangular_solve" => Op::TriangularSolve(TriangularSolve {
                left_side: source.flag("left_side")?,
                lower: source.flag("lower")?,
                unit_diagonal: source.flag("unit_diagonal")?,
                transposition: source.case("transpose_a", TRANSPOSITIONS)?,
            }),
            "rng_bit_generator" => {
                Op::RngBits { algorithm: source.case("rng_algorithm", RNG_ALGORITHMS)?, ty: self.result(1)?.clone() }
            }
            _ => return Ok(None),
        };
        self.apply(op).map(Some)
    }

    fn precision(&self) -> Precision {
        let config = self.op.attribute("precision_config").and_then(Attribute::as_array).unwrap_or_default();
        let is_highest = config.iter().any(|precision| precision.as_str() == Some("HIGHEST"));
        if is_highest { Precision::Highest } else { Precision::Default }
    }

    fn dot(&mut self) -> Result<Value> {
        let (mut operands, declared) = (self.exactly::<2>()?, self.result(0)?.element);
        let mut dot = Dot {
            lhs_batch: self.op.sizes("lhs_batching_dimensions")?,
            rhs_batch: self.op.sizes("rhs_batching_dimensions")?,
            lhs_contracting: self.op.sizes("lhs_contracting_dimensions")?,
            rhs_contracting: self.op.sizes("rhs_contracting_dimensions")?,
            precision: self.precision(),
            result: declared,
        };
        if self.op.name == "dot" {
            dot.lhs_contracting = [self.builder.ty(operands[0]).rank().saturating_sub(1)][..].into();
            dot.rhs_contracting = [0][..].into();
        }
        // Only an algorithm has a number of passes. Several are a way to approach f32's precision.
        match self.op.attribute("num_primitive_operations").and_then(Attribute::as_integer) {
            Some(1) if declared.is_float() => self.follow_algorithm(&mut dot, &mut operands)?,
            Some(passes) => dot.precision = self.precision_of_passes(passes),
            None => {}
        }
        let matmul = self.value(Op::Dot(Box::new(dot)), &operands)?;
        self.convert(matmul, declared)
    }

    /// An algorithm that Ferrox does not know is computed in full.
    fn precision_of_passes(&self, passes: i64) -> Precision {
        let name = |attribute| match self.op.attribute(attribute) {
            Some(Attribute::Type(Type::Element(element))) => element.name(),
            Some(Attribute::Type(Type::Other(name))) => name,
            // In the text form, `tf32` is a bare word.
            other => other.and_then(Attribute::as_str).unwrap_or_default(),
        };
        match (["lhs_precision_type", "rhs_precision_type", "accumulation_type"].map(name), passes) {
            (["bf16", "bf16", "f32"], 3) => Precision::Bf16x3,
            (["bf16", "bf16", "f32"], 6) => Precision::Bf16x6,
            (["bf16", "bf16", "f32"], 9) => Precision::Bf16x9,
            (["tf32", "tf32", "f32"], 3) => Precision::Tf32x3,
            _ => Precision::Highest,
        }
    }

    /// Rounds the operands to the types that a one-pass algorithm multiplies. TF32, which is no element type, is left
    /// to the default precision.
    fn follow_algorithm(&mut self, dot: &mut Dot, operands: &mut [Value; 2]) -> Result<()> {
        let source = self.op;
        let element = |name| match source.attribute(name) {
            Some(&Attribute::Type(Type::Element(element))) => Some(element),
            _ => None,
        };
        dot.precision = Precision::Default;
        for (operand, name) in operands.iter_mut().zip(["lhs_precision_type", "rhs_precision_type"]) {
            if let Some(element) = element(name) {
                *operand = self.convert(*operand, element)?;
                if element >= ElementType::F32 {
                    dot.precision = Precision::Highest;
                }
            }
        }
        if element("accumulation_type") == Some(ElementType::F64) {
            dot.result = ElementType::F64;
        }
        Ok(())
    }

    fn convolution(&mut self) -> Result<Value> {
        let (source, [input, mut kernel]) = (self.op, self.exactly()?);
        let layout = |first, second, spatial| -> Result<Dims> {
            Ok([source.size(first)?, source.size(second)?].into_iter().chain(source.sizes(spatial)?).collect())
        };
        let kernel_layout =
            layout("kernel_output_feature_dimension", "kernel_input_feature_dimension", "kernel_spatial_dimensions")?;
        let spatial = &kernel_layout[2..];
        let sizes: Option<Dims> = spatial.iter().map(|&axis| self.builder.ty(kernel).dims.get(axis).copied()).collect();
        let sizes = sizes.ok_or_else(|| invalid!("the kernel lacks one of the axes {spatial:?}"))?;

        let reversal = source.integers("window_reversal")?;
        ensure!(reversal.is_empty() || reversal.len() == spatial.len(), "window_reversal has the wrong length");
        let reversed: Dims =
            spatial.iter().zip(reversal).filter(|(_, flag)| *flag != 0).map(|(&axis, _)| axis).collect();
        if !reversed.is_empty() {
            kernel = self.value(Op::Reverse(reversed), &[kernel])?;
        }
        let convolution = Convolution {
            input_layout: layout("input_batch_dimension", "input_feature_dimension", "input_spatial_dimensions")?,
            output_layout: layout("output_batch_dimension", "output_feature_dimension", "output_spatial_dimensions")?,
            kernel_layout,
            window: source.window(&sizes, "lhs_dilation", "rhs_dilation")?,
            feature_groups: source.size("feature_group_count")?,
            batch_groups: source.size("batch_group_count")?,
            precision: self.precision(),
            result: self.result(0)?.element,
        };
        self.value(Op::Convolution(Box::new(convolution)), &[input, kernel])
    }
}
