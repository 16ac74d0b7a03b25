//! A pool's books, and the life of a block in them. Nothing here makes a native call.
//!
//! A released block goes to a quick list or back into the heap, on the lane of the one stream that
//! used it. If that is not enough to order its reuse, it is *waiting* first.

mod captures;
mod check;
mod foreign;
mod holds;
mod plan;
mod streams;
mod watch;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::block::{Block, BlockId, HoldKind};
use crate::heap::{Heap, RunId, Search};
use crate::lanes::{CLEAN, Lane, LaneTable, Lanes, bit};
use crate::quick::{self, QuickLists};
use crate::request::Admitted;
use crate::sync::thread::Thread;
use crate::{DeviceInfo, Event, Hold, Label, Op, Options, Request, Settings, Stats, Stream};
pub(crate) use captures::Capture;
use foreign::Departed;
pub(crate) use plan::Plan;
use watch::Watch;

/// The largest request or step on any device. Sums of such sizes cannot overflow.
pub(crate) const MAX_SIZE: usize = usize::MAX >> 8;

/// After this many blocks found the quick lists full, the lists start afresh. Otherwise sizes that
/// are no longer asked for would fill them for good.
const MAX_OVERFLOWS: usize = 1024;

pub(crate) struct State {
    pub settings: Settings,
    /// The lower of `max_bytes` and the limit: cached pages past it are returned.
    pub ceiling: usize,
    /// The largest request that may be served without further checks.
    largest_warm: usize,
    memory_size: usize,
    debug: bool,
    /// Whether streams get caches of their own.
    stream_ordered: bool,
    /// Whether the memory belongs to a driver in the parent process.
    pub inherited: bool,

    pub blocks: Slab<Block>,
    /// Holds the blocks on the quick lists too, so that their reuse need not touch it.
    by_addr: FxHashMap<usize, BlockId>,
    pub quick: QuickLists,
    overflows: usize,
    pub heap: Heap,
    pub lanes: LaneTable,
    /// Released blocks that wait for a fence.
    pub waiting: Vec<BlockId>,
    /// The lanes that they wait for.
    pub waiting_for: Lanes,
    /// Debug blocks that wait only for their native free.
    pub doomed: Vec<BlockId>,
    /// The bytes of the waiting and the doomed blocks.
    waiting_bytes: usize,
    /// The release clock: it orders releases on streams and the fences that cover them.
    pub releases: u64,
    /// The idle clock at the latest such release.
    last_stream_release: u32,
    /// The bytes by which the pool grew rather than take another stream's cache.
    grown: usize,
    pub captures: Vec<Capture>,
    /// Holds that other processes have, each with the event of its end, oldest first.
    pub loans: Vec<(Hold, Arc<dyn Event>)>,
    /// Where the next look at the older loans starts.
    pub loan_cursor: usize,
    pub departed: Vec<Departed>,
    pub watch: Option<Watch>,

    /// `alloc_bytes` and `alloc_buffers` are not kept here: `stats` derives them.
    pub counters: Stats,
    /// Threads that wait for a release.
    pub sleepers: Vec<Thread>,
    /// The idle clock, which the janitor advances.
    pub tick: u32,
    pub next_tick: Option<Instant>,
    /// Whether the janitor has to be told that there are pages to watch.
    pub needs_janitor: bool,
    /// Whether a release left its upkeep to the janitor.
    pub upkeep_delegated: bool,
}

impl State {
    pub fn new(info: &DeviceInfo, options: Options) -> Self {
        let mut state = Self {
            settings: options.settings,
            ceiling: 0,
            largest_warm: 0,
            memory_size: info.memory_size.unwrap_or(MAX_SIZE).min(MAX_SIZE),
            debug: options.debug,
            stream_ordered: info.stream_ordered && !options.debug,
            inherited: false,
            blocks: Slab::new(),
            by_addr: FxHashMap::default(),
            quick: QuickLists::new(),
            overflows: 0,
            heap: Heap::new(options.paging && info.can_page),
            lanes: LaneTable::new(),
            waiting: vec![],
            waiting_for: 0,
            doomed: vec![],
            grown: 0,
            last_stream_release: 0,
            captures: vec![],
            loans: vec![],
            loan_cursor: 0,
            departed: vec![],
            watch: None,
            waiting_bytes: 0,
            releases: 0,
            counters: Stats::default(),
            sleepers: vec![],
            tick: 0,
            next_tick: None,
            needs_janitor: false,
            upkeep_delegated: false,
        };
        state.apply_settings();
        state
    }

