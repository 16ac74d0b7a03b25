//! The heap: runs of addresses that are split and merged at once, and found by best fit.
//!
//! Runs tile *regions*. On a backend that can page, a region is a large reserved range whose pages
//! come and go. On the others it is a segment, which comes and goes whole.

mod bins;
mod check;
mod pages;

use slab::Slab;

use crate::lanes::{CLEAN, Lane};
use crate::quick::MAX_BLOCK;
use crate::{PAGE, Span};
use bins::Bins;
pub(crate) use pages::Claim;

pub(crate) type RunId = u32;

/// How many runs of a request's own size class a warm request looks at.
const QUICK_SEARCH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Whole pages of addresses with no memory behind them.
    Vacant,
    /// Memory that is ready for use on one lane's stream or, if it is clean, anywhere.
    Free(u8),
    /// A block, or a claim for the time of a native call.
    Taken,
}

impl Kind {
    pub const CLEAN: Self = Self::free(CLEAN);

    pub const fn free(lane: Lane) -> Self {
        Self::Free(lane as u8)
    }
}

/// Who may have the memory of a region. All but the private ones are segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    Private,
    /// Other processes can map it.
    Shared,
    /// It is the parent's shared memory. A forked child only ever unmaps it.
    Inherited,
}

const VACANT_SHELF: usize = 0;
const SHARED_SHELF: usize = 1;
const INHERITED_SHELF: usize = 2;

/// A lane's two shelves. The second has the free runs that are better left whole: those that can
/// grow into the vacant pages after them, and those in segments of several pages, which one small
/// block would pin.
#[inline]
fn shelves_of(lane: Lane) -> [usize; 2] {
    [2 * lane + 3, 2 * lane + 4]
}

#[derive(Clone, Copy, Debug)]
struct Run {
    span: Span,
    kind: Kind,
    sharing: Sharing,
    /// If it is free on a stream's lane, the release clock when its latest part was released.
    order: u64,
    region: u32,
    before: Option<RunId>,
    after: Option<RunId>,
}

struct Region {
    span: Span,
    /// For each page, the idle clock when a block in it was last released.
    last_used: Vec<u32>,
}

/// How hard to look for a free run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    /// In constant time.
    Quick,
    /// Through every run that suits the request, before the heap grows.
    Full,
    /// Through every run, when the heap cannot grow.
    Desperate,
}

pub(crate) struct Heap {
    pub paged: bool,
    runs: Slab<Run>,
    regions: Slab<Region>,
    bins: Bins,
    /// The bytes of free runs that the backend could take back.
    pub returnable_bytes: usize,
    /// The number of free runs that have such bytes.
    pub returnable_runs: usize,
}

impl Heap {
    pub fn new(paged: bool) -> Self {
        let (runs, regions, bins) = Default::default();
        let mut heap = Self { paged, runs, regions, bins, returnable_bytes: 0, returnable_runs: 0 };
        heap.add_lane(CLEAN);
        heap
    }

    pub fn add_lane(&mut self, lane: Lane) {
        self.bins.grow_to(shelves_of(lane)[1] + 1);
    }

    /// A lane's free runs, leaving out some that are smaller than `size`.
    pub fn free_runs(&self, lane: Lane, size: usize) -> impl Iterator<Item = RunId> {
        shelves_of(lane).into_iter().flat_map(move |shelf| self.bins.from(shelf, size))
    }

    pub fn span(&self, id: RunId) -> Span {
        self.run(id).span
    }

    /// Takes `size` bytes, a multiple of the alignment, from the lane's free run that fits best.
    #[inline]
    pub fn take(&mut self, lane: Lane, size: usize, search: Search) -> Option<RunId> {
        let depth = if search == Search::Quick { QUICK_SEARCH } else { usize::MAX };
        let [first, second] = shelves_of(lane);
        let id = match self.bins.find(first, size, depth) {
            Some(id) => id,
            None if !self.paged && size <= MAX_BLOCK && search != Search::Desperate => return None,
            None => self.bins.find(second, size, depth)?,
        };
        self.take_front(id, size);
        Some(id)
    }

