//! Which streams use a block, and the events that are recorded on them.

use std::sync::Arc;

use super::{Pool, capture};
use crate::lanes::{UNKNOWN, bit};
use crate::{Error, Event, Hold, NativeError, Stream};

impl Pool {
    /// Notes that a live stream uses a block, so that its reuse waits for that stream too.
    pub fn add_use(&self, hold: &Hold, stream: &Stream) -> Result<(), Error> {
        self.check_capture(Some(stream))?;
        let mut state = self.state.lock();
        let lane = state.lane_of(stream);
        state.blocks[hold.id()].uses |= bit(lane);
        if stream.is_capturing() {
            state.join_capture(hold.id(), Some(stream));
        }
        Ok(())
    }

    /// Makes `onto`, or else the host, wait for the work that other streams have on a block. If
    /// one of them is neither lasting nor `alive`, that takes a fence for the whole device.
    pub fn order(&self, hold: &Hold, onto: Option<&Stream>, alive: &Stream) -> Result<(), Error> {
        if onto.is_some_and(Stream::is_capturing) {
            return Ok(());
        }
        let state = self.state.lock();
        let mut others = state.lanes.streams_of(state.blocks[hold.id()].uses);
        drop(state);
        others.retain(|other| onto.is_none_or(|onto| onto.id != other.id));
        let reachable =
            |other: &Stream| other.lasting || other.id == alive.id && !alive.is_capturing();
        let events = match others.iter().all(reachable) {
            true => {
                others.iter().map(|other| self.backend.record(other)).collect::<Result<_, _>>()?
            }
            false => {
                vec![self.record_all(others.iter().any(|other| other.id == Stream::UNKNOWN.id))?]
            }
        };
        for event in events {
            let refusal =
                || NativeError::other("cannot wait for a buffer's work during a graph capture");
            event.ok_or_else(refusal)?.wait(onto)?;
        }
        Ok(())
    }

    /// The end of the copy for which the host must wait before it touches a block.
    pub fn pending(&self, hold: &Hold) -> Option<Arc<dyn Event>> {
        self.state.lock().blocks[hold.id()].extra.as_ref()?.pending.clone()
    }

    /// Sets what `pending` gives.
    pub fn set_pending(&self, hold: &Hold, event: Arc<dyn Event>) {
        self.state.lock().blocks[hold.id()].extra().pending = Some(event);
    }

    /// Takes the chance to fence a stream that is known to be alive, if memory waits for it.
    #[inline]
    pub fn present(&self, stream: &Stream) -> Result<(), NativeError> {
        self.wants_fence(stream).map_or(Ok(()), |upto| self.fence(stream, upto))
    }

    /// If memory waits for a fence on `stream`, the time on the release clock.
    #[inline]
    pub fn wants_fence(&self, stream: &Stream) -> Option<u64> {
        let state = self.state.lock();
        let lane = &state.lanes.states[state.lanes.find(stream).filter(|&lane| lane != UNKNOWN)?];
        (lane.wanted > lane.fenced).then_some(state.releases)
    }

    /// Records that a live stream's present work is all that it has on what was released before
    /// `upto`.
    #[cold]
    pub fn fence(&self, stream: &Stream, upto: u64) -> Result<(), NativeError> {
        let Some(event) = self.backend.record(stream)? else { return Ok(()) };
        let mut state = self.state.lock();
        let lane = state.lane_of(stream);
        state.lanes.states[lane].add_fence(upto, event);
        Ok(())
    }

    /// Marks all work that can touch the pool's memory, unless a capture forbids that. With
    /// `unknown`, that is the work of other devices too.
    pub(super) fn record_all(&self, unknown: bool) -> Result<Option<Arc<dyn Event>>, NativeError> {
        let Some(_no_capture) = capture::exclude(self.info()) else { return Ok(None) };
        let mut streams = self.state.lock().lanes.streams();
        streams.extend(unknown.then_some(Stream::UNKNOWN));
        self.backend.record_all(&streams).map(Some)
    }
}
