//! Host, CUDA, OpenCL and pinned memory behind the core's [`Backend`](dlpool_core::Backend) trait.
#![warn(missing_docs)]

mod addresses;
pub mod cuda;
mod device;
pub mod env;
mod fork;
mod host;
mod listing;
pub mod opencl;
pub mod share;
mod traced;
pub mod transfer;

pub use device::{Device, DeviceError};
pub use listing::Description;
