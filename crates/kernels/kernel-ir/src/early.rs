//! Finds the loads that could be issued at a kernel's very start, and moves them there.
//!
//! Loads are grouped in *waves* by how many other loads their addresses wait for. In `x[i]` and `y[index[i]]`, the loads
//! of `x` and `index` are in wave 0, and that of `y` is in wave 1. The loads of one wave are in flight together.

use cranelift_entity::SecondaryMap;

use crate::{Access, Array, Kernel, Reg, Statement};

/// The most bytes that a thread loads ahead of a barrier, a loop or a shuffle. They occupy registers until they are used.
const MOST_ADVANCED_BYTES: usize = 96;

/// A load from global memory that is outside every loop and branch.
#[derive(Clone, Copy)]
pub struct EarlyLoad {
    /// Its index in [`Kernel::body`].
    pub position: usize,
    pub access: Access,
    /// The bytes that it loads, counted as at least one register.
    pub bytes: usize,
    /// How many loads, one after another, its address waits for.
    pub wave: u32,
}

impl Kernel {
    /// For each statement of the body, the wave in which it would run if the loads that `admit` accepts, and the
    /// arithmetic of their addresses, came first.
    pub fn waves(&self, mut admit: impl FnMut(EarlyLoad) -> bool) -> Vec<Option<u32>> {
        let mut waves = vec![None; self.body.len()];
        // The statement that defines each register that could be early, and the first wave that could use it.
        let mut sources = SecondaryMap::<Reg, Option<(usize, u32)>>::new();
        for (position, statement) in self.body.iter().enumerate() {
            match statement {
                Statement::Let(reg, expr) => {
                    let wave = expr.operands().iter().try_fold(0, |wave, &operand| Some(sources[operand]?.1.max(wave)));
                    sources[*reg] = wave.map(|wave| (position, wave));
                }
                Statement::Load(values, address) => {
                    let (Array::Global(buffer), Some((_, wave))) = (address.array, sources[address.index]) else {
                        continue;
                    };
                    let buffer = self.buffers[buffer as usize];
                    let bytes = (values.len() * buffer.storage.bytes()).max(4);
                    if admit(EarlyLoad { position, access: buffer.access, bytes, wave }) {
                        waves[position] = Some(wave);
                        values.iter().for_each(|&value| sources[value] = Some((position, wave + 1)));
                        let mut pending = vec![address.index];
                        while let Some((position, wave)) = pending.pop().and_then(|reg| sources[reg]) {
                            if let (None, Statement::Let(_, expr)) = (waves[position], &self.body[position]) {
                                waves[position] = Some(wave);
                                pending.extend(expr.operands());
                            }
                        }
                    }
                }
                _ => {}
            }
        }
        waves
    }

    /// Moves loads ahead of barriers and loops, so that a kernel too small to hide their latency waits only once.
    pub fn advance_loads(&mut self) {
        let is_wait = |statement: &Statement| {
            matches!(
                statement,
                Statement::Barrier | Statement::WarpBarrier | Statement::Loop(_) | Statement::Shuffle { .. }
            )
        };
        let Some(first_wait) = self.body.iter().position(is_wait) else { return };
        let first_store = self.body.iter().position(stores_globally).unwrap_or(self.body.len());
        let mut advanced = 0;
        let waves = self.waves(|load| {
            advanced += if load.position > first_wait { load.bytes } else { 0 };
            advanced <= MOST_ADVANCED_BYTES && (load.access != Access::ReadWrite || load.position < first_store)
        });
        let mut statements: Vec<_> = waves.into_iter().zip(std::mem::take(&mut self.body)).collect();
        statements.sort_by_key(|(wave, _)| wave.unwrap_or(u32::MAX));
        self.body = statements.into_iter().map(|(_, statement)| statement).collect();
    }
}

fn stores_globally(statement: &Statement) -> bool {
    let mut stores = false;
    statement.visit_stores(&mut |array| stores |= matches!(array, Array::Global(_)));
    stores
}
