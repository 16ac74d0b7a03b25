//! The pool's public face. Warm calls take one short lock; all else is in the submodules.

mod by_address;
mod capture;
mod cold;
mod fence;
mod foreign;
mod grow;
mod inspect;
mod loans;
mod reclaim;
mod shrink;

use by_address::Hull;
pub use capture::CaptureId;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::state::State;
use crate::sync::{Gate, ShortLock};
use crate::{
    Backend, DeviceInfo, Error, Hold, Options, Request, Settings, Stats, Stream, Target, Writer,
    janitor, registry,
};

/// The manager of one device's memory.
pub struct Pool {
    /// Never held across a native call.
    pub(crate) state: ShortLock<State>,
    /// Held, before `state`, by the one thread that takes or returns memory. That keeps `limit`
    /// exact. Warm requests and releases never wait for it, and no fence runs under it.
    pub(crate) gate: Gate<()>,
    backend: Arc<dyn Backend>,
    hull: Hull,
    debug: bool,
    /// Unique in the process.
    number: u64,
    pub(crate) wants_labels: AtomicBool,
}

/// A new block.
#[derive(Debug)]
pub struct Allocation {
    /// Its first hold.
    pub hold: Hold,
    /// The offsets in it that are known to read as zeros. All others may be dirty.
    pub zeroed: Range<usize>,
}

impl Allocation {
    /// The offsets among its first `nbytes` that may not read as zeros.
    pub fn dirty(&self, nbytes: usize) -> [Range<usize>; 2] {
        [0..self.zeroed.start, self.zeroed.end..nbytes]
    }
}

impl From<Hold> for Allocation {
    fn from(hold: Hold) -> Self {
        Self { hold, zeroed: 0..0 }
    }
}

/// The native calls that a release made necessary, if any. They run when this is dropped.
pub struct Upkeep<'a>(Option<&'a Pool>);

impl Upkeep<'_> {
    /// Whether dropping this may take a while.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.0.is_some()
    }

    /// For threads that must not call a driver: leaves such calls to the background thread.
    pub fn without_driver(mut self) {
        if let Some(pool) = self.0.take_if(|pool| pool.info().has_driver) {
            pool.state.lock().upkeep_delegated = true;
            janitor::wake();
        }
    }
}

impl Drop for Upkeep<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(pool) = self.0 {
            pool.upkeep();
        }
    }
}

impl Pool {
    /// Makes a pool that holds no memory yet.
    pub fn new(backend: Arc<dyn Backend>, options: Options) -> Arc<Self> {
        let state = State::new(backend.info(), options);
        let pool = Arc::new(Self::from_state(backend, state, options.debug));
        registry::add(&pool);
        pool
    }

