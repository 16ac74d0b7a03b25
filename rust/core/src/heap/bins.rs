//! An index of runs by size that finds a close fit in constant time.
//!
//! Each run is on one *shelf*. Within a shelf, sizes fall into 32 classes for each power of two,
//! as in TLSF, and two levels of bitmaps say which classes have a run.

use std::iter;

use super::run::{NONE, RunId, Runs};
use crate::ALIGN;

const SUB_BITS: u32 = 5;
const SUBS: usize = 1 << SUB_BITS;
/// More than sizes need: with a power of two, indexing costs no test.
const LEVELS: usize = 64;
const CLASSES: usize = LEVELS * SUBS;

#[inline]
fn class_of(size: usize) -> usize {
    let units = size / ALIGN;
    let shift = (units | SUBS).ilog2() - SUB_BITS;
    (shift as usize * SUBS + (units >> shift)) % CLASSES
}

#[derive(Clone)]
struct Shelf {
    levels: u64,
    classes: [u32; LEVELS],
    heads: [RunId; CLASSES],
}

impl Shelf {
    #[inline]
    fn class_above(&self, class: usize) -> Option<usize> {
        let mut level = class / SUBS;
        let mut classes = self.classes[level] & (!1 << (class % SUBS));
        if classes == 0 {
            level = (self.levels & (!1 << level)).trailing_zeros() as usize;
            classes = *self.classes.get(level)?;
        }
        Some(level * SUBS + classes.trailing_zeros() as usize)
    }
}

#[derive(Default)]
pub(super) struct Bins {
    shelves: Vec<Shelf>,
}

impl Bins {
    pub fn shelves(&self) -> usize {
        self.shelves.len()
    }

    pub fn grow_to(&mut self, shelves: usize) {
        let empty = Shelf { levels: 0, classes: [0; LEVELS], heads: [NONE; CLASSES] };
        self.shelves.resize(self.shelves.len().max(shelves), empty);
    }

    #[inline(always)]
    pub fn insert(&mut self, runs: &mut Runs, index: usize, id: RunId) {
        let (shelf, run) = (&mut self.shelves[index], &mut runs[id]);
        let class = class_of(run.span.size);
        let next = std::mem::replace(&mut shelf.heads[class], id);
        shelf.classes[class / SUBS] |= 1 << (class % SUBS);
        shelf.levels |= 1 << (class / SUBS);
        (run.prev, run.next, run.shelf, run.class) = (NONE, next, index as u16, class as u16);
        runs[next].prev = id;
    }

    #[inline(always)]
    pub fn remove(&mut self, runs: &mut Runs, id: RunId) {
        let run = &runs[id];
        let (prev, next, shelf, class) = (run.prev, run.next, run.shelf, run.class);
        runs[next].prev = prev;
        if prev != NONE {
            runs[prev].next = next;
            return;
        }
        let (shelf, class) = (&mut self.shelves[usize::from(shelf)], usize::from(class) % CLASSES);
        shelf.heads[class] = next;
        let classes = &mut shelf.classes[class / SUBS];
        *classes ^= u32::from(next == NONE) << (class % SUBS);
        shelf.levels ^= u64::from(*classes == 0) << (class / SUBS);
    }

    /// A run of at least `size` bytes, from among the first `depth` of its own class or else from
    /// the next class that has one. Skipping its own class would double the waste.
    #[inline(always)]
    pub fn find(&self, runs: &Runs, shelf: usize, size: usize, depth: usize) -> Option<RunId> {
        let (shelf, class) = (&self.shelves[shelf], class_of(size));
        let mut own = list(runs, shelf.heads[class]).take(depth);
        own.find(|&run| runs[run].span.size >= size)
            .or_else(|| Some(shelf.heads[shelf.class_above(class)?]))
    }

    /// Every run of a shelf in the class of `size` or a higher one.
    pub fn from(&self, runs: &Runs, shelf: usize, size: usize) -> impl Iterator<Item = RunId> {
        let shelf = &self.shelves[shelf];
        iter::successors(Some(class_of(size)), |&class| shelf.class_above(class))
            .flat_map(|class| list(runs, shelf.heads[class]))
    }
}

#[inline]
fn list(runs: &Runs, mut next: RunId) -> impl Iterator<Item = RunId> {
    iter::from_fn(move || {
        let id = Some(next).filter(|&id| id != NONE)?;
        next = runs[id].next;
        Some(id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_with_size_and_skip_none() {
        for units in 1..100_000 {
            let step = class_of((units + 1) * ALIGN) - class_of(units * ALIGN);
            assert!(step <= 1, "a gap after {units} units");
        }
        assert!(class_of(usize::MAX) > class_of(usize::MAX / 2));
    }

    #[test]
    fn a_fit_in_the_own_class_wins_over_a_larger_run() {
        let (mut bins, mut runs) = (Bins::default(), Runs::default());
        bins.grow_to(1);
        assert_eq!(runs.insert(Default::default()), NONE);
        let size = (100 << 20) + 4096;
        let [exact, larger, _] = [size, 200 << 20, size - ALIGN].map(|size| {
            let id = runs.insert(Default::default());
            runs[id].span.size = size;
            bins.insert(&mut runs, 0, id);
            id
        });
        assert_eq!(bins.find(&runs, 0, size, 2), Some(exact));
        assert_eq!(bins.find(&runs, 0, size, 1), Some(larger));
        assert_eq!(bins.find(&runs, 0, 201 << 20, 9), None);
    }
}
