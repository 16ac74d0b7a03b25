//! `pthread_atfork` handlers: a child inherits consistent pools, and no driver.

use std::cell::Cell;
use std::sync::{Arc, Once};

use dlpool_core::{Paused, Pool};

use crate::{cuda, opencl, share};

/// The pause, and the pools that it borrows.
type Pause = (Paused<'static>, *mut Vec<Arc<Pool>>);

thread_local! {
    /// All three handlers run on the thread that forks.
    static PAUSE: Cell<Option<Pause>> = const { Cell::new(None) };
}

pub(crate) fn install_handlers() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers are plain functions, and Python never unloads an extension module.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    });
}

extern "C" fn prepare() {
    let _ = PAUSE.try_with(|slot| {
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
