//! The native calls under a pool.

use std::ops::Range;
use std::sync::Arc;

use crate::{Event, PAGE, Stream};

/// A run of addresses. Only the core makes one, so a backend can trust that a span it is asked to
/// give up came from it and holds no block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub(crate) addr: usize,
    pub(crate) size: usize,
}

impl Span {
    /// The first address.
    pub fn addr(self) -> usize {
        self.addr
    }

    /// The length in bytes.
    pub fn size(self) -> usize {
        self.size
    }

    /// The addresses covered.
    pub fn range(self) -> Range<usize> {
        self.addr..self.end()
    }

    /// The addresses from `addr` up to `end`, if there are any.
    #[inline]
    pub(crate) fn between(addr: usize, end: usize) -> Self {
        Self { addr, size: end.saturating_sub(addr) }
    }

    pub(crate) fn is_whole_pages(self) -> bool {
        (self.addr | self.size).is_multiple_of(PAGE)
    }

    #[inline]
    pub(crate) fn end(self) -> usize {
        self.addr + self.size
    }
}

/// What a pool must know of its device.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The name that users write, such as `cuda:0`.
    pub name: String,
    /// Pools with the same value here draw on the same physical memory.
    pub memory: String,
    /// The bytes that the process may use, if known.
    pub memory_size: Option<usize>,
    /// Whether `reserve` and `commit` work. If not, the heap is made of segments.
    pub can_page: bool,
    /// Whether a driver owns the memory. If so, streams may use it, and it does not survive `fork`.
    /// If not, `commit` and `decommit` never wait for a device, and take [grains](crate::GRAIN).
    pub has_driver: bool,
    /// Whether only streams touch the memory, so that a stream may reuse a block on which its own
    /// earlier work is still pending. The host would write at once.
    pub stream_ordered: bool,
    /// Whether `commit` and `alloc_segment` give memory that reads as zeros.
    pub fresh_is_zero: bool,
}

/// A failed native call. It must have changed nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct NativeError {
    /// The call and the cause.
    pub message: String,
    /// Whether freeing other memory could help.
    pub out_of_memory: bool,
}

impl NativeError {
    /// A failure that more memory would not mend.
    pub fn other(message: impl Into<String>) -> Self {
        Self { message: message.into(), out_of_memory: false }
    }
}

fn unsupported() -> NativeError {
    NativeError::other("this backend does not have that call")
}

/// One device's native calls. Returned addresses are multiples of [`ALIGN`](crate::ALIGN). A
/// backend that cannot page leaves out the calls for ranges and pages, and one without a driver
/// those for events.
pub trait Backend: Send + Sync {
    /// Describes the device.
    fn info(&self) -> &DeviceInfo;

    /// Takes `size` bytes of addresses, aligned to a page, with no memory behind them.
    fn reserve(&self, _size: usize) -> Result<usize, NativeError> {
        Err(unsupported())
    }

    /// How many addresses a pool may reserve ahead of need without starving the process.
    fn spare_addresses(&self) -> usize {
        usize::MAX
    }

    /// Gives up a whole reserved range that has no committed page.
    fn unreserve(&self, _range: Span) -> Result<(), NativeError> {
        Err(unsupported())
    }

    /// Puts memory behind vacant pages of a reserved range.
    fn commit(&self, _pages: Span) -> Result<(), NativeError> {
        Err(unsupported())
    }

    /// Returns the memory behind committed pages, whichever calls committed them.
    fn decommit(&self, _pages: Span) -> Result<(), NativeError> {
        Err(unsupported())
    }

    /// Takes a whole number of pages that can only be returned together.
    fn alloc_segment(&self, size: usize) -> Result<usize, NativeError>;

    /// Returns what `alloc_segment` took.
    fn free_segment(&self, segment: Span) -> Result<(), NativeError>;

    /// Takes exactly `size` bytes in a way that memory checkers can see, for the debug mode.
    fn alloc_exact(&self, size: usize) -> Result<usize, NativeError> {
        self.alloc_segment(size)
    }

    /// Returns what `alloc_exact` took.
    fn free_exact(&self, block: Span) -> Result<(), NativeError> {
        self.free_segment(block)
    }

    /// Sets every bit of a new debug block, which makes its floats NaN, and waits for that.
    fn poison(&self, _block: Span) -> Result<(), NativeError> {
        Ok(())
    }

    /// Takes a segment of `size` bytes that other processes can map.
    fn alloc_shared(&self, _size: usize) -> Result<usize, NativeError> {
        Err(unsupported())
    }

    /// Returns what `alloc_shared` took. In a forked child, the parent keeps the memory.
    fn free_shared(&self, _segment: Span) -> Result<(), NativeError> {
        Err(unsupported())
    }

    /// What to do when memory has run out, if others than the pools, which have `reserved` bytes,
    /// hold much of it.
    fn advice(&self, _reserved: usize) -> Option<String> {
        None
    }

    /// Marks the work that a live stream has now. `None` if a graph capture forbids that.
    fn record(&self, _stream: &Stream) -> Result<Option<Arc<dyn Event>>, NativeError> {
        Err(unsupported())
    }

    /// Marks all work that can touch this memory: that of its own device and of the devices of
    /// `streams`, which may have been destroyed; for an unknown one, of every device that can reach
    /// the memory.
    ///
    /// This breaks any graph capture on those devices.
    fn record_all(&self, _streams: &[Stream]) -> Result<Arc<dyn Event>, NativeError> {
        Err(unsupported())
    }
}
