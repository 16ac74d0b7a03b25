//! Which pages the heap takes from the backend, and which it returns.
//!
//! Native calls run without the pool's lock, so the runs that they touch are first *claimed*:
//! marked as taken, and put back once the outcome is known. The `unit` of a claim is a page or,
//! where that would not meet the limit, a grain.

use std::cmp::Reverse;
use std::{iter, mem};

use super::{Heap, Home, INHERITED_SHELF, Kind, Run, RunId, SHARED_SHELF, VACANT_SHELF};
use crate::lanes::{CLEAN, Lane};
use crate::{GRAIN, PAGE, Span};

/// A run that is set aside for the time of a native call.
pub(crate) struct Claim {
    pub run: RunId,
    pub span: Span,
    /// What the run really is. The claimant keeps this up to date.
    pub kind: Kind,
}

impl Heap {
    /// Claims the stretch of runs, vacant or free for `lane`, that holds `size` bytes with the
    /// least new memory.
    pub fn claim_stretch(&mut self, lane: Lane, size: usize, unit: usize) -> Option<Vec<Claim>> {
        let starts = self.shelf(VACANT_SHELF, 0).filter_map(|vacant| {
            let suits =
                |&run: &RunId| [Kind::CLEAN, Kind::free(lane)].contains(&self.runs[run].kind);
            iter::successors(Some(vacant), |&run| Some(self.runs[run].before).filter(suits)).last()
        });
        let costs = starts.filter_map(|start| {
            let (mut covered, mut vacant) = (0, 0);
            for Claim { span, kind, .. } in self.stretch(start, lane, size, unit) {
                covered += span.size;
                vacant += if kind == Kind::VACANT { span.size } else { 0 };
            }
            (covered >= size).then_some((vacant, self.span(start).addr, start))
        });
        let claims: Vec<_> = self.stretch(costs.min()?.2, lane, size, unit).collect();
        for claim in &claims {
            self.take_front(claim.run, claim.span.size);
        }
        Some(claims)
    }

    /// Adds up to `more` bytes of the vacant pages after a vacant claim to it.
    pub fn extend_claim(&mut self, claim: &mut Claim, more: usize) {
        let after = self.runs[claim.run].after;
        if claim.kind == Kind::VACANT && self.runs[after].kind == Kind::VACANT {
            self.take_front(after, more);
            self.join(claim.run, after);
            claim.span = self.span(claim.run);
        }
    }

    /// The runs from `start` on that `lane` may use, up to the end of the unit where `size` ends.
    fn stretch(
        &self,
        start: RunId,
        lane: Lane,
        size: usize,
        unit: usize,
    ) -> impl Iterator<Item = Claim> {
        let end = (self.span(start).addr + size).next_multiple_of(unit);
        iter::successors(Some(start), |&run| Some(self.runs[run].after)).map_while(move |run| {
            let Run { span, kind, .. } = self.runs[run];
            let span = Span::between(span.addr, span.end().min(end));
            let suits = [Kind::VACANT, Kind::CLEAN, Kind::free(lane)].contains(&kind);
            (suits && span.size != 0).then_some(Claim { run, span, kind })
        })
    }

    /// The runs of wholly free pages, clean or not.
    pub fn free_pages(&self) -> impl Iterator<Item = Span> {
        let spans = self.runs.iter().map(|(_, run)| self.shelving(run, run.kind).1);
        spans.filter(|span| span.size != 0)
    }

    /// The clean runs that have a part which the backend could take back now, each with that part.
    fn clean_returnable(&self, unit: usize) -> impl Iterator<Item = (RunId, Span)> {
        let shared = [SHARED_SHELF, INHERITED_SHELF].map(|shelf| self.shelf(shelf, PAGE));
        let least = if self.frayed { GRAIN } else { unit };
        let runs = self.free_runs(CLEAN, least).chain(shared.into_iter().flatten());
        let part = move |run: &Run| {
            if run.home != Home::Range {
                return self.shelving(run, run.kind).1;
            }
            // What is left of a page that is partly vacant goes too, or it would stay for good.
            let [start_unit, end_unit] = [run.before, run.after]
                .map(|other| if self.runs[other].kind == Kind::VACANT { GRAIN } else { unit });
            let start = run.span.addr.next_multiple_of(start_unit);
            Span::between(start, run.span.end() / end_unit * end_unit)
        };
        runs.map(move |run| (run, part(&self.runs[run]))).filter(|(_, part)| part.size != 0)
    }

    /// Whether the backend could take back this many bytes now.
    pub fn can_return(&self, bytes: usize, unit: usize) -> bool {
        let mut found = 0;
        bytes == 0
            || self.clean_returnable(unit).any(|(_, part)| {
                found += part.size;
                found >= bytes
            })
    }

    /// Claims clean pages until `budget` bytes are reached, among those last used before `tick`.
    pub fn claim_free_pages(&mut self, mut budget: usize, tick: u32, unit: usize) -> Vec<Claim> {
        if tick <= self.tick {
            self.stamp_ages();
        }
        let mut runs: Vec<_> = self.clean_returnable(unit).collect();
        // Best fit reaches the far end of the largest run last, so pages go from there. A segment
        // goes whole: the smallest that meets the budget, or else the largest first.
        runs.sort_by_key(|&(run, Span { size, .. })| {
            let enough = self.home(run) != Home::Range && size >= budget;
            (if enough { size } else { usize::MAX }, Reverse(size))
        });
        let mut claims = vec![];
        for (run, part) in runs {
            for mut span in self.unused_since(run, part, tick) {
                if budget == 0 {
                    return claims;
                }
                if self.home(run) == Home::Range && span.size > budget {
                    let start = (span.end() - budget) / unit * unit;
                    span = Span::between(start.max(span.addr), span.end());
                }
                budget = budget.saturating_sub(span.size);
                claims.push(self.claim_part(run, span));
            }
        }
        claims
    }

    /// The pieces of a run's returnable part that were last used before `tick`, the farthest first.
    fn unused_since(&self, run: RunId, whole: Span, tick: u32) -> Vec<Span> {
        if tick > self.tick {
            return vec![whole];
        }
        let region = &self.regions[self.runs[run].region];
        let base = region.span.addr;
        let mut parts: Vec<Span> = vec![];
        for page in ((whole.addr - base) / PAGE..(whole.end() - base).div_ceil(PAGE)).rev() {
            let [addr, end] =
                [page, page + 1].map(|page| (base + page * PAGE).clamp(whole.addr, whole.end()));
            match parts.last_mut() {
                _ if region.ages.last_used(page) >= tick => {}
                Some(part) if part.addr == end => *part = Span::between(addr, part.end()),
                _ => parts.push(Span::between(addr, end)),
            }
        }
        parts.retain(|&part| self.home(run) == Home::Range || part == whole);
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
        self.frayed |= !self.span(first).end().is_multiple_of(PAGE);
        if self.span(first).size > size {
            let rest = self.split(first, size);
            self.put_back(rest, kind);
        }
        first
    }

    /// Ends a claim. A segment that has become vacant is gone.
    pub fn end_claim(&mut self, claim: &Claim) {
        if claim.kind == Kind::VACANT && self.home(claim.run) != Home::Range {
            self.remove_region(claim.run);
            return;
        }
        let run = self.put_back(claim.run, claim.kind);
        let Run { span, before, kind: Kind::VACANT, .. } = self.runs[run] else { return };
        self.frayed |= !(span.addr | span.size).is_multiple_of(PAGE);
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
