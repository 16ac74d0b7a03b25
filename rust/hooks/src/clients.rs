//! The libraries that pools serve.

use std::sync::{Arc, OnceLock};

use dlpool_core::Client;

/// dlpool's own buffers.
pub const DLPOOL: Client = Client(0);
/// XLA, on any device.
pub const JAX: Client = Client(1);
/// NumPy.
pub const NUMPY: Client = Client(2);
/// CuPy.
pub const CUPY: Client = Client(3);

/// The name that users know.
pub fn name(client: Client) -> &'static str {
    match client {
        JAX => "jax",
        NUMPY => "numpy",
        CUPY => "cupy",
        _ => "dlpool",
    }
}

/// Finds the calling thread's place in the program. It may wait for Python's lock.
pub static FIND_SITE: OnceLock<fn() -> Option<Arc<str>>> = OnceLock::new();

/// Only NumPy may be kept waiting for Python: XLA allocates under locks that Python's threads take.
pub(crate) fn site(client: Client) -> Option<Arc<str>> {
    FIND_SITE.get().filter(|_| client == NUMPY)?()
}
