//! Blocks in users' hands.

use std::sync::{Arc, Mutex};

use cl3::memory::CL_MEM_USE_HOST_PTR;
use dlpool_core::{Event, Hold, NativeError, Pool, Stream};

use super::api::lock;
use super::memory::Mem;
use super::probe::Lending;
use super::queue::Queue;
use super::region::Region;
use crate::Native;

/// Makes a `cl_mem` of the first `size` bytes of the block at `addr`, and gives the caller its one
/// reference. `lease` is dropped when that is gone and the device has finished with the object: on
/// any thread, where it must not call OpenCL.
///
/// # Safety
/// `lease` must keep the block, which is one of `pool`'s, in use.
pub unsafe fn lend(
    pool: &Pool,
    addr: usize,
    size: usize,
    lease: impl Send + 'static,
) -> Native<usize> {
    let region = Region::at(addr, size)?;
    let context = &region.segment.context;
    let mem = match (context.lending, region.segment.host()) {
        (Lending::Alias, Some(host)) => {
            // SAFETY: the lease keeps the segment mapped until the object is destroyed.
            unsafe { Mem::new(context.raw(), CL_MEM_USE_HOST_PTR, size, host + region.offset) }?
        }
        (Lending::Untracked, _) if !pool.is_debug() => {
            return Err(NativeError::other(
                "this OpenCL runtime destroys a sub-buffer while kernels still use it, so a block \
                 could be reused too early. Update it, or cache nothing: Pool(..., debug=True)",
            ));
        }
        _ => match region.window()? {
            (mem, 0) => mem,
            _ => return Err(NativeError::other("the block is not aligned for this device")),
        },
    };
    mem.keep_until_destroyed(lease)?;
    Ok(mem.0.into_handle())
}

/// The queues that a block has been lent to, for which our own reads and writes of it wait.
#[derive(Default)]
pub(super) struct Borrowers(Mutex<Vec<Arc<Queue>>>);

impl Event for Borrowers {
    /// They may be given more work at any time.
    fn is_done(&self) -> Native<bool> {
        Ok(lock(&self.0)?.is_empty())
    }

    fn wait(&self, _: Option<&Stream>) -> Native<()> {
        let queues = lock(&self.0)?.clone();
        queues.iter().try_for_each(|queue| queue.finish())
    }
}

/// Says that a queue of the pool's context may work on a block from now until its release.
pub fn note_queue(pool: &Pool, hold: &Hold, queue: Queue) -> Native<()> {
    let segment = Region::at(hold.addr(), 1)?.segment;
    let queue = segment.context.keep(queue)?;
    let borrowers = {
        let mut all = lock(&segment.borrowers)?;
        let known = all.entry(hold.addr()).or_default();
        let borrowers = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&borrowers);
        borrowers
    };
    let mut queues = lock(&borrowers.0)?;
    if !queues.iter().any(|known| Arc::ptr_eq(known, &queue)) {
        queues.push(queue);
    }
    drop(queues);
    pool.set_pending(hold, borrowers);
    Ok(())
}
