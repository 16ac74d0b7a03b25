//! Threads that an interpreter ends in the midst of a call of ours.
//!
//! `pthread_exit` unwinds the stack, and that aborts the process at a Rust frame.

use std::ffi::{CStr, c_void};
use std::{mem, ptr, thread};

use crate::imports::{Import, Redirection, Refusal};

unsafe extern "C-unwind" {
    fn pthread_exit(result: *mut c_void) -> !;
}

/// From now on, a thread that has this library on its stack sleeps for good where the library that
/// holds `function` would end it. Other threads end as ever.
pub fn park_threads_ended_by(function: *const c_void) -> Result<(), Refusal> {
    let imports = [Import {
        name: "pthread_exit",
        original: pthread_exit as *const () as usize,
        replacement: park_or_exit as *const () as usize,
    }];
    // SAFETY: the name is the loader's own, for a library that stays loaded.
    let path = library_of(function).map(|found| unsafe { CStr::from_ptr(found.dli_fname) });
    let path = path.unwrap_or_default().to_string_lossy();
    let file = path.rsplit('/').next().unwrap_or_default();
    // The loader lists the program itself without a name.
    Redirection::plan(file, &imports).or_else(|_| Redirection::plan("", &imports))?.apply()
}

fn library_of(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: the structure holds only pointers, and any address may be looked up.
    unsafe {
        let mut found = mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then_some(found)
    }
}

#[inline(never)]
fn is_within_a_call() -> bool {
    let mut frames = vec![ptr::null_mut(); 1 << 14];
    // SAFETY: the vector has room for that many frames.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let base = |address| library_of(address).map(|found| found.dli_fbase);
    let own = base(park_or_exit as *const c_void);
    let are_ours = frames[..depth as usize].iter().map(|&frame| base(frame) == own);
    are_ours.skip_while(|&ours| ours).any(|ours| ours)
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
