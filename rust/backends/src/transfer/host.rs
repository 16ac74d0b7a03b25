//! Copies and fills of host memory, on several threads where that pays.

use std::ptr;

use dlpool_core::PAGE;

use super::in_parts;

/// One core clears this much, which fits in its caches, sooner than another starts to help.
const QUICK_FILL: usize = 32 << 20;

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
        let part = |at, size| ((addr + at) as *mut u8).write_bytes(0, size);
        if size < QUICK_FILL { part(0, size) } else { in_parts(size, part) }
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
