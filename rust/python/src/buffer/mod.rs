//! `dlpool.Buffer`: its signatures and their documentation.

mod holds;
mod read;
pub mod view;
mod write;

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, OnceLock};

use dlpool_backends::transfer::Whose;
use dlpool_core::{Hold, Stream, Target};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit, ffi};

use crate::allocate::run_upkeep;
use crate::args::Arg;
use crate::dlpack::{self, DlDevice};
use crate::errors::OrRaise;
use crate::export::Export;
use crate::layout::Layout;
use crate::pool::Pool;
use crate::share::{RawHandle, Sharing};
use crate::{site, stream};
pub use read::{download, staged};
pub use write::asarray;

/// A block of a pool's memory with a shape and a dtype, in C order. Pools make buffers.
///
/// The block goes back to its pool when the buffer and all its exports are gone.
///
/// `buf[key] = value` writes as in NumPy, and has read the value when it returns.
#[pyclass(module = "dlpool", frozen, weakref, subclass, mapping)]
pub struct Buffer {
    pool: Py<Pool>,
    /// `None` once released. Never locked across a call into Python or a release of the GIL.
    hold: Mutex<Option<Hold>>,
    pub layout: Layout,
    /// The stream that the request named.
    named: Option<Box<Stream>>,
    /// Whether the address of pinned memory has been read, so that its stream may have work on it.
    raw: AtomicBool,
    /// Stands for consumers that keep this object alive and never say when they are done.
    lasting_export: OnceLock<Py<Export>>,
    /// Set if other processes can map the block.
    sharing: Option<Box<Sharing>>,
}

/// A buffer that keeps a stream object alive. Only such pay for the garbage collector's attention.
#[pyclass(module = "dlpool", name = "Buffer", extends = Buffer, frozen)]
pub struct WithStreamObject(pub Py<PyAny>);

#[pymethods]
impl WithStreamObject {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.0)
    }
}

#[pymethods]
impl Buffer {
    /// The address of the first byte, a multiple of 256. Reading it takes no lock.
    ///
    /// A device may use it in the order of `stream`. For any other, call `record_stream` first.
    /// On an OpenCL device it only names the block: kernels take `to_pyopencl()`.
    #[getter]
    pub fn ptr(&self, py: Python<'_>) -> PyResult<usize> {
        self.expose(py)?;
        self.addr()
    }

    /// The handle of the stream on which its copies and fills run: 1, CUDA's default stream, unless
    /// the request named another. None on the host and on OpenCL.
    #[getter]
    fn stream(&self) -> Option<usize> {
        self.home().has_streams().then(|| self.stream_handle())
    }

