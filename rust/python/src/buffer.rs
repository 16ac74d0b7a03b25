//! `dlpool.Buffer`: its hold on a block, and the ways in which other holds are made from that one.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use dlpool_backends::transfer::Whose;
use dlpool_backends::{Device, cuda};
use dlpool_core::{self as core, Hold, Stream, Target, Writer};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, ffi};

use crate::allocate::run_upkeep;
use crate::errors::OrRaise;
use crate::export::Export;
use crate::layout::Layout;
use crate::pool::Pool;
use crate::share::{RawHandle, Sharing};
use crate::{site, stream, view};

/// A block of a pool's memory with a shape and a dtype, in C order. Pools make buffers.
///
/// The block goes back to its pool when the buffer and all its exports are gone.
#[pyclass(module = "dlpool", frozen, weakref, subclass)]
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

impl Buffer {
    #[inline]
    pub fn new(
        pool: Py<Pool>,
        hold: Hold,
        layout: Layout,
        named: Option<Box<Stream>>,
        sharing: Option<Box<Sharing>>,
    ) -> Self {
        let (hold, raw) = (Mutex::new(Some(hold)), AtomicBool::new(false));
        Self { pool, hold, layout, named, raw, lasting_export: OnceLock::new(), sharing }
    }

    fn core(&self) -> &core::Pool {
        &self.pool.get().core
    }

    fn hold(&self) -> MutexGuard<'_, Option<Hold>> {
        self.hold.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_hold<T>(&self, action: impl FnOnce(&Hold) -> T) -> PyResult<T> {
        let outcome = self.hold().as_ref().map(action);
        outcome.ok_or_else(|| PyValueError::new_err("this buffer has been released"))
    }

    fn check_process(&self) -> PyResult<()> {
        self.sharing.as_ref().map_or(Ok(()), |sharing| sharing.check_process())
    }

    #[inline]
    fn give_up(&self, hold: Hold) {
        run_upkeep(self.core().release(hold));
        if let Some(sharing) = &self.sharing {
            sharing.withdraw(self.core());
        }
    }

    /// The handle of the stream on which its copies and fills run.
    pub fn stream_handle(&self) -> usize {
        self.named.as_ref().map_or(cuda::LEGACY, |stream| stream.handle)
    }

    /// The stream that may have work on the block without having said so.
    fn own_stream(&self) -> PyResult<Option<Stream>> {
        let (pool, named) = (self.pool.get(), self.named.as_deref().copied());
        match pool.device {
            Device::Pinned if !self.raw.load(Ordering::Relaxed) => Ok(None),
            Device::Pinned if named.is_none() => {
                cuda::resolve(cuda::LEGACY, pool.device).map(Some).or_raise()
            }
            _ => Ok(named.or(pool.default_stream)),
        }
    }

    pub fn addr(&self) -> PyResult<usize> {
        self.with_hold(Hold::addr)
    }

    /// Whether the block would be released with this buffer. It does not call Python.
    pub fn is_sole_holder(&self) -> bool {
        let block = self.hold().as_ref().map(|hold| self.core().describe(hold));
        block.is_some_and(|block| block.exports == 0 && block.user_locks == 0)
    }
}

#[pymethods]
impl Buffer {
    /// The address of the first byte, a multiple of 256. Reading it takes no lock.
    ///
    /// A device may use it in the order of `stream`. For any other, call `record_stream` first.
    /// On an OpenCL device it only names the block: kernels take `to_pyopencl()`.
    #[getter]
    fn ptr(&self, py: Python<'_>) -> PyResult<usize> {
        self.check_process()?;
        if self.pool.get().device == Device::Pinned {
            let export = self._export(false)?;
            if let Some(copy) = self.with_hold(|hold| self.core().pending(hold))? {
                py.detach(|| copy.wait(None)).or_raise()?;
            }
            if self.named.is_none() && !self.raw.load(Ordering::Relaxed) {
                cuda::default_streams()
                    .or_raise()?
                    .iter()
                    .try_for_each(|stream| export.add_use(stream))?;
            }
            self.raw.store(true, Ordering::Relaxed);
        }
        self.addr()
    }

    /// The handle of the stream on which its copies and fills run: 1, CUDA's default stream, unless
    /// the request named another. None on the host and on OpenCL.
    #[getter]
    fn stream(&self) -> Option<usize> {
        self.pool.get().device.has_streams().then(|| self.stream_handle())
    }

