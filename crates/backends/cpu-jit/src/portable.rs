//! Machine code from Cranelift, with vectors of 128 bits, for every other processor.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{self, AbiParam, Endianness, InstBuilder, LibCall, MemFlagsData, types};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::{Context, FinalizedRelocTarget};
use cranelift_entity::SecondaryMap;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use ferrox_kernel_ir::{Comparison, Storage, Type};
use itertools::Itertools;
use smallvec::SmallVec;

use crate::error::Error;
use crate::ir::{Access, Addressing, Exit, Function, Node, Op, Rounding, Value};
use crate::machine::MachineCode;

pub const VECTOR_BYTES: usize = 16;
/// Vectors are aligned only as their elements are.
const UNALIGNED: MemFlagsData = MemFlagsData::new().with_notrap();

struct Translation<'a> {
    function: &'a Function,
    b: FunctionBuilder<'a>,
    values: SecondaryMap<Value, Option<ir::Value>>,
}

pub fn generate(function: &Function, isa: &dyn TargetIsa) -> Result<MachineCode, Error> {
    let (mut context, mut scratch) = (Context::new(), FunctionBuilderContext::new());
    context.func.signature.call_conv = isa.default_call_conv();
    context.func.signature.params.extend([types::I64, types::I64, types::I32].map(AbiParam::new));
    let b = FunctionBuilder::new(&mut context.func, &mut scratch);
    Translation { function, b, values: SecondaryMap::new() }.run(isa);
    let code = context.compile(isa, &mut Default::default()).map_err(|error| Error::internal(error.inner))?;

    let mut bytes = code.buffer.data().to_vec();
    for relocation in code.buffer.relocs() {
        let address = match relocation.target {
            FinalizedRelocTarget::ExternalName(ir::ExternalName::LibCall(LibCall::FmaF32)) => single_fma as *const (),
            FinalizedRelocTarget::ExternalName(ir::ExternalName::LibCall(LibCall::FmaF64)) => double_fma as *const (),
            _ => return Err(Error::Unsupported("the CPU back end needs a processor with SSE4.1".into())),
        };
        bytes[relocation.offset as usize..][..8].copy_from_slice(&address.expose_provenance().to_le_bytes());
    }
    Ok(MachineCode { bytes, scratch_bytes: function.scratch_bytes })
}

/// What Cranelift calls on a processor without FMA.
extern "C" fn single_fma(a: f32, b: f32, c: f32) -> f32 {
    a.mul_add(b, c)
}

extern "C" fn double_fma(a: f64, b: f64, c: f64) -> f64 {
    a.mul_add(b, c)
}

fn machine_type(ty: Type, is_vector: bool) -> ir::Type {
    let lane = match ty {
        Type::Pred | Type::I32 => types::I32,
        Type::I64 => types::I64,
        Type::F32 => types::F32,
        Type::F64 => types::F64,
    };
    if is_vector { filled(lane) } else { lane }
}

fn filled(lane: ir::Type) -> ir::Type {
    lane.by(VECTOR_BYTES as u32 / lane.bytes()).expect("every lane has a vector")
}

