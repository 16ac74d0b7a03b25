//! Running a trace through the real pool, and searching for the smallest limit.

use std::sync::Arc;

use dlpool_core::{self as core, Backend, Hold, Options, PAGE, Pool, Stats};
use serde_json::{Value, json};

use crate::trace::{History, Op, Trace, each_pool};
use crate::void::Void;
use crate::{Error, Watch};

const EVENTS_PER_WATCH: usize = 1024;

/// The search in a longer trace stops within a hundredth, unless it is told to be exact.
const SHORT_TRACE: u32 = 250_000;
/// A limit can work where a larger one fails, so an exact search goes on this far below its answer.
const PAGES_BELOW: usize = 8;

/// What to find out in a replay.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    /// A limit to try for each pool.
    pub limit: Option<usize>,
    /// The kind of device on which to put each pool. By default, each stays on its own.
    pub device: Option<&'a str>,
    /// Whether to commit pages or take segments. By default, each pool does as its device does.
    pub paging: Option<bool>,
    /// Whether to find the smallest limit to the page, however long the trace.
    pub exact: bool,
}

/// Replays one pool's history, as often as needed.
pub(crate) struct Player<'a> {
    history: &'a History,
    backend: Void,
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
    pub fn new(history: &'a History, device: Option<&str>, paging: Option<bool>) -> Self {
        let backend = Void::new(device.unwrap_or(&history.device), paging);
        Self { history, backend, holds: history.blocks.iter().map(|_| None).collect() }
    }

    /// Shows the pool to `visit` after each event. It has no `max_bytes`, and is never idle.
    pub fn run(
        &mut self,
        limit: Option<usize>,
        watch: Watch,
        mut visit: impl FnMut(&Pool),
    ) -> Result<Run, Error> {
        let backend = self.backend.renewed();
        let mut options = Options::for_device(backend.info());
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

    /// A limit under which a run succeeded, while one under a little less failed or has to.
    fn smallest_limit(&mut self, free: &Stats, exact: bool, watch: Watch) -> Result<usize, Error> {
        let floor = free.peak_lock_bytes.div_ceil(PAGE);
        let (mut low, mut high) = (floor, free.peak_reserved_bytes / PAGE);
        let (slack, below) = if exact { (0, PAGES_BELOW) } else { (floor / 100, 0) };
        let expected = ((high - low) / (slack + 1) + 1).ilog2() as usize + 2 + below;
        let mut runs = 0.0;
        let mut fits = |pages: usize| {
            let watch = |done: f64| watch(((runs + done) / expected as f64).min(1.0));
            let run = self.run(Some(pages * PAGE), &watch, |_| {});
            runs += 1.0;
            run.map(|run| run.failed.is_none())
        };
        let mut proven = false;
        while !proven || high - low > slack {
            let pages = if high - low > slack { low.midpoint(high) } else { high };
            if fits(pages)? {
                (high, proven) = (pages, true);
            } else if pages < high {
                low = pages + 1;
            } else {
                // A limit changes where blocks go, so even the free run's peak may be too little.
                (low, high) = (high + 1, 2 * high + 1);
            }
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
    /// Replays each pool with no limit, with those that lead to its smallest, and with that of the
    /// question. The answer is JSON.
    pub fn replay(&self, mut question: Question, watch: Watch) -> Result<String, Error> {
        question.exact |= self.about.events <= SHORT_TRACE;
        let pools =
            each_pool(&self.pools.iter().collect::<Vec<_>>(), watch, |history, _, watch| {
                self.replay_pool(history, question, watch)
            })?;
        Ok(json!({"trace": self.about, "exact": question.exact, "pools": pools}).to_string())
    }

    fn replay_pool(
        &self,
        history: &History,
        question: Question,
        watch: Watch,
    ) -> Result<Value, Error> {
        let Question { limit, device, paging, exact } = question;
        let mut player = Player::new(history, device, paging);
        let free = player.run(None, &|done| watch(0.1 * done), |_| {})?.stats;
        let mut smallest = player.smallest_limit(&free, exact, &|done| watch(0.1 + 0.8 * done))?;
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
            "device": device.unwrap_or(&history.device),
            "pool": history.pool,
            "paging": player.backend.info().can_page,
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
