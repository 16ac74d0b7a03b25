//! Taking memory from the backend for a request. The caller holds the gate.

use super::{Allocation, Pool};
use crate::heap::{Claim, Kind, Search, Wanted};
use crate::request::Admitted;
use crate::state::Growth;
use crate::{GRAIN, Hold, NativeError, Obstacle, PAGE, Request, Span, Stream};

/// The most addresses that a pool reserves at a time, unless one request needs more.
const MAX_RANGE: usize = 256 << 30;

fn vacant(claims: &[Claim]) -> impl Iterator<Item = Span> {
    claims.iter().filter(|claim| claim.kind == Kind::VACANT).map(|claim| claim.span)
}

impl Pool {
    pub(super) fn grow(
        &self,
        request: Admitted,
        stream: Option<&Stream>,
        search: Search,
    ) -> Result<Allocation, Obstacle> {
        // Grains cost huge pages, so they are the last resort. A driver does not take them.
        let unit =
            if search == Search::Desperate && !self.info().has_driver { GRAIN } else { PAGE };
        if self.debug {
            self.alloc_exact(request, stream)
        } else if self.is_paged() && !request.asked.shared {
            self.commit_pages(request, stream, unit)
        } else {
            self.add_segment(request, stream, unit)
        }
    }

    fn alloc_exact(
        &self,
        request: Admitted,
        stream: Option<&Stream>,
    ) -> Result<Allocation, Obstacle> {
        let Request { nbytes: size, shared, .. } = request.asked;
        self.make_room(size, PAGE)?;
        let addr =
            if shared { self.backend.alloc_shared(size) } else { self.backend.alloc_exact(size) }?;
        // Only a help in finding bugs, and no reason to refuse.
        let _ = self.backend.poison(Span { addr, size });
        self.hull.include(Span { addr, size });
        let mut state = self.state.lock();
        state.count_native_alloc(size);
        state.counters.misses += 1;
        let lane = state.enter(stream);
        Ok(state.alloc_new(addr, None, lane, request).into())
    }

    fn add_segment(
        &self,
        request: Admitted,
        stream: Option<&Stream>,
        unit: usize,
    ) -> Result<Allocation, Obstacle> {
        let size = request.size().next_multiple_of(PAGE);
        self.make_room(size, unit)?;
        let shared = request.asked.shared;
        let addr = if shared {
            self.backend.alloc_shared(size)
        } else {
            self.backend.alloc_segment(size)
        }?;
        self.hull.include(Span { addr, size });
        let mut state = self.state.lock();
        state.count_native_alloc(size);
        state.counters.misses += 1;
        let (lane, run) = (state.enter(stream), state.heap.add_region(Span { addr, size }, shared));
        state.heap.take_front(run, request.size());
        let hold = state.alloc_new(addr, Some(run), lane, request);
        Ok(self.with_fresh(hold, request, Span { addr, size }))
    }

    fn commit_pages(
        &self,
        request: Admitted,
        stream: Option<&Stream>,
        unit: usize,
    ) -> Result<Allocation, Obstacle> {
        let mut claims = self.claim_stretch(request.size(), stream, unit)?;
        if unit != GRAIN && !self.info().has_driver {
            self.keep_to_the_mark(&mut claims, request.size());
        }
        let fresh: Vec<Span> = vacant(&claims).collect();
        let outcome =
            self.make_room(fresh.iter().map(|span| span.size).sum(), unit).and_then(|()| {
                for claim in claims.iter_mut().filter(|claim| claim.kind == Kind::VACANT) {
                    self.backend.commit(claim.span)?;
                    claim.kind = Kind::CLEAN;
                    self.state.lock().count_native_alloc(claim.span.size);
                }
                Ok(())
            });
        let mut state = self.state.lock();
        // The stream may have lost its lane and got another since its runs were claimed.
        let lane = state.enter(stream);
        for claim in
            claims.iter_mut().filter(|claim| ![Kind::VACANT, Kind::CLEAN].contains(&claim.kind))
        {
            claim.kind = Kind::free(lane);
        }
        if let Err(obstacle) = outcome {
            claims.iter().for_each(|claim| state.heap.end_claim(claim));
            return Err(obstacle);
        }
        // Runs of a stream and clean ones may have been enough together.
        *if fresh.is_empty() { &mut state.counters.hits } else { &mut state.counters.misses } += 1;
        let run = state.heap.take_stretch(&claims, request.size());
        let hold = state.alloc_new(claims[0].span.addr, Some(run), lane, request);
        let largest = fresh.into_iter().max_by_key(|span| span.size);
        Ok(self.with_fresh(hold, request, largest.unwrap_or_default()))
    }

