//! Requests that the cache cannot serve at once.

use std::time::{Duration, Instant};

use super::{Allocation, Pool};
use crate::heap::{Claim, Kind, Search};
use crate::request::Admitted;
use crate::sync::thread;
use crate::{Error, Hold, NativeError, Obstacle, OutOfMemory, PAGE, Request, Span, Stream};

/// The most addresses that a pool reserves at a time, unless one request needs more.
const MAX_RANGE: usize = 256 << 30;

/// How often a request starts again because other threads released blocks during its fences.
const LAST_ATTEMPTS: usize = 4;

impl From<NativeError> for Obstacle {
    fn from(error: NativeError) -> Self {
        Self::Backend(error)
    }
}

impl Pool {
    /// Like `alloc`, but when there is no room, waits up to `patience` for a release and tries
    /// once more.
    pub fn alloc_or_wait(
        &self,
        request: Request,
        stream: Option<&Stream>,
        patience: Duration,
    ) -> Result<Allocation, Error> {
        self.awaiting_release(|| match self.alloc(request, stream) {
            Err(Error::OutOfMemory(error)) if error.obstacle.may_pass() => {
                thread::park_timeout(patience);
                self.alloc(request, stream)
            }
            done => done,
        })
    }

    /// Like `alloc_warm`, but gives other threads some time to release a block that fits.
    pub fn alloc_warm_within(&self, request: Request, patience: Duration) -> Option<Hold> {
        let start = Instant::now();
        loop {
            let outcome = self.awaiting_release(|| {
                // Asked first: a release between the two looks must not be missed by both.
                let may_come = self.stats().lock_bytes >= request.nbytes;
                match (self.alloc_warm(request, None), patience.checked_sub(start.elapsed())) {
                    (None, Some(left)) if may_come => {
                        thread::park_timeout(left);
                        None
                    }
                    (found, _) => Some(found),
                }
            });
            if let Some(found) = outcome {
                return found;
            }
        }
    }

    /// Runs `work`, in which a release unparks this thread, even one that comes before it parks.
    fn awaiting_release<T>(&self, work: impl FnOnce() -> T) -> T {
        let me = thread::current();
        self.state.lock().sleepers.push(me.clone());
        let result = work();
        self.state.lock().sleepers.retain(|sleeper| sleeper.id() != me.id());
        result
    }

    #[cold]
    pub(super) fn alloc_cold(
        &self,
        asked: Request,
        stream: Option<&Stream>,
    ) -> Result<Allocation, Error> {
        self.usable()?;
        self.check_capture(stream)?;
        if asked.nbytes == 0 {
            return Ok(self.state.lock().alloc_empty().into());
        }
        self.glance_at_loans();
        let result = self.admit(asked).and_then(|request| self.serve(request, stream));
        if let Ok(block) = &result {
            self.state.lock().join_capture(block.hold.id(), stream);
        }
        self.call_janitor();
        result.map_err(|obstacle| match obstacle {
            Obstacle::Backend(error) if !error.out_of_memory => Error::Native(error),
            obstacle => Error::OutOfMemory(Box::new(OutOfMemory {
                device: self.info().name.clone(),
                requested: asked.nbytes,
                limit: self.settings().limit,
                obstacle,
                stats: self.stats(),
                largest: vec![],
                exported_bytes: 0,
                advice: None,
            })),
        })
    }

    /// Refuses what could never be served.
    fn admit(&self, asked: Request) -> Result<Admitted, Obstacle> {
        let state = self.state.lock();
        if asked.nbytes > state.memory_size() {
            return Err(Obstacle::LargerThanDevice(state.memory_size()));
        }
        let rounded = state.round(asked.nbytes);
        match state.settings.limit {
            Some(limit) if rounded > state.settings.hard_limit() => {
                Err(Obstacle::LargerThanLimit { limit, rounded })
            }
            _ => Ok(Admitted { asked, rounded }),
        }
    }

    fn serve(&self, request: Admitted, stream: Option<&Stream>) -> Result<Allocation, Obstacle> {
        let mut outcome = self.attempt(request, stream, Search::Full);
        for _ in 0..LAST_ATTEMPTS {
            match outcome {
                Err(Obstacle::Backend(error)) if error.out_of_memory => {
                    // A pool that cannot return its cache leaves the next attempt to report it.
                    self.with_siblings().for_each(|pool| drop(pool.collect()));
                }
                Err(Obstacle::Limit(_)) => self.settle_loans(),
                done => return done,
            }
            let held = self.stats().lock_bytes;
            outcome = self.attempt(request, stream, Search::Desperate);
            if self.stats().lock_bytes >= held {
                break;
            }
        }
        outcome
    }

    fn attempt(
        &self,
        request: Admitted,
        stream: Option<&Stream>,
        search: Search,
    ) -> Result<Allocation, Obstacle> {
        if let Some(hold) = self.alloc_fenced(request, stream, search)? {
            return Ok(hold.into());
        }
        let _gate = self.gate.lock();
        self.free_doomed()?;
        let mut state = self.state.lock();
        let lane = state.enter(stream);
        if let Some(hold) = state.alloc_cached(lane, request, search) {
            return Ok(hold.into());
        }
        let paged = state.heap.paged && !request.asked.shared;
        drop(state);
        if self.debug {
            self.alloc_exact(request, stream)
        } else if paged {
            self.commit_pages(request, stream)
        } else {
            self.add_segment(request, stream)
        }
    }

    fn alloc_exact(
        &self,
        request: Admitted,
        stream: Option<&Stream>,
    ) -> Result<Allocation, Obstacle> {
        let Request { nbytes: size, shared, .. } = request.asked;
        self.make_room(size)?;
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
    ) -> Result<Allocation, Obstacle> {
        let size = request.size().next_multiple_of(PAGE);
        self.make_room(size)?;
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
    ) -> Result<Allocation, Obstacle> {
        let mut claims = self.claim_stretch(request.size(), stream)?;
        let vacant = claims.iter().filter(|claim| claim.kind == Kind::Vacant);
        let fresh: Vec<Span> = vacant.map(|claim| claim.span).collect();
        let outcome = self.make_room(fresh.iter().map(|span| span.size).sum()).and_then(|()| {
            for claim in claims.iter_mut().filter(|claim| claim.kind == Kind::Vacant) {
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
            claims.iter_mut().filter(|claim| ![Kind::Vacant, Kind::CLEAN].contains(&claim.kind))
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
        Ok(self.with_fresh(hold, request, largest.unwrap_or(Span { addr: 0, size: 0 })))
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
    ) -> Result<Vec<Claim>, NativeError> {
        let mut state = self.state.lock();
        loop {
            let lane = state.enter(stream);
            let lane = state.source(lane);
            if let Some(claims) = state.heap.claim_stretch(lane, size) {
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
    fn make_room(&self, size: usize) -> Result<(), Obstacle> {
        let state = self.state.lock();
        let (settings, wanted) = (state.settings, state.counters.reserved_bytes + size);
        let over_limit = Obstacle::Limit(settings.limit.unwrap_or(usize::MAX));
        let past_limit = wanted.saturating_sub(settings.hard_limit());
        if past_limit != 0 && past_limit > state.heap.clean_returnable_bytes() {
            return Err(over_limit);
        }
        let excess = wanted.saturating_sub(state.ceiling);
        drop(state);
        if excess != 0 && wanted - self.return_pages(excess, u32::MAX)? > settings.hard_limit() {
            return Err(over_limit);
        }
        Ok(())
    }
}
