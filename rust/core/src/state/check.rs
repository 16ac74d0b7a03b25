//! The invariants of a pool's books, as code.

use rustc_hash::FxHashSet;

use super::State;
use crate::block::BlockId;
use crate::heap::Home;
use crate::{ALIGN, quick};

impl State {
    /// Panics if an invariant is broken. No native call may be under way.
    pub fn check_invariants(&self) {
        let (mut reserved, mut taken) = self.heap.check_invariants();
        let quick: FxHashSet<_> = self.quick.iter(&self.blocks).collect();
        let waiting: FxHashSet<_> = self.waiting.iter().chain(&self.doomed).copied().collect();
        let bytes = |ids: &FxHashSet<BlockId>| ids.iter().map(|&id| self.blocks[id].rounded).sum();
        assert_eq!((quick.len(), bytes(&quick)), (self.quick.count, self.quick.bytes));
        assert_eq!(waiting.len(), self.waiting.len() + self.doomed.len());
        assert_eq!(bytes(&waiting), self.waiting_bytes);
        assert!(self.quick.count <= self.settings.max_buffers);
        assert!(self.quick.bytes <= quick::MAX_BYTES);

        for block in self.blocks.spare().iter().map(|&id| &self.blocks[id]) {
            assert_eq!((block.addr, block.rounded, block.uses, block.writers), (0, 0, 0, 0));
            assert!(!block.in_use() && block.extra.is_none(), "a spare record is not clear");
        }

        let (mut locked, mut with_address) = ((0, 0, 0), 0);
        for (id, block) in self.blocks.iter().filter(|(_, block)| block.rounded != 0) {
            let places = [block.in_use(), quick.contains(&id), waiting.contains(&id)];
            assert_eq!(places.iter().filter(|&&is| is).count(), 1, "block {id} is in {places:?}");
            assert_eq!(block.uses & !self.lanes.live, 0, "a block is on a lane without a stream");
            assert!(block.writers <= block.exports && block.requested <= block.rounded);
            assert!(!block.frozen || block.writers == 0, "a frozen block has a writer");
            assert_eq!(self.by_addr.get(&block.addr), Some(&id));
            with_address += 1;
            if let Some(run) = block.run {
                assert!(taken.remove(&run), "a block's run is free or shared");
                let span = self.heap.span(run);
                assert_eq!(span.addr, block.addr);
                let shared = matches!(self.heap.home(run), Home::Shared | Home::Inherited);
                assert!(!block.in_use() || block.shared == shared);
                assert_eq!(span.size, block.rounded.next_multiple_of(ALIGN));
            } else {
                reserved += block.rounded;
            }
            if block.in_use() {
                locked = (locked.0 + block.rounded, locked.1 + 1, locked.2 + block.requested);
            }
        }
        assert!(taken.is_empty(), "runs without a block: {taken:?}");
        let own = self.by_addr.values().filter(|&&id| !self.blocks[id].is_foreign());
        assert_eq!(own.count(), with_address);

        let stats = self.stats();
        assert_eq!((stats.lock_bytes, stats.lock_buffers, stats.bytes_allocated), locked);
        assert_eq!(stats.reserved_bytes, reserved);
        assert!(stats.alloc_bytes <= stats.reserved_bytes);
        assert!(stats.lock_bytes <= stats.peak_lock_bytes);
        assert!(stats.reserved_bytes <= stats.peak_reserved_bytes);
    }
}
