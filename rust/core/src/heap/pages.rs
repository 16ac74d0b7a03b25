//! Which pages the heap takes from the backend, and which it returns.
//!
//! Native calls run without the pool's lock, so the runs that they touch are first *claimed*:
//! marked as taken, and put back once the outcome is known.

use std::cmp::Reverse;
use std::iter;

use super::{Heap, INHERITED_SHELF, Kind, Run, RunId, SHARED_SHELF, VACANT_SHELF};
use crate::lanes::{CLEAN, Lane};
use crate::{PAGE, Span};

/// A run that is set aside for the time of a native call.
pub(crate) struct Claim {
    pub run: RunId,
    pub span: Span,
    /// What the run really is. The claimant keeps this up to date.
    pub kind: Kind,
}

impl Heap {
    /// Claims the stretch of runs, vacant or free for `lane`, that holds `size` bytes with the
    /// fewest new pages.
    pub fn claim_stretch(&mut self, lane: Lane, size: usize) -> Option<Vec<Claim>> {
        let starts = self.bins.from(VACANT_SHELF, 0).filter_map(|vacant| {
            let suits =
                |&run: &RunId| [Kind::CLEAN, Kind::free(lane)].contains(&self.run(run).kind);
            iter::successors(Some(vacant), |&run| self.run(run).before.filter(suits)).last()
        });
        let costs = starts.filter_map(|start| {
            let (mut covered, mut vacant) = (0, 0);
            for Claim { span, kind, .. } in self.stretch(start, lane, size) {
                covered += span.size;
                vacant += if kind == Kind::Vacant { span.size } else { 0 };
            }
            (covered >= size).then_some((vacant, self.span(start).addr, start))
        });
        let claims: Vec<_> = self.stretch(costs.min()?.2, lane, size).collect();
        for claim in &claims {
            self.take_front(claim.run, claim.span.size);
        }
        Some(claims)
    }

    /// The runs from `start` on that `lane` may use, up to the end of the page where `size` ends.
    fn stretch(&self, start: RunId, lane: Lane, size: usize) -> impl Iterator<Item = Claim> {
        let end = (self.span(start).addr + size).next_multiple_of(PAGE);
        iter::successors(Some(start), |&run| self.run(run).after).map_while(move |run| {
            let Run { span, kind, .. } = *self.run(run);
            let span = Span { size: span.size.min(end.saturating_sub(span.addr)), ..span };
            let suits = [Kind::Vacant, Kind::CLEAN, Kind::free(lane)].contains(&kind);
            (suits && span.size != 0).then_some(Claim { run, span, kind })
        })
    }

    /// The clean runs that are long enough to hold a page.
    fn long_clean_runs(&self) -> impl Iterator<Item = RunId> {
        let shared = [SHARED_SHELF, INHERITED_SHELF].map(|shelf| self.bins.from(shelf, PAGE));
        self.free_runs(CLEAN, PAGE).chain(shared.into_iter().flatten())
    }

    /// The runs of wholly free pages, clean or not.
    pub fn free_pages(&self) -> impl Iterator<Item = Span> {
        self.runs.iter().map(|(run, _)| self.returnable(run as RunId)).filter(|span| span.size != 0)
    }

    /// The bytes that the backend could take back now.
    pub fn clean_returnable_bytes(&self) -> usize {
        self.long_clean_runs().map(|run| self.returnable(run).size).sum()
    }

    /// Claims clean pages until `budget` bytes are reached, among those last used before `tick`.
    pub fn claim_free_pages(&mut self, mut budget: usize, tick: u32) -> Vec<Claim> {
        let mut runs: Vec<_> = self.long_clean_runs().collect();
        // Best fit reaches the far end of the largest run last, so pages go from there. A segment
        // goes whole: the smallest that meets the budget, or else the largest first.
        runs.sort_by_key(|&run| {
            let size = self.returnable(run).size;
            let enough = !self.is_paged(run) && size >= budget;
            (if enough { size } else { usize::MAX }, Reverse(size))
        });
        let mut claims = vec![];
        for run in runs {
            for mut span in self.unused_since(run, tick) {
                if budget == 0 {
                    return claims;
                }
                if self.is_paged(run) && span.size > budget {
                    let size = budget.next_multiple_of(PAGE);
                    span = Span { addr: span.end() - size, size };
                }
                budget = budget.saturating_sub(span.size);
                claims.push(self.claim_part(run, span));
            }
        }
        claims
    }

    /// The returnable parts of a run that were last used before `tick`, the farthest first.
    fn unused_since(&self, run: RunId, tick: u32) -> Vec<Span> {
        let whole = self.returnable(run);
        let region = &self.regions[self.run(run).region as usize];
        let mut parts: Vec<Span> = vec![];
        for addr in whole.range().step_by(PAGE).rev() {
            let last_used = region.last_used.get((addr - region.span.addr) / PAGE);
            match parts.last_mut() {
                _ if last_used.is_some_and(|&last_used| last_used >= tick) => {}
                Some(part) if part.addr == addr + PAGE => {
                    *part = Span { addr, size: part.size + PAGE };
                }
                _ => parts.push(Span { addr, size: PAGE }),
            }
        }
        parts.retain(|&part| self.is_paged(run) || part == whole);
        parts
    }

    /// Claims `span` out of a free run. What lies before the span keeps the run's id.
    fn claim_part(&mut self, mut run: RunId, span: Span) -> Claim {
        let lead = span.addr - self.span(run).addr;
        if lead != 0 {
            self.unlist(run);
            let rest = self.split(run, lead);
            self.list(run, Kind::CLEAN);
            self.list(rest, Kind::CLEAN);
            run = rest;
        }
        self.take_front(run, span.size);
        Claim { run, span, kind: Kind::CLEAN }
    }

    /// Ends the claims on a stretch that is now committed, and takes its first `size` bytes.
    pub fn take_stretch(&mut self, claims: &[Claim], size: usize) -> RunId {
        let first = claims[0].run;
        let mut kinds = claims.iter().map(|claim| claim.kind);
        let kind = kinds.find(|&kind| kind != Kind::CLEAN).unwrap_or(Kind::CLEAN);
        claims[1..].iter().for_each(|claim| self.join(first, claim.run));
        if self.span(first).size > size {
            let rest = self.split(first, size);
            self.put_back(rest, kind);
        }
        first
    }

    /// Ends a claim. A segment that has become vacant is gone.
    pub fn end_claim(&mut self, claim: &Claim) {
        if claim.kind != Kind::Vacant {
            self.put_back(claim.run, claim.kind);
            return;
        }
        if !self.is_paged(claim.run) {
            self.remove_region(claim.run);
            return;
        }
        let run = self.put_back(claim.run, Kind::Vacant);
        // A free run before it can now grow, which moves it to the second shelf.
        if let Some(before) = self.run(run).before
            && let kind @ Kind::Free(_) = self.run(before).kind
        {
            self.unlist(before);
            self.list(before, kind);
        }
    }

    /// Removes the reserved ranges that have no memory behind them, and returns them.
    pub fn remove_vacant_regions(&mut self) -> Vec<Span> {
        let mut runs: Vec<_> = self.bins.from(VACANT_SHELF, 0).collect();
        runs.retain(|&run| self.run(run).before.is_none() && self.run(run).after.is_none());
        let remove = |run| {
            self.unlist(run);
            self.remove_region(run)
        };
        runs.into_iter().map(remove).collect()
    }

    fn remove_region(&mut self, only_run: RunId) -> Span {
        let region = self.runs.remove(only_run as usize).region;
        self.regions.remove(region as usize).span
    }
}
