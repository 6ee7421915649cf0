//! The plans that have been made for a model's sizes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use crate::Options;

/// A search looks at every plan, so there are at most so many, however small they are.
const MAX_PLANS: usize = 1024;

/// Plans that any thread can find. Beyond its size, those go that were used longest ago. The newest always stays.
pub struct PlanCache<T> {
    entries: RwLock<Vec<Entry<T>>>,
    clock: AtomicU64,
    max_bytes: usize,
}

struct Entry<T> {
    plan: Arc<T>,
    bytes: usize,
    last_used: AtomicU64,
}

impl<T> PlanCache<T> {
    /// An empty one, of the size that [`Options::plan_cache`] sets.
    pub fn new(options: &Options) -> Self {
        Self { entries: RwLock::default(), clock: AtomicU64::new(0), max_bytes: options.plan_cache_bytes() }
    }

    /// The first plan that `fits`. It allocates nothing.
    pub fn find(&self, mut fits: impl FnMut(&T) -> bool) -> Option<Arc<T>> {
        let entries = self.entries.read().unwrap_or_else(PoisonError::into_inner);
        let entry = entries.iter().find(|entry| fits(&entry.plan))?;
        entry.last_used.store(self.clock.fetch_add(1, Relaxed), Relaxed);
        Some(entry.plan.clone())
    }

    /// Adds a plan that takes so many bytes.
    pub fn insert(&self, plan: T, bytes: usize) -> Arc<T> {
        let plan = Arc::new(plan);
        let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        entries.sort_by_key(|entry| entry.last_used.load(Relaxed));
        let mut total = entries.iter().map(|entry| entry.bytes).fold(bytes, usize::saturating_add);
        let mut oldest = 0;
        while oldest < entries.len() && (total > self.max_bytes || entries.len() - oldest >= MAX_PLANS) {
            total -= entries[oldest].bytes;
            oldest += 1;
        }
        let evicted: Vec<_> = entries.drain(..oldest).collect();
        entries.push(Entry { plan: plan.clone(), bytes, last_used: self.clock.fetch_add(1, Relaxed).into() });
        // Freeing plans takes a while, and other threads should not wait for that.
        drop(entries);
        drop(evicted);
        plan
    }

    /// Every plan, from the one that was used longest ago.
    pub fn plans(&self) -> Vec<Arc<T>> {
        let entries = self.entries.read().unwrap_or_else(PoisonError::into_inner);
        let mut plans = Vec::from_iter(entries.iter().map(|entry| (entry.last_used.load(Relaxed), entry.plan.clone())));
        plans.sort_by_key(|(last_used, _)| *last_used);
        plans.into_iter().map(|(_, plan)| plan).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_go_and_the_newest_stays() {
        let cache = PlanCache::new(&Options::new().plan_cache(30));
        let names = || String::from_iter(cache.plans().iter().map(|name| **name));
        "abc".chars().for_each(|name| drop(cache.insert(name, 10)));
        assert!(cache.find(|&name| name == 'a').is_some());
        cache.insert('d', 10);
        assert_eq!(names(), "cad");
        cache.insert('e', 100);
        assert_eq!(names(), "e");
    }
}
