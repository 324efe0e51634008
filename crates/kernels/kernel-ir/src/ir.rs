//! The definition of a kernel.

use cranelift_entity::{PrimaryMap, entity_impl};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{Specialisation, TileStatement, WarpStatement, encoding};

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
    /// Logical on a predicate, and bitwise on an integer.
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
    /// The same unit's `tanh`, which keeps subnormals. NVIDIA promises a relative error of at most 2^-11.
    TanhApprox,
    /// F32 to an I32 that holds the nearest f8e4m3fn in its low byte, and zeros above. An overflow gives a NaN. These
    /// three conversions are only for kernels that may use `Exp2Approx`.
    EncodeE4m3,
    /// The same for f8e5m2, where an overflow gives an infinity.
    EncodeE5m2,
    /// The f8e4m3fn in the low byte of an I32, as `EncodeF16` would encode its value.
    E4m3ToF16,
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

/// Compares two integers or two floats. Integers are signed unless the name says otherwise. If either float is a NaN,
/// only `Ne` holds.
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
    /// `Select(condition, on_true, on_false)`, for values of any type, predicates included.
    Select(Reg, Reg, Reg),
    /// Converts between two different types, neither a predicate. `signed` describes the source if that is an integer,
    /// and otherwise the result. A float result is rounded to nearest even. A float becomes an integer by truncation
    /// and saturation, and a NaN becomes 0.
    Convert {
        value: Reg,
        signed: bool,
    },
    /// Reinterprets an integer as a float of the same width, or the reverse.
    Bitcast(Reg),
    /// Packs one I32 register of an operand of the tensor cores. For Bf16 it rounds two F32 to the nearest. For TF32 it
    /// rounds the first F32 and ignores the second. For F16 it packs two results of `EncodeF16`.
    Fragment(MmaInput, Reg, Reg),
}

/// A type that the tensor cores multiply. Only a [tile matmul](crate::TileMatmul) takes those of 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MmaInput {
    Tf32,
    Bf16,
    F16,
    /// The two 8-bit floats need sm_89.
    E4m3,
    E5m2,
    S8,
    U8,
}

