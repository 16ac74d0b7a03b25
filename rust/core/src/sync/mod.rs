//! A pool's locks, and the parking of threads that wait for it: the real ones or a model checker's.

#[cfg(not(feature = "shuttle"))]
mod spin;

use std::sync::PoisonError;

#[cfg(feature = "shuttle")]
pub(crate) use shuttle::{
    sync::{Mutex, MutexGuard},
    thread,
};
#[cfg(feature = "shuttle")]
pub(crate) use {Gate as ShortLock, MutexGuard as Guard};
#[cfg(not(feature = "shuttle"))]
pub(crate) use {
    spin::{Guard, ShortLock},
    std::sync::{Mutex, MutexGuard},
    std::thread,
};

/// A lock that may be held for long, and whose data stays valid if a holder panics.
pub(crate) struct Gate<T>(Mutex<T>);

impl<T> Gate<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
