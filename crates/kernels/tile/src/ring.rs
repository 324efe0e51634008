//! A ring of stages in shared memory, which producers fill and consumers empty in the same order.
//!
//! Each stage has two barrier objects. Producers wait for *empty* and arrive at *full*; consumers do the reverse.

use ferrox_kernel_ir::{BarrierObject, Binary, Builder, Comparison, Reg, Type, Variable, WarpStatement};

#[derive(Clone, Copy)]
pub struct Ring {
    stages: usize,
    full: u32,
    empty: u32,
}

/// One use of a stage.
#[derive(Clone, Copy)]
pub struct Turn {
    pub stage: Reg,
    /// That of the number of times that the stage has been used before.
    pub parity: Reg,
}

/// A warp's next turn.
pub struct Cursor {
    stages: usize,
    stage: Variable,
    parity: Variable,
}

impl Ring {
    /// `arrivals` are those that make a stage full, and those that make it empty.
    pub fn new(b: &mut Builder, stages: usize, arrivals: [usize; 2]) -> Self {
        let [full, empty] = arrivals.map(|arrivals| b.barrier_objects(stages, arrivals));
        Self { stages, full, empty }
    }

    pub fn cursor(self, b: &mut Builder) -> Cursor {
        let zero = b.int(Type::I32, 0);
        Cursor { stages: self.stages, stage: b.variable(zero), parity: b.variable(zero) }
    }

    pub fn full(self, stage: Reg) -> BarrierObject {
        BarrierObject { index: stage, offset: self.full }
    }

    pub fn empty(self, stage: Reg) -> BarrierObject {
        BarrierObject { index: stage, offset: self.empty }
    }

    pub fn await_full(self, b: &mut Builder, turn: Turn) {
        b.warp(WarpStatement::Wait(self.full(turn.stage), turn.parity));
    }

    /// Waits until the consumers have ended the stage's previous turn.
    pub fn await_empty(self, b: &mut Builder, turn: Turn) {
        let previous = b.binary_with(Binary::Xor, turn.parity, 1);
        b.warp(WarpStatement::Wait(self.empty(turn.stage), previous));
    }
}

impl Cursor {
    /// Returns the next turn, and moves past it.
    pub fn take(&self, b: &mut Builder) -> Turn {
        let turn = Turn { stage: b.get(self.stage), parity: b.get(self.parity) };
        let (next, zero) = (b.binary_with(Binary::Add, turn.stage, 1), b.int(Type::I32, 0));
        let (wraps, flipped) =
            (b.compare_with(Comparison::Eq, next, self.stages as i64), b.binary_with(Binary::Xor, turn.parity, 1));
        let (stage, parity) = (b.select(wraps, zero, next), b.select(wraps, flipped, turn.parity));
        b.set(self.stage, stage);
        b.set(self.parity, parity);
        turn
    }
}
