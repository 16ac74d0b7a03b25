//! Redirects the functions that one loaded library imports. No other library is affected.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::tables::{PROGRAM, Tables};

/// Why a library cannot be redirected.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

/// A function, as this library reaches it, and the one to call in its place.
pub(crate) struct Import {
    name: &'static str,
    original: usize,
    replacement: usize,
}

impl Import {
    pub fn new(name: &'static str, original: *const (), replacement: *const ()) -> Self {
        Self { name, original: original as usize, replacement: replacement as usize }
    }

    /// Where a call of `function` ends. A program that is linked at a fixed address, as Debian's
    /// Python is, gives out a stub of its own as a function's address, while calls bypass the stub.
    fn definition(&self, function: usize) -> usize {
        let program = Tables::of(PROGRAM).ok().filter(|program| program.contains(function));
        let slots = program.and_then(|program| program.slots(self.name).ok());
        let behind_stub = slots.into_iter().flatten().find(|slot| slot.lazy);
        behind_stub.map_or(function, |slot| slot.place.load(Ordering::Relaxed))
    }
}

/// The function that a library calls by this name, if the loader has looked it up yet.
pub(crate) fn bound(file: &str, name: &str) -> Option<usize> {
    let library = Tables::of(file).ok()?;
    let slots = library.slots(name).ok()?.into_iter();
    slots.map(|slot| slot.place.load(Ordering::Relaxed)).find(|&value| !library.contains(value))
}

/// Changes that have been checked, and not yet made.
pub(crate) struct Redirection {
    /// Each place with its new value, in the order in which they must change.
    changes: Vec<(&'static AtomicUsize, usize)>,
    sealed: Range<usize>,
}

impl Redirection {
    /// Finds every place where the library whose file has this name holds one of the `imports`.
    pub fn plan(file: &str, imports: &[Import]) -> Result<Self, Refusal> {
        let refuse = |why: String| Refusal(format!("{file} {why}"));
        let library = Tables::of(file).map_err(refuse)?;
        let mut changes = vec![];
        for import @ &Import { name, original, replacement } in imports {
            let expected = [import.definition(original), replacement];
            for slot in library.slots(name).map_err(refuse)? {
                let value = slot.place.load(Ordering::Relaxed);
                let unbound = slot.lazy && library.contains(value);
                if !unbound && !expected.contains(&import.definition(value)) {
                    return Err(refuse(format!("has had its {name} redirected by something else")));
                }
                changes.push((slot.place, replacement));
            }
        }
        Ok(Self { changes, sealed: library.sealed() })
    }

    /// Makes the changes: all of them, or none.
    pub fn apply(self) -> Result<(), Refusal> {
        let protect = |protection| {
            // SAFETY: these are the library's own pages, which are readable before and after.
            unsafe {
                libc::mprotect(self.sealed.start as *mut _, self.sealed.len(), protection) == 0
            }
        };
        if !protect(libc::PROT_READ | libc::PROT_WRITE) {
            let cause = io::Error::last_os_error();
            return Err(Refusal(format!("the library's tables cannot be made writable: {cause}")));
        }
        for &(place, replacement) in &self.changes {
            // Other threads call the one function or the other.
            place.store(replacement, Ordering::SeqCst);
        }
        protect(libc::PROT_READ);
        Ok(())
    }
}
