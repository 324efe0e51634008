//! The ops. Unless its comment says otherwise, an op means what the StableHLO op of its name means.

use smallvec::SmallVec;

use crate::attributes::*;
use crate::grid::{Access, AccessKind, Grid};
use crate::{
    Attention, Callee, Collective, Dims, ElementType, Gemm, Literal, Manual, RaggedDot, Region, Sharding, Slicing,
    Space, TensorType, Transfer,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Parameter(usize, TensorType),
    Constant(Literal),
    /// Memory of its own for an array that is written before it is read.
    Undefined(TensorType),
    Iota {
        ty: TensorType,
        axis: usize,
    },

    // Elementwise: all operands have the result's shape.
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare {
        direction: Direction,
        total_order: bool,
    },
    Select,
    /// `a * b + c`, rounded once.
    Fma,
    /// Floats become integers by truncation and saturation, and NaN becomes 0.
    Convert(ElementType),
    /// Elementwise only between types of one width; otherwise the narrower side has one more axis.
    Bitcast(ElementType),
    ReducePrecision {
        exponent_bits: u32,
        mantissa_bits: u32,
    },

    /// `axes` gives the result's axis for each of the operand's.
    Broadcast {
        dims: Dims,
        axes: Dims,
    },
    Reshape(Dims),
    Transpose(Dims),
    Slice(Vec<SliceAxis>),
    Reverse(Dims),
    /// Every position of an unpadded window, as a view: the axes of positions, then the axes of the window.
    Windows(Vec<WindowAxis>),
    Pad(Vec<PadAxis>),
    Concatenate(usize),
    DynamicSlice(Dims),
    DynamicUpdateSlice,
    Gather {
        indexing: Box<Indexing>,
        sizes: Dims,
    },

    /// Takes the inputs, then as many initial values, which may be combined in any number of times.
    Reduce {
        axes: Dims,
        body: Region,
    },
    ReduceWindow {
        window: Vec<WindowAxis>,
        body: Region,
    },
    SelectAndScatter {
        window: Vec<WindowAxis>,
        select: Region,
        scatter: Region,
    },
    /// Updates that collide are applied in the order of their indices, unless the body is a [`crate::Monoid`].
    Scatter {
        indexing: Box<Indexing>,
        unique: bool,
        body: Region,
    },
    /// The core form of scatter. Takes `n` targets, s32 or s64 offsets `[lanes, steps]`, and `n` values of that shape.
    /// Each lane, step by step, replaces the element at its flat offset by `body(element, value)`, or skips a step
    /// whose offset is outside the target. No two lanes may touch one element, unless there is one step, the body
    /// [is atomic](crate::Monoid::is_atomic), and a GPU runs it in a kernel of its own.
    Update(Region),
    /// Takes `n` initial values `[segments, width]`, `n` inputs `[rows, width]`, and s32 starts and ends `[segments]`
    /// within `0..=rows`. Reduces rows `start..end` of the inputs, in order, into each segment's initial values.
    SegmentedReduce(Region),
    /// Always stable.
    Sort {
        axis: usize,
        comparator: Region,
    },
    /// The greatest `k` along the last axis in total order, earliest first among equals, and their s32 indices.
    TopK(usize),

    Dot(Box<Dot>),
    RaggedDot(RaggedDot),
    /// Neighbouring elements of an array, which a library reads where they lie.
    Part(Box<Part>),
    Attention(Box<Attention>),
    Convolution(Box<Convolution>),
    Fft {
        kind: FftKind,
        lengths: Dims,
    },
    /// The forward Fourier transform along the middle axis of three, with a pass for each radix. It takes the real and the
    /// imaginary parts, and gives them. With several radices it also takes the twiddle factors, as `[count, 2]`: for each
    /// pass but the first, each point of a butterfly but the first, and each frequency so far.
    Dft(Dims),
    /// The other triangle of the result is zero; a matrix that is not positive definite gives NaNs.
    Cholesky {
        lower: bool,
    },
    TriangularSolve(TriangularSolve),
    Linalg(Linalg),
    /// A call to a library, which takes and gives the types of the callee's signature.
    Call(Box<Callee>),
    RngBits {
        algorithm: RngAlgorithm,
        ty: TensorType,
    },

    /// Takes the carries, then invariants. Both regions take all of those; the body and the op return the carries.
    While {
        condition: Region,
        body: Region,
    },
    /// A `While` that runs `count` times.
    Repeat {
        count: u64,
        body: Region,
    },
    /// Takes an s32 index, then the arguments of every branch. An index out of range picks the last branch.
    Case(Vec<Region>),
    /// The region, computed by one kernel.
    Fusion(Region),
    /// A [`Op::Fusion`] of each of `count` equal runs of operands, all computed by one launch.
    Batch {
        count: usize,
        body: Region,
    },
    /// The region, loops and all, for each slice of the arrays, computed by one kernel.
    Slices {
        slicing: Box<Slicing>,
        body: Region,
    },
    /// A `Repeat` of `steps` iterations, computed by one kernel whose blocks each take a `tile` of the carries.
    Stencil {
        steps: u64,
        tile: Dims,
        body: Region,
    },
    Grid(Box<Grid>),
    /// Only in the body of a grid.
    Access(Box<Access>),
    /// Its operand, to be tiled so. Like `Manual`, it is gone once a program has been partitioned.
    Shard(Box<Sharding>),
    /// The region, run by each device on its own parts of the operands.
    Manual {
        manual: Box<Manual>,
        body: Region,
    },
    /// Its operand, in that memory. Unless it `is_there`, as an argument may be, it must be copied. The `offload` pass
    /// replaces these with [`Transfer`]s.
    Place {
        space: Space,
        is_there: bool,
    },
    /// Returns its operands, and no rewrite sees through it.
    Barrier,
    AfterAll,
    /// Hands arrays to the host. Takes them and a token; returns a token.
    Send {
        channel: i64,
    },
    /// Takes a token; returns arrays from the host, and a token.
    Recv {
        channel: i64,
        types: Vec<TensorType>,
    },
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Parameter(..) => "parameter",
            Self::Constant(_) => "constant",
            Self::Undefined(_) => "undefined",
            Self::Iota { .. } => "iota",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare { .. } => "compare",
            Self::Select => "select",
            Self::Fma => "fma",
            Self::Convert(_) => "convert",
            Self::Bitcast(_) => "bitcast-convert",
            Self::ReducePrecision { .. } => "reduce-precision",
            Self::Broadcast { .. } => "broadcast",
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Slice(_) => "slice",
            Self::Reverse(_) => "reverse",
            Self::Windows(_) => "windows",
            Self::Pad(_) => "pad",
            Self::Concatenate(_) => "concatenate",
            Self::DynamicSlice(_) => "dynamic-slice",
            Self::DynamicUpdateSlice => "dynamic-update-slice",
            Self::Gather { .. } => "gather",
            Self::Reduce { .. } => "reduce",
            Self::ReduceWindow { .. } => "reduce-window",
            Self::SelectAndScatter { .. } => "select-and-scatter",
            Self::Scatter { .. } => "scatter",
            Self::Update(_) => "update",
            Self::SegmentedReduce(_) => "segmented-reduce",
            Self::Sort { .. } => "sort",
            Self::TopK(_) => "topk",
            Self::Dot(_) => "dot",
            Self::RaggedDot(_) => "ragged-dot",
            Self::Part(_) => "part",
            Self::Attention(_) => "attention",
            Self::Convolution(_) => "convolution",
            Self::Fft { .. } => "fft",
            Self::Dft(_) => "dft",
            Self::Cholesky { .. } => "cholesky",
            Self::TriangularSolve(_) => "triangular-solve",
            Self::Linalg(op) => op.name(),
            Self::Call(callee) => callee.name(),
            Self::RngBits { .. } => "rng-bit-generator",
            Self::While { .. } => "while",
            Self::Repeat { .. } => "repeat",
            Self::Case(_) => "conditional",
            Self::Fusion(_) => "fusion",
            Self::Batch { .. } => "batch",
            Self::Slices { .. } => "slices",
            Self::Stencil { .. } => "stencil",
            Self::Grid(_) => "grid",
            Self::Access(_) => "access",
            Self::Shard(_) => "sharding-constraint",
            Self::Manual { .. } => "manual-computation",
            Self::Place { .. } => "place",
            Self::Barrier => "opt-barrier",
            Self::AfterAll => "after-all",
            Self::Send { .. } => "send",
            Self::Recv { .. } => "recv",
        }
    }

    /// Whether each element of the result comes from the same element of each operand. See also [`Op::Bitcast`].
    pub fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Unary(_) | Binary(_) | Compare { .. } | Select | Fma | Convert(_) | Bitcast(_) | ReducePrecision { .. }
        )
    }

    /// Whether the op only presents the elements of its one operand at other, static indices.
    pub fn is_view(&self) -> bool {
        use Op::*;
        matches!(self, Broadcast { .. } | Reshape(_) | Transpose(_) | Slice(_) | Reverse(_) | Windows(_))
    }

    /// Whether the op runs its regions on whole arrays, as programs of their own.
    pub fn is_control_flow(&self) -> bool {
        self.is_loop() || matches!(self, Self::Case(_))
    }

    pub fn is_loop(&self) -> bool {
        matches!(self, Self::While { .. } | Self::Repeat { .. })
    }

    pub fn callee(&self) -> Option<&Callee> {
        if let Self::Call(callee) = self { Some(callee) } else { None }
    }

    pub fn is_matmul(&self) -> bool {
        matches!(self, Self::Dot(_) | Self::RaggedDot(_))
    }

    pub fn gemm(&self) -> Option<&Gemm> {
        if let Callee::Gemm(gemm) = self.callee()? { Some(gemm) } else { None }
    }

    pub fn collective(&self) -> Option<&Collective> {
        if let Callee::Collective(collective) = self.callee()? { Some(collective) } else { None }
    }

    pub fn transfer(&self) -> Option<&Transfer> {
        if let Callee::Transfer(transfer) = self.callee()? { Some(transfer) } else { None }
    }

    /// Whether the op decides which memory an array lies in. To merge two of these, or to move one out of a loop, would
    /// keep the array on the device for longer than the program asks.
    pub fn places_an_array(&self) -> bool {
        matches!(self, Self::Place { .. }) || self.transfer().is_some()
    }

    /// Whether the op must run, once and in order, even if nothing uses its results.
    pub fn has_effects(&self) -> bool {
        match self {
            Self::Send { .. } | Self::Recv { .. } => true,
            Self::Call(callee) => callee.has_effects(),
            Self::Access(access) => access.kind != AccessKind::Read,
            _ => self.regions().iter().any(|region| region.has_effects()),
        }
    }

    pub fn regions(&self) -> SmallVec<[&Region; 2]> {
        match self {
            Self::Attention(op) => op.regions().collect(),
            op => regions_of!(op),
        }
    }

    pub fn regions_mut(&mut self) -> SmallVec<[&mut Region; 2]> {
        match self {
            Self::Attention(op) => op.regions_mut().collect(),
            op => regions_of!(op),
        }
    }
}

macro_rules! regions_of {
    ($op:expr) => {
        match $op {
            Op::Reduce { body, .. }
            | Op::ReduceWindow { body, .. }
            | Op::Scatter { body, .. }
            | Op::Sort { comparator: body, .. }
            | Op::Repeat { body, .. }
            | Op::Batch { body, .. }
            | Op::Slices { body, .. }
            | Op::Stencil { body, .. }
            | Op::Manual { body, .. }
            | Op::Update(body)
            | Op::SegmentedReduce(body)
            | Op::Fusion(body) => [body].into_iter().collect(),
            Op::SelectAndScatter { select: first, scatter: second, .. }
            | Op::While { condition: first, body: second } => [first, second].into(),
            Op::Case(branches) => SmallVec::from_iter(branches),
            _ => SmallVec::new(),
        }
    };
}
use regions_of;
