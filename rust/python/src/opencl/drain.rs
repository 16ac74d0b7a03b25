//! Requests that wait for the blocks which only kernels still hold.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use dlpool_backends::opencl;
use dlpool_core::{self as core, Allocation, Error, Obstacle, Request};
use pyo3::prelude::*;

use super::OpenCl;
use crate::errors::OrRaise;
use crate::pool::Pool;

/// With this much still in the device's hands, a pool would rather wait than grow.
const MUCH: usize = 64 << 20;
/// How long such a wait goes on while the device finishes nothing; and one for room.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_WITHOUT_ROOM: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_micros(200);

/// Tries a request that the cache could not serve, with regard to the blocks that only kernels
/// still hold. A loop that runs ahead of the device would otherwise fill it with those.
#[cold]
pub fn allocate(py: Python<'_>, pool: &Pool, request: Request) -> PyResult<Option<Allocation>> {
    pool.opencl.as_ref().map_or(Ok(None), |opencl| opencl.allocate(py, &pool.core, request))
}

impl OpenCl {
    fn allocate(
        &self,
        py: Python<'_>,
        pool: &core::Pool,
        request: Request,
    ) -> PyResult<Option<Allocation>> {
        pool.usable().or_raise()?;
        let (info, nbytes) = (pool.info(), request.nbytes);
        if nbytes > self.context.largest && info.memory_size.is_none_or(|all| nbytes <= all) {
            let mut error =
                pool.refusal(nbytes, Obstacle::Backend(opencl::too_large(&self.context)));
            pool.explain(&mut error);
            error.advice = Some("No release can help: split the data into several buffers.".into());
            return Err(Error::OutOfMemory(error)).or_raise();
        }
        let much = MUCH.max(nbytes.saturating_mul(2));
        while self.draining.load(SeqCst) >= much && self.await_device(py, PATIENCE)? {
            if let Some(hold) = pool.alloc_warm(request, None) {
                return Ok(Some(hold.into()));
            }
        }
        while self.draining.load(SeqCst) != 0 {
            match py.detach(|| pool.alloc(request, None)) {
                Ok(block) => return Ok(Some(block)),
                Err(Error::OutOfMemory(error))
                    if error.obstacle.may_pass()
                        && self.await_device(py, PATIENCE_WITHOUT_ROOM)? => {}
                Err(_) => break,
            }
        }
        Ok(None)
    }

    /// Waits until the device lets go of a block, and says whether it did. It may never: a kernel
    /// can wait for the caller, and other code can keep a `cl_mem`.
    fn await_device(&self, py: Python<'_>, patience: Duration) -> PyResult<bool> {
        let (before, start) = (self.draining.load(SeqCst), Instant::now());
        if patience == PATIENCE && before == self.stuck.load(Relaxed) {
            return Ok(false);
        }
        py.detach(|| self.context.flush()).or_raise()?;
        while before != 0 && self.draining.load(SeqCst) == before {
            if start.elapsed() > patience {
                self.stuck.store(before, Relaxed);
                return Ok(false);
            }
            py.detach(|| thread::sleep(POLL));
            py.check_signals()?;
        }
        self.stuck.store(0, Relaxed);
        Ok(true)
    }
}
