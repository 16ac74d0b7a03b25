//! The native half of `dlpool.record`.

use std::os::fd::{BorrowedFd, RawFd};

use dlpool_hooks::clients;
use pyo3::prelude::*;

/// Writes every pool's changes to a file, until `stop`.
#[pyclass(module = "dlpool._core")]
pub struct Recording(Option<dlpool_trace::Recording>);

#[pymethods]
impl Recording {
    #[new]
    fn new(py: Python<'_>, fd: RawFd, gzip: bool) -> PyResult<Self> {
        // SAFETY: the caller keeps the descriptor open during this call.
        let file = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?.into();
        Ok(Self(Some(py.detach(|| dlpool_trace::Recording::start(file, gzip, clients::name))?)))
    }

    /// Completes the file, and raises the first error in writing it.
    fn stop(&mut self, py: Python<'_>) -> PyResult<()> {
        Ok(py.detach(|| self.0.take().map_or(Ok(()), dlpool_trace::Recording::stop))?)
    }
}
