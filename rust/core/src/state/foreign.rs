//! Memory that is not the pool's, but is listed and can be locked.

use std::mem;

use super::State;
use crate::block::{Block, BlockId, HoldKind};
use crate::{Hold, Keeper};

/// The keeper of foreign memory that has lost its last lock.
pub(crate) struct Departed {
    pub _keeper: Keeper,
    /// Whether a stream may still have work on the memory.
    pub is_busy: bool,
}

impl State {
    /// An address that starts another block stays that one's.
    pub fn adopt(&mut self, addr: usize, nbytes: usize, keeper: Option<Keeper>) -> Hold {
        let mut block = Block { addr, requested: nbytes, owned: true, ..Block::default() };
        block.extra().keeper = keeper;
        let id = self.blocks.insert(block);
        self.by_addr.entry(addr).or_insert(id);
        Hold::new(addr, id, HoldKind::Owner)
    }

    /// Forgets a foreign block, or one of no bytes. Returns whether upkeep is due.
    #[cold]
    pub(super) fn retire_uncounted(&mut self, id: BlockId) -> bool {
        let block = mem::take(&mut self.blocks[id]);
        self.blocks.give_back(id);
        if self.by_addr.get(&block.addr) == Some(&id) {
            self.by_addr.remove(&block.addr);
        }
        let keeper = block.extra.and_then(|extra| extra.keeper);
        self.departed.extend(keeper.map(|_keeper| Departed { _keeper, is_busy: block.uses != 0 }));
        !self.departed.is_empty()
    }
}
