//! Requests that the cache cannot serve at once.

use std::time::{Duration, Instant};

use super::{Allocation, Pool};
use crate::heap::Search;
use crate::request::Admitted;
use crate::sync::thread;
use crate::{Error, Hold, NativeError, Obstacle, OutOfMemory, Request, Stream};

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
            obstacle => Error::OutOfMemory(self.refusal(asked.nbytes, obstacle)),
        })
    }

    /// The error for a request of this size, before `explain` has added to it.
    pub fn refusal(&self, requested: usize, obstacle: Obstacle) -> Box<OutOfMemory> {
        Box::new(OutOfMemory {
            device: self.info().name.clone(),
            requested,
            limit: self.settings().limit,
            obstacle,
            stats: self.stats(),
            largest: vec![],
            exported_bytes: 0,
            advice: None,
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
        drop(state);
        self.grow(request, stream, search)
    }
}