    /// Likewise from the shared segments.
    pub fn take_shared(&mut self, size: usize) -> Option<RunId> {
        let id = self.bins.find(SHARED_SHELF, size, usize::MAX)?;
        self.take_front(id, size);
        Some(id)
    }

    pub fn is_shared(&self, id: RunId) -> bool {
        self.run(id).sharing != Sharing::Private
    }

    /// Whether a run's region is a reserved range, and not a segment.
    #[inline]
    pub fn is_paged(&self, id: RunId) -> bool {
        self.paged && !self.is_shared(id)
    }

    /// Stops allocating from the shared segments that there are now.
    pub fn disown_shared(&mut self) {
        self.runs
            .iter_mut()
            .filter(|(_, run)| run.sharing == Sharing::Shared)
            .for_each(|(_, run)| run.sharing = Sharing::Inherited);
        for id in self.bins.from(SHARED_SHELF, 0).collect::<Vec<_>>() {
            self.unlist(id);
            self.list(id, Kind::CLEAN);
        }
    }

    /// Frees a block that was released at `tick` on the idle clock and `order` on the release one.
    #[inline]
    pub fn give(&mut self, id: RunId, lane: Lane, order: u64, tick: u32) {
        self.run_mut(id).order = order;
        let Run { span, region, .. } = *self.run(id);
        let region = &mut self.regions[region as usize];
        let offset = span.addr - region.span.addr;
        let (first, last) = (offset / PAGE, (offset + span.size - 1) / PAGE);
        if region.last_used.len() <= last {
            region.last_used.resize(last + 1, 0);
        }
        // The end pages are shared with neighbours, which may have been released later.
        let ends = [first, last].map(|page| region.last_used[page].max(tick));
        region.last_used[first..last].fill(tick);
        [region.last_used[first], region.last_used[last]] = ends;
        self.put_back(id, Kind::free(lane));
    }

    /// Frees the end of a clean block, or extends it into the clean run after it.
    pub fn resize(&mut self, id: RunId, size: usize, tick: u32) -> Option<()> {
        let Run { span, after, .. } = *self.run(id);
        if size < span.size {
            let rest = self.split(id, size);
            self.give(rest, CLEAN, 0, tick);
        } else if size > span.size {
            let more = size - span.size;
            let after = after.filter(|&after| {
                self.run(after).kind == Kind::CLEAN && self.span(after).size >= more
            })?;
            self.take_front(after, more);
            self.join(id, after);
        }
        Some(())
    }

    /// Takes out the free runs of a lane that were released before `upto`.
    pub fn take_released_before(&mut self, lane: Lane, upto: u64) -> Vec<RunId> {
        let runs = self.free_runs(lane, 0).filter(|&run| self.run(run).order < upto);
        let runs: Vec<_> = runs.collect();
        runs.iter().for_each(|&run| self.unlist(run));
        runs
    }

    /// Frees such a run again, on another lane.
    pub fn move_to(&mut self, id: RunId, lane: Lane, order: u64) {
        self.run_mut(id).order = order;
        self.put_back(id, Kind::free(lane));
    }

    /// Adds a region, and returns the one run that covers it.
    pub fn add_region(&mut self, span: Span, shared: bool) -> RunId {
        let region = self.regions.insert(Region { span, last_used: vec![] }) as u32;
        let sharing = if shared { Sharing::Shared } else { Sharing::Private };
        let (kind, order, before, after) = (Kind::Taken, 0, None, None);
        let id =
            self.runs.insert(Run { span, kind, sharing, order, region, before, after }) as RunId;
        self.put_back(id, if self.is_paged(id) { Kind::Vacant } else { Kind::CLEAN })
    }

    /// Takes the first `size` bytes of a listed run, under the same id.
    #[inline]
    pub fn take_front(&mut self, id: RunId, size: usize) {
        let kind = self.run(id).kind;
        self.unlist(id);
        if self.span(id).size > size {
            let rest = self.split(id, size);
            self.list(rest, kind);
        }
    }

