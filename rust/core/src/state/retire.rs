//! From a block's last lock back to the cache.
//!
//! A released block goes to a quick list or back into the heap, on the lane of the one stream that
//! used it. If that is not enough to order its reuse, it is *waiting* first.

use super::State;
use crate::block::BlockId;
use crate::{Label, Op, quick};

/// After this many blocks found the quick lists full, the lists start afresh. Otherwise sizes that
/// are no longer asked for would fill them for good.
const MAX_OVERFLOWS: usize = 1024;

impl State {
    /// Ends the use of a block that has lost its last lock. Returns whether upkeep is due.
    #[inline]
    pub(super) fn retire(&mut self, id: BlockId) -> bool {
        if !self.captures.is_empty() && self.keep_for_capture(id) {
            return false;
        }
        let block = &self.blocks[id];
        if block.rounded == 0 {
            return self.retire_uncounted(id);
        }
        if block.extra.is_some() {
            self.drop_extra(id);
        }
        let block = &mut self.blocks[id];
        block.released_at = self.heap.tick();
        self.counters.lock_bytes -= block.rounded;
        self.counters.lock_buffers -= 1;
        self.counters.bytes_allocated -= block.requested;
        if block.uses != 0 {
            block.order = self.releases;
            self.releases += 1;
            self.last_stream_release = self.heap.tick();
        }
        self.place(id);
        if !self.sleepers.is_empty() {
            self.wake_sleepers();
        }
        self.debug || self.needs_janitor || self.excess() != 0
    }

    #[inline(never)]
    fn drop_extra(&mut self, id: BlockId) {
        self.tell(Op::Free, id, Label::default());
        self.blocks[id].extra = None;
    }

    /// Puts a released block where its `uses` allow.
    #[inline]
    pub(super) fn place(&mut self, id: BlockId) {
        let block = &mut self.blocks[id];
        let one_lane = block.uses & (block.uses.wrapping_sub(1) | !self.lanes.caching) == 0;
        // Shared memory has one cache, the clean one, and no quick lists.
        if !one_lane || self.debug || block.shared && block.uses != 0 {
            self.start_waiting(id);
        } else if block.rounded > quick::MAX_BLOCK || block.shared {
            self.dissolve(id);
        } else if !self.quick.push(id, block, self.settings.max_buffers) {
            self.overflow(id);
        }
    }

    #[cold]
    fn overflow(&mut self, id: BlockId) {
        self.dissolve(id);
        self.overflows += 1;
        if self.overflows >= MAX_OVERFLOWS {
            self.overflows = 0;
            self.drain_quick(u32::MAX);
        }
    }

    /// Forgets a released block, and merges its bytes into the heap if they came from there.
    #[inline(never)]
    fn dissolve(&mut self, id: BlockId) {
        let block = &mut self.blocks[id];
        self.by_addr.remove(&block.addr);
        if let Some(run) = block.run {
            self.heap.give(run, block.lane(), block.order, block.released_at);
        }
        (block.addr, block.rounded, block.uses) = (0, 0, 0);
        self.blocks.give_back(id);
    }

    /// Moves the blocks that were released before `tick` from the quick lists into the heap.
    pub fn drain_quick(&mut self, tick: u32) {
        for id in self.quick.take_all(&self.blocks) {
            let block = &mut self.blocks[id];
            if block.released_at < tick || !self.quick.push(id, block, usize::MAX) {
                self.dissolve(id);
            }
        }
    }

    /// Forgets a doomed block that has been freed.
    pub fn bury(&mut self, id: BlockId) {
        let size = self.blocks[id].rounded;
        self.doomed.retain(|&other| other != id);
        self.waiting_bytes -= size;
        self.dissolve(id);
        self.count_native_free(size);
    }
}
