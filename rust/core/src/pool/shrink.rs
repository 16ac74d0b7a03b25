//! The ways in which memory goes back to the backend.

use std::mem;
use std::time::{Duration, Instant};

use super::{Pool, capture};
use crate::heap::{Home, Kind, Wanted};
use crate::state::State;
use crate::{Error, NativeError, Options, Span, janitor, registry};

/// The idle clock ticks this often in one `idle_timeout`, so a page goes back after between 1 and
/// 1.25 times that.
const TICKS: u32 = 4;
const SHORTEST_TICK: Duration = Duration::from_millis(5);

impl Pool {
    /// Returns all cached memory to the backend, and gives the number of bytes.
    pub fn collect(&self) -> Result<usize, Error> {
        self.usable()?;
        self.settle_loans();
        self.drop_departed()?;
        Ok(self.shrink(|| usize::MAX, None)?)
    }

    /// Returns up to `budget()` bytes of the memory that was last used before a tick, if one
    /// is given.
    fn shrink(
        &self,
        budget: impl Fn() -> usize,
        idle_before: Option<u32>,
    ) -> Result<usize, NativeError> {
        let (mut freed, mut widest) = (0, None);
        let tick = idle_before.unwrap_or(u32::MAX);
        // What is clean already may be enough, and costs no wait. Plain fences come next.
        loop {
            let gate = self.gate.lock();
            self.state.lock().drain_quick(tick);
            freed += self.free_doomed()?;
            freed += self.return_pages(Wanted { idle_before, ..Wanted::pages(budget()) })?;
            drop(gate);
            let budget = budget();
            let wide = self.state.lock().fence_to_shrink(budget, tick);
            let Some(wide) = wide.filter(|_| wide > widest) else { return Ok(freed) };
            self.finish(wide)?;
            widest = Some(wide);
        }
    }

    /// Frees the debug blocks with which the device has finished. The caller holds the gate.
    pub(super) fn free_doomed(&self) -> Result<usize, NativeError> {
        let Some(_no_capture) = capture::exclude(self.info()) else { return Ok(0) };
        let mut freed = 0;
        let mut state = self.state.lock();
        while let Some(&id) = state.doomed.last() {
            let block = Span { addr: state.blocks[id].addr, size: state.blocks[id].rounded };
            let shared = state.blocks[id].shared;
            drop(state);
            if shared { self.backend.free_shared(block) } else { self.backend.free_exact(block) }?;
            state = self.state.lock();
            state.bury(id);
            freed += block.size;
        }
        Ok(freed)
    }

    /// Returns clean memory, and gives the number of bytes. The caller holds the gate.
    pub(super) fn return_pages(&self, wanted: Wanted) -> Result<usize, NativeError> {
        let Some(_no_capture) = capture::exclude(self.info()) else { return Ok(0) };
        let claims = self.state.lock().heap.claim_free_pages(wanted);
        let mut total = Ok(0);
        for mut claim in claims {
            let home = self.state.lock().heap.home(claim.run);
            let outcome = match home {
                Home::Range => self.backend.decommit(claim.span),
                Home::Page | Home::Segment => self.backend.free_segment(claim.span),
                Home::Shared | Home::Inherited => self.backend.free_shared(claim.span),
            };
            let mut state = self.state.lock();
            if outcome.is_ok() {
                claim.kind = Kind::VACANT;
                state.count_native_free(claim.span.size);
            }
            state.heap.end_claim(&claim);
            total = total.and_then(|total| outcome.map(|()| total + claim.span.size));
        }
        total
    }

    /// A range that the backend will not take back costs only addresses, so that is no error.
    pub(super) fn unreserve(&self, ranges: Vec<Span>) {
        for range in ranges {
            let _ = self.backend.unreserve(range);
        }
    }

    /// Does what a release or a new setting made necessary. A release cannot fail: after an error
    /// the memory stays in the books, and the next `alloc` or `collect` that meets it reports it.
    #[cold]
    pub(super) fn upkeep(&self) {
        if self.usable().is_err() {
            return;
        }
        let _ = self.drop_departed();
        let excess = || if self.debug { usize::MAX } else { self.state.lock().excess() };
        if excess() != 0 {
            let _ = self.shrink(excess, None);
        }
        self.call_janitor();
    }

    pub(super) fn call_janitor(&self) {
        let needed = mem::take(&mut self.state.lock().needs_janitor);
        if needed && !self.debug {
            janitor::wake();
        }
    }

    /// The janitor's visit. Returns the time of the next one, if there is anything to watch.
    pub(crate) fn tend(&self, now: Instant) -> Option<Instant> {
        self.usable().ok()?;
        if mem::take(&mut self.state.lock().upkeep_delegated) {
            self.upkeep();
        }
        let mut state = self.state.lock();
        let due = state.next_tick.take();
        let watch = !self.debug && state.counters.reserved_bytes != 0;
        let timeout = state.settings.idle_timeout.filter(|_| watch)?;
        if let Some(due) = due.filter(|&due| now < due) {
            return Some(*state.next_tick.insert(due));
        }
        let next = *state.next_tick.insert(now.checked_add((timeout / TICKS).max(SHORTEST_TICK))?);
        if due.is_some() {
            state.heap.advance_tick();
            let idle_before = state.heap.tick().saturating_sub(TICKS);
            drop(state);
            self.glance_at_loans();
            let _ = self.shrink(|| usize::MAX, Some(idle_before));
        }
        Some(next)
    }
}

impl Drop for Pool {
    /// Pages with a block that is still locked stay for good: its holder was promised them.
    fn drop(&mut self) {
        let outcome = self.collect();
        if matches!(outcome, Err(Error::Forked(_))) {
            return;
        }
        let is_lent = !self.state.lock().loans.is_empty();
        if outcome.is_err() || is_lent || capture::exclude(self.info()).is_none() {
            // The memory cannot be returned now, so a successor waits for the janitor's next round.
            let empty = State::new(self.info(), Options::for_device(self.info()));
            let state = mem::replace(&mut *self.state.lock(), empty);
            let successor = Self::from_state(self.backend.clone(), state, self.debug);
            registry::lock().orphans.push(successor);
            return janitor::wake();
        }
        let ranges = self.state.lock().heap.remove_vacant_regions();
        self.unreserve(ranges);
    }
}
