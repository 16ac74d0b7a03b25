//! When a driver must not be called: in a forked child, and while the process exits.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dlpool_core::NativeError;

static EXITING: AtomicBool = AtomicBool::new(false);

/// Comes before every call to one driver.
pub(crate) struct Guard {
    driver: &'static str,
    inherited: AtomicBool,
}

impl Guard {
    pub const fn new(driver: &'static str) -> Self {
        Self { driver, inherited: AtomicBool::new(false) }
    }

    pub fn check(&self) -> Result<(), NativeError> {
        if self.is_inherited() {
            return Err(NativeError::other(self.fork_advice()));
        }
        if EXITING.load(Relaxed) {
            return Err(NativeError::other("the process is exiting"));
        }
        Ok(())
    }

    /// Tells a forked child whether its parent had started the driver, or was starting it.
    pub fn set_inherited(&self, inherited: bool) {
        self.inherited.store(inherited, Relaxed);
    }

    pub fn is_inherited(&self) -> bool {
        self.inherited.load(Relaxed)
    }

    pub fn fork_advice(&self) -> String {
        format!(
            "{} does not survive fork; start the process with the \"spawn\" method",
            self.driver
        )
    }
}

/// Follows the start of a driver. An exit handler that is registered after the driver's own runs
/// before them.
pub(crate) fn close_at_exit() {
    extern "C" fn mark_exiting() {
        EXITING.store(true, Relaxed);
    }
    // SAFETY: a plain function, and Python never unloads an extension module.
    unsafe { libc::atexit(mark_exiting) };
}