    /// Says that work on another stream will use this buffer. That stream waits for the buffer's
    /// own, and the block is not reused until the work that it has at the release has finished.
    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let export = self.export(false)?;
        export.admit(stream.py(), Whose::Own, &stream::resolve(stream, export.device)?)
    }

    /// Waits for this buffer's copies and fills and the work of its stream; on a GPU, also for that
    /// of its consumers.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.export(false)?.wait(py, Whose::All, None)
    }

    /// The number of bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.layout.nbytes
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.layout.shape)
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.layout.shape.len()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.layout.nbytes / self.layout.dtype.itemsize
    }

    /// The type of the elements, as a NumPy dtype.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        self.layout.dtype.to_numpy(py)
    }

    /// The device's name, such as "host", "pinned", "cuda:0" or "opencl:0".
    #[getter]
    fn device(&self) -> &str {
        self.pool.get().device()
    }

    /// The pool that the block came from.
    #[getter]
    pub fn pool(&self, py: Python<'_>) -> Py<Pool> {
        self.pool.clone_ref(py)
    }

    /// The label that was given with the request, or None.
    #[getter]
    fn tag(&self) -> PyResult<Option<String>> {
        self.with_hold(|hold| self.core().describe(hold).label.tag.as_deref().map(String::from))
    }

    /// Whether it was made with `shared=True`.
    #[getter]
    fn is_shared(&self) -> bool {
        self.sharing.as_ref().is_some_and(|sharing| sharing.is_owned)
    }

    /// Whether `release` has been called.
    #[getter]
    fn is_released(&self) -> bool {
        self.hold().is_none()
    }

    /// Whether `to_jax` has shared the block, so that it can no longer be written.
    #[getter]
    pub fn is_frozen(&self) -> PyResult<bool> {
        self.with_hold(|hold| self.core().is_frozen(hold))
    }

    /// Whether the block has a user lock.
    #[getter]
    fn is_locked(&self) -> PyResult<bool> {
        self.with_hold(|hold| self.core().is_locked(Target::Held(hold)))?.or_raise()
    }

    /// Adds a user lock. The block stays in use, with or without this buffer, until each lock has
    /// had its `unlock`.
    pub fn lock(&self, py: Python<'_>) -> PyResult<()> {
        let site = site::if_wanted(py, self.core());
        self.with_hold(|hold| self.core().lock(Target::Held(hold), site))?.or_raise()
    }

    /// Lifts one user lock.
    fn unlock(&self) -> PyResult<()> {
        self.with_hold(|hold| self.core().unlock(Target::Held(hold)))?.map(run_upkeep).or_raise()
    }

    /// Drops this buffer's hold on its block now. Exports and user locks keep theirs. A second
    /// call does nothing.
    fn release(&self) {
        let hold = self.hold().take();
        if let Some(hold) = hold {
            self.give_up(hold);
        }
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get().addr().map(|_| slf)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.release();
    }

    /// Returns the contents as a NumPy array.
    ///
    /// On the host this is a view, which keeps the block in use, and is read-only once the buffer
    /// is frozen. From a CUDA or OpenCL device it is a read-only copy.
    fn numpy<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        Self::to_numpy(slf)
    }

    fn __setitem__(slf: &Bound<'_, Self>, key: Arg, value: Arg) -> PyResult<()> {
        Self::assign(slf, key, value)
    }

    fn __delitem__(&self, _key: Arg) -> PyResult<()> {
        Err(PyTypeError::new_err("a buffer's elements cannot be deleted"))
    }

    /// Returns a DLPack capsule, which shares the block and keeps it in use.
    ///
    /// On a GPU, `stream` waits for the buffer's pending work, and the block is not reused until
    /// that stream has finished with it. The capsule of a frozen buffer is read-only, or a copy if
    /// it has no version to say so.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        slf: &Bound<'py, Self>,
        stream: Option<Arg>,
        max_version: Option<Arg>,
        dl_device: Option<Arg>,
        copy: Option<Arg>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::export(slf, stream, max_version, dl_device, copy)
    }

    /// Returns DLPack's device type and index. Pinned memory counts as the CPU's, which every
    /// consumer accepts.
    fn __dlpack_device__(&self) -> DlDevice {
        dlpack::device_of(self.home())
    }

    /// The CUDA array interface. It has no release, so reading it keeps the block in use, as if
    /// written to, for as long as this object lives.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        view::cuda_array_interface(py, self)
    }

    unsafe fn __getbuffer__(
        &self,
        py: Python<'_>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to be filled.
        unsafe { view::of_buffer(py, self, view, flags) }
    }

    /// Never called, since the owner of each view is an `Export`. `np.frombuffer` keeps its view
    /// only if this slot is filled.
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {}

    // The rest is for the parts of dlpool that are written in Python.

    #[getter]
    fn _on_gpu(&self) -> bool {
        self.on_gpu()
    }

    #[getter]
    fn _on_host(&self) -> bool {
        self.home().is_host_visible()
    }

    #[getter]
    fn _is_addressable(&self) -> bool {
        self.is_addressable()
    }

    fn _check_readable(&self) -> PyResult<()> {
        self.check_readable()
    }

    fn _export(&self, writable: bool) -> PyResult<Export> {
        self.export(writable)
    }

    fn _export_frozen<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Arg>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::export_frozen(py, self, stream)
    }

    /// A read-only array over a buffer that is on the host.
    fn _view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        read::array_over(py, self.lend(py, false)?)
    }

    fn _duplicate<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        Self::duplicate(slf)
    }

    fn _freeze(&self) -> PyResult<()> {
        self.freeze()
    }

    /// Undoes `_freeze`, unless the block has been exported since.
    fn _thaw(&self) -> PyResult<()> {
        self.with_hold(|hold| self.core().thaw(hold))
    }

    /// The address, without the bookkeeping of `ptr`.
    #[getter]
    fn _address(&self) -> PyResult<usize> {
        self.addr()
    }

    /// Offers the block to other processes: until this buffer is released or, to `hand_over` a
    /// frozen one, until it has been opened.
    fn _offer(&self, hand_over: bool) -> PyResult<RawHandle> {
        let sharing = self.sharing.as_ref().filter(|sharing| sharing.is_owned);
        let sharing = sharing.ok_or_else(|| {
            PyValueError::new_err("only a buffer that was made with shared=True can be shared")
        })?;
        sharing.check_process()?;
        self.with_hold(|hold| sharing.offer(&self.pool.get().core, hold, hand_over))?
    }
}
