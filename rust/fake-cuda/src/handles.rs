//! Opaque handles that are recycled at once, so that a stale one names a newer object.

use slab::Slab;

use crate::abi::*;
use crate::violations::misuse;

pub type Handle = usize;

/// A table of one kind of object. Handles start at `BASE`, so one kind never passes for another.
pub struct Handles<T, const BASE: usize>(Slab<T>);

impl<T, const BASE: usize> Default for Handles<T, BASE> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T, const BASE: usize> Handles<T, BASE> {
    pub fn insert(&mut self, value: T) -> Handle {
        BASE + self.0.insert(value)
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(handle.wrapping_sub(BASE)).ok_or_else(|| unknown(handle))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.try_remove(handle.wrapping_sub(BASE)).ok_or_else(|| unknown(handle))
    }
}

fn unknown(handle: Handle) -> Code {
    misuse(INVALID_HANDLE, format!("handle {handle:#x} is destroyed or was never made"))
}
