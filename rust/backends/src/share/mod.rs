//! Blocks that other processes can map.
//!
//! A process that shares has one memfd, its *ledger*. That holds its shared host segments, and a
//! record for each block on offer. Others reach it through `/proc`, which lets only the same user
//! in, and mark there what they have open. A mark ends with its process, so no process ever has to
//! answer another.
//!
//! An opener marks and then reads the record; the owner changes the record and then looks for
//! marks. Whichever way they race, one of them sees the other.

mod ledger;
mod mapping;
mod marks;
mod offer;
mod open;
mod record;
mod segments;

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use dlpool_core::NativeError;

use crate::lock;
pub use ledger::Owner;
pub use offer::{Offer, unclaimed};
pub use open::{Opened, open};
pub(crate) use segments::{add_cuda, alloc_host, forget, free_host};

/// Names a block on offer, for any process of the same user on this machine.
#[derive(Clone, Copy, Debug)]
pub struct Handle {
    /// Whose it is.
    pub owner: Owner,
    /// The place of its record.
    pub slot: u64,
    /// Tells it from the other offers that have had that place.
    pub token: u64,
}

/// Why a handle cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The offer is over.
    #[error("this handle is stale: its buffer has been released")]
    Released,
    /// There is no such ledger.
    #[error(
        "this handle is stale: process {0}, which made it, has exited or is on another machine"
    )]
    OwnerGone(u32),
    /// The system does not let this process see the owner's files.
    #[error("cannot open a handle of process {0}: only processes of the same user may")]
    Denied(u32),
    /// A call failed.
    #[error(transparent)]
    Native(#[from] NativeError),
}

/// All that this process shares and has mapped.
#[derive(Default)]
struct Books {
    own: Option<segments::Own>,
    peers: BTreeMap<Owner, Arc<open::Peer>>,
}

static BOOKS: AtomicPtr<Mutex<Books>> = AtomicPtr::new(ptr::null_mut());

fn books() -> MutexGuard<'static, Books> {
    if BOOKS.load(Ordering::Acquire).is_null() {
        let new = Box::into_raw(Box::default());
        let _ = BOOKS.compare_exchange(ptr::null_mut(), new, Ordering::AcqRel, Ordering::Acquire);
    }
    // SAFETY: the pointer is from a box that is never freed. Only a child that has no other thread
    // sets it to null again.
    lock(unsafe { &*BOOKS.load(Ordering::Acquire) })
}

/// Gives a forked child empty books. The parent's are never dropped: closing any descriptor of a
/// ledger would lift the lock of the seat that the child takes in it.
pub(crate) fn start_afresh() {
    BOOKS.store(ptr::null_mut(), Ordering::Release);
}