    /// Only for host memory: a driver's pages cost memory before their first use, and can be
    /// returned only after a wait for the device.
    fn keep_to_the_mark(&self, claims: &mut [Claim], size: usize) {
        let mut state = self.state.lock();
        match (state.growth(size, vacant(claims).map(|span| span.size).sum()), claims) {
            (Growth::CommitMore(bytes), [.., last]) => state.heap.extend_claim(last, bytes),
            (Growth::Return(bytes), _) => {
                drop(state);
                // Shared segments are slow to make again. A failure only makes the pool grow.
                let _ = self.return_pages(Wanted { shared_too: false, ..Wanted::pages(bytes) });
            }
            _ => {}
        }
    }

    /// Notes which bytes of a block lie in `fresh`, memory that the backend has just given.
    fn with_fresh(&self, hold: Hold, request: Admitted, fresh: Span) -> Allocation {
        if !self.info().fresh_is_zero {
            return hold.into();
        }
        let offset = |addr: usize| addr.saturating_sub(hold.addr).min(request.asked.nbytes);
        Allocation { zeroed: offset(fresh.addr)..offset(fresh.end()), hold }
    }

    /// Claims addresses for `size` bytes, in a new range if those that the heap has are too full.
    fn claim_stretch(
        &self,
        size: usize,
        stream: Option<&Stream>,
        unit: usize,
    ) -> Result<Vec<Claim>, NativeError> {
        let mut state = self.state.lock();
        loop {
            let lane = state.enter(stream);
            let lane = state.source(lane);
            if let Some(claims) = state.heap.claim_stretch(lane, size, unit) {
                return Ok(claims);
            }
            let room = state.memory_size().min(state.settings.hard_limit());
            let too_small = state.heap.remove_vacant_regions();
            drop(state);
            self.unreserve(too_small);
            // Twice what can be committed leaves room for the holes between blocks.
            let range =
                self.reserve(size, (2 * room).min(MAX_RANGE).min(self.backend.spare_addresses()))?;
            self.hull.include(range);
            state = self.state.lock();
            state.heap.add_region(range, false);
        }
    }

    /// Reserves `wanted` bytes of addresses or, where the process may not, fewer down to `least`.
    fn reserve(&self, least: usize, mut wanted: usize) -> Result<Span, NativeError> {
        loop {
            let size = wanted.max(least).next_multiple_of(PAGE);
            match self.backend.reserve(size) {
                Err(error) if error.out_of_memory && size >= least + PAGE => wanted = size / 8,
                outcome => return outcome.map(|addr| Span { addr, size }),
            }
        }
    }

    /// Returns as many cached pages as keep `size` more bytes under the ceiling. If that cannot
    /// meet the limit, the cache stays: the caller may wait, and will want it then.
    fn make_room(&self, size: usize, unit: usize) -> Result<(), Obstacle> {
        let state = self.state.lock();
        let (settings, wanted) = (state.settings, state.counters.reserved_bytes + size);
        let over_limit = Obstacle::Limit(settings.limit.unwrap_or(usize::MAX));
        let past = |bound| Wanted { unit, ..Wanted::pages(wanted.saturating_sub(bound)) };
        if !state.heap.can_return(past(settings.hard_limit())) {
            return Err(over_limit);
        }
        let excess = past(state.ceiling);
        drop(state);
        if excess.bytes != 0 && wanted - self.return_pages(excess)? > settings.hard_limit() {
            return Err(over_limit);
        }
        Ok(())
    }
}
