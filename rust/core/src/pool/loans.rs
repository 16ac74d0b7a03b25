//! Holds that other processes have. Nobody says when one ends, so the pool looks from time to time.

use std::sync::Arc;

use super::{Pool, Upkeep};
use crate::{Event, Hold};

/// A glance covers this many of the newest loans, and as many of the others in turn.
const GLANCE: usize = 32;

impl Pool {
    /// Gives up a hold once `end` is done.
    pub fn release_when(&self, hold: Hold, end: Arc<dyn Event>) {
        self.state.lock().loans.push((hold, end));
    }

    /// Ends some of the loans that are over: all of them, unless there are very many.
    pub fn glance_at_loans(&self) -> Upkeep<'_> {
        let mut state = self.state.lock();
        let older = state.loans.len().saturating_sub(GLANCE);
        let from = if state.loan_cursor < older { state.loan_cursor } else { 0 };
        state.loan_cursor = from + GLANCE;
        let chosen = state.loans[from..older].iter().take(GLANCE).chain(&state.loans[older..]);
        let ends = chosen.map(|(_, end)| end.clone()).collect();
        drop(state);
        self.end_loans(ends)
    }

    /// Ends every loan that is over.
    pub(super) fn settle_loans(&self) {
        let ends = self.state.lock().loans.iter().map(|(_, end)| end.clone()).collect();
        self.end_loans(ends);
    }

    fn end_loans(&self, mut ends: Vec<Arc<dyn Event>>) -> Upkeep<'_> {
        ends.retain(|end| end.is_done().unwrap_or(false));
        if ends.is_empty() {
            return Upkeep(None);
        }
        let key = |end: &Arc<dyn Event>| Arc::as_ptr(end).addr();
        ends.sort_unstable_by_key(key);
        let is_over = |(_, end): &mut (Hold, _)| ends.binary_search_by_key(&key(end), key).is_ok();
        let mut state = self.state.lock();
        let over: Vec<_> = state.loans.extract_if(.., is_over).collect();
        let due = over.into_iter().fold(false, |due, (hold, _)| state.release(hold) | due);
        drop(state);
        Upkeep(due.then_some(self))
    }
}
