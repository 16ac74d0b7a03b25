//! Which kind of buffer object can tell the pool that the device has finished with a block.
//!
//! The standard keeps a sub-buffer alive until its commands have finished. PoCL 3 keeps only the
//! parent, and destroys the sub-buffer at once. So each context is asked, with a fill that is held
//! back.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use cl3::event::{CL_COMPLETE, create_user_event, release_event, set_user_event_status};
use cl3::memory::{CL_MEM_ALLOC_HOST_PTR, CL_MEM_USE_HOST_PTR};
use dlpool_core::{NativeError, without_signals};

use super::api::{Object, Raw, call};
use super::memory::Mem;
use super::queue::Queue;
use crate::Native;

/// What stands for a block in a user's hands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lending {
    /// A sub-buffer of its segment.
    SubBuffer,
    /// A buffer over the mapped bytes of its segment, on which the device works in place.
    Alias,
    /// Nothing is safe, unless the segment is never reused.
    Untracked,
}

const SIZE: usize = 4096;
/// A runtime may make its callbacks on a thread of its own.
const GRACE: Duration = Duration::from_millis(20);
/// A release may wait for the fill, which is safe too. So the fill starts after this at the latest.
const PATIENCE: Duration = Duration::from_secs(4);

pub(super) fn lending(context: Raw, queue: &Queue, unified: bool) -> Native<Lending> {
    // SAFETY: the context is alive.
    let parent = unsafe { Mem::new(context, CL_MEM_ALLOC_HOST_PTR, SIZE, 0) }?;
    if outlives_its_commands(parent.sub_buffer(0, SIZE)?, context, queue, 1)? {
        return Ok(Lending::SubBuffer);
    }
    if !unified {
        return Ok(Lending::Untracked);
    }
    let host = parent.map(queue, true, 0, SIZE)?;
    // SAFETY: the bytes stay mapped until the alias has been used and dropped.
    let in_place = unsafe {
        Mem::new(context, CL_MEM_USE_HOST_PTR, SIZE, host)
            .and_then(|alias| outlives_its_commands(alias, context, queue, 2))
            .map(|outlives| outlives && (host as *const u8).read_volatile() == 2)
    };
    parent.unmap(queue, host)?;
    Ok(if in_place? { Lending::Alias } else { Lending::Untracked })
}

/// Fills `mem` with `byte`, and drops it before the fill can start.
fn outlives_its_commands(mem: Mem, context: Raw, queue: &Queue, byte: u8) -> Native<bool> {
    let (alive, destroyed) = mpsc::channel::<()>();
    mem.keep_until_destroyed(alive)?;
    // SAFETY: the new reference is ours.
    let gate = unsafe {
        Object::new(call("clCreateUserEvent", || create_user_event(context))?, release_event)
    };
    let (asking, asked) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let open_gate = {
            let gate = &gate;
            move || {
                let _ = asked.recv_timeout(PATIENCE);
                call("clSetUserEventStatus", || set_user_event_status(gate.raw(), CL_COMPLETE))
            }
        };
        without_signals(|| thread::Builder::new().spawn_scoped(scope, open_gate))
            .map_err(|error| NativeError::other(format!("cannot start a thread: {error}")))?;
        let fill = mem.enqueue_fill(queue, byte, 0, SIZE, &[gate.raw()]);
        let start = Instant::now();
        drop(mem);
        let waited = start.elapsed() > PATIENCE / 2;
        let outlives = waited || destroyed.recv_timeout(GRACE) == Err(RecvTimeoutError::Timeout);
        drop(asking);
        // SAFETY: the event is new.
        unsafe { queue.run("clEnqueueFillBuffer", |_| fill) }.map(|()| outlives)
    })
}