/// PTX's `mma.sync`, from sm_80 on: all 32 threads of a warp compute `result = lhs × rhs + addend`, with M = 16, N = 8,
/// and a K dimension of eight [fragments](Expr::Fragment), which is 8 values of TF32 or 16 of a 16-bit type.
///
/// Thread `4g + t` holds these (row, column) places, with K counted in fragments:
/// - `lhs`: (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4).
/// - `rhs`: (t, g) and (t + 4, g).
/// - `addend` and `result`: (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
///
/// The accumulator is F32, and the device chooses the order of the additions.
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
    /// Combines a value into an I32 or I64 element, by an op whose order does not matter. Any number of threads may do
    /// so at once, but none may load or store the element meanwhile.
    Atomic(Binary, Address, Reg),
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
        #[serde(deserialize_with = "encoding::nested")]
        then: Vec<Statement>,
        #[serde(deserialize_with = "encoding::nested")]
        otherwise: Vec<Statement>,
    },
    /// Repeats until a `BreakIf`. The generator has already unrolled it as far as it should be.
    Loop(#[serde(deserialize_with = "encoding::nested")] Vec<Statement>),
    /// Leaves the loop if the predicate holds. It stands directly in the loop's body, and never inside an `If`.
    BreakIf(Reg),
    /// Allowed only in a kernel that has [`Kernel::resident_blocks`].
    Tile(TileStatement),
    /// Allowed only in a kernel that has [`Kernel::specialisation`].
    Warp(WarpStatement),
    /// Orders the accesses to memory among the threads of each warp. All of the block's threads must reach it, but a
    /// warp does not wait for the others.
    WarpBarrier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Access {
    /// Nothing writes the memory during the launch.
    Read,
    /// As `Read`, and the thunk just before this launch does not write the memory either.
    ///
    /// A kernel that [starts early](Kernel::starts_early) may therefore load from it while that thunk is still running:
    /// these are its *early loads*. Only one thunk can be running then, as all earlier ones have ended. The usual
    /// example is a matmul that loads its weights while the previous kernel computes its activations.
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

/// Makes one launch do the work of `count` launches of the same code on different buffers.
///
/// Each segment has an equal share of the buffers, which the body numbers from zero, and a run of `blocks` blocks,
/// which [`Expr::Block`] numbers from zero.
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
    /// Whether it uses programmatic dependent launch, on a card that has it: it may start before the previous kernel
    /// has ended, and waits for that one before it touches any memory but [`Access::EarlyRead`] buffers. In return it
    /// cannot use non-coherent loads (`ld.global.nc`), which the assembler schedules more freely.
    pub starts_early: bool,
    /// Whether it is predicted to take only microseconds. On a GPU, such a kernel lets the next one start as soon as
    /// its own wait is over. On a CPU, it avoids AVX-512.
    pub is_short_running: bool,
    pub buffers: Vec<Buffer>,
    /// The large buffers whose elements it reads only once, as a decoder's matmul does its weights.
    pub streamed: Vec<u32>,
    /// Whether those are the first to be evicted from the L2 cache.
    pub evicts_streamed: bool,
    /// The buffers whose elements many of its threads read. They must not be [`Access::EarlyRead`], because an early
    /// load bypasses the L1 cache.
    pub reread: Vec<u32>,
    /// Whether the last [`Kernel::PREFETCHED_RANGES`] buffers are there only to be prefetched for later kernels. As
    /// many of the last scalars give their sizes in bytes. A GPU runs [more blocks](Kernel::prefetching_blocks) for
    /// that.
    pub prefetches: bool,
    /// A kernel with segments runs only on a GPU, and takes no scalars.
    pub segments: Option<Segments>,
    /// How many I64 arguments follow the buffers.
    pub scalars: u32,
    pub shared: Vec<SharedArray>,
    /// In a kernel that works on tiles, how many blocks must fit in a multiprocessor. Such a kernel is given its shared
    /// memory at launch, so it may take as much as the card has.
    pub resident_blocks: Option<u32>,
    /// A kernel that has this also has `resident_blocks`, and no block-wide [`Statement::Barrier`].
    pub specialisation: Option<Specialisation>,
    #[serde(with = "encoding::as_list")]
    pub registers: PrimaryMap<Reg, Type>,
    pub body: Vec<Statement>,
}

impl Kernel {
    /// Enough for packed weights with their scales and zero points.
    pub const PREFETCHED_RANGES: usize = 3;
    /// What one prefetch brings into the cache.
    pub const PREFETCHED_LINE_BYTES: usize = 128;

    /// The blocks that only prefetch, which follow those of the launch. From 32 to 132 were measured to be as good.
    pub fn prefetching_blocks(&self) -> u32 {
        if self.prefetches { 32 } else { 0 }
    }

    /// How many buffers the body can name.
    pub fn buffers_in_segment(&self) -> usize {
        self.buffers.len() / self.segments.map_or(1, |segments| segments.count as usize)
    }

    /// For each buffer, whether the kernel stores to it. That is not so for an input that is [`Access::ReadWrite`] only
    /// because a result may be given its address.
    pub fn stores(&self) -> Vec<bool> {
        let mut stores = vec![false; self.buffers_in_segment()];
        let mut note = |array| {
            if let Array::Global(index) = array
                && let Some(is_stored) = stores.get_mut(index as usize)
            {
                *is_stored = true;
            }
        };
        self.body.iter().for_each(|statement| statement.visit_stores(&mut note));
        stores.into_iter().cycle().take(self.buffers.len()).collect()
    }

    /// All the shared memory that a block takes, with the padding between its arrays.
    pub fn shared_bytes(&self) -> usize {
        let padded = |array: &SharedArray| (array.length as usize * array.storage.bytes()).next_multiple_of(16);
        if self.resident_blocks.is_some() { self.dynamic_shared_bytes() } else { self.shared.iter().map(padded).sum() }
    }

    /// The shared memory to give at launch: the arrays, and then the barrier objects.
    pub fn dynamic_shared_bytes(&self) -> usize {
        let barriers = self.specialisation.as_ref().map_or(0, |specialisation| specialisation.barriers.len());
        self.dynamic_array_bytes() + barriers * Specialisation::BARRIER_BYTES
    }

    /// The arrays' part of that, in which each starts at a multiple of 1,024 bytes. Barrier objects follow the last at
    /// once.
    pub fn dynamic_array_bytes(&self) -> usize {
        let padding = |last: &SharedArray| {
            last.dynamic_bytes() - (last.length as usize * last.storage.bytes()).next_multiple_of(16)
        };
        let reclaimed = self.shared.last().filter(|_| self.specialisation.is_some()).map_or(0, padding);
        self.resident_blocks
            .map_or(0, |_| self.shared.iter().map(SharedArray::dynamic_bytes).sum::<usize>() - reclaimed)
    }

    /// The blocks in a cluster.
    pub fn cluster(&self) -> u32 {
        self.specialisation.as_ref().map_or(1, |specialisation| specialisation.cluster)
    }

    pub fn tensor_maps(&self) -> &[crate::TensorMap] {
        self.specialisation.as_ref().map_or(&[], |specialisation| &specialisation.tensor_maps)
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
            Self::EncodeF16 | Self::EncodeE4m3 | Self::EncodeE5m2 => Type::I32,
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
        4 / self.bytes()
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Tf32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::E4m3 | Self::E5m2 | Self::S8 | Self::U8 => 1,
        }
    }

    /// The type in which the products are summed. Integer sums wrap.
    pub fn accumulator(self) -> Type {
        if matches!(self, Self::S8 | Self::U8) { Type::I32 } else { Type::F32 }
    }

    /// Whether one matmul can have an operand of each.
    pub fn goes_with(self, other: Self) -> bool {
        self == other || (self.bytes() == 1 && other.bytes() == 1 && self.accumulator() == other.accumulator())
    }
}

