//! This process's own shared segments.

use std::collections::BTreeMap;
use std::mem;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytemuck::Zeroable;
use dlpool_core::{NativeError, PAGE};

use super::ledger::{FIRST_SEGMENT, Ledger};
use super::mapping::Mapping;
use super::record::Segment;
use super::{Books, books};
use crate::cuda::IpcHandle;
use crate::host::failure;

pub(super) struct Own {
    pub ledger: Arc<Ledger>,
    /// By address.
    pub segments: BTreeMap<usize, Segment>,
    /// For each slot in use, whether its offer is a hand-over.
    pub slots: slab::Slab<bool>,
    pub last_token: u64,
    end: u64,
}

impl Books {
    pub(super) fn own(&mut self) -> Result<&mut Own, NativeError> {
        let own = match self.own.take() {
            Some(own) => own,
            None => Own {
                ledger: Ledger::create().map_err(|error| failure("making a memfd", error))?.into(),
                segments: BTreeMap::new(),
                slots: slab::Slab::new(),
                last_token: 0,
                end: FIRST_SEGMENT,
            },
        };
        Ok(self.own.insert(own))
    }
}

impl Own {
    fn next_segment(&mut self, size: usize) -> Result<Segment, NativeError> {
        let size = size.next_multiple_of(PAGE) as u64;
        self.ledger.file.set_len(self.end + size).map_err(|error| failure("ftruncate", error))?;
        self.end += size;
        Ok(Segment { offset: self.end - size, size, ..Segment::zeroed() })
    }
}

/// Takes all the memory at once: a memfd that finds none later raises SIGBUS.
pub(crate) fn alloc_host(size: usize) -> Result<usize, NativeError> {
    let mut open_books = books();
    let own = open_books.own()?;
    let (segment, ledger) = (own.next_segment(size)?, own.ledger.clone());
    drop(open_books);
    let mapping = Mapping::new(&ledger, segment)?;
    // Only pages that have been begun can be collapsed.
    let begun = segment.range().step_by(PAGE).try_for_each(|at| ledger.file.write_all_at(&[0], at));
    let filled = begun.and_then(|()| match size >= PAGE && mapping.collapse() {
        true => Ok(()),
        false => ledger.fill(segment.offset..segment.offset + size as u64),
    });
    if let Err(error) = filled {
        let _ = ledger.punch(segment.range());
        return Err(failure("filling a memfd", error));
    }
    let addr = mapping.addr;
    books().own()?.segments.insert(addr, Segment { addr: addr as u64, ..segment });
    mem::forget(mapping);
    Ok(addr)
}

/// A segment that is not in the books is a forked child's view of its parent's, and is only unmapped.
pub(crate) fn free_host(addr: usize, size: usize) -> Result<(), NativeError> {
    let found =
        books().own.as_ref().and_then(|own| Some((own.ledger.clone(), *own.segments.get(&addr)?)));
    found.map_or(Ok(()), |(ledger, segment)| ledger.punch(segment.range()))?;
    let segment = Segment { size: size.next_multiple_of(PAGE) as u64, ..Segment::zeroed() };
    forget(addr, || {
        drop(Mapping { addr, segment });
        Ok(())
    })
}

/// Enters a CUDA segment in the books.
pub(crate) fn add_cuda(addr: usize, size: usize, ipc: IpcHandle) -> Result<(), NativeError> {
    let segment = Segment { offset: 0, size: size as u64, addr: addr as u64, ipc };
    books().own()?.segments.insert(addr, segment);
    Ok(())
}

/// Takes a segment out of the books, if `free` succeeds. From then on another may have its address.
pub(crate) fn forget(
    addr: usize,
    free: impl FnOnce() -> Result<(), NativeError>,
) -> Result<(), NativeError> {
    let entry = books().own.as_mut().and_then(|own| own.segments.remove_entry(&addr));
    free().inspect_err(|_| books().own.iter_mut().for_each(|own| own.segments.extend(entry)))
}
