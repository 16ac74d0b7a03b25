//! OpenCL device memory and mapped memory.
//!
//! The pool never sees the queues on which users work. Instead, all that they get is a buffer
//! object that holds its block until the runtime destroys it, which is after its last command.
//! Our own copies and fills have finished when they return.

mod api;
mod backend;
mod context;
mod devices;
mod lend;
mod memory;
mod probe;
mod segment;

pub(crate) use api::mark_forked;
pub(crate) use backend::OpenCl;
pub use context::{Context, Queue};
pub(crate) use devices::{Listed, default_index, listed};
pub use lend::{lend, note_queue};
pub use memory::Mapping;
pub(crate) use segment::Region;
pub use segment::{map, too_large};
