//! Which blocks an open capture scope keeps.

use std::thread::{self, ThreadId};

use super::State;
use crate::block::{BlockId, HoldKind};
use crate::lanes::{self, UNKNOWN, bit};
use crate::{CaptureId, Hold, Stream};

pub(crate) struct Capture {
    pub id: CaptureId,
    pub thread: ThreadId,
    pub stream: Stream,
    pub holds: Vec<Hold>,
}

impl State {
    /// Gives a block to each capture that it may belong to: those of this thread and of `stream`.
    pub fn join_capture(&mut self, id: BlockId, stream: Option<&Stream>) {
        self.hold_for_captures(id, |capture| {
            stream.is_some_and(|stream| stream.is_capturing() || stream.id == capture.id)
        });
    }

    /// Likewise for a block that has just lost its last lock. Returns whether a capture keeps it.
    #[cold]
    pub(super) fn keep_for_capture(&mut self, id: BlockId) -> bool {
        let used = lanes::each(self.blocks[id].uses & !bit(UNKNOWN));
        let used: Vec<_> = used.map(|lane| self.lanes.states[lane].stream.handle).collect();
        self.hold_for_captures(id, |capture| used.contains(&capture.handle));
        self.blocks[id].in_use()
    }

    fn hold_for_captures(&mut self, id: BlockId, is_on: impl Fn(&Stream) -> bool) {
        let block = &mut self.blocks[id];
        for capture in &mut self.captures {
            if is_on(&capture.stream) || capture.thread == thread::current().id() {
                block.exports += 1;
                block.extra().graphs += 1;
                capture.holds.push(Hold::new(block.addr, id, HoldKind::Graph));
            }
        }
    }
}
