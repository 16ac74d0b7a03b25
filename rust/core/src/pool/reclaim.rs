//! Getting back released memory on which streams may still be working.

use super::Pool;
use crate::heap::Search;
use crate::lanes::{self, CLEAN, Fence, Lanes, UNKNOWN, bit};
use crate::request::Admitted;
use crate::state::Plan;
use crate::{Hold, NativeError, PAGE, Stream};

impl Pool {
    /// Serves a request with released memory that needs a fence, where that is better than growing.
    /// If the pool has to grow past its ceiling all the same, all that it could return is clean.
    pub(super) fn alloc_fenced(
        &self,
        request: Admitted,
        stream: Option<&Stream>,
        search: Search,
    ) -> Result<Option<Hold>, NativeError> {
        if !self.info().has_driver {
            return Ok(None);
        }
        let cached = || {
            let mut state = self.state.lock();
            let lane = state.enter(stream);
            state.alloc_cached(lane, request, search)
        };
        let mut state = self.state.lock();
        let lane = state.enter(stream);
        let onto = stream.filter(|_| state.source(lane) != CLEAN && !request.asked.shared);
        let grown = state.counters.reserved_bytes + request.size().next_multiple_of(PAGE);
        let tight = search == Search::Desperate || grown > state.ceiling;
        drop(state);

        self.poll(onto)?;
        for wide in [false, true] {
            if let Some(hold) = cached() {
                return Ok(Some(hold));
            }
            let mut state = self.state.lock();
            let target = state.enter(onto);
            let plan = if tight {
                Plan::everything(wide)
            } else {
                state.plan(target, request.size(), wide)
            };
            drop(state);
            // Where the pool can grow instead, a fence that fails is no reason to refuse.
            self.reclaim(plan, onto).or_else(|error| if tight { Err(error) } else { Ok(()) })?;
        }
        let hold = cached();
        if hold.is_none() && tight {
            self.finish(true)?;
        }
        Ok(hold)
    }

    /// Waits until the device has finished with the released memory: all of it, or without `wide`
    /// that which needs no fence for the whole device.
    pub(super) fn finish(&self, wide: bool) -> Result<(), NativeError> {
        self.reclaim(Plan::everything(wide), None)
    }

    /// Fences the lasting streams that memory waits for, and applies the fences that are done.
    fn poll(&self, except: Option<&Stream>) -> Result<(), NativeError> {
        self.present_lasting(!0, except)?;
        let state = self.state.lock();
        let queues = lanes::each(state.lanes.live).map(|lane| &state.lanes.states[lane].fences);
        let queues: Vec<_> = queues.filter(|queue| !queue.is_empty()).cloned().collect();
        drop(state);
        let mut done = vec![];
        for queue in queues {
            // A stream finishes its fences in order, so a bisection finds the last that is done.
            let (mut low, mut high) = (0, queue.len());
            while low < high {
                let middle = low.midpoint(high);
                match queue[middle].event.is_done()? {
                    true => low = middle + 1,
                    false => high = middle,
                }
            }
            done.extend(queue.range(..low).next_back().cloned());
        }
        self.apply(&done, !0, None);
        Ok(())
    }

    fn present_lasting(&self, lanes: Lanes, except: Option<&Stream>) -> Result<(), NativeError> {
        let state = self.state.lock();
        let streams = state.lanes.streams_of(lanes & state.lanes.lasting);
        drop(state);
        streams
            .iter()
            .filter(|&stream| Some(stream) != except)
            .try_for_each(|stream| self.present(stream))
    }

    /// Carries out a plan: records its fences, makes `onto` or else the host wait for them, and
    /// takes the memory that this frees.
    fn reclaim(&self, plan: Plan, onto: Option<&Stream>) -> Result<(), NativeError> {
        let mut state = self.state.lock();
        let own = onto.and_then(|onto| state.lanes.find(onto)).map_or(0, bit);
        let (upto, caches) = (state.releases, state.filled_caches(plan.caches & !own));
        lanes::each(caches).for_each(|lane| state.lanes.states[lane].wanted = upto);
        let needed = caches | state.waiting_for & !own;
        let unfenced = lanes::each(needed & !state.lanes.lasting).filter(|&lane| {
            let lane = &state.lanes.states[lane];
            lane.wanted > lane.fenced
        });
        let unfenced = state.lanes.streams_of(unfenced.fold(0, |all, lane| all | bit(lane)));
        drop(state);

        let unknown = needed & bit(UNKNOWN) != 0;
        if plan.wide
            && !unfenced.is_empty()
            && let Some(event) = self.record_all(unknown)?
        {
            let mut state = self.state.lock();
            for lane in
                unfenced.iter().filter_map(|stream| state.lanes.find(stream)).collect::<Vec<_>>()
            {
                state.lanes.states[lane].add_fence(upto, event.clone());
            }
        }
        if !plan.wait {
            return Ok(());
        }
        self.present_lasting(needed, onto)?;
        let state = self.state.lock();
        let queues =
            lanes::each(needed & state.lanes.live).map(|lane| &state.lanes.states[lane].fences);
        // A host that only needs some room waits for half, so that the device stays busy.
        let half = onto.is_none() && plan.caches == 0;
        let fences = queues
            .filter_map(|q| if half { q.get(q.len().saturating_sub(1) / 2) } else { q.back() });
        let fences: Vec<_> = fences.cloned().collect();
        drop(state);
        fences.iter().try_for_each(|fence| fence.event.wait(onto))?;
        // A fence for which the host has waited is spent, so all that it covers must move now.
        self.apply(&fences, if onto.is_none() { !0 } else { plan.caches }, onto);
        Ok(())
    }

    fn apply(&self, fences: &[Fence], caches: Lanes, onto: Option<&Stream>) {
        if !fences.is_empty() {
            let mut state = self.state.lock();
            let target = state.enter(onto);
            let lanes = fences
                .iter()
                .filter_map(|fence| Some((state.lanes.find(&fence.stream)?, fence.upto)));
            let lanes: Vec<_> = lanes.collect();
            state.advance(&lanes, caches, target);
        }
    }
}
