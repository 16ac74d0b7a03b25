//! The process's shared pools.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};

use dlpool_backends::Device;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyString};

use super::Pool;
use crate::args::{self, Arg};
use crate::cached::Cached;

const NO_LIMIT: usize = usize::MAX;
static LIMIT: AtomicUsize = AtomicUsize::new(NO_LIMIT);

/// The shared pools that exist, under each spelling of their devices' names that has been used.
#[pyfunction]
pub fn pools_by_name(py: Python<'_>) -> &Bound<'_, PyDict> {
    static POOLS: Cached<PyDict> = Cached::new();
    let Ok(pools) = POOLS.get(py, || Ok::<_, Infallible>(PyDict::new(py)));
    pools
}

/// Gives a limit to the shared pools that are made from now on.
#[pyfunction]
pub fn limit_new_pools(limit: Option<usize>) {
    LIMIT.store(limit.unwrap_or(NO_LIMIT), Ordering::Relaxed);
}

pub fn shared_pool(py: Python<'_>, device: Device) -> PyResult<Bound<'_, Pool>> {
    let (pools, name) = (pools_by_name(py), PyString::new(py, &device.to_string()));
    if let Some(pool) = pools.get_item(&name)? {
        return Ok(pool.cast_into()?);
    }
    let limit = Some(LIMIT.load(Ordering::Relaxed)).filter(|&limit| limit != NO_LIMIT);
    let new = py.get_type::<Pool>().call((&name,), Some(&[("limit", limit)].into_py_dict(py)?))?;
    // Threads that race here all get the first pool; the others never held memory.
    Ok(pools.call_method1("setdefault", (name, new))?.cast_into()?)
}

/// Returns the process's shared pool for a device.
///
/// The device is "host", "pinned", "cuda", "cuda:N", "opencl", "opencl:N", "opencl-pinned:N" or a
/// `jax.Device`. The default is this thread's current device.
#[pyfunction]
#[pyo3(signature = (device=None))]
pub fn get_pool<'py>(py: Python<'py>, device: Option<Arg<'_, 'py>>) -> PyResult<Bound<'py, Pool>> {
    // A `jax.Device` is not kept as a key: it would keep its backend alive.
    let Some(name) = device.filter(|device| device.is_exact_instance_of::<PyString>()) else {
        return shared_pool(py, args::device(py, device)?);
    };
    if let Some(pool) = pools_by_name(py).get_item(name)? {
        return Ok(pool.cast_into()?);
    }
    let pool = shared_pool(py, args::device(py, device)?)?;
    pools_by_name(py).set_item(name, &pool)?;
    Ok(pool)
}
