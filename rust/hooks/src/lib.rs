//! Serves other libraries' allocations from a pool.
//!
//! [`abi`] is the one way in. The other modules adapt it to what each library calls.
#![warn(missing_docs)]

pub mod abi;
pub mod clients;
pub mod exit;
mod imports;
pub mod numpy;
pub mod xla_cpu;
pub mod xla_cuda;

use std::sync::atomic::{AtomicBool, Ordering};

pub use imports::{Redirection, Refusal};

/// Smaller host requests stay with the library's own allocator, which is quick for them.
pub const SMALLEST: usize = 64 << 10;

/// Whether an adapter has been asked for anything.
pub struct Served(AtomicBool);

impl Served {
    const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    #[inline]
    fn set(&self) {
        // Reading first keeps the cache line shared among threads.
        if !self.get() {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    /// Whether a request has come.
    pub fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