impl Mma {
    pub fn operands(&self) -> impl Iterator<Item = Reg> {
        self.lhs.into_iter().chain(self.rhs).chain(self.addend)
    }
}

impl Statement {
    /// Visits each array that it, or a statement within it, stores to.
    pub(crate) fn visit_stores(&self, visit: &mut impl FnMut(Array)) {
        match self {
            Self::Store(address, _) | Self::Atomic(_, address, _) => visit(address.array),
            Self::Warp(WarpStatement::Add(addend)) => visit(addend.to.array),
            Self::Warp(WarpStatement::ChangeTurn { ended, .. }) => visit(ended.flag.array),
            Self::If { then, otherwise, .. } => {
                then.iter().chain(otherwise).for_each(|inner| inner.visit_stores(visit))
            }
            Self::Loop(body) => body.iter().for_each(|inner| inner.visit_stores(visit)),
            _ => {}
        }
    }
}

impl Expr {
    pub fn with_operands(self, mut replace: impl FnMut(Reg) -> Reg) -> Self {
        match self {
            Self::Constant(_) | Self::Thread | Self::Block | Self::Scalar(_) => self,
            Self::Copy(a) => Self::Copy(replace(a)),
            Self::Unary(op, a) => Self::Unary(op, replace(a)),
            Self::Convert { value, signed } => Self::Convert { value: replace(value), signed },
            Self::Bitcast(a) => Self::Bitcast(replace(a)),
            Self::Binary(op, a, b) => Self::Binary(op, replace(a), replace(b)),
            Self::Compare(comparison, a, b) => Self::Compare(comparison, replace(a), replace(b)),
            Self::Fragment(input, a, b) => Self::Fragment(input, replace(a), replace(b)),
            Self::Fma(a, b, c) => Self::Fma(replace(a), replace(b), replace(c)),
            Self::Select(a, b, c) => Self::Select(replace(a), replace(b), replace(c)),
        }
    }

    pub fn operands(&self) -> Regs {
        match *self {
            Self::Constant(_) | Self::Thread | Self::Block | Self::Scalar(_) => smallvec![],
            Self::Copy(a) | Self::Unary(_, a) | Self::Convert { value: a, .. } | Self::Bitcast(a) => smallvec![a],
            Self::Binary(_, a, b) | Self::Compare(_, a, b) | Self::Fragment(_, a, b) => smallvec![a, b],
            Self::Fma(a, b, c) | Self::Select(a, b, c) => smallvec![a, b, c],
        }
    }
}
