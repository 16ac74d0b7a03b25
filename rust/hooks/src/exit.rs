//! Threads that an interpreter ends in the midst of a call of ours.
//!
//! `pthread_exit` unwinds the stack, and that aborts the process at a Rust frame.

use std::ffi::c_void;
use std::{ptr, thread};

use dlpool_backends::Library;

use crate::callers;
use crate::imports::{Import, Redirection, Refusal};
use crate::tables::PROGRAM;

unsafe extern "C-unwind" {
    fn pthread_exit(result: *mut c_void) -> !;
}

/// From now on, a thread that has this library on its stack sleeps for good where the library that
/// holds `function` would end it. Other threads end as ever.
///
/// # Safety
/// That library must stay loaded.
pub unsafe fn park_threads_ended_by(function: *const c_void) -> Result<(), Refusal> {
    let imports = [Import::new("pthread_exit", pthread_exit as _, park_or_exit as _)];
    // SAFETY: the caller's promise.
    let library = unsafe { Library::holding(function) };
    let file = library.as_ref().map_or(PROGRAM, Library::file);
    Redirection::plan(file, &imports).or_else(|_| Redirection::plan(PROGRAM, &imports))?.apply()
}

#[inline(never)]
fn is_within_a_call() -> bool {
    let own = callers::own_library();
    callers::libraries(&mut vec![ptr::null_mut(); 1 << 14]).any(|library| Some(library) == own)
}

unsafe extern "C-unwind" fn park_or_exit(result: *mut c_void) -> ! {
    if is_within_a_call() {
        loop {
            thread::park();
        }
    }
    // SAFETY: the caller's own call. This frame has nothing to drop.
    unsafe { pthread_exit(result) }
}
