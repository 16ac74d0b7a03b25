//! The process's pools, and what `fork` does to them.

use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::Thread;

use crate::state::State;
use crate::sync::{self, Guard};
use crate::{Observer, Pool};

pub(crate) struct Registry {
    pools: Vec<Weak<Pool>>,
    pub janitor: Option<Thread>,
    /// Pools whose last reference went when, or where, their driver could not be called.
    pub orphans: Vec<Pool>,
    observer: Option<Arc<dyn Observer>>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { pools: vec![], janitor: None, orphans: vec![], observer: None });

/// Never called with a pool's locks held.
pub(crate) fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn add(pool: &Arc<Pool>) {
    let mut registry = lock();
    registry.pools.retain(|pool| pool.strong_count() != 0);
    registry.pools.push(Arc::downgrade(pool));
    pool.set_observer(registry.observer.clone());
}

/// Every pool of the process.
pub fn pools() -> Vec<Arc<Pool>> {
    lock().pools.iter().filter_map(Weak::upgrade).collect()
}

/// Gives every pool, present and future, an observer in place of the last one.
pub fn set_observer(observer: Option<Arc<dyn Observer>>) {
    // It outlives the lock, which the last reference to a pool may need.
    let pools: Vec<_>;
    let mut registry = lock();
    pools = registry.pools.iter().filter_map(Weak::upgrade).collect();
    pools.iter().for_each(|pool| pool.set_observer(observer.clone()));
    registry.observer = observer;
}

/// Every lock of every pool, held so that `fork` copies consistent books. Drop it to go on.
pub struct Paused<'a> {
    states: Vec<(&'a Pool, Guard<'a, State>)>,
    _gates: Vec<sync::MutexGuard<'a, ()>>,
    registry: MutexGuard<'static, Registry>,
}

impl<'a> Paused<'a> {
    /// Waits for the pools to come to rest. `keep` receives them, so that they outlive the pause.
    pub fn new(keep: &'a mut Vec<Arc<Pool>>) -> Self {
        let registry = lock();
        keep.extend(registry.pools.iter().filter_map(Weak::upgrade));
        // A child never takes or returns a driver's memory, so it can inherit that gate closed.
        let gated = keep.iter().filter(|pool| !pool.info().has_driver);
        let _gates = gated.map(|pool| pool.gate.lock()).collect();
        let states = keep.iter().map(|pool| (&**pool, pool.state.lock())).collect();
        Self { states, _gates, registry }
    }

    /// Goes on in the child, which has no other thread and no driver.
    pub fn resume_in_child(mut self) {
        self.registry.janitor = None;
        mem::forget((mem::take(&mut self.registry.orphans), self.registry.observer.take()));
        for (pool, state) in &mut self.states {
            mem::forget((mem::take(&mut state.loans), state.watch.take()));
            pool.wants_labels.store(pool.is_debug(), Ordering::Relaxed);
            state.heap.disown_shared();
            state.sleepers.clear();
            state.needs_janitor |= state.next_tick.take().is_some();
            state.inherited = pool.info().has_driver;
            state.apply_settings();
        }
    }
}