    fn from_state(backend: Arc<dyn Backend>, state: State, debug: bool) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            state: ShortLock::new(state),
            gate: Gate::new(()),
            backend,
            hull: Hull::new(),
            debug,
            number: NEXT.fetch_add(1, Ordering::Relaxed),
            wants_labels: debug.into(),
        }
    }

    /// Serves a request from the cache, without a native call or a wait, or not at all.
    #[inline]
    pub fn alloc_warm(&self, request: impl Into<Request>, stream: Option<&Stream>) -> Option<Hold> {
        self.state.lock().alloc_warm(request.into(), stream)
    }

    /// Serves a request, with memory from the backend if need be. The block is ready for work on
    /// `stream`; or, without one, for any use.
    #[inline]
    pub fn alloc(
        &self,
        request: impl Into<Request>,
        stream: Option<&Stream>,
    ) -> Result<Allocation, Error> {
        let request = request.into();
        match self.alloc_warm(request, stream) {
            Some(hold) => Ok(hold.into()),
            None => self.alloc_cold(request, stream),
        }
    }

    /// Adds an export to a block. It may write if `writable` is set and the block is not frozen.
    pub fn export(&self, hold: &Hold, writable: bool) -> Hold {
        self.state.lock().export(hold, writable)
    }

    /// Gives up a hold that came from this pool.
    #[inline]
    pub fn release(&self, hold: Hold) -> Upkeep<'_> {
        let due = self.state.lock().release(hold);
        Upkeep(due.then_some(self))
    }

    /// Makes every later export of a block read-only, if nothing can write to it now.
    pub fn freeze(&self, hold: &Hold) -> Result<(), Writer> {
        self.state.lock().freeze(hold)
    }

    /// Undoes `freeze`, unless an export has come to rely on it.
    pub fn thaw(&self, hold: &Hold) {
        let block = &mut self.state.lock().blocks[hold.id()];
        block.frozen &= block.exports != 0 || block.is_foreign();
    }

    /// Whether a block was frozen.
    pub fn is_frozen(&self, hold: &Hold) -> bool {
        self.state.lock().blocks[hold.id()].frozen
    }

    /// Whether anything has a block but its first hold and one export.
    pub fn has_other_holders(&self, hold: &Hold) -> bool {
        let block = &self.state.lock().blocks[hold.id()];
        block.exports > 1 || block.user_locks != 0 || block.is_foreign()
    }

    /// Adds a user lock, which keeps a block in use after its last hold is gone. Locks nest.
    /// `site` is for the observer.
    pub fn lock(&self, target: Target, site: Option<Arc<str>>) -> Result<(), Error> {
        let mut state = self.state.lock();
        let id = state.find(target)?;
        state.lock(id, site);
        Ok(())
    }

    /// Adds a user lock that only `close_scope` lifts.
    pub fn open_scope(&self, hold: &Hold, site: Option<Arc<str>>) {
        let mut state = self.state.lock();
        state.blocks[hold.id()].extra().scopes += 1;
        state.lock(hold.id(), site);
    }

    /// Lifts the lock of one `open_scope`.
    pub fn close_scope(&self, hold: &Hold) -> Result<(), Error> {
        let mut state = self.state.lock();
        let scopes = &mut state.blocks[hold.id()].extra().scopes;
        *scopes = scopes.checked_sub(1).ok_or(Error::NotLocked(hold.addr))?;
        state.unlock(hold.id()).map(drop)
    }

    /// Lifts one user lock.
    pub fn unlock(&self, target: Target) -> Result<Upkeep<'_>, Error> {
        let mut state = self.state.lock();
        let id = state.find(target)?;
        Ok(Upkeep(state.unlock(id)?.then_some(self)))
    }

    /// Whether a block has a user lock.
    pub fn is_locked(&self, target: Target) -> Result<bool, Error> {
        let state = self.state.lock();
        Ok(state.blocks[state.find(target)?].user_locks != 0)
    }

    /// The counters, in constant time.
    pub fn stats(&self) -> Stats {
        self.state.lock().stats()
    }

    /// Lowers the high-water marks to the present values.
    pub fn reset_peak(&self) {
        self.state.lock().reset_peak();
    }

    /// The present settings.
    pub fn settings(&self) -> Settings {
        self.state.lock().settings
    }

    /// Changes settings. Blocks in use keep the size that they have.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) -> Upkeep<'_> {
        let _gate = self.usable().ok().map(|()| self.gate.lock());
        let mut state = self.state.lock();
        let idle_timeout = state.settings.idle_timeout;
        change(&mut state.settings);
        state.apply_settings();
        if state.settings.idle_timeout != idle_timeout {
            (state.next_tick, state.needs_janitor) = (None, true);
        }
        Upkeep(Some(self))
    }

    /// Describes the device.
    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// Whether this pool caches nothing.
    pub fn is_debug(&self) -> bool {
        self.debug
    }

    /// Whether the heap commits pages, rather than taking segments.
    pub fn is_paged(&self) -> bool {
        !self.debug && self.state.lock().heap.paged
    }

    /// Fails if the memory belongs to a driver in the parent process.
    pub fn usable(&self) -> Result<(), Error> {
        if self.info().has_driver && self.state.lock().inherited {
            return Err(Error::Forked(self.info().name.clone()));
        }
        Ok(())
    }

    /// The pools that draw on the same memory, this one included.
    fn with_siblings(&self) -> impl Iterator<Item = Arc<Self>> {
        registry::pools().into_iter().filter(|pool| pool.info().memory == self.info().memory)
    }

    /// Panics if the books are inconsistent.
    pub fn check_invariants(&self) {
        let _gate = self.gate.lock();
        self.state.lock().check_invariants();
    }
}
