//! Packs temporaries into one allocation, so that those that are never alive together share memory.

use std::collections::{BTreeMap, BTreeSet};

use ferrox_program::ALIGNMENT;
use itertools::Itertools;

/// A buffer is alive from step `first` through step `last`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// The holes below `end`, by start and by length.
#[derive(Default)]
struct Heap {
    lengths: BTreeMap<usize, usize>,
    by_length: BTreeSet<(usize, usize)>,
    end: usize,
}

/// The offset of each buffer, and the size of the arena. Each takes, in its turn, the smallest hole that fits.
pub fn pack(lifetimes: &[Lifetime]) -> (Vec<usize>, usize) {
    let (mut heap, mut offsets) = (Heap::default(), vec![0; lifetimes.len()]);
    let events =
        lifetimes.iter().enumerate().filter(|(_, lifetime)| lifetime.bytes > 0).flat_map(|(index, lifetime)| {
            let largest_first = std::cmp::Reverse(lifetime.bytes.next_multiple_of(ALIGNMENT));
            [(lifetime.first, false, largest_first, index), (lifetime.last, true, largest_first, index)]
        });
    for (_, is_release, std::cmp::Reverse(bytes), index) in events.sorted_unstable() {
        if is_release { heap.release(offsets[index], bytes) } else { offsets[index] = heap.take(bytes) }
    }
    (offsets, heap.end)
}

impl Heap {
    fn take(&mut self, bytes: usize) -> usize {
        let fitting = self.by_length.range((bytes, 0)..).next().map(|&(_, start)| start);
        let at_end = self
            .lengths
            .last_key_value()
            .filter(|&(start, length)| start + length == self.end)
            .map(|(&start, _)| start);
        let start = fitting.or(at_end).unwrap_or(self.end);
        if let Some(spare @ 1..) = self.close(start).checked_sub(bytes) {
            self.open(start + bytes, spare);
        }
        self.end = self.end.max(start.saturating_add(bytes));
        start
    }

    fn release(&mut self, start: usize, bytes: usize) {
        let end = start.saturating_add(bytes) + self.close(start.saturating_add(bytes));
        let before = self.lengths.range(..start).next_back().filter(|&(other, length)| other + length == start);
        let start = before.map_or(start, |(&other, _)| other);
        self.close(start);
        self.open(start, end - start);
    }

    fn open(&mut self, start: usize, length: usize) {
        self.lengths.insert(start, length);
        self.by_length.insert((length, start));
    }

    /// Removes the hole at `start`, if there is one, and returns its length.
    fn close(&mut self, start: usize) -> usize {
        let length = self.lengths.remove(&start).unwrap_or(0);
        self.by_length.remove(&(length, start));
        length
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn buffers_that_are_alive_together_never_overlap() {
        let mut random = SmallRng::seed_from_u64(0);
        for _ in 0..200 {
            let lifetime = |_| {
                let first = random.random_range(0..30);
                Lifetime { bytes: random.random_range(1..3000), first, last: first + random.random_range(0..8) }
            };
            let lifetimes = (0..40).map(lifetime).collect_vec();
            let (offsets, size) = pack(&lifetimes);
            for ((a, &at), (b, &other_at)) in lifetimes.iter().zip(&offsets).tuple_combinations() {
                assert!(a.last < b.first || b.last < a.first || at + a.bytes <= other_at || other_at + b.bytes <= at);
            }
            assert!(
                lifetimes.iter().zip(&offsets).all(|(lifetime, at)| at % ALIGNMENT == 0 && at + lifetime.bytes <= size)
            );
        }
    }

    #[test]
    fn a_chain_needs_room_for_two() {
        let chain = (0..10).map(|step| Lifetime { bytes: 1024, first: step, last: step + 1 }).collect_vec();
        assert_eq!(pack(&chain).1, 2048);
    }
}
