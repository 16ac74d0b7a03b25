//! Command queues, ours and users'.

use cl3::command_queue as queue;
use cl3::event::{release_event, wait_for_events};

use super::api::{Object, Raw, call};
use crate::Native;

/// A command queue.
pub struct Queue(Object);

impl Queue {
    pub(super) fn new(context: Raw, device: Raw) -> Native<Self> {
        // SAFETY: the device is one of the context's, and the new reference is ours.
        call("clCreateCommandQueue", || unsafe {
            let handle = queue::create_command_queue(context, device, 0)?;
            Ok(Self(Object::new(handle, queue::release_command_queue)))
        })
    }

    /// Takes a reference to a user's queue.
    ///
    /// # Safety
    /// `handle` must be a live `cl_command_queue`.
    pub unsafe fn retain(handle: usize) -> Native<Self> {
        // SAFETY: the caller vouches for the handle, and the new reference is ours.
        call("clRetainCommandQueue", || unsafe {
            queue::retain_command_queue(handle as Raw)?;
            Ok(Self(Object::new(handle as Raw, queue::release_command_queue)))
        })
    }

    /// The `cl_command_queue`.
    pub fn handle(&self) -> usize {
        self.raw() as usize
    }

    pub(super) fn raw(&self) -> Raw {
        self.0.raw()
    }

    pub(super) fn owner(&self, question: u32) -> Native<Raw> {
        call("clGetCommandQueueInfo", || queue::get_command_queue_info(self.raw(), question))
            .map(|owner| isize::from(owner) as Raw)
    }

    pub(super) fn flush(&self) -> Native<()> {
        call("clFlush", || queue::flush(self.raw()))
    }

    pub(super) fn finish(&self) -> Native<()> {
        call("clFinish", || queue::finish(self.raw()))
    }

    /// Makes the call that gives this queue a command, and waits for the command.
    ///
    /// # Safety
    /// `enqueue`, which gets the queue, must give a new event.
    pub(super) unsafe fn run(
        &self,
        name: &str,
        enqueue: impl FnOnce(Raw) -> Result<Raw, i32>,
    ) -> Native<()> {
        // SAFETY: the caller vouches for the event.
        let event = unsafe { Object::new(call(name, || enqueue(self.raw()))?, release_event) };
        // The command must not be left running: its block may go to another user next.
        call(name, || wait_for_events(&[event.raw()]))
            .inspect_err(|_| _ = queue::finish(self.raw()))
    }
}
