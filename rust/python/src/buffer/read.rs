//! A buffer's values as NumPy arrays.

use dlpool_backends::Device;
use dlpool_backends::transfer::Whose;
use pyo3::ffi;
use pyo3::prelude::*;

use super::write::{asarray, cuda_index};
use super::{Buffer, view};
use crate::args::Arg;
use crate::cached::intern;
use crate::export::Export;
use crate::ndarray;
use crate::opencl::{Mapped, opencl_offloads};
use crate::pool::{Keywords, Pool, shared_pool};

/// Smaller downloads land in ordinary arrays, which need no fence before their memory is reused.
const PINNED_DOWNLOAD_BYTES: usize = 1 << 20;

/// Where the values of a device's array pass through the host.
pub fn staging_pool(py: Python<'_>, device: Device) -> PyResult<Bound<'_, Pool>> {
    shared_pool(py, if matches!(device, Device::OpenCl(_)) { Device::Host } else { Device::Pinned })
}

/// A copy on the host of a buffer or an array that is on `device`.
pub fn staged<'py>(value: Arg<'_, 'py>, device: Device) -> PyResult<Bound<'py, Buffer>> {
    asarray(&staging_pool(value.py(), device)?, value, None, Keywords::default())
}

#[pymethods]
impl Buffer {
    /// Whether the host reads and writes it where it lies.
    #[getter(_is_addressable)]
    pub(super) fn is_addressable(&self) -> bool {
        self.home().is_host_visible() || opencl_offloads(self.pool.get())
    }

    /// Returns the contents as a NumPy array.
    ///
    /// On the host this is a view, which keeps the block in use, and is read-only once the buffer
    /// is frozen. From a CUDA or OpenCL device it is a read-only copy.
    fn numpy<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        match slf.get() {
            buffer if buffer.is_addressable() => array_over(slf.py(), buffer.lend(slf.py(), true)?),
            buffer => download_from(slf, buffer.home()),
        }
    }

    /// A read-only array over a buffer that is on the host.
    fn _view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        array_over(py, self.lend(py, false)?)
    }
}

/// Takes an export of an addressable buffer, on which no work is pending.
#[inline]
fn array_over(py: Python<'_>, export: Export) -> PyResult<Bound<'_, PyAny>> {
    let owner = Bound::new(py, export)?;
    let export = owner.get();
    if export.device.is_host_visible() {
        // SAFETY: the export keeps the block.
        return unsafe {
            ndarray::over(&owner, view::data(export), &export.layout, export.writable())
        };
    }
    let mapped = py.get_type::<Mapped>().call1((&owner,))?;
    let mut view = ffi::Py_buffer::new();
    // SAFETY: a mapping stays where its views show it for as long as its object lives.
    unsafe {
        if ffi::PyObject_GetBuffer(mapped.as_ptr(), &raw mut view, ffi::PyBUF_SIMPLE) != 0 {
            return Err(PyErr::fetch(py));
        }
        let data = view.buf;
        ffi::PyBuffer_Release(&raw mut view);
        ndarray::over(&mapped, data, &export.layout, export.writable())
    }
}

/// A view for use within one of our own calls, which hands it to no stream.
pub fn borrowed(py: Python<'_>, export: Export) -> PyResult<Bound<'_, PyAny>> {
    export.wait(py, Whose::All, None)?;
    array_over(py, export)
}

fn download_from<'py>(value: Arg<'_, 'py>, device: Device) -> PyResult<Bound<'py, PyAny>> {
    let (py, staged) = (value.py(), staged(value, device)?);
    if staged.get().layout.nbytes >= PINNED_DOWNLOAD_BYTES {
        return array_over(py, staged.get().lend(py, false)?);
    }
    let array = borrowed(py, staged.get().export(false)?)?.call_method0(intern!(py, "copy"))?;
    array.call_method1(intern!(py, "setflags"), (false,))?;
    Ok(array)
}

/// A read-only copy of another library's array on one GPU. Anything else stays as it is.
#[pyfunction]
pub fn download<'py>(value: Arg<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    cuda_index(value)?
        .map_or_else(|| Ok(value.clone()), |index| download_from(value, Device::Cuda(index)))
}
