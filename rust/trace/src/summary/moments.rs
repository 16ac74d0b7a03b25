//! Moments: the events after which the page knows exactly who held what.

use serde::Serialize;
use serde_json::value::RawValue;

use super::{Owners, json};
use crate::replay::Player;
use crate::trace::{History, Op, Trace};
use crate::{Error, Watch};

/// Up to this many events, each can be a moment.
const MOST_STRETCHES: usize = 1 << 17;

/// A pool's bytes after each of its events.
pub(super) struct Curves {
    in_use: Vec<usize>,
    reserved: Vec<usize>,
    /// Whether the trace has no native calls, so that those of a replay stand in.
    pub replayed: bool,
    pub native_allocs: u64,
    pub native_frees: u64,
}

#[derive(Default, Serialize)]
struct Moments {
    /// Whether every event is a moment.
    complete: bool,
    /// The moment of the peak.
    peak: usize,
    time: Vec<f64>,
    /// The change since the moment before.
    reserved: Vec<isize>,
    /// Likewise: an owner, the change in its bytes and that in its blocks, for each that changed.
    changes: Vec<Vec<isize>>,
}

/// The bytes after each event, where `up` adds to them and `down` takes from them.
fn running_sum(history: &History, up: Op, down: Op) -> Vec<usize> {
    let mut sum = 0;
    let sums = history.events.iter().map(|event| {
        sum += if event.op == up { event.bytes } else { 0 };
        sum -= if event.op == down { event.bytes } else { 0 };
        sum
    });
    sums.collect()
}

impl Curves {
    pub fn of(history: &History, watch: Watch) -> Result<Self, Error> {
        let count = |op| history.events.iter().filter(|event| event.op == op).count() as u64;
        let mut curves = Self {
            in_use: running_sum(history, Op::Alloc, Op::Free),
            reserved: running_sum(history, Op::NativeAlloc, Op::NativeFree),
            replayed: count(Op::NativeAlloc) == 0,
            native_allocs: count(Op::NativeAlloc),
            native_frees: count(Op::NativeFree),
        };
        if curves.replayed {
            curves.reserved.clear();
            let run = Player::new(history, history.can_page()).run(None, watch, |pool| {
                curves.reserved.push(pool.stats().reserved_bytes);
            })?;
            curves.native_allocs = run.stats.native_allocs;
        }
        Ok(curves)
    }

    /// As many moments as fit in `budget` bytes.
    pub fn moments(
        &self,
        trace: &Trace,
        history: &History,
        owners: &Owners,
        budget: usize,
        watch: Watch,
    ) -> Result<Box<RawValue>, Error> {
        let mut stretches = MOST_STRETCHES.min(history.events.len());
        loop {
            watch(0.0)?;
            let chosen = self.choose(trace, history, stretches);
            let json = json(&self.describe(trace, history, owners, &chosen));
            if json.get().len() <= budget || stretches == 1 {
                return Ok(json);
            }
            stretches = (stretches * budget / json.get().len() * 4 / 5).max(1);
        }
    }

    /// Cuts the history into stretches that are short both in time and in events. Each keeps its
    /// highs, its low and its last event, so no spike is lost and idle time has the right level.
    fn choose(&self, trace: &Trace, history: &History, stretches: usize) -> Vec<usize> {
        let events = &history.events;
        let time = |index: usize| trace.time_of(&events[index]);
        let longest = (time(events.len() - 1) - time(0)) / stretches as f64;
        let (mut chosen, mut start) = (vec![0, history.peak.1], 0);
        while start < events.len() {
            let most = (start + events.len().div_ceil(stretches)).min(events.len());
            let end = (start..most).find(|&i| time(i) - time(start) > longest).unwrap_or(most);
            chosen.extend((start..end).max_by_key(|&index| self.in_use[index]));
            chosen.extend((start..end).min_by_key(|&index| self.in_use[index]));
            chosen.extend((start..end).max_by_key(|&index| self.reserved[index]));
            chosen.push(end - 1);
            start = end;
        }
        chosen.sort_unstable();
        chosen.dedup();
        chosen
    }

    fn describe(
        &self,
        trace: &Trace,
        history: &History,
        owners: &Owners,
        chosen: &[usize],
    ) -> Moments {
        let mut moments = Moments {
            complete: chosen.len() == history.events.len(),
            peak: chosen.partition_point(|&index| index < history.peak.1),
            ..Moments::default()
        };
        let (mut pending, mut touched) = (vec![[0; 2]; owners.count], vec![]);
        let (mut start, mut reserved) = (0, 0);
        for &index in chosen {
            for event in &history.events[start..=index] {
                let sign = match event.op {
                    Op::Alloc => 1,
                    Op::Free => -1,
                    Op::NativeAlloc | Op::NativeFree => continue,
                };
                let owner = owners.by_block[event.block as usize] as usize;
                let [bytes, blocks] = pending[owner];
                pending[owner] = [bytes + sign * event.bytes as isize, blocks + sign];
                touched.push(owner);
            }
            let changes = touched.drain(..).filter_map(|owner| {
                let [bytes, blocks] = std::mem::take(&mut pending[owner]);
                (bytes != 0 || blocks != 0).then_some([owner as isize, bytes, blocks])
            });
            moments.changes.push(changes.flatten().collect());
            moments.time.push(trace.time_of(&history.events[index]));
            moments.reserved.push(self.reserved[index] as isize - reserved);
            (start, reserved) = (index + 1, self.reserved[index] as isize);
        }
        moments
    }
}
