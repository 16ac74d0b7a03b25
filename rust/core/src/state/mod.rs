//! A pool's books. Nothing here makes a native call.

mod captures;
mod check;
mod foreign;
mod growth;
mod holds;
mod plan;
mod retire;
mod serve;
mod streams;
mod watch;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::block::{Block, BlockId};
use crate::heap::Heap;
use crate::lanes::{LaneTable, Lanes};
use crate::quick::QuickLists;
use crate::slots::Slots;
use crate::sync::thread::Thread;
use crate::{DeviceInfo, Event, Hold, Op, Options, Settings, Stats};
pub(crate) use captures::Capture;
use foreign::Departed;
pub(crate) use growth::Growth;
use growth::Moves;
pub(crate) use plan::Plan;
use watch::Watch;

/// The largest request or step on any device. Sums of such sizes cannot overflow.
pub(crate) const MAX_SIZE: usize = usize::MAX >> 8;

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

    pub blocks: Slots<Block>,
    /// Holds the blocks on the quick lists too, so that their reuse need not touch it.
    by_addr: FxHashMap<usize, BlockId>,
    pub quick: QuickLists,
    overflows: usize,
    pub heap: Heap,
    moves: Moves,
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
    /// When the janitor next advances the idle clock.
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
            blocks: Slots::default(),
            by_addr: FxHashMap::default(),
            quick: QuickLists::new(),
            overflows: 0,
            heap: Heap::new(options.paging && info.can_page),
            moves: Moves::default(),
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

    pub fn reset_peak(&mut self) {
        let counters = &mut self.counters;
        self.moves.earlier_peak = self.moves.earlier_peak.max(counters.peak_lock_bytes);
        counters.peak_lock_bytes = counters.lock_bytes;
        counters.peak_reserved_bytes = counters.reserved_bytes;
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
