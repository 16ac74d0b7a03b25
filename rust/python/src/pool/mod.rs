//! `dlpool.Pool`: its signatures and their documentation.

mod life;
mod request;
pub mod shared;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use dlpool_backends::{Device, env};
use dlpool_core::{self as core, Settings, Stream, Target};
use dlpool_hooks::clients;
use pyo3::prelude::*;

use crate::allocate::run_upkeep;
use crate::args::{self, Arg, Given};
use crate::buffer::{self, Buffer};
use crate::capture::Capture;
use crate::dtype::DType;
use crate::errors::OrRaise;
use crate::layout::Layout;
use crate::opencl::{self, OpenCl};
use crate::{adopt, interpreter, site, stream};
use life::Overrides;
pub use life::drop_core;
pub use request::Keywords;
pub use shared::shared_pool;

/// A private, thread-safe pool of one device's memory. `get_pool` gives the shared ones.
///
/// Sizes are numbers of bytes or text such as "2GiB".
///
/// Args:
///     device: "host", "pinned", "cuda", "cuda:N", "opencl", "opencl:N", "opencl-pinned:N", a
///         `jax.Device`, or a pyopencl queue or context. The default is the current device.
///     limit: A hard bound on reserved bytes, rounded up to a page of 2 MiB.
///     max_bytes: Past this many reserved bytes, cached pages are returned. It refuses nothing.
///     max_buffers: The most small blocks that are kept whole for quick reuse.
///     step_size: Requests are rounded up to a multiple of this.
///     idle_timeout: Seconds after which unused pages are returned, or None for never. The
///         default is 10 on the host and None elsewhere.
///     paging: False takes plain segments even where the device could page.
///     debug: Cache nothing, so that memory checkers see each block. The default is whether
///         AF_MEM_DEBUG is set.
#[pyclass(module = "dlpool", frozen, weakref)]
pub struct Pool {
    pub core: ManuallyDrop<Arc<core::Pool>>,
    pub device: Device,
    /// The stream of a request that names none.
    pub default_stream: Option<Stream>,
    pub opencl: Option<OpenCl>,
}

impl Pool {
    #[inline(always)]
    pub fn new_buffer<'py>(
        slf: &Bound<'py, Self>,
        layout: Layout,
        keywords: Keywords,
    ) -> PyResult<Bound<'py, Buffer>> {
        Ok(Self::allocate(slf, clients::DLPOOL, layout, keywords)?.0)
    }

    fn configure(&self, py: Python<'_>, change: impl FnOnce(&mut Settings) + Send) {
        py.detach(|| drop(self.core.configure(change)));
    }
}

