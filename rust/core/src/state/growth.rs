//! How far a host pool grows when no free run fits. It aims at a *mark* a little over its peak of
//! live bytes.
//!
//! Below the mark, a request that fails for the holes alone commits up to the mark. Blocks lie a
//! little differently in each step of a loop, which would otherwise grow by a few pages now and then.
//!
//! Past the mark the pool *moves* memory: it returns free pages as it commits others. That suits a
//! program with ever new sizes, but a loop of fixed shapes would move the same pages to and fro for
//! ever. So a size may move memory once, and again only while new sizes keep coming.

use rustc_hash::FxHashSet;

use super::State;
use crate::PAGE;

/// The mark is this share over the peak. A small pool has some more slack before it moves memory.
const SLACK_SHARE: usize = 48;
const LEAST_SLACK: usize = 2 * PAGE;

/// How many of the sizes that moved memory are remembered.
const SIZES: usize = 4096;
/// How many of them a loop may have and still be taken for one of fixed shapes.
const FIXED_SIZES: usize = 4;
/// The further moves that each other one pays for, and the most that can be saved.
const EARNED: usize = 8;
const MOST_SAVED: usize = 96;

/// What to do beside committing the pages that a request needs. Each has a number of bytes.
pub(crate) enum Growth {
    Exact,
    CommitMore(usize),
    Return(usize),
}

#[derive(Default)]
pub(crate) struct Moves {
    sizes: FxHashSet<usize>,
    saved: usize,
    /// The highest `lock_bytes` before the counters' peaks were last reset.
    pub earlier_peak: usize,
}

impl Moves {
    fn allow(&mut self, size: usize) -> bool {
        if self.sizes.len() == SIZES {
            self.sizes.clear();
        }
        if !self.sizes.insert(size) {
            let has_saved = self.saved != 0;
            self.saved -= usize::from(has_saved);
            return has_saved;
        }
        if self.sizes.len() > FIXED_SIZES {
            self.saved = MOST_SAVED.min(self.saved + EARNED);
        }
        true
    }
}

impl State {
    /// Decides for a block of `size` bytes, of which `fresh` have to be committed.
    pub fn growth(&mut self, size: usize, fresh: usize) -> Growth {
        let live = self.counters.lock_bytes + size;
        let earlier_peak = self.counters.peak_lock_bytes.max(self.moves.earlier_peak);
        let (peak, reserved) = (live.max(earlier_peak), self.counters.reserved_bytes + fresh);
        let whole_pages = |bytes: usize| bytes / PAGE * PAGE;
        let mark = (peak + peak / SLACK_SHARE).min(self.ceiling);
        let holes_alone = live <= earlier_peak && earlier_peak <= self.counters.reserved_bytes;
        if holes_alone && reserved + PAGE <= mark {
            return Growth::CommitMore(whole_pages(mark - reserved));
        }
        // Past the ceiling, pages are returned in any case, and only if that lets the request succeed.
        let excess = reserved.saturating_sub(mark.max(peak + LEAST_SLACK));
        match whole_pages(excess.min(fresh)) {
            bytes @ 1..
                if reserved <= self.ceiling
                    && self.heap.returnable_bytes != 0
                    && self.moves.allow(size) =>
            {
                Growth::Return(bytes)
            }
            _ => Growth::Exact,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_of_a_loop_moves_once_and_a_loop_of_many_a_little_longer() {
        for (sizes, further) in [(4, 0), (5, 8), (1000, 96)] {
            let mut moves = Moves::default();
            assert!((0..sizes).all(|size| moves.allow(size)));
            assert_eq!((0..5000).filter(|step| moves.allow(step % sizes)).count(), further);
        }
    }
}
