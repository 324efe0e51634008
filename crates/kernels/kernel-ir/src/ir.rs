//! The definition of a kernel.

use cranelift_entity::{PrimaryMap, entity_impl};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{TileStatement, nesting};

/// A register. It is either a *variable*, which [`Statement::Assign`] and tile matmuls may write any number of times,
/// or a *value*, which one other statement defines. Both are written before they are read.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reg(u32);
entity_impl!(Reg, "r");

pub type Regs = SmallVec<[Reg; 4]>;

/// The type of a register. Integers have no sign; the ops that need one say which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Type {
    Pred,
    I32,
    I64,
    F32,
    F64,
}

/// How elements lie in memory. Narrow integers are extended to I32 by a load, and truncated by a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Storage {
    U8,
    S8,
    U16,
    S16,
    /// The high half of an F32: a load fills the low half with zeros, and a store drops it.
    Bf16,
    I32,
    I64,
    F32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Unary {
    /// Floats have their sign bit flipped; integers wrap.
    Neg,
    Abs,
    /// Of a predicate or an integer.
    Not,
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    RoundEven,
    /// The result has the operand's type, as has that of `LeadingZeros`.
    Popcount,
    LeadingZeros,
    /// F32 to the nearest F32 that is a bfloat16; a NaN stays one.
    RoundToBf16,
    /// F32 to an I32 that holds the nearest IEEE half in its low bits, and zeros above.
    EncodeF16,
    /// The reverse of `EncodeF16`.
    DecodeF16,
    /// The GPU's special function unit, on F32: about 2 ulps, with subnormals in and out flushed to zero.
    /// Only in kernels whose builder [has it](crate::Builder::has_special_functions).
    Exp2Approx,
    Log2Approx,
    RsqrtApprox,
    RecipApprox,
}

/// Both operands and the result have one type, but for a shift's count, which is an I32 below the width.
///
/// Float ops round to nearest even, keep subnormals and are never contracted. Integer ops wrap. No integer division
/// may be by zero, or overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Signed on integers, like `Rem`, `Min` and `Max`.
    Div,
    DivUnsigned,
    /// On integers only.
    Rem,
    RemUnsigned,
    MulHighUnsigned,
    /// On floats a NaN wins, and -0 is less than +0.
    Min,
    Max,
    MinUnsigned,
    MaxUnsigned,
    /// On predicates or integers, like `Or` and `Xor`.
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightUnsigned,
    /// The first float with the sign of the second.
    CopySign,
    /// PTX's `div.full.f32`: 2 ulps over the whole range. Only where `Exp2Approx` may be used.
    DivApprox,
}

/// Of integers, signed unless named otherwise, or of floats, where only `Ne` holds for a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
    LtUnsigned,
    LeUnsigned,
}

/// A value that depends only on its operands and on the thread. Its type is that of the register it is given to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Expr {
    /// The bits of a value, zero-extended.
    Constant(u64),
    /// The thread's index in its block; I32.
    Thread,
    /// The block's index in the launch; I32.
    Block,
    /// One of the launch's I64 scalars.
    Scalar(u32),
    Copy(Reg),
    Unary(Unary, Reg),
    Binary(Binary, Reg, Reg),
    Compare(Comparison, Reg, Reg),
    Fma(Reg, Reg, Reg),
    /// Of any type, predicates included.
    Select(Reg, Reg, Reg),
    /// Between two different types, neither a predicate; `signed` describes the integer source or, failing that, the
    /// integer result. Floats round to nearest even, or become integers by truncation and saturation, NaN giving 0.
    Convert {
        value: Reg,
        signed: bool,
    },
    /// Between an integer and a float of one width.
    Bitcast(Reg),
    /// The I32 in which an [`Mma`] takes two values: F32s that are rounded to the nearest, for TF32 the first
    /// alone, or for F16 two results of `EncodeF16`.
    Fragment(MmaInput, Reg, Reg),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MmaInput {
    Tf32,
    Bf16,
    F16,
}

