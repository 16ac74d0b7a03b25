//! What pools tell a recorder.

use std::sync::Arc;

use crate::{Client, Label};

/// What has happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Op {
    /// A block has come into use.
    #[default]
    Alloc,
    /// It has lost its last lock.
    Free,
    /// It has got a user lock.
    Lock,
    /// It has lost one.
    Unlock,
    /// Its call site has become known.
    Site,
    /// Memory has been taken from the backend.
    NativeAlloc,
    /// Memory has been returned to it.
    NativeFree,
}

/// One change in a pool.
#[derive(Clone, Debug, Default)]
pub struct Change {
    /// What has happened.
    pub op: Op,
    /// Whether that was before the observer came.
    pub is_earlier: bool,
    /// The pool's number, unique in the process.
    pub pool: u64,
    /// The pool's device.
    pub device: Arc<str>,
    /// The block's number, unique in the process; 0 for a native call.
    pub id: u64,
    /// The bytes that were asked for, or that a native call moved.
    pub nbytes: usize,
    /// The pool's small number for the block's stream; 0 for none.
    pub stream: usize,
    /// Who asked for the block.
    pub client: Client,
    /// That of a new block. A lock has only its own site.
    pub label: Label,
}

/// Hears of every change, in order for each pool.
pub trait Observer: Send + Sync {
    /// Runs under a pool's lock, so it must not use a pool, or wait for a thread that may.
    fn observe(&self, change: Change);
}
