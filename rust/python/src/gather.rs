//! The copies of an input pipeline: samples into a batch, and a batch into shards.

use std::ptr;

use dlpool_backends::Device;
use dlpool_backends::transfer::{self, Side, Whose};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::copy::{Bytes, detach_if_slow};
use crate::errors::OrRaise;
use crate::export::Export;
use crate::pool::Pool;

type Copier = unsafe fn(*const u8, *mut u8, usize);

/// `memcpy` bypasses the cache for a large copy, but it sees only one sample at a time.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn copy_for(batch_bytes: usize, sample_bytes: usize) -> Copier {
    #[cfg(target_arch = "x86_64")]
    if batch_bytes >= 4 << 20 && sample_bytes >= 16 << 10 && is_x86_feature_detected!("avx") {
        return copy_past_cache;
    }
    ptr::copy_nonoverlapping
}

/// # Safety
/// As for `ptr::copy_nonoverlapping`, on a processor that has AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_past_cache(from: *const u8, to: *mut u8, size: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    const LINE: usize = 64;
    let head = to.align_offset(LINE).min(size);
    let tail = size - (size - head) % LINE;
    // SAFETY: every access lies within the caller's bytes, and the streamed stores are aligned.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        for at in (head..tail).step_by(LINE / 2) {
            _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
        }
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), size - tail);
    }
    _mm_sfence();
}

/// Fills a new host or pinned buffer with arrays of one size in C order, one after the other.
#[pyfunction]
pub fn gather(py: Python<'_>, target: &Export, arrays: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
    let views = arrays.iter().map(Bytes::of).collect::<PyResult<Vec<_>>>()?;
    let (to, nbytes) = (target.addr(), target.layout.nbytes);
    let each = views.first().map_or(0, |view| view.0.len as usize);
    let fits = views.iter().all(|view| view.0.len as usize == each)
        && each.checked_mul(views.len()) == Some(nbytes);
    if !fits || !target.writable() || !target.device.is_host_visible() {
        return Err(PyBufferError::new_err(
            "the arrays do not fill the target, or it is read-only",
        ));
    }
    target.wait(py, Whose::All, None)?;
    let sources: Vec<usize> = views.iter().map(|view| view.0.buf as usize).collect();
    let copy = copy_for(nbytes, each);
    let fill = |mut at: usize, size: usize| {
        let end = at + size;
        while at < end {
            let (from, length) = (sources[at / each] + at % each, (each - at % each).min(end - at));
            // SAFETY: the bytes lie within one view and within the target, and both are held.
            unsafe { copy(from as *const u8, (to + at) as *mut u8, length) };
            at += length;
        }
    };
    detach_if_slow(py, true, nbytes, || transfer::in_parts(nbytes, fill));
    Ok(())
}

/// Fills GPU memory from `offset` on in another buffer. `staging` is the pinned pool.
#[pyfunction]
pub fn copy_part(
    py: Python<'_>,
    target: &Export,
    source: &Export,
    offset: usize,
    staging: &Pool,
) -> PyResult<()> {
    let nbytes = target.layout.nbytes;
    let fits = offset.saturating_add(nbytes) <= source.layout.nbytes;
    if !fits || !target.writable() || !matches!(target.device, Device::Cuda(_)) {
        return Err(PyBufferError::new_err("the source is too small, or the target is read-only"));
    }
    let (to, from) = (target.side(), Side { addr: source.addr() + offset, ..source.side() });
    let staging = Some(&**staging.core);
    // SAFETY: both sides are held until this returns, and the pools track what outlasts it.
    py.detach(|| unsafe { transfer::copy(to, from, nbytes, staging) }).or_raise()
}
