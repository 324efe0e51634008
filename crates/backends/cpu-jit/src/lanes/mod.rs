//! Runs a block's threads in lockstep, each in one lane of some vectors.
//!
//! A value that all threads share is computed once, and an index that rises evenly from thread to thread is a scalar.
//! Code that only some threads run is run under a mask. Barriers cost nothing, and shuffles are permutations.

mod control;
mod expr;
mod memory;
mod uniform;
mod window;

use cranelift_entity::SecondaryMap;
use ferrox_kernel_ir::{Kernel, Reg, Storage, Type};

use self::uniform::Uniformity;
use self::window::Reach;
use crate::builder::{Builder, integer};
use crate::error::Error;
use crate::ir::{Access, Addressing, Function, Op, Value, Values};

/// What the processor's vectors can do.
#[derive(Clone, Copy)]
pub struct Vectors {
    pub bytes: usize,
    /// Whether they can be gathered, and loaded and stored under a mask.
    pub has_masks: bool,
}

/// How the threads' values of a register are held. A register may take several vectors, which are its *parts*.
#[derive(Clone)]
enum Held {
    /// The same for all: a scalar, or a vector that has it in every lane.
    Uniform(Value),
    /// An integer that is `first + thread * step`.
    Linear { first: Value, step: i64 },
    /// In as many vectors as it takes. A predicate's lanes may have either width.
    Lanes {
        parts: Values,
        /// The step that an index has in all but a few blocks, such as those at the edge of an array.
        usual_step: Option<i64>,
    },
}

/// The threads that are running, if not all are. At least one is.
#[derive(Clone)]
struct Mask {
    parts: Values,
    /// The nesting depth of the loop or branch at which the other threads stopped running.
    depth: usize,
}

struct Lanes<'a> {
    kernel: &'a Kernel,
    vectors: Vectors,
    b: Builder,
    uniformity: Uniformity,
    held: SecondaryMap<Reg, Option<Held>>,
    reaches: SecondaryMap<Reg, Option<Reach>>,
    mask: Option<Mask>,
    /// How many loops and branches are around the statement in hand.
    depth: usize,
    block: Value,
    /// The buffers' addresses, and then the scalars.
    arguments: Vec<Value>,
    scratch: Value,
    /// Where in scratch memory each shared array starts.
    shared: Vec<usize>,
    /// The offsets of two areas of scratch memory, to which vectors are spilled so that a loop can read them lane by lane.
    stages: [usize; 2],
}

pub fn vectorise(kernel: &Kernel, vectors: Vectors) -> Result<Function, Error> {
    if ![1, 16, 32, 64].contains(&kernel.threads) {
        return Err(Error::needs_gpu(kernel, format_args!("a block of {} threads", kernel.threads)));
    }
    let (mut b, [table, scratch, block]) = Builder::new(if kernel.threads == 1 { 16 } else { vectors.bytes });
    let zero = b.scalar(Type::I64, 0);
    let argument = |position: usize| {
        let access = Access { storage: Storage::I64, addressing: Addressing::One, offset: 8 * position as i32 };
        b.effect(Op::Load(access), Type::I64, false, &[table, zero])
    };
    let arguments = (0..kernel.buffers.len() + kernel.scalars as usize).map(argument).collect();
    let stages = [(); 2].map(|()| b.reserve(8 * kernel.threads as usize));
    let shared = kernel.shared.iter().map(|array| b.reserve(array.length as usize * array.storage.bytes())).collect();
    let (uniformity, (held, reaches)) = (Uniformity::of(kernel), Default::default());
    let mut lanes = Lanes {
        kernel,
        vectors,
        b,
        uniformity,
        held,
        reaches,
        mask: None,
        depth: 0,
        block,
        arguments,
        scratch,
        shared,
        stages,
    };
    lanes.statements(&kernel.body, None)?;
    Ok(lanes.b.finish())
}

impl Held {
    fn usual_step(&self) -> Option<i64> {
        match *self {
            Self::Uniform(_) => Some(0),
            Self::Linear { step, .. } => Some(step),
            Self::Lanes { usual_step, .. } => usual_step,
        }
    }

    fn varying(parts: Values) -> Self {
        Self::Lanes { parts, usual_step: None }
    }
}

impl Lanes<'_> {
    fn get(&self, reg: Reg) -> &Held {
        self.held[reg].as_ref().expect("a register is written before it is used")
    }

    /// The type of a register's lanes, unless it is a predicate in wide ones.
    fn ty(&self, reg: Reg) -> Type {
        Some(self.kernel.registers[reg]).filter(|&ty| ty != Type::Pred).unwrap_or(Type::I32)
    }

    fn lanes_in_part(&self, ty: Type) -> usize {
        self.b.vector_bytes() * 8 / ty.bits() as usize
    }

    fn part_count(&self, ty: Type) -> usize {
        (self.kernel.threads as usize).div_ceil(self.lanes_in_part(ty))
    }

    /// `thread * step`, for the threads of one part.
    fn ramp(&mut self, ty: Type, part: usize, step: i64) -> Value {
        let first = part * self.lanes_in_part(ty);
        self.b.pattern(ty, |lane| step.wrapping_mul((first + lane) as i64) as u64)
    }

    /// A register's vectors, with lanes as wide as `ty`'s. Only a predicate or an I32 may be narrower.
    fn parts(&mut self, reg: Reg, ty: Type) -> Values {
        let (own, wanted) = (integer(self.ty(reg)), integer(ty));
        let parts = match self.get(reg).clone() {
            Held::Uniform(value) => {
                let splat = match (self.kernel.registers[reg] == Type::Pred || own == wanted, self.b.is_vector(value)) {
                    (true, _) => value,
                    (false, true) => self.b.convert(&[value], own, wanted, true)[0],
                    (false, false) => self.b.op(Op::Resize { signed: true }, wanted, &[value]),
                };
                return Values::from_elem(self.b.splat(splat), self.part_count(ty));
            }
            Held::Linear { first, step } => (0..self.part_count(own))
                .map(|part| {
                    let operands = [self.b.splat(first), self.ramp(own, part, step)];
                    self.b.op(Op::Add, own, &operands)
                })
                .collect(),
            Held::Lanes { parts, .. } => parts,
        };
        self.resized(&parts, ty)
    }

    /// Integers or predicates, in lanes as wide as `ty`'s.
    fn resized(&mut self, parts: &[Value], ty: Type) -> Values {
        let from = if parts.len() == self.part_count(Type::I32) { Type::I32 } else { Type::I64 };
        self.b.convert(parts, from, integer(ty), true)
    }

    /// The mask in lanes as wide as `ty`'s, if there is one.
    fn mask_for(&mut self, ty: Type) -> Option<Values> {
        self.mask.clone().map(|mask| self.resized(&mask.parts, ty))
    }

    /// The register as a scalar, if all threads share it.
    fn shared_scalar(&mut self, reg: Reg) -> Option<Value> {
        let &Held::Uniform(value) = self.get(reg) else { return None };
        Some(self.b.first(value, self.ty(reg)))
    }
}
