//! Segments, and the addresses that stand for their bytes.
//!
//! A `cl_mem` has no address. So each segment of device memory gets a range of addresses that no
//! process can map, and the core deals in those.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cl3::memory::CL_MEM_ALLOC_HOST_PTR;
use dlpool_core::{ALIGN, NativeError, PAGE};

use super::api::lock;
use super::context::Context;
use super::lend::Borrowers;
use super::memory::{Mapping, Mem};
use super::probe::Lending;
use crate::Native;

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

    /// The segment that has these bytes, and their place in it.
    pub fn find(addr: usize, size: usize) -> Native<(Arc<Self>, usize)> {
        match lock(&SEGMENTS)?.range(..=addr).next_back() {
            Some((start, segment)) if (addr - start).saturating_add(size) <= segment.size => {
                Ok((segment.clone(), addr - start))
            }
            _ => Err(NativeError::other(format!(
                "{addr:#x} is not in memory that a pool took from OpenCL"
            ))),
        }
    }

    pub fn mem(&self) -> &Mem {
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
