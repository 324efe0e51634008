//! Builds the probes: microbenchmark kernels that apply one op many times.
//!
//! After each op, every operand is made anew as `result * zero + original`. So the operands stay ordinary numbers, yet
//! the assembler, which cannot know that `zero` is zero, can neither skip an op nor hoist a part of one. An idle probe
//! does all but the op, and its time is taken off.

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, ElementType, Literal, Op, TensorType};
use ferrox_kernel_ir::{Access, Address, Binary, Builder, Kernel, Reg, Storage, Type};
use ferrox_program::ALIGNMENT;

pub const OPERAND_BYTES: usize = ALIGNMENT;

/// One thread, in which each op waits for the last.
pub const LATENCY: Layout = Layout { threads: 1, blocks_per_processor: None, chains: 1, steps: 8 };
/// Enough independent work to keep every multiprocessor issuing.
pub const THROUGHPUT: Layout = Layout { threads: 256, blocks_per_processor: Some(4), chains: 4, steps: 4 };

/// Real programs shift by constants, which need no check of their range.
const SHIFT_COUNT: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub threads: u32,
    /// `None` for one block in all.
    blocks_per_processor: Option<u32>,
    chains: usize,
    /// The ops in each chain, for each iteration of the loop.
    steps: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    /// `None` if the probe is idle.
    op: Option<Op>,
    element: ElementType,
    varying_operands: usize,
    pub layout: Layout,
}

impl Layout {
    pub fn blocks(self, target: &Target) -> u32 {
        self.blocks_per_processor.map_or(1, |blocks| blocks * target.processors as u32)
    }

    pub fn ops_per_iteration(self) -> usize {
        self.chains * self.steps
    }

    pub fn output_bytes(self, target: &Target) -> usize {
        (self.blocks(target) * self.threads) as usize * size_of::<f64>()
    }
}

impl Probe {
    /// The probes for latency and for throughput, each followed by its idle twin.
    pub fn all(op: &Op, element: ElementType) -> [Self; 4] {
        let varying_operands = if matches!(op, Op::Binary(_)) && !is_shift(op) { 2 } else { 1 };
        let busy = |layout| Self { op: Some(op.clone()), element, varying_operands, layout };
        let carrier = if element.bits() == 64 { ElementType::F64 } else { ElementType::F32 };
        let idle = |layout| Self { op: None, element: carrier, varying_operands, layout };
        [busy(LATENCY), idle(LATENCY), busy(THROUGHPUT), idle(THROUGHPUT)]
    }

    /// What the kernel's first buffer holds, as registers: each chain's operands, and at the end a zero.
    pub fn operands(&self) -> Vec<u8> {
        // The power of these integers fits a signed byte: a negative one would be a NaN, and make a huge exponent.
        let values = if self.element.is_float() { [1.7, 0.6] } else { [5.0, 3.0] };
        let literal = Literal::from_f64(TensorType::new(self.element, &[2][..]), values);
        let shift = if self.element == ElementType::Bf16 { 16 } else { 0 };
        let width = self.carrier().0.bits() as usize / 8;
        let register =
            |index: usize| ((literal.bits_at(index % 2) as u64) << shift).to_le_bytes().into_iter().take(width);
        let mut bytes: Vec<_> = (0..2 * self.layout.chains).flat_map(register).collect();
        bytes.resize(OPERAND_BYTES, 0);
        bytes
    }

    /// It takes the operands, room for a result from each thread, and the number of iterations.
    pub fn kernel(&self) -> Kernel {
        let (Layout { threads, chains, steps, .. }, (float, storage)) = (self.layout, self.carrier());
        let mut b = Builder::new("probe", threads, true);
        let (operands, outputs) = (b.buffer(storage, Access::Read), b.buffer(storage, Access::ReadWrite));
        let (iterations, first, thread) = (b.scalar(), b.int(Type::I32, 0), b.thread());
        // Each thread has a zero of its own, or the work would move to the unit that serves a whole warp at once.
        let own = b.binary_with(Binary::And, thread, 7);
        let zero = b.load(Address { array: operands, index: own, offset: 2 * chains as i32 }, 1)[0];
        let slots = (0..chains).flat_map(|chain| (0..self.varying_operands).map(move |operand| 2 * chain + operand));
        let originals: Vec<_> =
            slots.map(|slot| b.load(Address { array: operands, index: first, offset: slot as i32 }, 1)[0]).collect();
        let variables: Vec<_> = originals.iter().map(|&original| b.variable(original)).collect();

        let iterations = b.convert(iterations, Type::I32, true);
        b.for_range(first, iterations, 1, |b, _| {
            let mut values: Vec<_> = variables.iter().map(|&variable| b.get(variable)).collect();
            for _ in 0..steps {
                let chains = values.chunks_mut(self.varying_operands).zip(originals.chunks(self.varying_operands));
                for (operands, originals) in chains {
                    let result = self.op.as_ref().map(|op| self.apply(b, op, operands));
                    for (operand, &original) in operands.iter_mut().zip(originals) {
                        *operand = b.fma(result.unwrap_or(*operand), zero, original);
                    }
                }
            }
            variables.iter().zip(values).for_each(|(&variable, value)| b.set(variable, value));
        });

        let values: Vec<_> = variables.iter().map(|&variable| b.get(variable)).collect();
        let sum = values.into_iter().fold(b.float(float, 0.0), |sum, value| b.add(sum, value));
        let block = b.block();
        let start = b.binary_with(Binary::Mul, block, threads.into());
        let index = b.add(start, thread);
        b.store(Address { array: outputs, index, offset: 0 }, &[sum]);
        b.finish()
    }

    fn apply(&self, b: &mut Builder, op: &Op, operands: &[Reg]) -> Reg {
        let register = ferrox_elementwise::storage(self.element).register();
        let mut operands: Vec<_> =
            operands.iter().map(|&operand| (self.element, b.bitcast(operand, register))).collect();
        if is_shift(op) {
            operands.push((self.element, ferrox_elementwise::constant(b, self.element, SHIFT_COUNT)));
        }
        let result = ferrox_elementwise::lower(b, op, &operands);
        b.bitcast(result, self.carrier().0)
    }

    /// The float whose bits carry an operand from one op to the next.
    fn carrier(&self) -> (Type, Storage) {
        if self.element.bits() == 64 { (Type::F64, Storage::F64) } else { (Type::F32, Storage::F32) }
    }
}

fn is_shift(op: &Op) -> bool {
    matches!(op, Op::Binary(BinaryOp::ShiftLeft | BinaryOp::ShiftRightLogical | BinaryOp::ShiftRightArithmetic))
}
