//! Blocks, and the holds and locks that keep them in use.

use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::heap::RunId;
use crate::lanes::{Lane, Lanes};
use crate::{Client, Event};

pub(crate) type BlockId = u32;

/// One share of a block's manager lock. Give it back with [`Pool::release`](crate::Pool::release).
#[derive(Debug)]
#[must_use = "the block stays in use until its hold is released"]
pub struct Hold {
    pub(crate) addr: usize,
    /// The block's id and the hold's kind. Two plain words travel in registers.
    key: NonZeroUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HoldKind {
    Owner = 1,
    Reader = 3,
    Writer = 5,
    /// An export for a captured graph.
    Graph = 7,
}

impl Hold {
    #[inline]
    pub(crate) fn new(addr: usize, id: BlockId, kind: HoldKind) -> Self {
        Self { addr, key: NonZeroUsize::MIN | ((id as usize) << 3 | kind as usize) }
    }

    #[inline]
    pub(crate) fn is(&self, kind: HoldKind) -> bool {
        self.key.get() & 7 == kind as usize
    }

    /// The block's address; 0 for a block of no bytes.
    pub fn addr(&self) -> usize {
        self.addr
    }

    /// Whether this is an export that may write.
    pub fn is_writer(&self) -> bool {
        self.is(HoldKind::Writer)
    }

    #[inline]
    pub(crate) fn id(&self) -> BlockId {
        (self.key.get() >> 3) as BlockId
    }
}

/// A way to name a block in use.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// By its address.
    Addr(usize),
    /// By a hold on it.
    Held(&'a Hold),
}

/// What is known of where a block came from.
#[derive(Clone, Debug, Default)]
pub struct Label {
    /// The text that the caller gave it.
    pub tag: Option<Arc<str>>,
    /// The place in the program that asked for it.
    pub site: Option<Arc<str>>,
}

/// Keeps foreign memory alive. It is dropped with no lock held, once the device has finished.
pub type Keeper = Box<dyn Send>;

/// Where a block is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BlockState {
    /// Under either lock.
    InUse,
    /// Foreign memory under either lock.
    Adopted,
    /// Released, but the device may still be working on it.
    Pending,
    /// Ready for reuse: a block that is kept whole, or a run of wholly free pages.
    #[default]
    Cached,
    /// Given up by a reset.
    Released,
}

/// A description of one block.
#[derive(Clone, Debug, Default)]
pub struct BlockInfo {
    /// Tells it from the pool's other blocks at this time. A run of free pages has none.
    pub id: Option<u32>,
    /// Its address.
    pub addr: usize,
    /// The bytes asked for or, once it is released, those that it has.
    pub nbytes: usize,
    /// Where it is in its life.
    pub state: BlockState,
    /// Who has its first hold, if that is still out.
    pub owner: Option<Client>,
    /// The number of exports.
    pub exports: u32,
    /// How many of the exports are those of graphs.
    pub graphs: u32,
    /// How many user locks are nested on it.
    pub user_locks: u64,
    /// How many of the user locks are those of open scopes.
    pub scopes: u32,
    /// Where it came from.
    pub label: Label,
    /// The call site of its latest user lock.
    pub locked_at: Option<Arc<str>>,
}

/// The record of a block that is in use, on a quick list or waiting for a fence. A spare record
/// has no address, size, stream, hold, lock or extra.
#[derive(Default)]
pub(crate) struct Block {
    pub addr: usize,
    /// The bytes asked for.
    pub requested: usize,
    /// The request rounded up to the step: what the counters show. For foreign memory, 0.
    pub rounded: usize,
    /// Its place in the heap. Debug blocks and blocks of no bytes have none.
    pub run: Option<RunId>,
    /// The next block on the same quick list.
    pub next: Option<BlockId>,
    /// The idle clock at its last release.
    pub released_at: u32,
    /// The streams that may have work on it.
    pub uses: Lanes,
    /// The release clock at its last release, if a stream used it.
    pub order: u64,
    /// Whether the hold that `alloc` gave is still out.
    pub owned: bool,
    pub client: Client,
    /// Whether other processes can map it.
    pub shared: bool,
    pub frozen: bool,
    pub exports: u32,
    /// How many of the exports may write.
    pub writers: u32,
    pub user_locks: u64,
    pub extra: Option<Box<Extra>>,
}

/// What few blocks have.
#[derive(Default)]
pub(crate) struct Extra {
    pub label: Label,
    /// Its id for the observer, once that has been told of it.
    pub announced: Option<u64>,
    pub locked_at: Option<Arc<str>>,
    pub graphs: u32,
    pub scopes: u32,
    pub keeper: Option<Keeper>,
    /// The end of a copy for which the host has to wait.
    pub pending: Option<Arc<dyn Event>>,
}

impl Block {
    /// The lane of a block that at most one stream has used.
    #[inline]
    pub fn lane(&self) -> Lane {
        (self.uses.trailing_zeros() % Lanes::BITS) as Lane
    }

    pub fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    pub fn is_foreign(&self) -> bool {
        self.rounded == 0 && self.addr != 0
    }

    pub fn has_manager_lock(&self) -> bool {
        self.owned || self.exports != 0
    }

    pub fn in_use(&self) -> bool {
        self.has_manager_lock() || self.user_locks != 0
    }

    /// Describes a block that is in use.
    pub fn info(&self, id: BlockId) -> BlockInfo {
        let extra = self.extra.as_deref();
        BlockInfo {
            id: Some(id),
            addr: self.addr,
            nbytes: self.requested,
            state: if self.is_foreign() { BlockState::Adopted } else { BlockState::InUse },
            owner: self.owned.then_some(self.client),
            exports: self.exports,
            graphs: extra.map_or(0, |extra| extra.graphs),
            user_locks: self.user_locks,
            scopes: extra.map_or(0, |extra| extra.scopes),
            label: extra.map(|extra| extra.label.clone()).unwrap_or_default(),
            locked_at: extra.and_then(|extra| extra.locked_at.clone()),
        }
    }
}
