//! Ordinary memory, in huge pages where the system gives them.

use std::sync::LazyLock;
use std::{io, ptr};

use dlpool_core::{ALIGN, Backend, DeviceInfo, NativeError, PAGE, Span};
use libc::{c_int, c_void};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::share;

pub(crate) struct Host {
    info: DeviceInfo,
}

/// The RAM that this process may use: the machine's, or its cgroup's limit.
pub(crate) static RAM: LazyLock<Option<usize>> = LazyLock::new(|| {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let pid = sysinfo::get_current_pid().ok()?;
    let only_me = ProcessesToUpdate::Some(&[pid]);
    system.refresh_processes_specifics(
        only_me,
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let cgroup = system.process(pid).and_then(|process| process.cgroup_limits());
    let total = cgroup.map_or(system.total_memory(), |cgroup| cgroup.total_memory);
    usize::try_from(total).ok().filter(|&total| total != 0)
});

impl Host {
    pub fn new() -> Self {
        let info = DeviceInfo {
            name: "host".into(),
            memory: "host".into(),
            memory_size: *RAM,
            can_page: true,
            has_driver: false,
            stream_ordered: false,
            fresh_is_zero: true,
        };
        Self { info }
    }
}

pub(crate) fn failure(call: &str, error: io::Error) -> NativeError {
    let out_of_memory =
        matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EAGAIN | libc::ENOSPC));
    NativeError { message: format!("{call} failed: {error}"), out_of_memory }
}

fn check(call: &str, status: c_int) -> Result<(), NativeError> {
    if status == 0 { Ok(()) } else { Err(failure(call, io::Error::last_os_error())) }
}

/// Maps `size` bytes at a multiple of a page, which huge pages need. Nothing is touched.
pub(crate) fn map(size: usize, protection: c_int, flags: c_int) -> Result<usize, NativeError> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping, at an address that the kernel chooses.
    let base = unsafe { libc::mmap(ptr::null_mut(), size + PAGE, protection, flags, -1, 0) };
    if base == libc::MAP_FAILED {
        return Err(failure("mmap", io::Error::last_os_error()));
    }
    let addr = (base as usize).next_multiple_of(PAGE);
    let lead = addr - base as usize;
    // SAFETY: all three ranges lie in the new mapping. A failure here costs only addresses or
    // speed: an empty lead is refused, and so are huge pages on a kernel without them.
    unsafe {
        libc::munmap(base, lead);
        libc::munmap((addr + size) as *mut c_void, PAGE - lead);
        libc::madvise(addr as *mut c_void, size, libc::MADV_HUGEPAGE);
    }
    Ok(addr)
}

fn unmap(span: Span) -> Result<(), NativeError> {
    // SAFETY: the core passes a whole span from `map` that holds no block.
    check("munmap", unsafe { libc::munmap(span.addr() as *mut c_void, span.size()) })
}

pub(crate) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

impl Backend for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn reserve(&self, size: usize) -> Result<usize, NativeError> {
        map(size, libc::PROT_NONE, libc::MAP_NORESERVE)
    }

    fn spare_addresses(&self) -> usize {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` is a valid place for the result.
        unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
        limit.rlim_cur as usize / 32
    }

    fn unreserve(&self, range: Span) -> Result<(), NativeError> {
        unmap(range)
    }

    fn commit(&self, pages: Span) -> Result<(), NativeError> {
        let addr = pages.addr() as *mut c_void;
        // SAFETY: the pages lie in a range from `reserve`.
        check("mprotect", unsafe { libc::mprotect(addr, pages.size(), READ_WRITE) })
    }

    /// The pages stay mapped, so that holes do not use up the process's limit on mappings.
    fn decommit(&self, pages: Span) -> Result<(), NativeError> {
        let addr = pages.addr() as *mut c_void;
        // SAFETY: the pages lie in a range from `reserve`, and hold no block.
        check("madvise", unsafe { libc::madvise(addr, pages.size(), libc::MADV_DONTNEED) })
    }

    fn alloc_segment(&self, size: usize) -> Result<usize, NativeError> {
        map(size, READ_WRITE, 0)
    }

    fn free_segment(&self, segment: Span) -> Result<(), NativeError> {
        unmap(segment)
    }

    fn alloc_exact(&self, size: usize) -> Result<usize, NativeError> {
        let mut block = ptr::null_mut();
        // SAFETY: `block` is a valid place for the result, and `ALIGN` a power of two.
        match unsafe { libc::posix_memalign(&mut block, ALIGN, size) } {
            0 => Ok(block as usize),
            code => Err(failure("posix_memalign", io::Error::from_raw_os_error(code))),
        }
    }

    fn free_exact(&self, block: Span) -> Result<(), NativeError> {
        // SAFETY: the core passes a block from `alloc_exact`, once.
        unsafe { libc::free(block.addr() as *mut c_void) };
        Ok(())
    }

    fn poison(&self, block: Span) -> Result<(), NativeError> {
        poison(block)
    }

    fn alloc_shared(&self, size: usize) -> Result<usize, NativeError> {
        share::alloc_host(size)
    }

    fn free_shared(&self, segment: Span) -> Result<(), NativeError> {
        share::free_host(segment.addr(), segment.size())
    }
}

pub(crate) fn poison(block: Span) -> Result<(), NativeError> {
    // SAFETY: the core passes a new block of a backend whose memory is the host's.
    unsafe { (block.addr() as *mut u8).write_bytes(0xFF, block.size()) };
    Ok(())
}
