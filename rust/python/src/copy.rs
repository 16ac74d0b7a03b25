//! Copies of bytes into a buffer, from any device.

use std::marker::PhantomData;

use dlpool_backends::transfer::{self, Side};
use dlpool_backends::{Device, cuda};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::marker::Ungil;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dlpack;
use crate::errors::OrRaise;
use crate::export::Export;
use crate::pool::Pool;

/// Below this, host memory is copied or filled sooner than the GIL changes hands.
const QUICK_BYTES: usize = 256 << 10;

pub fn detach_if_slow<T: Ungil>(
    py: Python<'_>,
    on_host: bool,
    nbytes: usize,
    work: impl FnOnce() -> T + Ungil,
) -> T {
    if nbytes == 0 || on_host && nbytes < QUICK_BYTES { work() } else { py.detach(work) }
}

/// An array's bytes, in C order. PyO3's views ask for a format too, which bfloat16 does not have.
pub struct Bytes<'py>(pub Box<ffi::Py_buffer>, PhantomData<Python<'py>>);

impl<'py> Bytes<'py> {
    pub fn of(array: &Bound<'py, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: a live object, and a view that does not move.
        match unsafe { ffi::PyObject_GetBuffer(array.as_ptr(), &raw mut *view, ffi::PyBUF_SIMPLE) }
        {
            0 => Ok(Self(view, PhantomData)),
            _ => Err(PyErr::fetch(array.py())),
        }
    }
}

impl Drop for Bytes<'_> {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and this thread has the GIL.
        unsafe { ffi::PyBuffer_Release(&raw mut *self.0) };
    }
}

/// Copies the bytes of an export, of a host array in C order, or of a DLPack capsule on a GPU that
/// is ready for the target's stream. `staging` is the pinned pool for copies to and from a GPU.
///
/// The bytes go to `offset` in the target.
#[pyfunction]
pub fn copy(
    target: &Export,
    source: &Bound<'_, PyAny>,
    staging: Option<&Pool>,
    offset: usize,
) -> PyResult<()> {
    let view;
    let (from, nbytes) = if let Ok(export) = source.cast::<Export>() {
        (export.get().side(), export.get().layout.nbytes)
    } else if let Ok(capsule) = source.cast::<PyCapsule>() {
        let (device, addr, nbytes) = dlpack::cuda_bytes(capsule)?;
        (
            Side {
                device,
                addr,
                block: None,
                stream: Some(cuda::resolve(cuda::LEGACY, device).or_raise()?),
            },
            nbytes,
        )
    } else {
        view = Bytes::of(source)?;
        (Side::host(view.0.buf as usize), view.0.len as usize)
    };
    if !target.writable() || offset.saturating_add(nbytes) > target.layout.nbytes {
        return Err(PyBufferError::new_err("the target is read-only or too small"));
    }
    let (to, staging) =
        (Side { addr: target.addr() + offset, ..target.side() }, staging.map(|pool| &**pool.core));
    let on_host = to.device == Device::Host && from.device == Device::Host;
    // SAFETY: both sides are held until this returns, and the pools track what outlasts it.
    let work = || unsafe { transfer::copy(to, from, nbytes, staging) };
    detach_if_slow(source.py(), on_host, nbytes, work).or_raise()
}
