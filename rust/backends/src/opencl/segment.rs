//! Segments, and the addresses that stand for their bytes.
//!
//! A `cl_mem` has no address. So each segment of device memory gets a range of addresses that no
//! process can map, and the core deals in those.

use std::collections::{BTreeMap, HashMap};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cl3::command_queue as queue;
use cl3::memory::CL_MEM_ALLOC_HOST_PTR;
use cl3::types::CL_BLOCKING;
use dlpool_core::{ALIGN, NativeError, PAGE};

use super::api::{Native, Raw, run};
use super::context::{Context, lock};
use super::lend::Borrowers;
use super::memory::{Mapping, Mem};
use super::probe::Lending;

static SEGMENTS: Mutex<BTreeMap<usize, Arc<Segment>>> = Mutex::new(BTreeMap::new());
static NEXT_ADDR: AtomicUsize = AtomicUsize::new(1 << 60);

enum Storage {
    Plain(Mem),
    Mapped(Mapping),
}

/// One buffer object of a pool.
pub(super) struct Segment {
    storage: Storage,
    size: usize,
    pub context: Arc<Context>,
    /// By the address of each block that has been lent.
    pub borrowers: Mutex<HashMap<usize, Weak<Borrowers>>>,
}

impl Segment {
    /// Takes memory, and gives its address: with `pinned`, one that the host can use.
    pub fn alloc(context: &Arc<Context>, size: usize, pinned: bool) -> Native<usize> {
        let mapped = pinned || context.lending == Lending::Alias;
        let flags = if mapped { CL_MEM_ALLOC_HOST_PTR } else { 0 };
        // A mapping need not be aligned as blocks are.
        let padded = if pinned { (size + ALIGN).min(context.largest) } else { size };
        // SAFETY: the context is alive.
        let mem = unsafe { Mem::new(context.raw(), flags, padded, 0) }?;
        let storage = if mapped {
            Storage::Mapped(Mapping::new(mem, context.clone(), true, 0, padded)?)
        } else {
            // A runtime takes the memory at its first use. That must be now, when the pool can
            // still answer a lack of it.
            mem.fill(&context.own_queue, 0, 0, 1)?;
            Storage::Plain(mem)
        };
        let segment = Self { storage, size, context: context.clone(), borrowers: Mutex::default() };
        let addr = match segment.host().filter(|_| pinned) {
            Some(host) if host.next_multiple_of(ALIGN) + size <= host + padded => {
                host.next_multiple_of(ALIGN)
            }
            Some(_) => return Err(too_large(context)),
            None => NEXT_ADDR.fetch_add(size.next_multiple_of(PAGE) + PAGE, Ordering::Relaxed),
        };
        lock(&SEGMENTS)?.insert(addr, Arc::new(segment));
        Ok(addr)
    }

    pub fn free(addr: usize) -> Native<()> {
        let segment = lock(&SEGMENTS)?.remove(&addr);
        drop(segment);
        Ok(())
    }

    fn mem(&self) -> &Mem {
        match &self.storage {
            Storage::Plain(mem) => mem,
            Storage::Mapped(mapping) => &mapping.mem,
        }
    }

    pub fn host(&self) -> Option<usize> {
        match &self.storage {
            Storage::Plain(_) => None,
            Storage::Mapped(mapping) => Some(mapping.addr()),
        }
    }
}

/// The answer to a request that no buffer of the device can hold.
pub fn too_large(context: &Context) -> NativeError {
    let largest = bytesize::ByteSize(context.largest as u64);
    NativeError {
        message: format!("the device's largest buffer is {largest}"),
        out_of_memory: true,
    }
}

/// Some bytes of device memory; at least one.
pub(crate) struct Region {
    pub(super) segment: Arc<Segment>,
    pub(super) offset: usize,
    size: usize,
}

impl Region {
    pub fn at(addr: usize, size: usize) -> Native<Self> {
        let segments = lock(&SEGMENTS)?;
        match segments.range(..=addr).next_back() {
            Some((start, segment)) if (addr - start).saturating_add(size) <= segment.size => {
                Ok(Self { segment: segment.clone(), offset: addr - start, size })
            }
            _ => Err(NativeError::other(format!(
                "{addr:#x} is not in memory that a pool took from OpenCL"
            ))),
        }
    }

    /// A sub-buffer, and the place of the region in it. The standard forbids the use of a whole
    /// segment while kernels work on its other blocks.
    pub(super) fn window(&self) -> Native<(Mem, usize)> {
        let lead = self.offset % self.segment.context.alignment;
        Ok((self.segment.mem().sub_buffer(self.offset - lead, lead + self.size)?, lead))
    }

    fn queue(&self) -> Raw {
        self.segment.context.own_queue.raw()
    }

    pub fn fill(&self, byte: u8) -> Native<()> {
        let (mem, at) = self.window()?;
        mem.fill(&self.segment.context.own_queue, byte, at, self.size)
    }

    /// # Safety
    /// As many bytes must be valid for writing at `to`.
    pub unsafe fn read(&self, to: usize) -> Native<()> {
        let ((mem, at), on, none) = (self.window()?, self.queue(), ptr::null());
        // SAFETY: the caller vouches for the bytes, and the event is new.
        unsafe {
            run("clEnqueueReadBuffer", on, || {
                queue::enqueue_read_buffer(
                    on,
                    mem.raw(),
                    CL_BLOCKING,
                    at,
                    self.size,
                    to as Raw,
                    0,
                    none,
                )
            })
        }
    }

    /// # Safety
    /// As many bytes must be valid for reading at `from`.
    pub unsafe fn write(&self, from: usize) -> Native<()> {
        let ((mem, at), on, none) = (self.window()?, self.queue(), ptr::null());
        // SAFETY: the caller vouches for the bytes, and the event is new.
        unsafe {
            run("clEnqueueWriteBuffer", on, || {
                queue::enqueue_write_buffer(
                    on,
                    mem.raw(),
                    CL_BLOCKING,
                    at,
                    self.size,
                    from as Raw,
                    0,
                    none,
                )
            })
        }
    }

    pub fn shares_context_with(&self, other: &Self) -> bool {
        self.segment.context.raw() == other.segment.context.raw()
    }

    /// Copies from a region of the same size and context.
    pub fn copy_from(&self, source: &Self) -> Native<()> {
        let ((to, to_at), (from, from_at)) = (self.window()?, source.window()?);
        let (on, to, from, none) = (self.queue(), to.raw(), from.raw(), ptr::null());
        // SAFETY: the runtime checks the ranges, and the event is new.
        unsafe {
            run("clEnqueueCopyBuffer", on, || {
                queue::enqueue_copy_buffer(on, from, to, from_at, to_at, self.size, 0, none)
            })
        }
    }

    pub fn map(&self, writable: bool) -> Native<Mapping> {
        let (mem, at) = self.window()?;
        Mapping::new(mem, self.segment.context.clone(), writable, at, self.size)
    }
}

/// Lets the host address some bytes of a block, at least one, which must stay in use until the
/// result is dropped.
pub fn map(addr: usize, size: usize, writable: bool) -> Native<Mapping> {
    Region::at(addr, size)?.map(writable)
}
