//! The books' side of stream order: what waits for which stream, and what a fence frees.

use std::mem;

use super::State;
use crate::Stream;
use crate::block::{Block, BlockId};
use crate::lanes::{self, CLEAN, Lane, Lanes, UNKNOWN, bit};

impl State {
    /// The lane of a stream that allocates.
    #[inline]
    pub fn enter(&mut self, stream: Option<&Stream>) -> Lane {
        let Some(stream) = stream else { return CLEAN };
        let lane = self.lane_of(stream);
        if self.stream_ordered && lane != UNKNOWN && self.lanes.caching & bit(lane) == 0 {
            self.lanes.caching |= bit(lane);
            self.quick.add_lane(lane);
            self.heap.add_lane(lane);
        }
        let state = &mut self.lanes.states[lane];
        state.regular = state.robbed;
        lane
    }

    /// The lane of a stream. It is good only until the pool's lock is released.
    #[inline]
    pub fn lane_of(&mut self, stream: &Stream) -> Lane {
        let lane = self.lanes.find(stream).unwrap_or_else(|| self.add_lane(stream));
        self.lanes.touch(lane);
        lane
    }

    /// When the lanes run out, the work of the stalest streams counts as unknown from then on.
    #[cold]
    fn add_lane(&mut self, stream: &Stream) -> Lane {
        if let Some(lane) = self.lanes.add(stream) {
            return lane;
        }
        self.drain_quick(u32::MAX);
        let caching = self.lanes.caching;
        let gone = self.lanes.evict();
        for block in self.blocks.iter_mut().filter(|block| block.uses & gone != 0) {
            block.uses = block.uses & !gone | bit(UNKNOWN);
        }
        self.waiting_for |= if self.waiting_for & gone == 0 { 0 } else { bit(UNKNOWN) };
        self.waiting_for &= !gone;
        self.lanes.states[UNKNOWN].wanted = self.releases;
        let order = self.next_order();
        for lane in lanes::each(gone & caching) {
            for run in self.heap.take_released_before(lane, u64::MAX) {
                let span = self.heap.span(run);
                let id = self.add_block(span.addr, Some(run));
                let block = &mut self.blocks[id];
                (block.rounded, block.uses, block.order) = (span.size, bit(UNKNOWN), order);
                self.start_waiting(id);
            }
        }
        self.add_lane(stream)
    }

    fn next_order(&mut self) -> u64 {
        self.releases += 1;
        self.releases - 1
    }

    #[inline(never)]
    pub(super) fn start_waiting(&mut self, id: BlockId) {
        let Block { uses, order, rounded, .. } = self.blocks[id];
        self.waiting_bytes += rounded;
        self.waiting_for |= uses;
        if uses == 0 { &mut self.doomed } else { &mut self.waiting }.push(id);
        for lane in lanes::each(uses) {
            let state = &mut self.lanes.states[lane];
            state.wanted = state.wanted.max(order + 1);
        }
    }

    /// Applies fences, each a lane and an `upto`, for which `target` has waited: the host, if it is
    /// `CLEAN`. What they cover of the waiting blocks and of the `caches` moves to that lane.
    pub fn advance(&mut self, fences: &[(Lane, u64)], caches: Lanes, target: Lane) {
        let covered =
            |order| fences.iter().filter(|f| order < f.1).fold(0, |all, f| all | bit(f.0));
        let caches = caches & self.lanes.caching & !bit(target);
        // The target's own fences cover this memory only from now on.
        let now = if target == CLEAN { 0 } else { self.next_order() };
        let mut ids = mem::take(&mut self.waiting);
        self.waiting_bytes -= ids.iter().map(|&id| self.blocks[id].rounded).sum::<usize>();
        self.waiting_for = 0;
        let waiting = ids.len();
        if caches != 0 {
            ids.extend(self.quick.take_all(&self.blocks));
        }
        for &(lane, upto) in fences.iter().filter(|fence| caches & bit(fence.0) != 0) {
            for run in self.heap.take_released_before(lane, upto) {
                self.heap.move_to(run, target, now);
            }
        }
        for (index, id) in ids.into_iter().enumerate() {
            let block = &mut self.blocks[id];
            let rest =
                block.uses & !(covered(block.order) & if index < waiting { !0 } else { caches });
            if target == CLEAN {
                block.uses = rest;
            } else if rest != block.uses && rest & !bit(target) == 0 {
                (block.uses, block.order) = (bit(target), now);
            }
            self.place(id);
        }
        if target == CLEAN {
            for &(lane, upto) in fences {
                let state = &mut self.lanes.states[lane];
                state.fences.retain(|fence| fence.upto > upto);
                state.fenced = state.fenced.max(upto);
            }
        }
        if !self.sleepers.is_empty() {
            self.wake_sleepers();
        }
    }
}
