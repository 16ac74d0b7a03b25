//! Native calls run without the pool's lock, so the runs that they touch are first *claimed*:
//! marked as taken, and put back once the outcome is known. The `unit` of a claim is a page or,
//! where that would not meet the limit, a grain.

use std::mem;

use super::{Heap, Home, Kind, Run, RunId, VACANT_SHELF};
use crate::Span;

/// A run that is set aside for the time of a native call.
pub(crate) struct Claim {
    pub run: RunId,
    pub span: Span,
    /// What the run really is. The claimant keeps this up to date.
    pub kind: Kind,
}

impl Heap {
    /// Ends a claim. A segment that has become vacant is gone.
    pub fn end_claim(&mut self, claim: &Claim) {
        if claim.kind == Kind::VACANT && self.home(claim.run) != Home::Range {
            self.remove_region(claim.run);
            return;
        }
        let run = self.put_back(claim.run, claim.kind);
        let Run { span, before, kind: Kind::VACANT, .. } = self.runs[run] else { return };
        self.frayed |= !span.is_whole_pages();
        // A free run before vacant pages can grow, which moves it to the second shelf.
        let kind = self.runs[before].kind;
        if kind != Kind::TAKEN {
            self.unlist(before);
            self.list(before, kind);
        }
    }

    /// Removes the reserved ranges that have no memory behind them, and returns them.
    pub fn remove_vacant_regions(&mut self) -> Vec<Span> {
        let mut runs: Vec<_> = self.shelf(VACANT_SHELF, 0).collect();
        runs.retain(|&run| self.runs[run].fills_its_region());
        let remove = |run| {
            self.unlist(run);
            self.remove_region(run)
        };
        runs.into_iter().map(remove).collect()
    }

    fn remove_region(&mut self, only_run: RunId) -> Span {
        let region = self.runs[only_run].region;
        self.runs.give_back(only_run);
        self.regions.give_back(region);
        mem::take(&mut self.regions[region]).span
    }
}
