//! A thread-safe caching pool for the memory of one device.
//!
//! The core knows only addresses and sizes; a [`Backend`] makes the native calls. Its one rule:
//! a block is reused or returned only when it has neither lock and the device has finished with it.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod backend;
mod block;
mod error;
mod heap;
mod janitor;
mod lanes;
mod observer;
mod pool;
mod quick;
mod registry;
mod request;
mod settings;
mod slots;
mod state;
mod stats;
mod stream;
mod sync;

pub use backend::{Backend, DeviceInfo, NativeError, Span};
pub use block::{BlockInfo, BlockState, Hold, Keeper, Label, Target};
pub use error::{Error, Obstacle, OutOfMemory, Writer};
pub use janitor::{drop_elsewhere, without_signals};
pub use observer::{Change, Observer, Op};
pub use pool::{Allocation, CaptureId, Pool, Upkeep};
pub use registry::{Paused, pools, set_observer};
pub use request::{Client, Request};
pub use settings::{Options, Settings, default_max_bytes};
pub use stats::Stats;
pub use stream::{Event, Stream};

/// Every block starts at a multiple of this.
pub const ALIGN: usize = 256;

/// Rounds up to a power of two, without the branch of `next_multiple_of`.
#[inline]
fn round_up(size: usize, unit: usize) -> usize {
    (size + (unit - 1)) & !(unit - 1)
}

/// The unit taken from and returned to a backend.
pub const PAGE: usize = 2 << 20;

/// The unit for host memory when whole pages would not meet the limit.
pub const GRAIN: usize = 64 << 10;
