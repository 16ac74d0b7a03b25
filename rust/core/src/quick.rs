//! Released small blocks, kept whole on a list for each lane and size.

use std::iter;

use crate::ALIGN;
use crate::block::{Block, BlockId};
use crate::lanes::Lane;
use crate::slots::Slots;

/// The largest block that the lists take.
pub(crate) const MAX_BLOCK: usize = 1 << 20;
/// The most bytes that the lists hold together.
pub(crate) const MAX_BYTES: usize = 4 << 20;

const SIZES: usize = MAX_BLOCK / ALIGN + 1;

#[inline]
fn list_of(lane: Lane, rounded: usize) -> usize {
    lane * SIZES + rounded.div_ceil(ALIGN)
}

pub(crate) struct QuickLists {
    heads: Vec<Option<BlockId>>,
    pub bytes: usize,
    pub count: usize,
}

impl QuickLists {
    pub fn new() -> Self {
        Self { heads: vec![None; SIZES], bytes: 0, count: 0 }
    }

    pub fn add_lane(&mut self, lane: Lane) {
        self.heads.resize(self.heads.len().max((lane + 1) * SIZES), None);
    }

    /// Takes the block that was last released with this size.
    #[inline]
    pub fn pop(&mut self, blocks: &Slots<Block>, lane: Lane, rounded: usize) -> Option<BlockId> {
        if rounded > MAX_BLOCK {
            return None;
        }
        let head = &mut self.heads[list_of(lane, rounded)];
        let id = (*head)?;
        let block = &blocks[id];
        *head = block.next;
        self.bytes -= block.rounded;
        self.count -= 1;
        Some(id)
    }

    /// Keeps a block of at most `MAX_BLOCK` bytes, unless the lists are full.
    #[inline]
    pub fn push(&mut self, id: BlockId, block: &mut Block, max_buffers: usize) -> bool {
        if self.count >= max_buffers || self.bytes + block.rounded > MAX_BYTES {
            return false;
        }
        block.next = self.heads[list_of(block.lane(), block.rounded)].replace(id);
        self.bytes += block.rounded;
        self.count += 1;
        true
    }

    /// Every block on the lists, the latest of each list first.
    pub fn iter<'a>(&'a self, blocks: &'a Slots<Block>) -> impl Iterator<Item = BlockId> + 'a {
        self.walk(blocks, &self.heads)
    }

    /// Likewise for one lane.
    pub fn iter_lane<'a>(
        &'a self,
        blocks: &'a Slots<Block>,
        lane: Lane,
    ) -> impl Iterator<Item = BlockId> + 'a {
        self.walk(blocks, &self.heads[lane * SIZES..][..SIZES])
    }

    fn walk<'a>(
        &self,
        blocks: &'a Slots<Block>,
        heads: &'a [Option<BlockId>],
    ) -> impl Iterator<Item = BlockId> + 'a {
        let list = |&head| iter::successors(head, |&id| blocks[id].next);
        heads.iter().flat_map(list).take(self.count)
    }

    /// Empties the lists, and returns their blocks in the order in which to push them back.
    pub fn take_all(&mut self, blocks: &Slots<Block>) -> Vec<BlockId> {
        let mut ids: Vec<_> = self.iter(blocks).collect();
        for &id in &ids {
            self.heads[list_of(blocks[id].lane(), blocks[id].rounded)] = None;
        }
        (self.bytes, self.count) = (0, 0);
        ids.reverse();
        ids
    }
}
