//! Host, CUDA, OpenCL and pinned memory behind the core's [`Backend`](dlpool_core::Backend) trait.
#![warn(missing_docs)]

mod addresses;
pub mod cuda;
mod device;
pub mod env;
mod fork;
mod guard;
mod host;
mod library;
mod listing;
pub mod opencl;
pub mod share;
mod traced;
pub mod transfer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use device::{Device, DeviceError};
pub use library::Library;
pub use listing::Description;

/// What a call to a driver or to the system gives.
type Native<T> = Result<T, dlpool_core::NativeError>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
