//! Pools in OpenCL contexts, and their blocks as pyopencl's buffers and as the host's memory.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use dlpool_backends::opencl::{self, Context, Mapping, Queue};
use dlpool_backends::{Device, env};
use dlpool_core::{self as core, ALIGN, Allocation, Error, Obstacle, OutOfMemory, Request};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use pyo3::{ffi, intern};

use crate::args::{self, Arg};
use crate::buffer::Buffer;
use crate::errors::OrRaise;
use crate::export::{Export, Lease};
use crate::interpreter;
use crate::pool::Pool;

/// What only a pool of an OpenCL device has.
pub struct OpenCl {
    pub context: Arc<Context>,
    /// The bytes that Python has let go of and the device has not.
    draining: Arc<AtomicUsize>,
    /// What `draining` was when a wait last ended in vain.
    stuck: AtomicUsize,
}

/// With this much still in the device's hands, a pool would rather wait than grow.
const MUCH: usize = 64 << 20;
/// How long such a wait goes on while the device finishes nothing; and one for room.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_WITHOUT_ROOM: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_micros(200);

/// The handle of an object, if it is of one of pyopencl's classes. That is never imported here.
fn handle(value: Arg, class: &str) -> PyResult<Option<usize>> {
    let modules = value.py().import("sys")?.getattr("modules")?;
    match modules.get_item("pyopencl").and_then(|module| module.getattr(class)) {
        Ok(class) if value.is_instance(&class)? => value.getattr("int_ptr")?.extract().map(Some),
        _ => Ok(None),
    }
}

/// Whether this is a pyopencl context or queue.
pub fn is_context(value: Arg) -> PyResult<bool> {
    Ok(handle(value, "Context")?.or(handle(value, "CommandQueue")?).is_some())
}

/// Reads the `device` of a new pool.
pub fn open(py: Python<'_>, value: Option<Arg>) -> PyResult<(Device, Option<OpenCl>)> {
    let of = |class| value.map_or(Ok(None), |value| handle(value, class));
    // SAFETY: `value` keeps its handle alive.
    let users = unsafe {
        match (of("Context")?, of("CommandQueue")?) {
            (Some(context), _) => Some(py.detach(|| Context::of_context(context)).or_raise()?),
            (_, Some(queue)) => Some(py.detach(|| Context::of_queue(queue)).or_raise()?),
            _ => None,
        }
    };
    let (device, context) = match users {
        Some(context) => (Device::OpenCl(context.index), context),
        None => match args::device(py, value)? {
            device @ (Device::OpenCl(index) | Device::OpenClPinned(index)) => {
                // A forked child is refused here, before pyopencl can touch the runtime.
                py.detach(|| device.list_backend()).or_raise()?;
                let start = py.import("dlpool._opencl")?.getattr("start_pyopencl")?;
                interpreter::call(&start, &PyTuple::empty(py))?;
                (device, py.detach(|| Context::shared(index)).or_raise()?)
            }
            device => return Ok((device, None)),
        },
    };
    Ok((device, Some(OpenCl { context, draining: Arc::default(), stuck: 0.into() })))
}

/// The least step from `step` up with which every block can be a sub-buffer.
pub fn fit_step(opencl: Option<&OpenCl>, step: NonZeroUsize) -> NonZeroUsize {
    let unit = opencl.map(|opencl| opencl.context.alignment).filter(|&unit| unit > ALIGN);
    NonZeroUsize::new(step.get().next_multiple_of(unit.unwrap_or(1))).unwrap_or(step)
}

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
            let error = OutOfMemory {
                device: info.name.clone(),
                requested: nbytes,
                obstacle: Obstacle::Backend(opencl::too_large(&self.context)),
                limit: pool.settings().limit,
                stats: pool.stats(),
                largest: vec![],
                exported_bytes: 0,
                advice: Some("No release can help: split the data into several buffers.".into()),
            };
            return Err(Error::OutOfMemory(Box::new(error))).or_raise();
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

/// Lives as long as a `cl_mem` of a block does.
struct Loan {
    // The block is released before it stops counting as draining.
    _lease: Lease,
    draining: OnceLock<Draining>,
}

struct Draining(Arc<AtomicUsize>, usize);

impl Drop for Draining {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

/// An attribute of a pyopencl buffer, which notices when Python lets go of that.
#[pyclass(module = "dlpool._core", frozen)]
struct Sentinel {
    loan: Weak<Loan>,
    draining: Arc<AtomicUsize>,
    nbytes: usize,
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        if let Some(loan) = self.loan.upgrade() {
            self.draining.fetch_add(self.nbytes, SeqCst);
            let _ = loan.draining.set(Draining(self.draining.clone(), self.nbytes));
        }
    }
}

