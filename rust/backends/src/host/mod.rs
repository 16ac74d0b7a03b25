//! Ordinary memory, in huge pages where the system gives them.

mod partial;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, ptr};

use dlpool_core::{ALIGN, Backend, DeviceInfo, NativeError, PAGE, Span};
use libc::{c_int, c_void};
use once_cell::race::OnceBox;
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{addresses, share};
use partial::PartialPages;

/// From Linux 5.18.
const MADV_DONTNEED_LOCKED: c_int = 24;

/// What a pool leaves of a rationed address space, beside room for its books.
const HEADROOM: usize = 4 * PAGE;

pub(crate) struct Host {
    info: DeviceInfo,
    /// How many segments of one page it has: those of small blocks.
    small_segments: AtomicUsize,
    partial: PartialPages,
}

/// The RAM that this process may use: the machine's, or its cgroup's limit.
pub(crate) fn ram() -> Option<usize> {
    static RAM: OnceBox<Option<usize>> = OnceBox::new();
    *RAM.get_or_init(|| measure_ram().into())
}

fn measure_ram() -> Option<usize> {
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
}

impl Host {
    pub fn new() -> Self {
        let info = DeviceInfo {
            name: "host".into(),
            memory: "host".into(),
            memory_size: ram(),
            can_page: !addresses::are_rationed(),
            has_driver: false,
            stream_ordered: false,
            fresh_is_zero: true,
        };
        Self { info, small_segments: AtomicUsize::new(0), partial: PartialPages::default() }
    }

    /// Takes a segment, unless too few addresses would be left: a table of the pool's that cannot
    /// grow aborts the process. When they double, they take a fifth of what small blocks do.
    fn take(
        &self,
        size: usize,
        segment: impl FnOnce() -> Result<usize, NativeError>,
    ) -> Result<usize, NativeError> {
        let headroom = HEADROOM + self.small_segments.load(Ordering::Relaxed) / 4 * PAGE;
        let kept = (!self.info.can_page).then(|| map(headroom, READ_WRITE, 0)).transpose()?;
        let outcome = segment();
        // SAFETY: it is the mapping from above.
        kept.inspect(|&addr| _ = unsafe { libc::munmap(addr as *mut c_void, headroom) });
        outcome.inspect(|_| {
            _ = self.small_segments.fetch_add((size == PAGE).into(), Ordering::Relaxed)
        })
    }

    fn count_free(&self, segment: Span) {
        self.small_segments.fetch_sub((segment.size() == PAGE).into(), Ordering::Relaxed);
    }
}

pub(crate) fn failure(call: &str, error: io::Error) -> NativeError {
    let out_of_memory =
        matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EAGAIN | libc::ENOSPC));
    let hint = match error.raw_os_error() {
        Some(libc::EFBIG) => ". Shared memory counts as a file: raise `ulimit -f`",
        _ => "",
    };
    NativeError { message: format!("{call} failed: {error}{hint}"), out_of_memory }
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
        let error = io::Error::last_os_error();
        // Valgrind gives a program few addresses, and says in this way that they have run out.
        let is_too_large = error.raw_os_error() == Some(libc::EINVAL);
        let failure = failure("mmap", error);
        return Err(NativeError {
            out_of_memory: failure.out_of_memory || is_too_large,
            ..failure
        });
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
        addresses::taken(map(size, libc::PROT_NONE, libc::MAP_NORESERVE))
    }

    fn spare_addresses(&self) -> usize {
        addresses::spare()
    }

    fn unreserve(&self, range: Span) -> Result<(), NativeError> {
        addresses::returned(unmap(range))
    }

    fn commit(&self, pages: Span) -> Result<(), NativeError> {
        let addr = pages.addr() as *mut c_void;
        // SAFETY: the pages lie in a range from `reserve`.
        check("mprotect", unsafe { libc::mprotect(addr, pages.size(), READ_WRITE) })?;
        self.partial.committed(pages.range());
        Ok(())
    }

    /// The pages stay mapped, so that holes do not use up the process's limit on mappings.
    fn decommit(&self, pages: Span) -> Result<(), NativeError> {
        let addr = pages.addr() as *mut c_void;
        // SAFETY: the pages lie in a range from `reserve`, and hold no block.
        let advise =
            |advice| check("madvise", unsafe { libc::madvise(addr, pages.size(), advice) });
        // The first refuses pages that the program has locked, with `mlockall` for example.
        self.partial.returning(pages.range(), || {
            advise(libc::MADV_DONTNEED)
                .or_else(|error| advise(MADV_DONTNEED_LOCKED).map_err(|_| error))
        })
    }

    fn alloc_segment(&self, size: usize) -> Result<usize, NativeError> {
        self.take(size, || map(size, READ_WRITE, 0))
    }

    fn free_segment(&self, segment: Span) -> Result<(), NativeError> {
        unmap(segment).map(|()| self.count_free(segment))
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
        self.take(size, || share::alloc_host(size))
    }

    fn free_shared(&self, segment: Span) -> Result<(), NativeError> {
        share::free_host(segment.addr(), segment.size()).map(|()| self.count_free(segment))
    }
}

pub(crate) fn poison(block: Span) -> Result<(), NativeError> {
    // SAFETY: the core passes a new block of a backend whose memory is the host's.
    unsafe { (block.addr() as *mut u8).write_bytes(0xFF, block.size()) };
    Ok(())
}
