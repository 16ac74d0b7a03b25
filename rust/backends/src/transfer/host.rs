//! Copies and fills of host memory, on several threads where that pays.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, thread};

use dlpool_core::{PAGE, without_signals};
use once_cell::race::OnceNonZeroUsize;

/// Sets bytes to zero. With `lazy`, whole pages go to the system, which zeroes them on first use.
///
/// # Safety
/// The bytes must be valid for writing and, with `lazy`, be private anonymous memory.
pub unsafe fn clear(addr: usize, size: usize, lazy: bool) {
    let (first, end) = (addr.next_multiple_of(PAGE), (addr + size) / PAGE * PAGE);
    // SAFETY: every range lies within the bytes that the caller vouches for.
    unsafe {
        if lazy
            && first < end
            && libc::madvise(first as *mut _, end - first, libc::MADV_DONTNEED) == 0
        {
            clear(addr, first - addr, false);
            return clear(end, addr + size - end, false);
        }
        in_parts(size, |at, size| ((addr + at) as *mut u8).write_bytes(0, size));
    }
}

/// Copies bytes on the host.
///
/// # Safety
/// The bytes must be valid for writing at `to` and for reading at `from`. They may overlap.
pub unsafe fn copy(to: usize, from: usize, size: usize) {
    // SAFETY: each part lies within the bytes that the caller vouches for.
    let part =
        |at, size| unsafe { ptr::copy((from + at) as *const u8, (to + at) as *mut u8, size) };
    if to.abs_diff(from) < size { part(0, size) } else { in_parts(size, part) }
}

/// Each thread needs this much work to repay its start.
const BYTES_PER_THREAD: usize = 2 * PAGE;

/// One core cannot fill the memory bus, and a few can.
fn threads() -> usize {
    static CORES: OnceNonZeroUsize = OnceNonZeroUsize::new();
    CORES.get_or_init(|| thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)).get().min(4)
}

/// Calls `work(offset, size)` for parts that cover `size` bytes.
pub fn in_parts(size: usize, work: impl Fn(usize, usize) + Sync) {
    if size < 2 * BYTES_PER_THREAD || threads() == 1 {
        return work(0, size);
    }
    let next = AtomicUsize::new(0);
    let take_parts = || {
        while let at = next.fetch_add(PAGE, Ordering::Relaxed)
            && at < size
        {
            work(at, PAGE.min(size - at));
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads().min(size / BYTES_PER_THREAD) {
            // If a thread cannot start, the others do its share.
            let _ = without_signals(|| thread::Builder::new().spawn_scoped(scope, take_parts));
        }
        take_parts();
    });
}