fn of(pool: &Pool) -> PyResult<&OpenCl> {
    pool.core.usable().or_raise()?;
    pool.opencl.as_ref().ok_or_else(|| {
        PyTypeError::new_err(format!("a pool on {} has no OpenCL context", pool.device))
    })
}

/// The handle of the queue that goes with a pool.
#[pyfunction]
pub fn opencl_queue(pool: &Pool) -> PyResult<usize> {
    Ok(of(pool)?.context.queue.handle())
}

/// A `pyopencl.Buffer` that keeps a buffer's block in use until the device has finished with it;
/// `None` for no bytes. From now on, reads and writes of the buffer wait for `queue`.
#[pyfunction]
pub fn opencl_buffer<'py>(
    py: Python<'py>,
    buffer: &Buffer,
    queue: Option<Arg>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    static WRAP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (pool, export) = (buffer.pool(py), buffer._export(true)?);
    if !matches!(export.device, Device::OpenCl(_)) {
        let device = export.device;
        return Err(PyTypeError::new_err(format!(
            "pyopencl needs the memory of an OpenCL device, such as \"opencl:0\", not of {device}"
        )));
    }
    let (state, core, nbytes) = (of(pool.get())?, &pool.get().core, export.layout.nbytes);
    let queue = queue.map(|queue| own_queue(state, queue)).transpose()?;
    if nbytes == 0 {
        return Ok(None);
    }
    if let (Some(queue), Some((_, hold))) = (queue, export.side().block) {
        py.detach(|| opencl::note_queue(core, hold, queue)).or_raise()?;
    }
    let wrap = WRAP.get_or_try_init(py, || {
        py.import("pyopencl")?.getattr("Buffer")?.getattr("from_int_ptr").map(Bound::unbind)
    })?;
    let loan = Arc::new(Loan { _lease: export.lease(), draining: OnceLock::new() });
    let sentinel =
        Sentinel { loan: Arc::downgrade(&loan), draining: state.draining.clone(), nbytes };
    // SAFETY: the loan's lease is on this block.
    let mem = unsafe { opencl::lend(core, export.addr(), nbytes, loan) }.or_raise()?;
    let wrapped = wrap.bind(py).call1((mem, false))?;
    wrapped.setattr(intern!(py, "_dlpool"), sentinel)?;
    Ok(Some(wrapped))
}

fn own_queue(state: &OpenCl, value: Arg) -> PyResult<Queue> {
    let wrong = || args::wrong_type("queue", "a pyopencl.CommandQueue", value);
    // SAFETY: `value` keeps its handle alive.
    let queue =
        unsafe { Queue::retain(handle(value, "CommandQueue")?.ok_or_else(wrong)?) }.or_raise()?;
    if state.context.has(&queue).or_raise()? {
        return Ok(queue);
    }
    Err(PyValueError::new_err(
        "the queue is not of this pool's context. Make the queue on pool.context, or the pool \
         with Pool(queue).",
    ))
}

/// Whether the host maps a pool's buffers, rather than copy them.
#[pyfunction]
pub fn opencl_offloads(pool: &Pool) -> bool {
    env::CPU_OFFLOAD.is_on() && pool.opencl.as_ref().is_some_and(|state| state.context.unified)
}

/// An export of OpenCL memory, whose bytes it lends to the host through the buffer protocol.
#[pyclass(module = "dlpool._core", frozen)]
pub struct Mapped {
    /// `None` for no bytes.
    mapping: ManuallyDrop<Option<Mapping>>,
    export: Py<Export>,
}

#[pymethods]
impl Mapped {
    #[new]
    fn new(py: Python<'_>, export: Py<Export>) -> PyResult<Self> {
        let (addr, nbytes, writable) =
            (export.get().addr(), export.get().layout.nbytes, export.get().writable());
        let mapping =
            py.detach(|| (nbytes != 0).then(|| opencl::map(addr, nbytes, writable)).transpose());
        Ok(Self { mapping: ManuallyDrop::new(mapping.or_raise()?), export })
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { mapping, export } = slf.get();
        // NumPy takes a null address as an order to allocate.
        let data = mapping.as_ref().map_or(ALIGN, Mapping::addr) as *mut c_void;
        let (len, readonly) =
            (export.get().layout.nbytes as isize, c_int::from(!export.get().writable()));
        // SAFETY: Python passes a view to be filled, which takes a reference to the mapping's owner.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), data, len, readonly, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mapping = unsafe { ManuallyDrop::take(&mut self.mapping) };
        Python::attach(|py| py.detach(|| drop(mapping)));
    }
}
