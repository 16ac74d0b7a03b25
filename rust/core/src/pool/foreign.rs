//! Memory that is not the pool's: listed and lockable, but never counted, cached or freed.

use std::mem;
use std::num::NonZeroUsize;

use super::Pool;
use crate::lanes::bit;
use crate::{Error, Hold, Keeper, NativeError, Stream};

impl Pool {
    /// Fails if `addr` is the start of a block in use.
    pub fn check_unlisted(&self, addr: usize) -> Result<(), Error> {
        let listed = self.state.lock().in_use_at(addr).is_some();
        if listed { Err(Error::AlreadyListed(addr)) } else { Ok(()) }
    }

    /// Lists foreign memory, on which `stream` may have work. It can be frozen only from the start,
    /// since its owner could write at any time.
    pub fn adopt(
        &self,
        addr: NonZeroUsize,
        nbytes: usize,
        stream: Option<&Stream>,
        frozen: bool,
        keeper: Option<Keeper>,
    ) -> Hold {
        let mut state = self.state.lock();
        let uses = stream.map_or(0, |stream| bit(state.lane_of(stream)));
        let hold = state.adopt(addr.get(), nbytes, keeper);
        let block = &mut state.blocks[hold.id()];
        (block.uses, block.frozen) = (uses, frozen);
        hold
    }

    /// Drops the keepers of released foreign memory, unless the device cannot be waited for now.
    pub(super) fn drop_departed(&self) -> Result<(), NativeError> {
        let departed = mem::take(&mut self.state.lock().departed);
        if departed.iter().any(|departed| departed.is_busy) {
            let waited =
                self.record_all(true).and_then(|all| all.map(|all| all.wait(None)).transpose());
            if !matches!(waited, Ok(Some(()))) {
                self.state.lock().departed.extend(departed);
                return waited.map(drop);
            }
        }
        Ok(())
    }
}