/// `result = lhs * rhs + addend` for 16 rows and 8 columns, by all 32 threads of a warp, from sm_80 on.
///
/// Thread `4g + t` has columns `2t` and `2t + 1` of row `g` of the sums, and then those of row `g + 8`. It has two
/// [fragments](Expr::Fragment) of column `g` in `rhs`, and in `lhs` those that they multiply, of rows `g` and `g + 8`
/// in turn. The sums are F32, added in an order of the device's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mma {
    pub input: MmaInput,
    pub result: [Reg; 4],
    pub lhs: [Reg; 4],
    pub rhs: [Reg; 2],
    pub addend: [Reg; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Array {
    /// One of [`Kernel::buffers`].
    Global(u32),
    /// One of [`Kernel::shared`].
    Shared(u32),
}

/// The element `index + offset` of an array. `index` is an I32 or an I64, and is not negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub array: Array,
    pub index: Reg,
    pub offset: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Statement {
    Let(Reg, Expr),
    Assign(Reg, Reg),
    /// Reads neighbouring elements: a power of two of them, 16 bytes at most, aligned to their total size.
    Load(Regs, Address),
    /// Writes neighbouring elements, under the rules of `Load`.
    Store(Address, Regs),
    /// Adds one to an I32 in shared memory. Any number of threads may do so between two barriers.
    Tally(Address),
    /// Asks for the cache to be filled around a global element, which will soon be loaded.
    Prefetch(Address),
    /// Gives the I32 `result` a bit for the predicate of each thread of the warp, all of which must take part.
    Ballot {
        result: Reg,
        condition: Reg,
    },
    /// Gives `result` the `value`, of any type, of the thread whose index is this one's xor `mask` (below 32).
    /// All 32 threads of the warp must take part.
    Shuffle {
        result: Reg,
        value: Reg,
        mask: u32,
    },
    Mma(Mma),
    /// Like `Shuffle`, for a 32-bit `value` and from the thread whose place in the warp is `lane`.
    ShuffleFrom {
        result: Reg,
        value: Reg,
        lane: Reg,
    },
    /// Waits for all of the block's threads, and orders their accesses to shared and global memory.
    Barrier,
    If {
        condition: Reg,
        #[serde(deserialize_with = "nesting::block")]
        then: Vec<Statement>,
        #[serde(deserialize_with = "nesting::block")]
        otherwise: Vec<Statement>,
    },
    /// Repeats until a `BreakIf`. The generator has already unrolled it as far as it should be.
    Loop(#[serde(deserialize_with = "nesting::block")] Vec<Statement>),
    /// Leaves the innermost loop, of whose body it is a direct part.
    BreakIf(Reg),
    /// Only in a kernel that has [`Kernel::resident_blocks`].
    Tile(TileStatement),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Access {
    /// Nothing writes the memory during the launch.
    Read,
    /// Nor does the launch before it, so it may be read before that one ends. All earlier ones have ended by then.
    EarlyRead,
    /// The launch may also write the memory, here or through another buffer at the same address.
    ReadWrite,
}

/// A global array, given at launch. Its address is a multiple of 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Buffer {
    pub storage: Storage,
    pub access: Access,
}

/// An array for each block, aligned to 16 bytes and at first uninitialised. On a GPU they take 48 KiB at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SharedArray {
    pub storage: Storage,
    pub length: u32,
}

/// Several launches in one. Each segment has an equal share of the buffers, which the body numbers from zero, and a
/// run of `blocks` blocks, which [`Expr::Block`] numbers from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Segments {
    pub count: u32,
    pub blocks: u32,
}

/// The program of each thread of each block. Blocks run in any order; the launch says how many there are.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Kernel {
    /// A C identifier, made of op names and never of the user's text.
    pub name: String,
    /// Threads in a block. On a CPU there is one, or 16, 32 or 64 in lockstep.
    pub threads: u32,
    /// Whether it may start before the previous kernel has ended. That costs it the loads that presume unchanging memory,
    /// which the assembler schedules more freely.
    pub starts_early: bool,
    /// Whether it ends so soon that the next kernel should be started as soon as this one is under way.
    pub is_short_running: bool,
    pub buffers: Vec<Buffer>,
    /// Only on a GPU, and without scalars.
    pub segments: Option<Segments>,
    /// How many I64 arguments follow the buffers.
    pub scalars: u32,
    pub shared: Vec<SharedArray>,
    /// In a kernel that works on tiles, how many blocks must fit in a multiprocessor. Such a kernel is given its shared
    /// memory at launch, so it may take as much as the card has.
    pub resident_blocks: Option<u32>,
    #[serde(with = "registers")]
    pub registers: PrimaryMap<Reg, Type>,
    pub body: Vec<Statement>,
}

