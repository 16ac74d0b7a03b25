//! Pages of which only some grains are committed. Those must not be huge pages: one would put
//! memory behind the other grains too, and is not freed when a part of it is returned.
//!
//! All of this is advice, so a failure costs only memory or speed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use dlpool_core::{GRAIN, PAGE};
use libc::c_int;

use crate::lock;

/// A bit for each grain of a page.
type Grains = u32;
const _: () = assert!(PAGE / GRAIN == Grains::BITS as usize);

/// The committed grains, by page. Only the thread that has its pool's gate takes the lock.
#[derive(Default)]
pub(super) struct PartialPages(Mutex<HashMap<usize, Grains>>);

/// The pages that `bytes` covers in part, each with the grains that it covers.
fn ends(bytes: &Range<usize>) -> impl Iterator<Item = (usize, Grains)> {
    let (first, last) = (bytes.start / PAGE * PAGE, (bytes.end - 1) / PAGE * PAGE);
    let grains = |page: usize| {
        let (start, end) = (bytes.start.max(page) - page, (bytes.end - page).min(PAGE));
        (page, Grains::MAX >> ((PAGE - (end - start)) / GRAIN) << (start / GRAIN))
    };
    let pages = [first].into_iter().chain((last != first).then_some(last));
    pages.map(grains).filter(|&(_, grains)| grains != Grains::MAX)
}

/// # Safety
/// The advice must change no byte that is in use.
unsafe fn advise(addr: usize, size: usize, advice: c_int) {
    // SAFETY: the caller vouches for it.
    unsafe { libc::madvise(addr as *mut _, size, advice) };
}

impl PartialPages {
    /// Comes after a commit, before the first use.
    pub fn committed(&self, bytes: Range<usize>) {
        let mut pages = lock(&self.0);
        for (page, new) in ends(&bytes) {
            let grains = pages.remove(&page).unwrap_or(0) | new;
            let is_whole = grains == Grains::MAX;
            let advice = if is_whole { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
            // SAFETY: neither advice changes a byte.
            unsafe { advise(page, PAGE, advice) };
            pages.extend((!is_whole).then_some((page, grains)));
        }
    }

    /// Runs the call that returns `bytes`.
    pub fn returning<E>(
        &self,
        bytes: Range<usize>,
        call: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let mut pages = lock(&self.0);
        for (page, _) in ends(&bytes).filter(|(page, _)| !pages.contains_key(page)) {
            // SAFETY: neither advice changes a byte. The second makes the kernel split a huge page.
            unsafe {
                advise(page, PAGE, libc::MADV_NOHUGEPAGE);
                advise(page.max(bytes.start), GRAIN, libc::MADV_COLD);
            }
        }
        call()?;
        for (page, gone) in ends(&bytes) {
            match pages.remove(&page).unwrap_or(Grains::MAX) & !gone {
                // SAFETY: nothing in the page is committed. Returning it whole frees its page table,
                // which would keep it from being huge again.
                0 => unsafe {
                    advise(page, PAGE, libc::MADV_DONTNEED);
                    advise(page, PAGE, libc::MADV_HUGEPAGE);
                },
                left => _ = pages.insert(page, left),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pages_at_the_ends_are_partial() {
        let of = |start, end| ends(&(start * GRAIN..end * GRAIN)).collect::<Vec<_>>();
        assert_eq!(of(32, 128), []);
        assert_eq!(of(33, 35), [(PAGE, 0b110)]);
        assert_eq!(of(30, 97), [(0, 0b11 << 30), (3 * PAGE, 1)]);
        assert_eq!(of(32, 63), [(PAGE, Grains::MAX >> 1)]);
    }
}
