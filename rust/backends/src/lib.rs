//! Host, CUDA and pinned memory behind the core's [`Backend`](dlpool_core::Backend) trait.
#![warn(missing_docs)]

pub mod cuda;
mod device;
pub mod env;
mod fork;
mod host;
pub mod share;
pub mod transfer;

pub use device::{Device, DeviceError};