impl Translation<'_> {
    fn run(mut self, isa: &dyn TargetIsa) {
        let function = self.function;
        let blocks = function.blocks.keys().map(|_| self.b.create_block()).collect_vec();
        let target = |block: crate::ir::Block| blocks[block.as_u32() as usize];
        for (data, &block) in function.blocks.values().zip(&blocks) {
            for &parameter in &data.parameters {
                self.values[parameter] = Some(self.b.append_block_param(block, self.passed_type(parameter)));
            }
            self.b.switch_to_block(block);
            if data.is_cold {
                self.b.set_cold_block(block);
            }
            data.body.iter().for_each(|&value| self.values[value] = self.node(&function.nodes[value]));
            match &data.exit {
                Exit::Return => self.b.ins().return_(&[]),
                Exit::Jump(next, values) => {
                    let values =
                        values.iter().map(|&value| self.get(value, self.passed_type(value)).into()).collect_vec();
                    self.b.ins().jump(target(*next), &values)
                }
                Exit::Branch(comparison, operands, [yes, no]) => {
                    let holds = self.compare(*comparison, Type::I32, operands);
                    self.b.ins().brif(holds, target(*yes), &[], target(*no), &[])
                }
            };
        }
        self.b.seal_all_blocks();
        self.b.finalize(isa.frontend_config());
    }

    fn passed_type(&self, value: Value) -> ir::Type {
        let node = &self.function.nodes[value];
        if node.is_vector { types::I32X4 } else { machine_type(node.ty, false) }
    }

    /// A scalar as it is, or a vector as one of `ty`.
    fn get(&mut self, value: Value, ty: ir::Type) -> ir::Value {
        let value = match self.function.nodes[value].op {
            Op::Constant(bits) => {
                let ty = self.passed_type(value);
                return self.b.ins().iconst(ty, bits as i64);
            }
            Op::Pattern(index) => {
                let words = &self.function.patterns[index][..4];
                let constant =
                    self.b.func.dfg.constants.insert(words.iter().flat_map(|word| word.to_le_bytes()).collect());
                return self.b.ins().vconst(ty, constant);
            }
            _ => self.values[value].expect("a value is defined before it is used"),
        };
        self.cast(value, ty)
    }

    fn cast(&mut self, value: ir::Value, ty: ir::Type) -> ir::Value {
        match self.b.func.dfg.value_type(value) {
            own if own == ty || !own.is_vector() => value,
            _ => self.b.ins().bitcast(ty, MemFlagsData::new().with_endianness(Endianness::Little), value),
        }
    }

    /// Compares the first two operands. `ty` matters only for vectors.
    fn compare(&mut self, comparison: Comparison, ty: Type, operands: &[Value]) -> ir::Value {
        let (float, integer) = match comparison {
            Comparison::Eq => (FloatCC::Equal, IntCC::Equal),
            Comparison::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
            Comparison::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
            Comparison::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            Comparison::LtUnsigned => (FloatCC::LessThan, IntCC::UnsignedLessThan),
            Comparison::LeUnsigned => (FloatCC::LessThanOrEqual, IntCC::UnsignedLessThanOrEqual),
        };
        let [x, y] = [0, 1].map(|position| self.get(operands[position], machine_type(ty, true)));
        if ty.is_float() { self.b.ins().fcmp(float, x, y) } else { self.b.ins().icmp(integer, x, y) }
    }

    fn node(&mut self, node: &Node) -> Option<ir::Value> {
        let (ty, is_float) = (machine_type(node.ty, node.is_vector), node.ty.is_float());
        let operand_type = match node.op {
            Op::ToFloat | Op::Permute => types::I32X4,
            Op::ToInteger => types::F32X4,
            Op::Widen { .. } if is_float => types::F32X4,
            Op::Widen { .. } => types::I32X4,
            Op::Demote => types::F64X2,
            _ => machine_type(node.ty, true),
        };
        let x: SmallVec<[_; 4]> = node.operands.iter().map(|&operand| self.get(operand, operand_type)).collect();
        let ins = self.b.ins();
        Some(match node.op {
            Op::Add if is_float => ins.fadd(x[0], x[1]),
            Op::Sub if is_float => ins.fsub(x[0], x[1]),
            Op::Mul if is_float => ins.fmul(x[0], x[1]),
            Op::Div { .. } if is_float => ins.fdiv(x[0], x[1]),
            Op::Min { .. } | Op::Max { .. } if is_float => {
                let order = if matches!(node.op, Op::Min { .. }) { FloatCC::LessThan } else { FloatCC::GreaterThan };
                let holds = ins.fcmp(order, x[0], x[1]);
                self.blend(holds, ty, x[0], x[1])
            }
            Op::Add => ins.iadd(x[0], x[1]),
            Op::Sub => ins.isub(x[0], x[1]),
            Op::Mul => ins.imul(x[0], x[1]),
            Op::And => ins.band(x[0], x[1]),
            Op::Or => ins.bor(x[0], x[1]),
            Op::Xor => ins.bxor(x[0], x[1]),
            Op::Div { signed: true } => ins.sdiv(x[0], x[1]),
            Op::Div { signed: false } => ins.udiv(x[0], x[1]),
            Op::Rem { signed: true } => ins.srem(x[0], x[1]),
            Op::Rem { signed: false } => ins.urem(x[0], x[1]),
            Op::Min { signed: true } => ins.smin(x[0], x[1]),
            Op::Min { signed: false } => ins.umin(x[0], x[1]),
            Op::Max { signed: true } => ins.smax(x[0], x[1]),
            Op::Max { signed: false } => ins.umax(x[0], x[1]),
            Op::MulHigh => ins.umulhi(x[0], x[1]),
            Op::TrailingZeros => ins.ctz(x[0]),
            Op::Resize { .. } if node.ty == Type::I32 => ins.ireduce(ty, x[0]),
            Op::Resize { signed: true } => ins.sextend(ty, x[0]),
            Op::Resize { signed: false } => ins.uextend(ty, x[0]),
            Op::Sqrt => ins.sqrt(x[0]),
            Op::Round(Rounding::Nearest) => ins.nearest(x[0]),
            Op::Round(Rounding::Down) => ins.floor(x[0]),
            Op::Round(Rounding::Up) => ins.ceil(x[0]),
            Op::Round(Rounding::TowardZero) => ins.trunc(x[0]),
            Op::Fma => ins.fma(x[0], x[1], x[2]),
            Op::ToFloat => ins.fcvt_from_sint(ty, x[0]),
            Op::ToInteger => ins.fcvt_to_sint_sat(ty, x[0]),
            Op::Widen { .. } if is_float => ins.fvpromote_low(x[0]),
            Op::Widen { signed: true } => ins.swiden_low(x[0]),
            Op::Widen { signed: false } => ins.uwiden_low(x[0]),
            Op::Demote => ins.fvdemote(x[0]),
            Op::Splat => ins.splat(ty, x[0]),
            Op::First => ins.extractlane(x[0], 0),
            Op::ShiftLeft | Op::ShiftRight { .. } => self.shift(node, ty, x[0], x[1]),
            Op::MulWide => {
                let [x, y] = [x[0], x[1]].map(|value| {
                    let evens = self.shuffle(value, types::I32X4, |byte| byte / 4 % 2 * 8 + byte % 4);
                    self.b.ins().uwiden_low(evens)
                });
                self.b.ins().imul(x, y)
            }
            Op::Permute => {
                let words = self.pattern(node.operands[1]).expect("a permutation is constant");
                self.shuffle(x[0], ty, |byte| words[byte / 4] as usize * 4 + byte % 4)
            }
            Op::Compare(comparison) => self.compare(comparison, node.ty, &node.operands),
            Op::Choose(comparison) => {
                let holds = self.compare(comparison, node.ty, &node.operands);
                if node.is_vector { self.blend(holds, ty, x[2], x[3]) } else { self.b.ins().select(holds, x[2], x[3]) }
            }
            Op::Test(comparison, compared) => {
                let holds = self.compare(comparison, compared, &node.operands);
                self.b.ins().vhigh_bits(ty, holds)
            }
            Op::Load(access) => self.load(access, ty, &x),
            Op::Store(access) => {
                self.store(access, &x);
                return None;
            }
            Op::Parameter | Op::Constant(_) | Op::Pattern(_) => unreachable!("it is in no block's body"),
        })
    }

    fn pattern(&self, value: Value) -> Option<[u32; 4]> {
        let Op::Pattern(index) = self.function.nodes[value].op else { return None };
        self.function.patterns[index].first_chunk().copied()
    }

    fn blend(&mut self, holds: ir::Value, ty: ir::Type, on_true: ir::Value, on_false: ir::Value) -> ir::Value {
        let holds = self.cast(holds, ty);
        self.b.ins().bitselect(holds, on_true, on_false)
    }

    /// The vector of `ty` whose byte `i` is byte `source(i)` of `value`.
    fn shuffle(&mut self, value: ir::Value, ty: ir::Type, source: impl Fn(usize) -> usize) -> ir::Value {
        let mask = self.b.func.dfg.immediates.push((0..VECTOR_BYTES).map(|byte| source(byte) as u8).collect());
        let bytes = self.cast(value, types::I8X16);
        let shuffled = self.b.ins().shuffle(bytes, bytes, mask);
        self.cast(shuffled, ty)
    }

    /// Cranelift shifts all lanes by one count.
    fn shift(&mut self, node: &Node, ty: ir::Type, x: ir::Value, counts: ir::Value) -> ir::Value {
        let shifted = |b: &mut FunctionBuilder, x, count| match node.op {
            Op::ShiftLeft => b.ins().ishl(x, count),
            Op::ShiftRight { signed: true } => b.ins().sshr(x, count),
            _ => b.ins().ushr(x, count),
        };
        let lanes = self.pattern(node.operands[1]).map(|words| words.into_iter().step_by(ty.lane_bits() as usize / 32));
        match lanes.and_then(|mut lanes| lanes.all_equal_value().ok()) {
            _ if !node.is_vector => shifted(&mut self.b, x, counts),
            Some(count) => {
                let count = self.b.ins().iconst(types::I32, i64::from(count));
                shifted(&mut self.b, x, count)
            }
            None => (0..ty.lane_count() as u8).fold(x, |result, lane| {
                let [x, count] = [x, counts].map(|vector| self.b.ins().extractlane(vector, lane));
                let scalar = shifted(&mut self.b, x, count);
                self.b.ins().insertlane(result, scalar, lane)
            }),
        }
    }

    /// The address without its offset, and the type of an element.
    fn locate(&mut self, access: Access, x: &[ir::Value]) -> (ir::Value, ir::Type) {
        let distance = self.b.ins().ishl_imm_u(x[1], i64::from(access.storage.bytes().ilog2()));
        let element = ir::Type::int_with_byte_size(access.storage.bytes() as u16).expect("it is a power of two");
        (self.b.ins().iadd(x[0], distance), element)
    }

    fn load(&mut self, access: Access, ty: ir::Type, x: &[ir::Value]) -> ir::Value {
        let ((pointer, element), offset) = (self.locate(access, x), access.offset);
        let is_signed = matches!(access.storage, Storage::S8 | Storage::S16);
        if access.addressing == Addressing::One {
            let value = self.b.ins().load(element, UNALIGNED, pointer, offset);
            return match (ty.is_vector(), element == ty, is_signed) {
                (true, ..) => self.b.ins().splat(ty, value),
                (_, true, _) => value,
                (.., true) => self.b.ins().sextend(ty, value),
                (.., false) => self.b.ins().uextend(ty, value),
            };
        }
        let Some(whole) = packed_type(element) else { return self.b.ins().load(ty, UNALIGNED, pointer, offset) };
        let bits = self.b.ins().load(whole, UNALIGNED, pointer, offset);
        let vector = self.b.ins().scalar_to_vector(filled(whole), bits);
        let narrow = self.cast(vector, filled(element));
        (element.bytes().ilog2()..2)
            .fold(narrow, |x, _| if is_signed { self.b.ins().swiden_low(x) } else { self.b.ins().uwiden_low(x) })
    }

    fn store(&mut self, access: Access, x: &[ir::Value]) {
        let (pointer, element) = self.locate(access, x);
        let (ty, size) = (self.b.func.dfg.value_type(x[2]), element.bytes() as usize);
        let value = match (access.addressing, packed_type(element)) {
            (Addressing::One, _) if ty.is_vector() => self.b.ins().extractlane(x[2], 0),
            (Addressing::One, Some(_)) => self.b.ins().ireduce(element, x[2]),
            (_, Some(whole)) => {
                let packed = self.shuffle(x[2], filled(whole), |byte| byte / size % 4 * 4 + byte % size);
                self.b.ins().extractlane(packed, 0)
            }
            (_, None) => x[2],
        };
        self.b.ins().store(UNALIGNED, value, pointer, access.offset);
    }
}

/// The integer that holds a vector's worth of elements, if they are narrower than its lanes.
fn packed_type(element: ir::Type) -> Option<ir::Type> {
    (element.bytes() < 4).then(|| if element.bytes() == 1 { types::I32 } else { types::I64 })
}
