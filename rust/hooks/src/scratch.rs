//! Huge pages for the work arrays that a library takes with plain `malloc`.
//!
//! A pool cannot serve those, since any other library may free them. They stay `malloc`'s own, and
//! only get the advice that NumPy gives its arrays, which spares nearly all of their page faults.

use std::ffi::c_void;

use crate::imports::{Import, Redirection};
use crate::{HUGE_FROM, SYSTEM_PAGE};

/// Advises for the loaded library with this file name. One that cannot be redirected, for example
/// because it never calls `malloc`, works as before.
pub fn advise(file: &str) {
    let imports = [Import::new("malloc", libc::malloc as _, malloc as _)];
    let _ = Redirection::plan(file, &imports).and_then(Redirection::apply);
}

extern "C" fn malloc(size: usize) -> *mut c_void {
    // SAFETY: any size may be asked for.
    if size < HUGE_FROM { unsafe { libc::malloc(size) } } else { malloc_huge(size) }
}

#[cold]
extern "C" fn malloc_huge(size: usize) -> *mut c_void {
    // SAFETY: the advice changes no byte, also of a neighbour in the first or last page.
    unsafe {
        let ptr = libc::malloc(size);
        if !ptr.is_null() {
            let lead = ptr.addr() % SYSTEM_PAGE;
            libc::madvise(ptr.wrapping_byte_sub(lead), lead + size, libc::MADV_HUGEPAGE);
        }
        ptr
    }
}