fn address(ptr: Arg) -> PyResult<Target<'static>> {
    args::count("ptr", ptr).map(Target::Addr)
}

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (
        device=None, *, limit=None, max_bytes=None, max_buffers=None, step_size=None,
        idle_timeout=Given(None), paging=true, debug=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        device: Option<Arg>,
        limit: Option<Arg>,
        max_bytes: Option<Arg>,
        max_buffers: Option<Arg>,
        step_size: Option<Arg>,
        idle_timeout: Given,
        paging: bool,
        debug: Option<bool>,
    ) -> PyResult<Self> {
        let given = Overrides { limit, max_bytes, max_buffers, step_size, idle_timeout };
        Self::open(py, device, given, paging, debug)
    }

    /// Returns a one-dimensional uint8 buffer of `nbytes` bytes, whose contents are undefined.
    ///
    /// On a GPU it is ready in the order of `stream`: a handle, or an object of the CUDA stream
    /// protocol; by default, CUDA's default stream.
    ///
    /// If there is no room, waits up to `timeout` seconds (None: for ever) for a release, then
    /// raises `OutOfMemoryError`. `tag` labels the block in that error's message, in
    /// `objects()` and in traces. With `shared`, other processes can map it: see `Buffer.share`.
    #[pyo3(signature = (nbytes, *, stream=None, timeout=Given(None), tag=None, shared=false))]
    #[pyo3(text_signature = "($self, nbytes, *, stream=None, timeout=0, tag=None, shared=False)")]
    fn alloc<'py>(
        slf: &Bound<'py, Self>,
        nbytes: Arg,
        stream: Option<Arg>,
        timeout: Given,
        tag: Option<Arg>,
        shared: bool,
    ) -> PyResult<Bound<'py, Buffer>> {
        let layout = Layout::bytes(args::size("nbytes", nbytes)?);
        Self::new_buffer(slf, layout, Keywords { stream, timeout, tag, shared })
    }

    /// Returns a buffer whose contents are undefined. The keywords are those of `alloc`.
    #[pyo3(signature = (shape, dtype, *, stream=None, timeout=Given(None), tag=None, shared=false))]
    #[pyo3(
        text_signature = "($self, shape, dtype, *, stream=None, timeout=0, tag=None, shared=False)"
    )]
    fn empty<'py>(
        slf: &Bound<'py, Self>,
        shape: Arg,
        dtype: Arg,
        stream: Option<Arg>,
        timeout: Given,
        tag: Option<Arg>,
        shared: bool,
    ) -> PyResult<Bound<'py, Buffer>> {
        let layout = Layout::parse(shape, dtype)?;
        Self::new_buffer(slf, layout, Keywords { stream, timeout, tag, shared })
    }

    /// Returns a buffer in which every byte is zero. The keywords are those of `alloc`.
    #[pyo3(signature = (shape, dtype, *, stream=None, timeout=Given(None), tag=None, shared=false))]
    #[pyo3(
        text_signature = "($self, shape, dtype, *, stream=None, timeout=0, tag=None, shared=False)"
    )]
    fn zeros<'py>(
        slf: &Bound<'py, Self>,
        shape: Arg,
        dtype: Arg,
        stream: Option<Arg>,
        timeout: Given,
        tag: Option<Arg>,
        shared: bool,
    ) -> PyResult<Bound<'py, Buffer>> {
        let layout = Layout::parse(shape, dtype)?;
        Self::allocate_zeros(slf, layout, Keywords { stream, timeout, tag, shared })
    }

    /// Returns a copy of an array in a new buffer. The keywords are those of `alloc`.
    ///
    /// It takes whatever `numpy.asarray` does, in any layout, and buffers and arrays on a GPU.
    #[pyo3(signature = (x, dtype=None, *, stream=None, timeout=Given(None), tag=None, shared=false))]
    #[pyo3(
        text_signature = "($self, x, dtype=None, *, stream=None, timeout=0, tag=None, shared=False)"
    )]
    fn asarray<'py>(
        slf: &Bound<'py, Self>,
        x: Arg<'_, 'py>,
        dtype: Option<Arg>,
        stream: Option<Arg>,
        timeout: Given,
        tag: Option<Arg>,
        shared: bool,
    ) -> PyResult<Bound<'py, Buffer>> {
        let dtype = dtype.map(DType::parse).transpose()?;
        buffer::asarray(slf, x, dtype, Keywords { stream, timeout, tag, shared })
    }

    /// The address of a new block that only a user lock holds.
    fn _malloc(slf: &Bound<'_, Self>, nbytes: Arg) -> PyResult<usize> {
        let layout = Layout::bytes(args::size("nbytes", nbytes)?);
        let buffer = Self::new_buffer(slf, layout, Keywords::default())?;
        let ptr = buffer.get().ptr(slf.py())?;
        buffer.get().lock(slf.py()).map(|()| ptr)
    }

    /// Undoes `_malloc`, and says whether it could. The address 0 stands for no bytes.
    fn _free(&self, ptr: Arg) -> PyResult<bool> {
        let addr = args::count("ptr", ptr)?;
        Ok(addr == 0 || self.core.unlock(Target::Addr(addr)).map(run_upkeep).is_ok())
    }

    /// `alloc`, for a block that counts as CuPy's.
    fn _alloc_for_cupy<'py>(
        slf: &Bound<'py, Self>,
        nbytes: usize,
        stream: Arg,
    ) -> PyResult<Bound<'py, Buffer>> {
        let keywords = Keywords { stream: Some(stream), ..Keywords::default() };
        Ok(Self::allocate(slf, clients::CUPY, Layout::bytes(nbytes), keywords)?.0)
    }

    /// Returns a one-dimensional uint8 buffer over memory that is not the pool's.
    ///
    /// The block is listed and can be locked, but it is never counted, cached or freed. `owner` is
    /// kept alive until the block has lost its last lock and the device has finished with it.
    /// Off the host, an owner that refers to its own buffer must `release` that to be collected.
    #[pyo3(signature = (ptr, nbytes, owner=None, *, tag=None))]
    fn adopt<'py>(
        slf: &Bound<'py, Self>,
        ptr: Arg,
        nbytes: Arg,
        owner: Option<Py<PyAny>>,
        tag: Option<Arg>,
    ) -> PyResult<Bound<'py, Buffer>> {
        let (addr, nbytes) = (args::count("ptr", ptr)?, args::size("nbytes", nbytes)?);
        adopt::adopt(slf, addr, nbytes, owner, tag.map(args::tag).transpose()?)
    }

    /// Adds a user lock to the block that starts at `ptr`. It stays in use, with or without its
    /// buffer, until each lock has had its `unlock`.
    fn lock(&self, ptr: Arg) -> PyResult<()> {
        self.core.lock(address(ptr)?, site::if_wanted(ptr.py(), &self.core)).or_raise()
    }

    /// Lifts one user lock from the block that starts at `ptr`.
    fn unlock(&self, ptr: Arg) -> PyResult<()> {
        self.core.unlock(address(ptr)?).map(run_upkeep).or_raise()
    }

    /// Returns whether the block that starts at `ptr` has a user lock.
    fn is_locked(&self, ptr: Arg) -> PyResult<bool> {
        self.core.is_locked(address(ptr)?).or_raise()
    }

    /// Gives all cached memory back to the system, and returns the number of bytes.
    fn collect(&self, py: Python<'_>) -> PyResult<usize> {
        let nbytes = interpreter::detach(py, || self.core.collect()).or_raise()?;
        env::TRACE.log(format_args!("{}: collect returned {nbytes} bytes", self.device));
        Ok(nbytes)
    }

    /// Returns a context manager within which a CUDA graph may be captured on `stream`.
    ///
    /// The blocks that are allocated or released in it, on that stream or by this thread, stay in
    /// use until its `release` is called.
    fn capture(slf: Bound<'_, Self>, stream: Arg) -> PyResult<Capture> {
        stream::handle(stream, slf.get().device)?;
        Ok(Capture::new(slf.unbind(), stream.clone().unbind()))
    }

    /// If memory waits for a fence on a live stream, the `upto` for `_fence`.
    fn _wants_fence(&self, stream: Arg) -> PyResult<Option<u64>> {
        Ok(self.core.wants_fence(&stream::resolve(stream, self.device)?))
    }

    /// Says that a stream's present work covers what was released before `_wants_fence` was asked.
    fn _fence(&self, py: Python<'_>, stream: Arg, upto: u64) -> PyResult<()> {
        let stream = stream::resolve(stream, self.device)?;
        py.detach(|| self.core.fence(&stream, upto)).or_raise()
    }

    /// The fields of `Stats`, in order.
    fn _counters(&self, py: Python<'_>) -> [u64; 12] {
        interpreter::drop_departed(py);
        run_upkeep(self.core.glance_at_loans());
        let stats = self.core.stats();
        [
            stats.lock_bytes as u64,
            stats.lock_buffers as u64,
            stats.alloc_bytes as u64,
            stats.alloc_buffers as u64,
            stats.bytes_allocated as u64,
            stats.reserved_bytes as u64,
            stats.peak_lock_bytes as u64,
            stats.peak_reserved_bytes as u64,
            stats.hits,
            stats.misses,
            stats.native_allocs,
            stats.native_frees,
        ]
    }

    /// Lowers the high-water marks in `stats()` to the present values.
    fn reset_peak(&self) {
        self.core.reset_peak();
    }

    /// The device's name, such as "host", "pinned", "cuda:0" or "opencl:0".
    #[getter]
    pub fn device(&self) -> &str {
        &self.core.info().name
    }

    /// The bytes of the device that this process may use, or None if that is unknown.
    #[getter]
    fn memory_size(&self) -> Option<usize> {
        self.core.info().memory_size
    }

    /// Whether each block is a native allocation of its own, and nothing is cached.
    #[getter]
    fn debug(&self) -> bool {
        self.core.is_debug()
    }

    /// Whether memory is taken and returned page by page, rather than in segments.
    #[getter]
    fn paging(&self) -> bool {
        self.core.is_paged()
    }

    /// The hard bound on reserved bytes, or None.
    #[getter]
    fn limit(&self) -> Option<usize> {
        self.core.settings().limit
    }

    #[setter]
    fn set_limit(&self, py: Python<'_>, value: Option<Arg>) -> PyResult<()> {
        let limit = value.map(|value| args::size("limit", value)).transpose()?;
        self.configure(py, |settings| settings.limit = limit);
        Ok(())
    }

    /// Past this many reserved bytes, cached pages are returned.
    #[getter]
    fn max_bytes(&self) -> usize {
        self.core.settings().max_bytes
    }

    #[setter]
    fn set_max_bytes(&self, value: Arg) -> PyResult<()> {
        let max_bytes = args::size("max_bytes", value)?;
        self.configure(value.py(), |settings| settings.max_bytes = max_bytes);
        Ok(())
    }

    /// The most small blocks that are kept whole for quick reuse.
    #[getter]
    fn max_buffers(&self) -> usize {
        self.core.settings().max_buffers
    }

    #[setter]
    fn set_max_buffers(&self, value: Arg) -> PyResult<()> {
        let max_buffers = args::count("max_buffers", value)?;
        self.configure(value.py(), |settings| settings.max_buffers = max_buffers);
        Ok(())
    }

    /// Requests are rounded up to a multiple of this. It is always 1 in debug mode.
    #[getter]
    fn step_size(&self) -> usize {
        self.core.settings().step_size.get()
    }

    #[setter]
    fn set_step_size(&self, value: Arg) -> PyResult<()> {
        let step_size = args::step_size(value, self.memory_size())?;
        let step_size = opencl::fit_step(self.opencl.as_ref(), step_size);
        self.configure(value.py(), |settings| settings.step_size = step_size);
        Ok(())
    }

    /// The seconds after which unused pages are returned, or None for never.
    #[getter]
    fn idle_timeout(&self) -> Option<f64> {
        self.core.settings().idle_timeout.map(|timeout| timeout.as_secs_f64())
    }

    #[setter]
    fn set_idle_timeout(&self, value: Arg) -> PyResult<()> {
        let idle_timeout = args::seconds("idle_timeout", value)?;
        self.configure(value.py(), |settings| settings.idle_timeout = idle_timeout);
        Ok(())
    }
}