    /// Lists a taken run as `kind`, merged with such neighbours. Returns the merged run.
    ///
    /// A stream's run takes in clean neighbours too, so that a program with one stream splits its
    /// memory no more than one on the host.
    #[inline]
    fn put_back(&mut self, mut id: RunId, kind: Kind) -> RunId {
        let merges = |heap: &Self, other: &RunId| match heap.run(*other).kind {
            Kind::CLEAN => kind != Kind::Vacant,
            other => other == kind,
        };
        while let Some(after) = self.run(id).after.filter(|after| merges(self, after)) {
            self.unlist(after);
            self.join(id, after);
        }
        while let Some(before) = self.run(id).before.filter(|before| merges(self, before)) {
            self.unlist(before);
            self.join(before, id);
            id = before;
        }
        self.list(id, kind);
        id
    }

    fn run(&self, id: RunId) -> &Run {
        &self.runs[id as usize]
    }

    fn run_mut(&mut self, id: RunId) -> &mut Run {
        &mut self.runs[id as usize]
    }

    /// Cuts a taken run after `size` bytes, and returns the rest.
    #[inline]
    fn split(&mut self, id: RunId, size: usize) -> RunId {
        let run = *self.run(id);
        let span = Span { addr: run.span.addr + size, size: run.span.size - size };
        let rest = self.runs.insert(Run { span, before: Some(id), ..run }) as RunId;
        if let Some(after) = run.after {
            self.run_mut(after).before = Some(rest);
        }
        let run = self.run_mut(id);
        (run.span.size, run.after) = (size, Some(rest));
        rest
    }

    /// Makes one of two taken runs, `next` being right after `id`.
    #[inline]
    fn join(&mut self, id: RunId, next: RunId) {
        let Run { span, after, order, .. } = self.runs.remove(next as usize);
        if let Some(after) = after {
            self.run_mut(after).before = Some(id);
        }
        let run = self.run_mut(id);
        run.span.size += span.size;
        (run.after, run.order) = (after, run.order.max(order));
    }

    #[inline]
    fn list(&mut self, id: RunId, kind: Kind) {
        let run = *self.run(id);
        let better_left_whole = if self.paged {
            run.after.is_some_and(|after| self.run(after).kind == Kind::Vacant)
        } else {
            self.regions[run.region as usize].span.size > PAGE
        };
        let shelf = match (kind, run.sharing) {
            (Kind::Free(lane), Sharing::Private) => {
                shelves_of(lane.into())[usize::from(better_left_whole)]
            }
            (_, Sharing::Private) => VACANT_SHELF,
            (_, Sharing::Shared) => SHARED_SHELF,
            (_, Sharing::Inherited) => INHERITED_SHELF,
        };
        self.bins.insert(shelf, id, run.span.size);
        self.run_mut(id).kind = kind;
        let bytes = self.returnable(id).size;
        self.returnable_bytes += bytes;
        self.returnable_runs += usize::from(bytes != 0);
    }

    #[inline]
    fn unlist(&mut self, id: RunId) {
        let bytes = self.returnable(id).size;
        self.returnable_bytes -= bytes;
        self.returnable_runs -= usize::from(bytes != 0);
        self.run_mut(id).kind = Kind::Taken;
        self.bins.remove(id);
    }

    /// The part of a run that the backend could take back once it is clean: whole pages, or a
    /// whole segment.
    #[inline]
    fn returnable(&self, id: RunId) -> Span {
        let Run { span, kind, before, after, .. } = *self.run(id);
        match kind {
            Kind::Free(_) if self.is_paged(id) => {
                let addr = span.addr.next_multiple_of(PAGE);
                Span { addr, size: (span.end() / PAGE * PAGE).saturating_sub(addr) }
            }
            Kind::Free(_) if before.is_none() && after.is_none() => span,
            _ => Span { size: 0, ..span },
        }
    }
}
