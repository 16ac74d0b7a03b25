//! The manager lock, the user lock and freezing.

use std::sync::Arc;

use super::State;
use crate::block::{BlockId, HoldKind};
use crate::{Error, Hold, Label, Op, Target, Writer};

impl State {
    pub fn export(&mut self, hold: &Hold, writable: bool) -> Hold {
        let block = &mut self.blocks[hold.id()];
        let writable = writable && !block.frozen;
        block.exports += 1;
        block.writers += u32::from(writable);
        Hold::new(hold.addr, hold.id(), if writable { HoldKind::Writer } else { HoldKind::Reader })
    }

    /// Returns whether upkeep is due.
    #[inline]
    pub fn release(&mut self, hold: Hold) -> bool {
        let block = &mut self.blocks[hold.id()];
        if hold.is(HoldKind::Owner) {
            block.owned = false;
        } else {
            block.exports -= 1;
            block.writers -= u32::from(hold.is_writer());
            if hold.is(HoldKind::Graph) {
                block.extra().graphs -= 1;
            }
        }
        // A block of no bytes has no address by which its user lock could be lifted later.
        let keep = block.has_manager_lock() || (block.user_locks != 0 && block.addr != 0);
        !keep && self.retire(hold.id())
    }

    pub fn freeze(&mut self, hold: &Hold) -> Result<(), Writer> {
        let block = &mut self.blocks[hold.id()];
        if block.is_foreign() && !block.frozen {
            return Err(Writer::Foreign);
        }
        if block.writers != 0 {
            return Err(Writer::Export);
        }
        if block.user_locks != 0 {
            return Err(Writer::UserLock);
        }
        block.frozen = true;
        Ok(())
    }

    pub fn find(&self, target: Target) -> Result<BlockId, Error> {
        match target {
            Target::Held(hold) => Ok(hold.id()),
            Target::Addr(addr) => self.in_use_at(addr).ok_or(Error::UnknownPointer(addr)),
        }
    }

    #[inline]
    pub fn in_use_at(&self, addr: usize) -> Option<BlockId> {
        self.by_addr.get(&addr).copied().filter(|&id| self.blocks[id].in_use())
    }

    pub fn lock(&mut self, id: BlockId, site: Option<Arc<str>>) {
        self.blocks[id].user_locks += 1;
        if site.is_some() {
            self.blocks[id].extra().locked_at = site.clone();
        }
        self.tell(Op::Lock, id, Label { site, tag: None });
    }

    /// Lifts a user lock that is not a scope's. Returns whether upkeep is due.
    pub fn unlock(&mut self, id: BlockId) -> Result<bool, Error> {
        let block = &mut self.blocks[id];
        if block.user_locks == block.extra.as_ref().map_or(0, |extra| extra.scopes.into()) {
            return Err(Error::NotLocked(block.addr));
        }
        block.user_locks -= 1;
        self.tell(Op::Unlock, id, Label::default());
        Ok(!self.blocks[id].in_use() && self.retire(id))
    }
}
