//! The threads that take pending work, and what becomes of work that did not finish.
//!
//! They start on demand and end when idle, so a quiet migration has none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::engine::{Engine, State, backoff, is_outage};
use super::pass::{Pass, Verdict};
use super::work::{BACKGROUND, Work};
use crate::store::{Error, Fault};

const IDLE_LIFE: Duration = Duration::from_secs(10);
const DEFERRAL: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(500));
const RETRY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(30));
/// A path that changes under us this often in a row is reported, as well as retried.
const MOST_DEFERRALS: u32 = 24;
const MOST_RESTING: usize = 10_000;

impl Engine {
    /// Makes sure that some thread will see to the next item.
    pub fn rouse(self: &Arc<Self>, state: &mut State) {
        let Some(connection) = &state.connection else { return };
        if self.is_stopping() || !(state.pending.has_ready(&connection.limits) || state.pending.next_due().is_some()) {
            return;
        }
        if state.idle_workers > 0 {
            self.work_ready.notify_one();
            return;
        }
        let engine = self.clone();
        match std::thread::Builder::new().name("transfer".into()).spawn(move || engine.work()) {
            Ok(_) => (state.workers, state.idle_workers) = (state.workers + 1, state.idle_workers + 1),
            Err(error) => tracing::warn!(migration = self.name, "cannot start a thread: {error}"),
        }
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state.lock();
        let mut leave_at = Instant::now() + IDLE_LIFE;
        while !self.is_stopping() {
            let now = Instant::now();
            let connection = state.connection.clone();
            if let Some(connection) = connection.clone()
                && let Some(work) = state.pending.take(now, &connection.limits)
            {
                state.idle_workers -= 1;
                self.rouse(&mut state);
                let verdict = MutexGuard::unlocked(&mut state, || Pass::new(&self, connection, &work).run());
                state.idle_workers += 1;
                self.finish(&mut state, work, verdict);
                leave_at = Instant::now() + IDLE_LIFE;
                continue;
            }
            let due = state.pending.next_due().filter(|_| connection.is_some());
            if now >= leave_at {
                if due.is_none() || state.idle_workers > 1 {
                    break;
                }
                leave_at = now + IDLE_LIFE;
            }
            self.work_ready.wait_until(&mut state, due.map_or(leave_at, |due| due.min(leave_at)));
        }
        (state.workers, state.idle_workers) = (state.workers - 1, state.idle_workers - 1);
        self.rouse(&mut state);
    }

    fn finish(&self, state: &mut State, mut work: Work, verdict: Verdict) {
        let now = Instant::now();
        if let Verdict::Done { rest, .. } = verdict
            && !rest.is_zero()
        {
            if state.resting.len() >= MOST_RESTING {
                state.resting.retain(|_, until| *until > now);
            }
            state.resting.insert(work.path.clone(), now + rest);
        }
        let mut pending = std::mem::take(&mut state.pending);
        pending.finish(&work, |newer| state.rest_until(newer));
        state.pending = pending;
        if state.last_active.replace(now).is_none() {
            self.upkeep_due.notify_one();
        }
        let (work, due) = match verdict {
            Verdict::Done { rest, look_again } => {
                if !work.keeps.is_empty() {
                    state.spent_keeps.append(&mut work.keeps);
                    self.commit_within(state, Duration::from_secs(1));
                }
                let Some(delay) = look_again else { return };
                let again = Work {
                    hot: work.hot,
                    hinted: true,
                    lane: work.lane,
                    ..Work::new(work.path, work.scan, BACKGROUND)
                };
                (again, Some(now + delay.max(rest)))
            }
            Verdict::Move(lane) => (Work { lane, ..work }, None),
            Verdict::Wait => deferred(work),
            Verdict::Failed(error) => self.failed(work, &error),
        };
        state.pending.put_back(work, due);
    }

    /// Promise 7: it stays pending, shown and retried.
    pub fn failed(&self, work: Work, error: &Error) -> (Work, Option<Instant>) {
        match error.fault {
            Fault::Cancelled => return (work, None),
            Fault::Changed if work.deferrals < MOST_DEFERRALS => return deferred(work),
            _ => {}
        }
        if self.options.live && !is_outage(error) && work.failure.as_ref() != Some(&error.message) {
            tracing::warn!(migration = self.name, "{error}");
        }
        let due = Instant::now() + backoff(RETRY.0, work.attempts, RETRY.1);
        let failure = Some(error.message.clone());
        (Work { attempts: work.attempts + 1, failure, hinted: false, keeps: work.lasting_keeps(), ..work }, Some(due))
    }
}

fn deferred(work: Work) -> (Work, Option<Instant>) {
    let due = Instant::now() + backoff(DEFERRAL.0, work.deferrals, DEFERRAL.1);
    (Work { deferrals: work.deferrals + 1, ..work }, Some(due))
}
