//! Huge pages for the work arrays that a library takes from `malloc` or its like.
//!
//! A pool cannot serve those, since any other library may free them. They stay their allocator's
//! own, and only get the advice that NumPy gives its arrays, which spares nearly all page faults.

use std::ffi::c_void;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::imports::{self, Import, Redirection};
use crate::{HUGE_FROM, SYSTEM_PAGE};

type Function = extern "C-unwind" fn(usize) -> *mut c_void;

/// An allocator's name, and its place in `ORIGINALS`, for which `replacement` is made.
pub struct Allocator {
    name: &'static str,
    index: usize,
    replacement: Function,
}

const fn allocator<const INDEX: usize>(name: &'static str) -> Allocator {
    Allocator { name, index: INDEX, replacement: allocate::<INDEX> }
}

pub(crate) const MALLOC: Allocator = allocator::<0>("malloc");
/// The last is C++'s `new`, which may throw.
pub const ALL: [Allocator; 3] =
    [MALLOC, allocator::<1>("PyMem_RawMalloc"), allocator::<2>("_Znwm")];

/// What the first library to import each was calling. One that calls something else is left alone.
static ORIGINALS: [AtomicUsize; ALL.len()] = [const { AtomicUsize::new(0) }; _];

/// Advises for the loaded library with this file name. One that cannot be redirected, for example
/// because it imports none of the allocators, works as before.
pub fn advise(file: &str, allocators: &[Allocator]) {
    for &Allocator { name, index, replacement } in allocators {
        let Some(bound) = imports::bound(file, name) else { continue };
        let original = &ORIGINALS[index];
        let _ = original.compare_exchange(0, bound, Ordering::SeqCst, Ordering::SeqCst);
        let import = Import::new(name, original.load(Ordering::SeqCst) as _, replacement as _);
        let _ = Redirection::plan(file, &[import]).and_then(Redirection::apply);
    }
}

extern "C-unwind" fn allocate<const INDEX: usize>(size: usize) -> *mut c_void {
    // SAFETY: the original was stored before any call came here, and takes any size.
    // The advice changes no byte, also of a neighbour in the first or last page.
    unsafe {
        let original = mem::transmute::<usize, Function>(ORIGINALS[INDEX].load(Ordering::SeqCst));
        if size < HUGE_FROM {
            return original(size);
        }
        let ptr = original(size);
        if !ptr.is_null() {
            let lead = ptr.addr() % SYSTEM_PAGE;
            libc::madvise(ptr.wrapping_byte_sub(lead), lead + size, libc::MADV_HUGEPAGE);
        }
        ptr
    }
}
