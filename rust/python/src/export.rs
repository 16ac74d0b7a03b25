//! A hold on a block for another library's use.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dlpool_backends::Device;
use dlpool_backends::transfer::{Side, Whose};
use dlpool_core::{Hold, Pool, Stream};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::allocate::run_upkeep;
use crate::errors::OrRaise;
use crate::layout::{Dims, Layout};
use crate::{dlpack, pool, site, stream, view};

/// A hold that can be dropped on any thread, at any time: that calls neither Python nor a driver.
pub struct Lease(Option<(Arc<Pool>, Hold)>);

impl Lease {
    fn new(pool: &Arc<Pool>, hold: Hold) -> Self {
        Self(Some((pool.clone(), hold)))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((pool, hold)) = self.0.take() {
            pool.release(hold).without_driver();
            dlpool_core::drop_elsewhere(pool);
        }
    }
}

/// A lease that Python holds, and the array that it stands for. It lends its bytes through the
/// buffer protocol.
#[pyclass(module = "dlpool._core", frozen)]
pub struct Export {
    lease: Lease,
    /// Whether it has the user lock of a scope.
    scoped: AtomicBool,
    pub device: Device,
    stream: Option<Stream>,
    pub layout: Layout,
    /// In bytes. A view points into these.
    pub strides: Dims,
}

impl Export {
    pub fn new(
        pool: &Arc<Pool>,
        device: Device,
        stream: Option<Stream>,
        hold: Hold,
        layout: Layout,
    ) -> Self {
        let (lease, strides) = (Lease::new(pool, hold), layout.strides(layout.dtype.itemsize));
        Self { lease, scoped: false.into(), device, stream, layout, strides }
    }

    fn held(&self) -> &(Arc<Pool>, Hold) {
        self.lease.0.as_ref().expect("only a drop ends a lease")
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.held().0
    }

    pub fn hold(&self) -> &Hold {
        &self.held().1
    }

    pub fn addr(&self) -> usize {
        self.hold().addr()
    }

    pub fn side(&self) -> Side<'_> {
        let block = Some((&**self.pool(), self.hold()));
        Side { device: self.device, addr: self.addr(), block, stream: self.stream }
    }

    /// Makes `stream`, or else the calling thread, wait for work that is pending on the block.
    pub fn wait(&self, py: Python<'_>, whose: Whose, stream: Option<&Stream>) -> PyResult<()> {
        if self.device == Device::Host
            || self.stream.is_none() && self.pool().pending(self.hold()).is_none()
        {
            return Ok(());
        }
        py.detach(|| self.side().wait(whose, stream)).or_raise()
    }

    /// Keeps the block from reuse until a stream has finished with it.
    pub fn add_use(&self, stream: &Stream) -> PyResult<()> {
        self.pool().add_use(self.hold(), stream).or_raise()
    }

    /// Lets a live stream use the block, after `whose` work on it.
    pub fn admit(&self, py: Python<'_>, whose: Whose, stream: &Stream) -> PyResult<()> {
        stream::present(py, self.pool(), stream)?;
        self.wait(py, whose, Some(stream))?;
        self.add_use(stream)
    }

    pub fn lease(&self) -> Lease {
        Lease::new(self.pool(), self.pool().export(self.hold(), self.writable()))
    }
}

#[pymethods]
impl Export {
    #[getter]
    pub fn writable(&self) -> bool {
        self.hold().is_writer()
    }

    /// Makes a consumer's stream wait for the work that is pending on the block. If it `uses` the
    /// block, the reuse of that waits for the stream in turn.
    fn ready_for(&self, stream: &Bound<'_, PyAny>, uses: bool) -> PyResult<()> {
        let (py, stream) = (stream.py(), stream::resolve(stream, self.device)?);
        if uses {
            self.admit(py, Whose::All, &stream)
        } else {
            self.wait(py, Whose::All, Some(&stream))
        }
    }

    /// Keeps the block from reuse until a stream is next fenced or, without one, the whole device.
    fn used_on(&self, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let stream = stream.map(|stream| stream::resolve(stream, self.device)).transpose()?;
        self.add_use(&stream.unwrap_or(Stream::UNKNOWN))
    }

    /// Adds a user lock that only `close_scope`, or the end of this export, lifts.
    fn open_scope(&self, py: Python<'_>) {
        if !self.scoped.swap(true, Ordering::Relaxed) {
            self.pool().open_scope(self.hold(), site::if_wanted(py, self.pool()));
        }
    }

    fn close_scope(&self) -> PyResult<()> {
        if self.scoped.swap(false, Ordering::Relaxed) {
            self.pool().close_scope(self.hold()).or_raise()?;
        }
        Ok(())
    }

    /// A DLPack capsule with a hold of its own. `flags` is None for the kind without a version.
    fn capsule<'py>(
        &self,
        py: Python<'py>,
        device: (i32, i32),
        flags: Option<u64>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::capsule(py, self, device, flags)
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to be filled.
        unsafe { view::fill(view, flags, slf, false) }
    }
}

impl Drop for Export {
    /// This thread may call a driver, so what a lease would leave to another is done here.
    fn drop(&mut self) {
        let _ = self.close_scope();
        if let Some((pool, hold)) = self.lease.0.take() {
            run_upkeep(pool.release(hold));
            pool::drop_core(pool);
        }
    }
}
