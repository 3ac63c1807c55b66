//! How many requests each task may have in flight. All endpoints share our connections to the Consul agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A watch and a call, which a task may have however full the node is.
const GUARANTEED: usize = 2;

/// A number of requests in flight.
#[derive(Clone, Default)]
pub struct InFlight(Arc<AtomicUsize>);

/// Counts as a request in flight until it is dropped.
pub struct Slot([InFlight; 2]);

impl InFlight {
    pub fn count(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Slot {
    /// `limit` is for all tasks together.
    pub fn take(own: &InFlight, all: &InFlight, limit: usize) -> Option<Self> {
        if !has_room(own.count(), all.count(), limit) {
            return None;
        }
        own.0.fetch_add(1, Relaxed);
        all.0.fetch_add(1, Relaxed);
        Some(Self([own.clone(), all.clone()]))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        for counter in &self.0 {
            counter.0.fetch_sub(1, Relaxed);
        }
    }
}

/// A task may take two thirds of what the others leave, so a greedy one never takes it all.
fn has_room(own: usize, all: usize, limit: usize) -> bool {
    let free = limit.saturating_sub(all);
    own < GUARANTEED || own < 2 * free
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn take_all(all: &InFlight, limit: usize) -> Vec<Slot> {
        let own = InFlight::default();
        std::iter::from_fn(|| Slot::take(&own, all, limit)).collect()
    }

    #[test]
    fn a_greedy_task_leaves_a_third_and_its_slots_come_back() {
        let all = InFlight::default();
        let first = take_all(&all, 120);
        assert_eq!((first.len(), take_all(&all, 120).len()), (80, 27));
        drop(first);
        assert_eq!(all.count(), 0);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_guaranteed_requests_go_past_the_limit(limit in 0..500usize, tasks in 1..20usize) {
            let all = InFlight::default();
            let taken = Vec::from_iter((0..tasks).map(|_| take_all(&all, limit)));
            prop_assert!(taken.iter().all(|slots| slots.len() >= GUARANTEED));
            prop_assert!(all.count() <= limit + tasks * GUARANTEED);
        }
    }
}
