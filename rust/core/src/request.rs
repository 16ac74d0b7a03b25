//! What a caller asks a pool for.

use crate::{ALIGN, round_up};

/// Who asks, as a number that only the callers give a meaning. The default is the pool's own user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Client(pub u8);

/// A request for a block. A plain number of bytes converts to one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// The size.
    pub nbytes: usize,
    /// Who will have its first hold.
    pub client: Client,
    /// Whether other processes must be able to map it.
    pub shared: bool,
}

impl From<usize> for Request {
    #[inline]
    fn from(nbytes: usize) -> Self {
        Self { nbytes, ..Self::default() }
    }
}

/// A request that a pool has found possible.
#[derive(Clone, Copy)]
pub(crate) struct Admitted {
    pub asked: Request,
    /// Its bytes, rounded up to the step.
    pub rounded: usize,
}

impl Admitted {
    /// The bytes that it takes in the heap.
    #[inline]
    pub fn size(self) -> usize {
        round_up(self.rounded, ALIGN)
    }
}
