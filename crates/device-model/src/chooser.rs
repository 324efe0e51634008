//! Chooses among legal schedules: the best one, or in a test a pseudo-random one.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// Makes the choices for one kernel. Every candidate that it is offered must give correct results.
///
/// The default takes the best candidate. [`Target::chooser`](crate::Target::chooser) may give one that takes any.
#[derive(Default)]
pub struct Chooser {
    /// The state of the pseudo-random sequence, if there is one.
    random: Option<Cell<u64>>,
}

impl Chooser {
    pub(crate) fn new(seed: Option<u64>, subject: impl Hash) -> Self {
        Self { random: seed.map(|seed| Cell::new(hash((seed, subject)))) }
    }

    pub fn is_random(&self) -> bool {
        self.random.is_some()
    }

    /// Chooses from a list in order of preference. Only a random choice looks past the first candidate.
    pub fn first<T>(&self, candidates: impl IntoIterator<Item = T>) -> Option<T> {
        let Some(state) = &self.random else { return candidates.into_iter().next() };
        let mut candidates: Vec<T> = candidates.into_iter().collect();
        state.set(hash(state.get()));
        let position = state.get().checked_rem(candidates.len() as u64)?;
        Some(candidates.swap_remove(position as usize))
    }

    /// Chooses between the `usual` value and `others`, which may include it.
    pub fn usually<T>(&self, usual: T, others: impl IntoIterator<Item = T>) -> T {
        self.first([usual].into_iter().chain(others)).expect("the usual value is a candidate")
    }

    /// Chooses by predicted cost. Of candidates with equal costs, the first is best.
    pub fn cheapest<T>(&self, candidates: impl IntoIterator<Item = T>, cost: impl Fn(&T) -> f64) -> Option<T> {
        match self.is_random() {
            true => self.first(candidates),
            false => candidates.into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b))),
        }
    }
}

/// The hasher has fixed keys, so this is the same in every process.
fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn without_a_seed_the_best_is_chosen() {
        let chooser = Chooser::new(None, "kernel");
        assert_eq!(chooser.first(3..), Some(3));
        assert_eq!(chooser.usually(7, 0..5), 7);
        assert_eq!(chooser.cheapest([5, -2, 2, 4], |&x: &i32| x.abs().into()), Some(-2));
    }

    #[test]
    fn random_choices_depend_on_the_seed_and_the_subject_alone() {
        let choices = |seed, subject| {
            let chooser = Chooser::new(Some(seed), subject);
            [(); 40].map(|()| chooser.cheapest(0..4, |&x| x.into()).unwrap())
        };
        assert_eq!(choices(1, "kernel"), choices(1, "kernel"));
        assert_ne!(choices(1, "kernel"), choices(2, "kernel"));
        assert_ne!(choices(1, "kernel"), choices(1, "other"));
        assert_eq!(BTreeSet::from(choices(1, "kernel")), BTreeSet::from([0, 1, 2, 3]));
        assert_eq!(Chooser::new(Some(1), "kernel").first(0..0), None);
    }
}
