//! Code for one core, in SSA form: integers in scalar registers, and vectors of the processor's own width.
//!
//! Each op is about one instruction on every processor. Floats live only in vectors. A predicate is an integer that is
//! all ones or all zeros.

use cranelift_entity::{PrimaryMap, entity_impl};
use ferrox_kernel_ir::{Comparison, Storage, Type};
use smallvec::SmallVec;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "v");

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Block(u32);
entity_impl!(Block, "block");

pub type Values = SmallVec<[Value; 4]>;

/// The words of the widest vector. A narrower one has the first of them.
pub type Words = [u32; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    Nearest,
    Down,
    Up,
    TowardZero,
}

/// Which elements a load or a store touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Addressing {
    /// One element. A vector load puts it in every lane, and a vector store takes it from the first.
    One,
    /// A whole vector of neighbouring elements.
    Contiguous,
    /// Neighbouring elements of 32 or 64 bits, under a mask.
    Masked,
    /// Elements of 32 or 64 bits at a vector of indices as wide as they are, under a mask. Only loaded.
    Gathered,
}

/// A load or a store. Its operands are a pointer, a signed index, a mask if its addressing has one, and any value to
/// store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// Always an integer storage: floats are moved as their bits.
    pub storage: Storage,
    pub addressing: Addressing,
    /// In bytes.
    pub offset: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A block's parameter.
    Parameter,
    /// A scalar, zero-extended. Constants belong to no block.
    Constant(u64),
    /// The vector that is at this place in [`Function::patterns`].
    Pattern(usize),
    Add,
    Sub,
    /// Not on vectors of I64.
    Mul,
    And,
    Or,
    Xor,
    ShiftLeft,
    /// Signed on all but vectors of I64.
    ShiftRight {
        signed: bool,
    },
    /// On floats and on scalars.
    Div {
        signed: bool,
    },
    /// Compares and selects: `if a < b { c } else { d }` for `Lt` and the operands `[a, b, c, d]`. Vectors of integers
    /// have only `Eq` and `Lt`. A vector's type is that of the comparison.
    Choose(Comparison),
    Load(Access),
    Store(Access),

    // On scalars.
    Rem {
        signed: bool,
    },
    MulHigh,
    TrailingZeros,
    /// Extends an I32 to an I64, or truncates an I64 to an I32.
    Resize {
        signed: bool,
    },

    // On vectors.
    /// The unsigned product of the low halves of lanes of I64.
    MulWide,
    /// On I32, or on floats, where it gives the second operand unless the first is less.
    Min {
        signed: bool,
    },
    Max {
        signed: bool,
    },
    Sqrt,
    Round(Rounding),
    Fma,
    /// Gives a vector of predicates. It has the same comparisons as `Choose`.
    Compare(Comparison),
    /// I32 to F32.
    ToFloat,
    /// F32 to I32, by truncation. A NaN or a number that is too great gives anything; one too low, the least.
    ToInteger,
    /// The low half of a vector, from I32 to I64 or from F32 to F64.
    Widen {
        signed: bool,
    },
    /// F64 to F32, into the low half.
    Demote,
    /// The words of the first operand that the second names by its low bits. Without masks, that must be a pattern.
    Permute,

    // Between scalars and vectors.
    Splat,
    First,
    /// Compares two vectors of a 32-bit type, and gives a scalar with one bit for each lane.
    Test(Comparison, Type),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    /// Never a predicate. Vectors have no type of their own, so for one this says only how the op sees its lanes.
    pub ty: Type,
    pub is_vector: bool,
    pub operands: Values,
}

#[derive(Clone, Default)]
pub enum Exit {
    #[default]
    Return,
    Jump(Block, Vec<Value>),
    /// Goes to the first block if the comparison of two scalars holds, and otherwise to the second. Neither block has
    /// another predecessor.
    Branch(Comparison, [Value; 2], [Block; 2]),
}

#[derive(Default)]
pub struct BlockData {
    pub parameters: Vec<Value>,
    pub body: Vec<Value>,
    pub exit: Exit,
    /// Whether it rarely runs, and so should be placed away from the hot path.
    pub is_cold: bool,
}

/// The first block's parameters are a pointer to the kernel's arguments, one to scratch memory, and the block's index.
pub struct Function {
    pub vector_bytes: usize,
    pub nodes: PrimaryMap<Value, Node>,
    pub blocks: PrimaryMap<Block, BlockData>,
    pub patterns: Vec<Words>,
    /// A multiple of the widest vector's size.
    pub scratch_bytes: usize,
}

impl Op {
    pub fn is_constant(self) -> bool {
        matches!(self, Self::Constant(_) | Self::Pattern(_))
    }
}

impl Exit {
    pub fn successors(&self) -> &[Block] {
        match self {
            Self::Return => &[],
            Self::Jump(target, _) => std::slice::from_ref(target),
            Self::Branch(_, _, targets) => targets,
        }
    }
}

/// The bits of a constant of an integer type, as a signed number.
pub fn signed(bits: u64, ty: Type) -> i64 {
    if ty.bits() == 32 { i64::from(bits as i32) } else { bits as i64 }
}
