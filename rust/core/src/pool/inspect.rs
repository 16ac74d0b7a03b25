//! What is in a pool, who holds it and where it came from; and clearing it out.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Pool;
use crate::lanes::{UNKNOWN, bit};
use crate::state::State;
use crate::{BlockInfo, BlockState, Error, Hold, Label, Observer, Obstacle, Op, OutOfMemory};

impl Pool {
    /// Whether each new block should be given to `set_label`, with its call site.
    #[inline]
    pub fn wants_labels(&self) -> bool {
        self.wants_labels.load(Ordering::Relaxed)
    }

    /// Labels a new block for as long as it is in use, and tells the observer of it.
    pub fn set_label(&self, hold: &Hold, label: Label) {
        let mut state = self.state.lock();
        state.blocks[hold.id()].extra().label = label;
        state.announce(hold.id());
    }

    /// Gives the block in use at `addr` a call site, if there is one and it has none.
    pub fn add_site(&self, addr: usize, site: Arc<str>) {
        let mut state = self.state.lock();
        if let Some(id) = state.in_use_at(addr)
            && let place @ None = &mut state.blocks[id].extra().label.site
        {
            *place = Some(site.clone());
            state.tell(Op::Site, id, Label { site: Some(site), tag: None });
        }
    }

    pub(crate) fn set_observer(&self, observer: Option<Arc<dyn Observer>>) {
        let mut state = self.state.lock();
        self.wants_labels.store(self.debug || observer.is_some(), Ordering::Relaxed);
        match observer {
            Some(observer) => state.start_watch(observer, self.number, &self.info().name),
            None => state.watch = None,
        }
    }

    /// Describes one block.
    pub fn describe(&self, hold: &Hold) -> BlockInfo {
        self.state.lock().blocks[hold.id()].info(hold.id())
    }

    /// Describes every block that has an address, in the order of those.
    pub fn blocks(&self) -> Vec<BlockInfo> {
        self.settle_loans();
        let mut blocks = list(&self.state.lock());
        blocks.sort_unstable_by_key(|block| block.addr);
        blocks
    }

    /// Waits for the device, lifts every user lock that is not a scope's, and collects. Gives each
    /// block that there was: as it is now if it is still in use, and else as it was.
    pub fn reset(&self) -> Result<Vec<BlockInfo>, Error> {
        self.usable()?;
        self.settle_loans();
        let has_driver = self.info().has_driver;
        if has_driver && let Some(all_work) = self.record_all(true)? {
            all_work.wait(None)?;
        }
        let mut state = self.state.lock();
        let mut blocks = list(&state);
        for block in &mut blocks {
            let Some(id) =
                block.id.filter(|_| matches!(block.state, BlockState::InUse | BlockState::Adopted))
            else {
                block.state = BlockState::Released;
                continue;
            };
            for _ in block.scopes.into()..block.user_locks {
                // The holder of the address may have given it to any stream.
                state.blocks[id].uses |= if has_driver { bit(UNKNOWN) } else { 0 };
                state.unlock(id)?;
            }
            match &state.blocks[id] {
                now if now.in_use() => *block = now.info(id),
                _ => (block.state, block.user_locks) = (BlockState::Released, 0),
            }
        }
        drop(state);
        self.collect()?;
        blocks.sort_unstable_by_key(|block| block.addr);
        Ok(blocks)
    }

    /// Adds the largest blocks, and the backend's advice, to an error. That visits every block, so
    /// it is left to the caller who will not try again.
    pub fn explain(&self, error: &mut OutOfMemory) {
        if let Obstacle::Backend(_) = error.obstacle {
            let reserved = self.with_siblings().map(|pool| pool.stats().reserved_bytes).sum();
            error.advice = self.backend.advice(reserved);
        }
        let state = self.state.lock();
        let mut largest = vec![];
        (error.stats, error.exported_bytes) = (state.stats(), 0);
        for (id, block) in state.blocks.iter().filter(|(_, b)| b.in_use() && b.rounded != 0) {
            error.exported_bytes += if block.exports == 0 { 0 } else { block.rounded };
            largest.push((Reverse(block.requested), id));
            largest.sort_unstable();
            largest.truncate(3);
        }
        error.largest = largest.iter().map(|&(_, id)| state.blocks[id].info(id)).collect();
    }
}

fn list(state: &State) -> Vec<BlockInfo> {
    let released =
        |id, addr, nbytes, state| BlockInfo { id, addr, nbytes, state, ..BlockInfo::default() };
    let mut pending: Vec<_> = state.waiting.iter().chain(&state.doomed).collect();
    pending.sort_unstable();
    let blocks =
        state.blocks.iter().filter(|(_, block)| block.addr != 0).map(|(id, block)| {
            match (block.in_use(), pending.binary_search(&&id)) {
                (true, _) => block.info(id),
                (false, Ok(_)) => {
                    released(Some(id), block.addr, block.rounded, BlockState::Pending)
                }
                (false, Err(_)) => {
                    released(Some(id), block.addr, block.rounded, BlockState::Cached)
                }
            }
        });
    let pages = state
        .heap
        .free_pages()
        .map(|span| released(None, span.addr, span.size, BlockState::Cached));
    blocks.chain(pages).collect()
}
