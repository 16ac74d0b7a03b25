//! The heap's invariants, as code.

use rustc_hash::FxHashSet;

use super::{Heap, INHERITED_SHELF, Kind, RunId, SHARED_SHELF, Sharing, VACANT_SHELF, shelves_of};
use crate::{ALIGN, PAGE};

impl Heap {
    /// Panics if an invariant is broken. Returns the committed bytes and the taken runs.
    pub fn check_invariants(&self) -> (usize, FxHashSet<RunId>) {
        let (mut committed, mut taken) = (0, FxHashSet::default());
        let (mut returnable_bytes, mut returnable_runs) = (0, 0);
        let mut listed = FxHashSet::default();
        for (id, run) in &self.runs {
            let (id, region) = (id as RunId, self.regions[run.region as usize].span);
            assert!(run.span.size > 0, "an empty run");
            assert_eq!((run.span.addr | run.span.size) % ALIGN, 0, "a misaligned run");
            match run.before.map(|before| self.run(before)) {
                None => assert_eq!(run.span.addr, region.addr, "a region has no first run"),
                Some(before) => assert_eq!(before.after, Some(id), "a one-way link"),
            }
            match run.after.map(|after| self.run(after)) {
                None => assert_eq!(run.span.end(), region.end(), "a region has no last run"),
                Some(after) => {
                    assert_eq!((after.before, after.region), (Some(id), run.region));
                    assert_eq!(after.span.addr, run.span.end(), "a gap or an overlap");
                    assert!(run.kind == Kind::Taken || run.kind != after.kind, "unmerged runs");
                }
            }
            if run.kind == Kind::Vacant {
                assert_eq!((run.span.addr | run.span.size) % PAGE, 0, "a partly vacant page");
            } else {
                committed += run.span.size;
            }
            if run.kind == Kind::Taken {
                taken.insert(id);
            } else {
                listed.insert(id);
            }
            returnable_bytes += self.returnable(id).size;
            returnable_runs += usize::from(self.returnable(id).size != 0);
        }
        for shelf in 0..self.bins.shelves() {
            for id in self.bins.from(shelf, 0) {
                assert!(listed.remove(&id), "a stale index");
                match (self.run(id).kind, self.run(id).sharing) {
                    (Kind::Free(lane), Sharing::Private) => {
                        assert!(shelves_of(lane.into()).contains(&shelf))
                    }
                    (Kind::CLEAN, Sharing::Shared) => assert_eq!(shelf, SHARED_SHELF),
                    (Kind::CLEAN, Sharing::Inherited) => assert_eq!(shelf, INHERITED_SHELF),
                    _ => assert_eq!(shelf, VACANT_SHELF),
                }
            }
        }
        assert!(listed.is_empty(), "runs on no shelf: {listed:?}");
        assert_eq!(self.returnable_bytes, returnable_bytes);
        assert_eq!(self.returnable_runs, returnable_runs);
        (committed, taken)
    }
}
