//! Turns hints into pending work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::engine::{Engine, State};
use super::keeps::newest;
use super::work::{Scan, Work};
use crate::capture::Hint;
use crate::path::RelPath;

/// Lets the writes to an open file gather. Closing it ends the wait.
const HOT_DELAY: Duration = Duration::from_millis(100);

impl Engine {
    pub fn take_hints(self: &Arc<Self>, hints: Vec<Hint>) {
        let mut expanded = Vec::with_capacity(hints.len());
        for hint in hints {
            match hint {
                Hint::Linked { inode } => {
                    // A first copy that is under way has no record yet.
                    expanded.extend(self.claims.names_of(inode).into_iter().map(Hint::Changed));
                    match self.catalogue.with_inode(inode, usize::MAX) {
                        Ok(names) => expanded.extend(names.into_iter().map(|(path, _)| Hint::Changed(path))),
                        Err(_) => expanded.push(Hint::Region { path: RelPath::root(), witnessed: false }),
                    }
                }
                other => expanded.push(other),
            }
        }
        let mut state = self.state.lock();
        for hint in expanded {
            self.take_hint(&mut state, hint);
        }
        self.rouse(&mut state);
    }

    fn take_hint(&self, state: &mut State, hint: Hint) {
        let order = state.pending.next_order();
        tracing::trace!(migration = self.name, "hint {order}: {hint:?}");
        let work = |path, scan| Work { hinted: true, ..Work::new(path, scan, order) };
        match hint {
            Hint::Changed(path) => self.queue(state, work(path, None)),
            Hint::Written { path, hot, appended } => self.queue(state, Work { hot, appended, ..work(path, None) }),
            Hint::Removed(path) => self.queue(state, Work { witnessed: true, ..work(path, None) }),
            Hint::Renamed { from, to } => {
                state.gates.iter_mut().for_each(|gate| gate.follow(&from, &to));
                // In a chain of renames the first name stays until the last is durable.
                let inherited = state.pending.at_or_above(&from).flat_map(|work| work.keeps.iter().cloned());
                let keeps = newest(inherited.chain([state.keeps.issue(from.clone())]).collect());
                // Removals beneath the old name may still be pending, and are now found beneath the new.
                let witnessed = state.pending.around(&from).any(|work| work.witnessed);
                self.queue(state, Work { keeps, witnessed, ..work(to, Some(Scan::Arrival)) });
                self.queue(state, Work { witnessed: true, ..work(from, None) });
            }
            Hint::MayHaveMoved { from, into } => {
                state.gates.iter_mut().for_each(|gate| gate.follow(&from, &into));
                let keeps = vec![state.keeps.issue(from.clone()).into_guess()];
                self.queue(state, Work { keeps, ..work(into, Some(Scan::Arrival)) });
                self.queue(state, Work { witnessed: true, ..work(from, None) });
            }
            Hint::Region { path, witnessed } => {
                state.gates.iter_mut().for_each(|gate| gate.follow(&path, &path));
                self.queue(state, Work { witnessed, ..work(path, Some(Scan::Source)) });
            }
            Hint::Linked { .. } => {}
        }
    }

    fn queue(&self, state: &mut State, work: Work) {
        if !self.options.hides(&work.path) {
            let due = state.rest_until(&work).max(work.hot.then(|| Instant::now() + HOT_DELAY));
            state.pending.add(work, due);
        }
    }
}

impl State {
    /// Paces a file that keeps changing, unless a gate is waiting for it.
    pub fn rest_until(&self, work: &Work) -> Option<Instant> {
        let metered = self.connection.as_ref().is_some_and(|connection| connection.target.metered);
        let paced = (work.hot || (metered && !work.witnessed)) && !self.is_awaited(work);
        self.resting.get(&work.path).copied().filter(|_| paced)
    }
}