    /// Brings all that follows from `settings`, `inherited` and `captures` up to date.
    pub fn apply_settings(&mut self) {
        let step = if self.debug { 1 } else { self.settings.step_size.get().min(MAX_SIZE) };
        self.settings.step_size = NonZeroUsize::new(step).unwrap_or(NonZeroUsize::MIN);
        let limit = self.settings.hard_limit();
        self.ceiling = self.settings.max_bytes.min(limit);
        let plain = !self.inherited && self.captures.is_empty();
        self.largest_warm = if plain { self.memory_size.min(limit) } else { 0 };
        if self.quick.count > self.settings.max_buffers {
            self.drain_quick(u32::MAX);
        }
        self.wake_sleepers();
    }

    pub fn memory_size(&self) -> usize {
        self.memory_size
    }

    /// Rounds a request of at most `MAX_SIZE` bytes up to the step.
    #[inline]
    pub fn round(&self, nbytes: usize) -> usize {
        let step = self.settings.step_size;
        if step.is_power_of_two() {
            (nbytes + (step.get() - 1)) & !(step.get() - 1)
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
    fn add_block(&mut self, addr: usize, run: Option<RunId>) -> BlockId {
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
        self.heap.resize(run, request.size(), self.tick)?;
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

    /// Ends the use of a block that has lost its last lock. Returns whether upkeep is due.
    #[inline]
    fn retire(&mut self, id: BlockId) -> bool {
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
        block.released_at = self.tick;
        self.counters.lock_bytes -= block.rounded;
        self.counters.lock_buffers -= 1;
        self.counters.bytes_allocated -= block.requested;
        if block.uses != 0 {
            block.order = self.releases;
            self.releases += 1;
            self.last_stream_release = self.tick;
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
    fn place(&mut self, id: BlockId) {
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
        let block = self.blocks.remove(id);
        self.by_addr.remove(&block.addr);
        if let Some(run) = block.run {
            self.heap.give(run, block.lane(), block.order, block.released_at);
        }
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

    /// The reserved bytes past the ceiling.
    #[inline]
    pub fn excess(&self) -> usize {
        self.counters.reserved_bytes.saturating_sub(self.ceiling)
    }

    pub fn count_native_alloc(&mut self, size: usize) {
        self.needs_janitor |= self.settings.idle_timeout.is_some() && self.next_tick.is_none();
        self.tell_native(Op::NativeAlloc, size);
        let counters = &mut self.counters;
        counters.native_allocs += 1;
        counters.reserved_bytes += size;
        counters.peak_reserved_bytes = counters.peak_reserved_bytes.max(counters.reserved_bytes);
    }

    pub fn count_native_free(&mut self, size: usize) {
        self.tell_native(Op::NativeFree, size);
        self.counters.native_frees += 1;
        self.counters.reserved_bytes -= size;
    }

    #[cold]
    fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).for_each(|sleeper| sleeper.unpark());
    }

    pub fn stats(&self) -> Stats {
        let Self { counters, quick, heap, .. } = self;
        let cached_bytes = quick.bytes + self.waiting_bytes + heap.returnable_bytes;
        let cached_buffers =
            quick.count + self.waiting.len() + self.doomed.len() + heap.returnable_runs;
        Stats {
            alloc_bytes: counters.lock_bytes + cached_bytes,
            alloc_buffers: counters.lock_buffers + cached_buffers,
            ..*counters
        }
    }
}
