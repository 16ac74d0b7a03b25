//! From a request to a block in use: the quick lists first, and then the heap.

use super::State;
use crate::block::{Block, BlockId, HoldKind};
use crate::heap::{RunId, Search};
use crate::lanes::{CLEAN, Lane, bit};
use crate::request::Admitted;
use crate::{Hold, Label, Op, Request, Stream, round_up};

impl State {
    /// Rounds a request of at most `MAX_SIZE` bytes up to the step.
    #[inline]
    pub fn round(&self, nbytes: usize) -> usize {
        let step = self.settings.step_size;
        if step.is_power_of_two() {
            round_up(nbytes, step.get())
        } else {
            nbytes.next_multiple_of(step.get())
        }
    }

    /// Serves a request from the cache, in constant time.
    #[inline]
    pub fn alloc_warm(&mut self, asked: Request, stream: Option<&Stream>) -> Option<Hold> {
        if asked.nbytes.wrapping_sub(1) >= self.largest_warm
            || asked.shared
            || stream.is_some_and(Stream::is_capturing)
        {
            return None;
        }
        let (request, lane) =
            (Admitted { asked, rounded: self.round(asked.nbytes) }, self.enter(stream));
        let id = match self.quick.pop(&self.blocks, self.source(lane), request.rounded) {
            Some(id) => id,
            // A look at a lasting stream may well free a block of just this size.
            None if !self.stream_ordered && self.waiting_for & self.lanes.lasting != 0 => {
                return None;
            }
            None => self.find_cached(lane, request, Search::Quick)?,
        };
        self.counters.hits += 1;
        Some(self.hand_out(id, lane, request))
    }

    /// Serves a request from the cache if that can be done without a fence.
    pub fn alloc_cached(&mut self, lane: Lane, request: Admitted, search: Search) -> Option<Hold> {
        let id = if request.asked.shared {
            // The quick lists may pin pages that have to go to make room for a new segment.
            let Some(run) = self.heap.take_shared(request.size()) else {
                self.drain_quick(u32::MAX);
                return None;
            };
            self.add_block(self.heap.span(run).addr, Some(run))
        } else {
            let own = self.quick.pop(&self.blocks, self.source(lane), request.rounded);
            own.or_else(|| self.find_cached(lane, request, search)).or_else(|| {
                self.drain_quick(u32::MAX);
                self.find_cached(lane, request, search)
            })?
        };
        self.counters.hits += 1;
        Some(self.hand_out(id, lane, request))
    }

    /// Serves a request with memory that the caller has found and counted.
    pub fn alloc_new(
        &mut self,
        addr: usize,
        run: Option<RunId>,
        lane: Lane,
        request: Admitted,
    ) -> Hold {
        let id = self.add_block(addr, run);
        self.hand_out(id, lane, request)
    }

    /// A block of no bytes has a record, so that holds and locks work, but counts for nothing.
    pub fn alloc_empty(&mut self) -> Hold {
        let id = self.blocks.insert(Block { owned: true, ..Block::default() });
        Hold::new(0, id, HoldKind::Owner)
    }

    /// The lane whose cache serves a request on `lane`.
    #[inline]
    pub fn source(&self, lane: Lane) -> Lane {
        if self.lanes.caching & bit(lane) == 0 { CLEAN } else { lane }
    }

    /// Looks further than the lane's own quick list: at the clean one, then in the heap.
    #[inline(never)]
    fn find_cached(&mut self, lane: Lane, request: Admitted, search: Search) -> Option<BlockId> {
        let lane = self.source(lane);
        if lane != CLEAN
            && let Some(id) = self.quick.pop(&self.blocks, CLEAN, request.rounded)
        {
            return Some(id);
        }
        let run = match self.heap.take(lane, request.size(), search) {
            None if lane != CLEAN => self.heap.take(CLEAN, request.size(), search),
            run => run,
        }?;
        Some(self.add_block(self.heap.span(run).addr, Some(run)))
    }

    #[inline]
    pub(super) fn add_block(&mut self, addr: usize, run: Option<RunId>) -> BlockId {
        let id = self.blocks.insert(Block { addr, run, ..Block::default() });
        self.by_addr.insert(addr, id);
        id
    }

    #[inline]
    fn hand_out(&mut self, id: BlockId, lane: Lane, request: Admitted) -> Hold {
        let Admitted { asked: Request { nbytes, client, shared }, rounded } = request;
        let block = &mut self.blocks[id];
        (block.requested, block.rounded) = (nbytes, rounded);
        (block.client, block.shared) = (client, shared);
        (block.owned, block.frozen, block.uses) = (true, false, bit(lane));
        let counters = &mut self.counters;
        counters.lock_bytes += rounded;
        counters.lock_buffers += 1;
        counters.bytes_allocated += nbytes;
        counters.peak_lock_bytes = counters.peak_lock_bytes.max(counters.lock_bytes);
        Hold::new(block.addr, id, HoldKind::Owner)
    }

    /// Changes the size of a host block in use, if the cache has room for that where it lies.
    pub fn resize(&mut self, id: BlockId, nbytes: usize) -> Option<()> {
        let run = self.blocks[id].run.filter(|_| (1..=self.largest_warm).contains(&nbytes))?;
        let request = Admitted { asked: nbytes.into(), rounded: self.round(nbytes) };
        self.heap.resize(run, request.size())?;
        self.tell(Op::Free, id, Label::default());
        let (block, counters) = (&mut self.blocks[id], &mut self.counters);
        counters.lock_bytes = counters.lock_bytes - block.rounded + request.rounded;
        counters.bytes_allocated = counters.bytes_allocated - block.requested + nbytes;
        counters.peak_lock_bytes = counters.peak_lock_bytes.max(counters.lock_bytes);
        (block.requested, block.rounded) = (nbytes, request.rounded);
        block.extra.iter_mut().for_each(|extra| extra.announced = None);
        self.announce(id);
        Some(())
    }
}
