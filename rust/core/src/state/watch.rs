//! Telling an observer what happens.
//!
//! A block is announced when its caller labels it, and not when it is handed out: finding a call
//! site may run any code, so it cannot be done under the pool's lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::State;
use crate::block::BlockId;
use crate::{Change, Label, Observer, Op};

pub(crate) struct Watch {
    observer: Arc<dyn Observer>,
    /// The fields that all of this pool's changes have in common.
    template: Change,
}

impl State {
    /// Tells an observer of all that there is, and from now on of each change.
    pub fn start_watch(&mut self, observer: Arc<dyn Observer>, pool: u64, device: &str) {
        let template =
            Change { is_earlier: true, pool, device: device.into(), ..Change::default() };
        self.watch = Some(Watch { observer, template });
        if self.counters.reserved_bytes != 0 {
            self.tell_native(Op::NativeAlloc, self.counters.reserved_bytes);
        }
        let live = self.blocks.iter().filter(|(_, block)| block.in_use());
        for id in live.map(|(id, _)| id).collect::<Vec<_>>() {
            self.blocks[id].extra().announced = None;
            self.announce(id);
            let label = Label { site: self.blocks[id].extra().locked_at.clone(), tag: None };
            (0..self.blocks[id].user_locks).for_each(|_| self.tell(Op::Lock, id, label.clone()));
        }
        self.watch.iter_mut().for_each(|watch| watch.template.is_earlier = false);
    }

    /// Tells of a block in use, unless that has been done. Blocks that count for nothing stay out.
    pub fn announce(&mut self, id: BlockId) {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let block = &mut self.blocks[id];
        if self.watch.is_some() && block.rounded != 0 && block.extra().announced.is_none() {
            block.extra().announced = Some(NEXT.fetch_add(1, Ordering::Relaxed));
            let label = block.extra().label.clone();
            self.tell(Op::Alloc, id, label);
        }
    }

    pub fn tell(&self, op: Op, id: BlockId, label: Label) {
        let block = &self.blocks[id];
        if let Some(Watch { observer, template }) = &self.watch
            && let Some(id) = block.extra.as_ref().and_then(|extra| extra.announced)
        {
            let (nbytes, stream, client) = (block.requested, block.lane(), block.client);
            observer.observe(Change { op, id, nbytes, stream, client, label, ..template.clone() });
        }
    }

    pub(super) fn tell_native(&self, op: Op, nbytes: usize) {
        if let Some(Watch { observer, template }) = &self.watch {
            observer.observe(Change { op, nbytes, ..template.clone() });
        }
    }
}