    /// Says that work on another stream will use this buffer. That stream waits for the buffer's
    /// own, and the block is not reused until the work that it has at the release has finished.
    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let export = self._export(false)?;
        export.admit(stream.py(), Whose::Own, &stream::resolve(stream, export.device)?)
    }

    /// Waits for this buffer's copies and fills and the work of its stream; on a GPU, also for that
    /// of its consumers.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self._export(false)?.wait(py, Whose::All, None)
    }

    /// The address, without the bookkeeping of `ptr`.
    #[getter]
    fn _address(&self) -> PyResult<usize> {
        self.addr()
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
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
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

    /// Whether `release` has been called.
    #[getter]
    fn is_released(&self) -> bool {
        self.hold().is_none()
    }

    /// Whether `to_jax` has shared the block, so that it can no longer be written.
    #[getter]
    fn is_frozen(&self) -> PyResult<bool> {
        self.with_hold(|hold| self.core().is_frozen(hold))
    }

    /// Whether the block has a user lock.
    #[getter]
    fn is_locked(&self) -> PyResult<bool> {
        self.with_hold(|hold| self.core().is_locked(Target::Held(hold)))?.or_raise()
    }

    /// Adds a user lock. The block stays in use, with or without this buffer, until each lock has
    /// had its `unlock`.
    fn lock(&self, py: Python<'_>) -> PyResult<()> {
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

    /// A new hold on the block. It may write if `writable` is set and the block is not frozen.
    pub fn _export(&self, writable: bool) -> PyResult<Export> {
        let pool = self.pool.get();
        pool.core.usable().or_raise()?;
        self.check_process()?;
        let stream = self.own_stream()?;
        let hold = self.with_hold(|hold| pool.core.export(hold, writable))?;
        Ok(Export::new(&pool.core, pool.device, stream, hold, self.layout.clone()))
    }

    /// A new hold for a consumer that names no stream: the contents are ready, and any stream may
    /// come to use them.
    fn _lend(&self, py: Python<'_>, writable: bool) -> PyResult<Export> {
        let export = self._export(writable)?;
        if !export.device.has_streams() {
            export.wait(py, Whose::All, None)?;
        } else {
            let capturing =
                export.side().stream_now().or_raise()?.is_some_and(|s| s.is_capturing());
            export.wait(py, if capturing { Whose::Own } else { Whose::All }, None)?;
            export.add_use(&Stream::UNKNOWN)?;
        }
        Ok(export)
    }

    /// Keeps the block, and counts as a writer, for as long as this object lives.
    fn _export_for_life(&self, py: Python<'_>) -> PyResult<()> {
        if self.lasting_export.get().is_some() {
            // Consumers look more than once, and need not wait for their own work.
            return self._export(false)?.wait(py, Whose::Own, None);
        }
        let _ = self.lasting_export.set(Py::new(py, self._lend(py, true)?)?);
        Ok(())
    }

    /// Makes the block read-only for good. Raises `BufferError` if something can write to it.
    fn _freeze(&self) -> PyResult<()> {
        let lasting = self.lasting_export.get().is_some_and(|export| export.get().writable());
        self.check_process()?;
        let outcome = self.with_hold(|hold| match &self.sharing {
            Some(sharing) => sharing.freeze(self.core(), hold),
            None => Ok(self.core().freeze(hold)),
        });
        outcome??.map_err(|writer| {
            PyBufferError::new_err(match writer {
                Writer::Foreign => "its owner, or another process, can write to its memory",
                Writer::UserLock => "it has a user lock",
                Writer::Export if lasting => {
                    "__cuda_array_interface__ or np.ndarray(buffer=) has exported it for life"
                }
                Writer::Export => "a writable view or export of it is alive",
            })
        })
    }

    /// Undoes `_freeze`, unless the block has been exported since.
    fn _thaw(&self) -> PyResult<()> {
        self.with_hold(|hold| self.core().thaw(hold))
    }

    unsafe fn __getbuffer__(
        &self,
        py: Python<'_>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to be filled, which must have no object after a failure.
        unsafe { (*view).obj = std::ptr::null_mut() };
        let on_host = self.pool.get().device.is_host_visible();
        let export = if on_host { self._lend(py, true) } else { self._export(true) }?;
        // `np.ndarray(buffer=)` asks in this way, releases the view at once, and goes on using the
        // memory with only a reference to this object. Arrow, which keeps its view, never asks to
        // write; NumPy does unless that is refused.
        let writable = if export.writable() { ffi::PyBUF_WRITABLE } else { 0 };
        let outlives_view = flags == ffi::PyBUF_ANY_CONTIGUOUS | writable;
        // SAFETY: Python passes a view to be filled.
        unsafe { view::fill(view, flags, Bound::new(py, export)?, true) }?;
        if outlives_view {
            // SAFETY: the view has just been filled.
            self._export_for_life(py).inspect_err(|_| unsafe { ffi::PyBuffer_Release(view) })?;
        }
        Ok(())
    }

    /// Never called, since the owner of each view is an `Export`. `np.frombuffer` keeps its view
    /// only if this slot is filled.
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {}
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(hold) = self.hold.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            self.give_up(hold);
        }
    }
}
