//! The one background thread. It returns idle pages, and makes the driver calls that the thread
//! which released a block may not make. It starts when it is first needed.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::{Pool, registry};

/// How often a dropped pool tries again to return its memory.
const RETRY: Duration = Duration::from_secs(1);

/// Starts threads that take no signal: the program may have blocked one in order to wait for it.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let spawned = spawn();
    let _ = before.and_then(|before| before.thread_set_mask());
    spawned
}

/// Asks for a round of all pools. If no thread can be started, the next call tries again.
pub(crate) fn wake() {
    let mut registry = registry::lock();
    match &registry.janitor {
        Some(janitor) if janitor.id() == thread::current().id() => {}
        Some(janitor) => janitor.unpark(),
        None => {
            let spawned =
                without_signals(|| thread::Builder::new().name("dlpool-janitor".into()).spawn(run));
            registry.janitor = spawned.ok().map(|handle| handle.thread().clone());
        }
    }
}

/// Drops a reference to a pool on a thread that must not call a driver.
pub fn drop_elsewhere(pool: Arc<Pool>) {
    if let Some(pool) = Arc::into_inner(pool).filter(|pool| pool.info().has_driver) {
        registry::lock().orphans.push(pool);
        wake();
    }
}

fn run() {
    loop {
        let orphans = mem::take(&mut registry::lock().orphans);
        drop(orphans);
        let visits = registry::pools().into_iter().filter_map(|pool| pool.tend(Instant::now()));
        let next = visits.min();
        let retry = (!registry::lock().orphans.is_empty()).then(|| Instant::now() + RETRY);
        match next.into_iter().chain(retry).min() {
            Some(next) => thread::park_timeout(next.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}
