//! For callers who keep a block's address in place of its first hold, as users of `malloc` do.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Pool, Upkeep};
use crate::block::{BlockId, HoldKind};
use crate::lanes::{self, UNKNOWN, bit};
use crate::state::State;
use crate::sync::Guard;
use crate::{ALIGN, Hold, Span};

/// The lowest and highest address that a pool has ever had.
pub(super) struct Hull {
    low: AtomicUsize,
    high: AtomicUsize,
}

impl Hull {
    pub fn new() -> Self {
        Self { low: usize::MAX.into(), high: 0.into() }
    }

    /// Whoever learns of a block in `span` does so after this, so no ordering is needed.
    pub fn include(&self, span: Span) {
        self.low.fetch_min(span.addr, Ordering::Relaxed);
        self.high.fetch_max(span.end(), Ordering::Relaxed);
    }

    #[inline]
    fn contains(&self, addr: usize) -> bool {
        (self.low.load(Ordering::Relaxed)..self.high.load(Ordering::Relaxed)).contains(&addr)
    }
}

impl Pool {
    /// Finds a block whose first hold is out. Nearly all other addresses cost no lock.
    #[inline]
    fn owned_at(&self, addr: usize) -> Option<(Guard<'_, State>, BlockId)> {
        if !addr.is_multiple_of(ALIGN) || !self.hull.contains(addr) {
            return None;
        }
        let state = self.state.lock();
        let id = state.in_use_at(addr)?;
        if !state.blocks[id].owned || state.blocks[id].is_foreign() {
            return None;
        }
        Some((state, id))
    }

    /// The bytes that were asked for the block at `addr`, if it is this pool's.
    #[inline]
    pub fn size_at(&self, addr: usize) -> Option<usize> {
        self.owned_at(addr).map(|(state, id)| state.blocks[id].requested)
    }

    /// Gives up the first hold of the block at `addr`, if it is this pool's. `stream` is the handle
    /// of a stream that may still use it, or 0.
    #[inline]
    pub fn release_at(&self, addr: usize, stream: usize) -> Option<Upkeep<'_>> {
        let (mut state, id) = self.owned_at(addr)?;
        let is_given = |lane: usize| state.lanes.states[lane].stream.handle == stream;
        if stream != 0 && !lanes::each(state.blocks[id].uses).any(is_given) {
            state.blocks[id].uses |= bit(UNKNOWN);
        }
        let due = state.release(Hold::new(addr, id, HoldKind::Owner));
        Some(Upkeep(due.then_some(self)))
    }

    /// Changes the size of the host block at `addr` where it lies, if there is room for that.
    pub fn resize_at(&self, addr: usize, nbytes: usize) -> Option<Upkeep<'_>> {
        let (mut state, id) = self.owned_at(addr)?;
        state.resize(id, nbytes)?;
        Some(Upkeep((state.excess() != 0).then_some(self)))
    }
}