/// The registers' types as a plain list.
mod registers {
    use serde::{Deserializer, Serializer};

    use super::{Deserialize, PrimaryMap, Reg, Type};

    pub fn serialize<S: Serializer>(registers: &PrimaryMap<Reg, Type>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(registers.values())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PrimaryMap<Reg, Type>, D::Error> {
        Vec::deserialize(deserializer).map(PrimaryMap::from_iter)
    }
}

impl Kernel {
    /// How many buffers the body can name.
    pub fn buffers_in_segment(&self) -> usize {
        self.buffers.len() / self.segments.map_or(1, |segments| segments.count as usize)
    }

    /// All the shared memory that a block takes, with the padding between its arrays.
    pub fn shared_bytes(&self) -> usize {
        let padded = |array: &SharedArray| (array.length as usize * array.storage.bytes()).next_multiple_of(16);
        if self.resident_blocks.is_some() { self.dynamic_shared_bytes() } else { self.shared.iter().map(padded).sum() }
    }

    /// The shared memory to give at launch, in which each array starts at a multiple of 1,024 bytes.
    pub fn dynamic_shared_bytes(&self) -> usize {
        self.resident_blocks.map_or(0, |_| self.shared.iter().map(SharedArray::dynamic_bytes).sum())
    }

    pub fn storage(&self, array: Array) -> Storage {
        match array {
            Array::Global(index) => self.buffers[index as usize].storage,
            Array::Shared(index) => self.shared[index as usize].storage,
        }
    }
}

impl SharedArray {
    pub fn dynamic_bytes(&self) -> usize {
        (self.length as usize * self.storage.bytes()).next_multiple_of(1024)
    }
}

impl Type {
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::I32 | Self::F32 => 32,
            Self::I64 | Self::F64 => 64,
        }
    }
}

impl Storage {
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::S8 => 1,
            Self::U16 | Self::S16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// The type that elements are loaded to and stored from.
    pub fn register(self) -> Type {
        match self {
            Self::U8 | Self::S8 | Self::U16 | Self::S16 | Self::I32 => Type::I32,
            Self::I64 => Type::I64,
            Self::Bf16 | Self::F32 => Type::F32,
            Self::F64 => Type::F64,
        }
    }
}

impl Unary {
    /// The type of the result, for an operand of type `operand`.
    pub(crate) fn result(self, operand: Type) -> Type {
        match self {
            Self::EncodeF16 => Type::I32,
            Self::DecodeF16 => Type::F32,
            _ => operand,
        }
    }
}

impl Binary {
    /// The type of the second operand, for a first of type `first`.
    pub(crate) fn second_operand(self, first: Type) -> Type {
        if matches!(self, Self::ShiftLeft | Self::ShiftRight | Self::ShiftRightUnsigned) { Type::I32 } else { first }
    }
}

impl MmaInput {
    /// How many values one fragment holds.
    pub fn per_fragment(self) -> usize {
        if self == Self::Tf32 { 1 } else { 2 }
    }
}

impl Mma {
    pub fn operands(&self) -> impl Iterator<Item = Reg> {
        self.lhs.into_iter().chain(self.rhs).chain(self.addend)
    }
}

impl Expr {
    pub fn operands(&self) -> Regs {
        match *self {
            Self::Constant(_) | Self::Thread | Self::Block | Self::Scalar(_) => smallvec![],
            Self::Copy(a) | Self::Unary(_, a) | Self::Convert { value: a, .. } | Self::Bitcast(a) => smallvec![a],
            Self::Binary(_, a, b) | Self::Compare(_, a, b) | Self::Fragment(_, a, b) => smallvec![a, b],
            Self::Fma(a, b, c) | Self::Select(a, b, c) => smallvec![a, b, c],
        }
    }
}
