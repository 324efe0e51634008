//! What elementwise ops cost.

use std::fmt;
use std::sync::Arc;

use ferrox_ir::{BinaryOp, ElementType, Op, UnaryOp};

use crate::{Architecture, OpProfile, OpProfiles, OpTiming, ProfileError, Target};

/// An f32 addition, for a table that has no row for it.
const ADDITION_CLOCK_CYCLES: f64 = 8.0;
const ADDITION_THROUGHPUT: f64 = 128.0;

/// For each element of a pair, as counted in the assembler's output.
const PAIRED_INSTRUCTIONS: f64 = 0.5;
const PAIRED_TANH_INSTRUCTIONS: f64 = 4.0;
/// Those of the short formulas for bf16, with the conversions of a pair.
const PAIRED_ERF_INSTRUCTIONS: f64 = 8.0;
const PAIRED_ERFC_INSTRUCTIONS: f64 = 15.0;

/// The unary ops, the binary ones, and a row that all others share.
const ROWS: usize = UnaryOp::ALL.len() + BinaryOp::ALL.len() + 1;

/// The cost of each op on each element type. The default is made of estimates alone.
#[derive(Clone, PartialEq)]
pub struct OpCosts(Arc<[[f32; ElementType::ALL.len()]; ROWS]>);

impl Target {
    /// The time to apply `op` to one `element`, in units of an f32 addition, when many are in flight.
    #[inline]
    pub fn op_cost(&self, op: &Op, element: ElementType) -> f64 {
        self.op_costs.0[row(op)][element as usize].into()
    }

    /// The same in a thread that has neighbouring elements. Hopper computes two 16-bit floats in one instruction.
    pub fn paired_op_cost(&self, op: &Op, element: ElementType) -> f64 {
        use {BinaryOp::*, UnaryOp::*};
        let has_pairs = matches!(self.architecture, Architecture::Gpu(capability) if capability.major >= 9);
        match (op, element) {
            (Op::Binary(Add | Sub | Mul | Min | Max) | Op::Unary(Neg | Abs), ElementType::Bf16 | ElementType::F16)
                if has_pairs =>
            {
                PAIRED_INSTRUCTIONS
            }
            (Op::Unary(Tanh | Logistic), ElementType::Bf16) if has_pairs => PAIRED_TANH_INSTRUCTIONS,
            (Op::Unary(Erf), ElementType::Bf16) if has_pairs => PAIRED_ERF_INSTRUCTIONS,
            (Op::Unary(Erfc), ElementType::Bf16) if has_pairs => PAIRED_ERFC_INSTRUCTIONS,
            _ => self.op_cost(op, element),
        }
    }

    /// The same device, with the costs in its table. The tables time PTX, so a CPU keeps its estimates.
    pub fn with_op_profiles(self, profiles: &OpProfiles) -> Self {
        if self.compiles_to_ptx() { Self { op_costs: OpCosts::new(profiles.get(&self)), ..self } } else { self }
    }

    /// The same device, with the costs from `FERROX_OP_PROFILES` if that is set, and otherwise the built-in ones.
    pub fn with_configured_op_profiles(self) -> Result<Self, ProfileError> {
        Ok(self.with_op_profiles(OpProfiles::from_environment()?.as_ref().unwrap_or(OpProfiles::built_in())))
    }
}

impl OpCosts {
    /// The whole table, row by row.
    pub fn all(&self) -> &[f32] {
        self.0.as_flattened()
    }

    fn new(profile: &OpProfile) -> Self {
        let addition = profile.get(&(BinaryOp::Add.name(), ElementType::F32));
        let unit_cycles = addition.map(|row| row.clock_cycles as f64).filter(|&cycles| cycles > 0.0);
        let unit_throughput = addition.and_then(|row| row.throughput);
        let measured = |timing: &OpTiming| match timing.throughput {
            Some(throughput) => unit_throughput.unwrap_or(ADDITION_THROUGHPUT) / throughput,
            None => timing.clock_cycles as f64 / unit_cycles.unwrap_or(ADDITION_CLOCK_CYCLES),
        };
        let unary = UnaryOp::ALL.iter().map(|&op| (Op::Unary(op), Some(op.name())));
        let binary = BinaryOp::ALL.iter().map(|&op| (Op::Binary(op), Some(op.name())));
        let mut costs = [[0.0; _]; _];
        for (op, opcode) in unary.chain(binary).chain([(Op::Select, None)]) {
            for &element in ElementType::ALL {
                let timing = opcode.and_then(|opcode| profile.get(&(opcode, element)));
                // The upper bound keeps sums of costs finite, whatever a file says.
                let cost = timing.map_or_else(|| estimate(&op, element), measured).clamp(1.0, 1e6);
                costs[row(&op)][element as usize] = cost as f32;
            }
        }
        Self(Arc::new(costs))
    }
}

impl Default for OpCosts {
    fn default() -> Self {
        Self::new(&OpProfile::new())
    }
}

impl fmt::Debug for OpCosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OpCosts").finish_non_exhaustive()
    }
}

#[inline]
fn row(op: &Op) -> usize {
    match *op {
        Op::Unary(op) => op as usize,
        Op::Binary(op) => UnaryOp::ALL.len() + op as usize,
        _ => ROWS - 1,
    }
}

fn estimate(op: &Op, element: ElementType) -> f64 {
    use {BinaryOp::*, UnaryOp::*};
    let instructions = match op {
        Op::Unary(Rsqrt | Exp2) => 4.0,
        Op::Unary(Exp | Sqrt) => 8.0,
        Op::Unary(Logistic | Tanh | Log | Log2 | Expm1) => 18.0,
        Op::Unary(Log1p | Erf | Cbrt | Sin | Cos | Tan) => 28.0,
        Op::Unary(Erfc) if element == ElementType::Bf16 => PAIRED_ERFC_INSTRUCTIONS,
        Op::Unary(Erfc) => 36.0,
        Op::Binary(Pow | Atan2) => 70.0,
        Op::Binary(Div) if element.is_float() => 8.0,
        Op::Binary(Div | Rem) => 24.0,
        _ => 1.0,
    };
    match element.bits() {
        64 if instructions > 1.0 => instructions * 6.0,
        64 => 2.0,
        32 => instructions,
        // A narrow result is rounded or wrapped.
        _ => instructions + 1.0,
    }
}
