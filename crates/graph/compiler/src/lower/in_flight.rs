//! Keeps the buffers of a collective or a transfer from reuse while it may still be under way. Reuse would be safe, since
//! the runtime makes a thunk wait for any such call whose slices it disturbs, but it would end the overlap.

use std::collections::VecDeque;

use super::buffers::{BufferId, Buffers};

/// With more, the whole gradients of a sharded model would all be kept until its optimiser read their parts.
const MOST_IN_FLIGHT: usize = 2;

/// The operands and the results of each call, the oldest first. They finish in that order.
#[derive(Default)]
pub struct InFlight(VecDeque<[Vec<BufferId>; 2]>);

impl InFlight {
    pub fn start(&mut self, operands: &[BufferId], results: &[BufferId]) {
        if self.0.len() == MOST_IN_FLIGHT {
            self.0.pop_front();
        }
        self.0.push_back([operands.into(), results.into()]);
    }

    /// Ends those that a reader of `buffers` waits for.
    pub fn read(&mut self, buffers: &[BufferId]) {
        let last = self.0.iter().rposition(|[_, results]| results.iter().any(|result| buffers.contains(result)));
        self.0.drain(..last.map_or(0, |last| last + 1));
    }

    pub fn is_reading(&self, buffer: BufferId) -> bool {
        self.0.iter().any(|[operands, _]| operands.contains(&buffer))
    }

    pub fn keep_alive(&self, buffers: &mut Buffers) {
        self.0.iter().flatten().flatten().for_each(|&id| _ = buffers.slice(id));
    }
}
