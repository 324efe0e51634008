//! The libraries' plans, each of which is made once, on whichever thread first asks for it.

use std::hash::Hash;
use std::sync::Arc;

use ferrox_runtime::Result;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

type Slot<Plan> = Arc<OnceCell<Arc<Plan>>>;

/// The plans that a card's programs share. They hold their own, so forgetting these costs only a new search.
pub struct PlanCache<Key, Plan> {
    slots: Mutex<FxHashMap<Key, Slot<Plan>>>,
    capacity: usize,
}

/// The plans of one program.
pub struct HeldPlans<Key, Plan>(FxHashMap<Key, OnceCell<Arc<Plan>>>);

impl<Key: Clone + Eq + Hash, Plan> PlanCache<Key, Plan> {
    pub fn new(capacity: usize) -> Self {
        Self { slots: Mutex::default(), capacity }
    }

    /// Finds the plan, makes it, or waits for the thread that is making it. A failure is not remembered.
    pub fn get(&self, key: &Key, make: impl FnOnce() -> Result<Plan>) -> Result<Arc<Plan>> {
        let mut slots = self.slots.lock();
        if slots.len() >= self.capacity && !slots.contains_key(key) {
            slots.clear();
        }
        let slot = slots.entry(key.clone()).or_default().clone();
        drop(slots);
        slot.get_or_try_init(|| make().map(Arc::new)).cloned()
    }
}

impl<Key: Eq + Hash, Plan> HeldPlans<Key, Plan> {
    pub fn new(keys: impl IntoIterator<Item = Key>) -> Self {
        Self(keys.into_iter().map(|key| (key, OnceCell::new())).collect())
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.keys()
    }

    /// `key` is one of the program's.
    pub fn get(&self, key: &Key, fetch: impl FnOnce() -> Result<Arc<Plan>>) -> Result<&Plan> {
        Ok(self.0[key].get_or_try_init(fetch)?)
    }
}

#[cfg(test)]
mod tests {
    use ferrox_runtime::Error;

    use super::*;

    #[test]
    fn plans_are_shared_until_the_cache_is_full_and_failures_never() {
        let cache = PlanCache::new(2);
        let plan = |key, made| *cache.get(&key, || Ok(made)).unwrap();
        assert!(cache.get(&'a', || Err(Error::internal("no memory"))).is_err());
        assert_eq!([plan('a', 1), plan('b', 2), plan('a', 3), plan('c', 4), plan('a', 5)], [1, 2, 1, 4, 5]);
    }
}
