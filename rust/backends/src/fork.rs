//! `pthread_atfork` handlers: a child inherits consistent pools, and no driver.
//!
//! A child would wait for ever for a `OnceLock` that another thread was filling. So what a child
//! may use is made in cells that never wait, those of `once_cell::race`.

use std::cell::Cell;
use std::sync::Arc;

use dlpool_core::{Paused, Pool};

use crate::{cuda, opencl, share};

/// The pause, and the pools that it borrows.
type Pause = (Paused<'static>, *mut Vec<Arc<Pool>>);

thread_local! {
    /// All three handlers run on the thread that forks.
    static PAUSE: Cell<Option<Pause>> = const { Cell::new(None) };
}

pub(crate) fn install_handlers() {
    /// Unlike `Once`, glibc's starts again in a child that was forked while it ran.
    static mut INSTALLED: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn install() {
        // SAFETY: the handlers are plain functions, and Python never unloads an extension module.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    }
    // SAFETY: nothing else touches the flag.
    unsafe { libc::pthread_once(&raw mut INSTALLED, install) };
}

extern "C" fn prepare() {
    let _ = PAUSE.try_with(|slot| {
        // Such a child may have the handlers twice, and a second pause would wait for the first.
        if let Some(pause) = slot.take() {
            return slot.set(Some(pause));
        }
        let pools = Box::into_raw(Box::default());
        // SAFETY: the box is new, and `resume` frees it only after the pause has ended.
        slot.set(Some((Paused::new(unsafe { &mut *pools }), pools)));
    });
}

extern "C" fn in_parent() {
    resume(drop);
}

extern "C" fn in_child() {
    cuda::mark_forked();
    share::start_afresh();
    opencl::mark_forked();
    resume(Paused::resume_in_child);
}

fn resume(end: fn(Paused<'static>)) {
    if let Ok(Some((pause, pools))) = PAUSE.try_with(Cell::take) {
        end(pause);
        // SAFETY: `prepare` made this box, and its only borrower has just been consumed.
        drop(unsafe { Box::from_raw(pools) });
    }
}
