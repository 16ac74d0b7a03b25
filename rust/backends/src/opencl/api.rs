//! Calls to the OpenCL library, which cl3 loads at run time, and the objects that they make.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};

use cl3::error_codes::{
    CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_OUT_OF_RESOURCES, error_text,
};
use dlpool_core::NativeError;

pub(super) type Native<T> = Result<T, NativeError>;
pub(super) type Raw = *mut c_void;

static FORKED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);

/// Keeps a forked child from calling the runtime that its parent started, or was starting.
pub(crate) fn mark_forked() {
    FORKED.store(super::devices::has_started(), Ordering::Relaxed);
}

/// Comes before every call, and before every lock that a child may have inherited closed.
pub(super) fn usable() -> Native<()> {
    if FORKED.load(Ordering::Relaxed) {
        return Err(NativeError::other(
            "OpenCL does not survive fork; start the process with the \"spawn\" method",
        ));
    }
    if EXITING.load(Ordering::Relaxed) {
        return Err(NativeError::other("the process is exiting"));
    }
    Ok(())
}

/// Runs the first calls, which start the runtime's threads.
pub(super) fn start<T>(calls: impl FnOnce() -> Native<T>) -> Native<T> {
    extern "C" fn mark_exiting() {
        EXITING.store(true, Ordering::Relaxed);
    }
    let outcome = dlpool_core::without_signals(calls);
    // SAFETY: a plain function. Being registered after the runtime's handlers, it runs first.
    unsafe { libc::atexit(mark_exiting) };
    outcome
}

/// Makes one call, and names it if it fails.
pub(super) fn call<T>(name: &str, function: impl FnOnce() -> Result<T, i32>) -> Native<T> {
    usable()?;
    function().map_err(|code| NativeError {
        message: format!("{name} failed with error {code}, {}", error_text(code)),
        out_of_memory: matches!(
            code,
            CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_RESOURCES | CL_OUT_OF_HOST_MEMORY
        ),
    })
}

/// One reference to an OpenCL object. All such objects may be used from any thread.
pub(super) struct Object {
    handle: usize,
    release: unsafe fn(Raw) -> Result<(), i32>,
}

impl Object {
    /// # Safety
    /// The caller gives up a reference to `handle`, an object of the kind that `release` takes.
    pub unsafe fn new(handle: Raw, release: unsafe fn(Raw) -> Result<(), i32>) -> Self {
        Self { handle: handle as usize, release }
    }

    pub fn raw(&self) -> Raw {
        self.handle as Raw
    }

    /// Hands the reference to the caller.
    pub fn into_handle(self) -> usize {
        ManuallyDrop::new(self).handle
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `new` was given.
        let _ = usable().map(|()| unsafe { (self.release)(self.raw()) });
    }
}

/// Makes the call that gives a queue a command, and waits for the command.
///
/// # Safety
/// `enqueue` must give a new event.
pub(super) unsafe fn run(
    name: &str,
    on: Raw,
    enqueue: impl FnOnce() -> Result<Raw, i32>,
) -> Native<()> {
    // SAFETY: the caller vouches for the event.
    let event = unsafe { Object::new(call(name, enqueue)?, cl3::event::release_event) };
    // The command must not be left running: its block may go to another user next.
    call(name, || cl3::event::wait_for_events(&[event.raw()]))
        .inspect_err(|_| _ = cl3::command_queue::finish(on))
}
