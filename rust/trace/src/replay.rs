//! Running a trace through the real pool, and searching for the smallest limit.

use std::sync::Arc;

use dlpool_core::{self as core, Backend, Hold, Options, PAGE, Pool, Stats};
use serde_json::{Value, json};

use crate::trace::{History, Op, Trace};
use crate::void::Void;
use crate::{Error, Watch};

const EVENTS_PER_WATCH: usize = 1024;

/// A limit can work where a larger one fails. So a search goes on for this many pages below its
/// answer, or for as many as take this many events.
const MOST_PAGES_BELOW: usize = 32;
const MOST_EVENTS_BELOW: usize = 2 << 20;

/// Replays one pool's history, as often as needed.
pub(crate) struct Player<'a> {
    history: &'a History,
    paging: bool,
    /// By block.
    holds: Vec<Option<Hold>>,
}

pub(crate) struct Run {
    /// The counters at the end, or at the failure.
    pub stats: Stats,
    /// The block that found no room.
    failed: Option<u32>,
}

impl<'a> Player<'a> {
    pub fn new(history: &'a History, paging: bool) -> Self {
        Self { history, paging, holds: history.blocks.iter().map(|_| None).collect() }
    }

    /// Shows the pool to `visit` after each event. Only `limit` makes it return memory.
    pub fn run(
        &mut self,
        limit: Option<usize>,
        watch: Watch,
        mut visit: impl FnMut(&Pool),
    ) -> Result<Run, Error> {
        let backend = Void::new();
        let mut options = Options { paging: self.paging, ..Options::for_device(backend.info()) };
        let settings = &mut options.settings;
        (settings.limit, settings.max_bytes, settings.idle_timeout) = (limit, usize::MAX, None);
        let pool = Pool::new(Arc::new(backend), options);
        let History { events, blocks, .. } = self.history;
        for (index, event) in events.iter().enumerate() {
            if index % EVENTS_PER_WATCH == 0 {
                watch(index as f64 / events.len() as f64)?;
            }
            let block = event.block as usize;
            match event.op {
                Op::Alloc => match pool.alloc(event.bytes, None) {
                    Ok(allocation) => self.holds[block] = Some(allocation.hold),
                    Err(core::Error::OutOfMemory(_)) => {
                        return Ok(Run { stats: pool.stats(), failed: Some(event.block) });
                    }
                    Err(error) => return Err(Error::Line(blocks[block].line, error.to_string())),
                },
                Op::Free => drop(self.holds[block].take().map(|hold| pool.release(hold))),
                Op::NativeAlloc | Op::NativeFree => {}
            }
            visit(&pool);
        }
        Ok(Run { stats: pool.stats(), failed: None })
    }

    /// A limit under which a run succeeded, while one under a page less failed or has to.
    fn smallest_limit(&mut self, free: &Stats, below: usize, watch: Watch) -> Result<usize, Error> {
        let floor = free.peak_lock_bytes.div_ceil(PAGE);
        let (mut low, mut high) = (floor, free.peak_reserved_bytes / PAGE);
        let (mut runs, expected) = (0.0, f64::from((high - low + 1).ilog2() + 2) + below as f64);
        let mut fits = |pages: usize| {
            let watch = |done: f64| watch(((runs + done) / expected).min(1.0));
            let run = self.run(Some(pages * PAGE), &watch, |_| {});
            runs += 1.0;
            run.map(|run| run.failed.is_none())
        };
        // A limit changes where blocks go, so even the peak of the free run may be too little.
        while !fits(high)? {
            (low, high) = (high + 1, 2 * high + 1);
        }
        while low < high {
            let middle = low.midpoint(high);
            if fits(middle)? { high = middle } else { low = middle + 1 }
        }
        while low > floor && high - low < below {
            low -= 1;
            if fits(low)? {
                high = low;
            }
        }
        Ok(high * PAGE)
    }
}

impl Trace {
    /// Replays each pool with no limit, with `limit`, and with those that lead to its smallest.
    /// Without `paging`, a pool pages if its device does. The answer is JSON.
    pub fn replay(
        &self,
        limit: Option<usize>,
        paging: Option<bool>,
        watch: Watch,
    ) -> Result<String, Error> {
        let total: usize = self.pools.iter().map(|pool| pool.events.len()).sum();
        let (mut before, mut pools) = (0.0, vec![]);
        for history in &self.pools {
            let share = history.events.len() as f64 / total as f64;
            let player = Player::new(history, paging.unwrap_or(history.can_page()));
            pools.push(self.replay_pool(player, limit, &|done| watch(before + share * done))?);
            before += share;
        }
        Ok(json!({"trace": self.about, "pools": pools}).to_string())
    }

    fn replay_pool(
        &self,
        mut player: Player,
        limit: Option<usize>,
        watch: Watch,
    ) -> Result<Value, Error> {
        let history = player.history;
        let free = player.run(None, &|done| watch(0.05 * done), |_| {})?.stats;
        let below = MOST_PAGES_BELOW.min(MOST_EVENTS_BELOW / self.about.events as usize);
        let mut smallest =
            player.smallest_limit(&free, below, &|done| watch(0.05 + 0.85 * done))?;
        let mut limited = Value::Null;
        if let Some(limit) = limit {
            let Run { stats, failed } =
                player.run(Some(limit), &|done| watch(0.9 + 0.1 * done), |_| {})?;
            if failed.is_none() {
                smallest = smallest.min(limit.next_multiple_of(PAGE));
            }
            let failure = failed.map(|block| &history.blocks[block as usize]).map(|block| {
                json!({
                    "line": block.line,
                    "bytes": history.bytes_of(block),
                    "site": self.text(block.site),
                    "tag": self.text(block.tag),
                    "in_use": stats.bytes_allocated,
                })
            });
            limited = json!({"limit": limit, "counters": counters(&stats), "failure": failure});
        }
        Ok(json!({
            "device": history.device,
            "pool": history.pool,
            "paging": player.paging,
            "peak_in_use": history.peak.0,
            "counters": counters(&free),
            "smallest_limit": smallest,
            "limited": limited,
        }))
    }
}

fn counters(stats: &Stats) -> Value {
    json!({
        "peak_lock_bytes": stats.peak_lock_bytes,
        "peak_reserved_bytes": stats.peak_reserved_bytes,
        "native_allocs": stats.native_allocs,
        "native_frees": stats.native_frees,
    })
}
