//! The one lasting thread of a migration. It sleeps until something is due: reconnecting, a
//! commit, settling, a background scan, or letting go of the stores.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::engine::{Connection, Engine, SINGLE_FLUSHES, State, backoff};
use super::pass::{Pass, unseen};
use super::reconcile::Job;
use super::work::{BACKGROUND, Lane, Scan, Work};
use crate::path::RelPath;

const RECONNECT: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));
const REST_AFTER: Duration = Duration::from_millis(200);
/// By then the kernel has written the file back by itself, so our flush costs the application little.
const SETTLE_AFTER: Duration = Duration::from_secs(30);
/// What does not fit is checked by the next scan instead.
const MOST_UNSETTLED: usize = 100_000;
/// The least time between background scans, and its least multiple of a scan's duration.
const SHARED_SCANS: (Duration, u32) = (Duration::from_secs(5), 10);
const LOCAL_SCANS: (Duration, u32) = (Duration::from_secs(30), 100);

impl Engine {
    pub fn upkeep(self: Arc<Self>) {
        let (mut failures, mut connected_at) = (0, Instant::now());
        let mut settle_at = None;
        let mut state = self.state.lock();
        while !self.is_stopping() {
            let now = Instant::now();
            let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= now);
            let Some(connection) = state.connection.clone() else {
                failures = if connected_at.elapsed() > RECONNECT.1 * 2 { 0 } else { failures + 1 };
                let retry_at = now + backoff(RECONNECT.0, failures, RECONNECT.1);
                MutexGuard::unlocked(&mut state, || self.rest());
                while state.outage.is_some()
                    && !self.is_stopping()
                    && !self.upkeep_due.wait_until(&mut state, retry_at).timed_out()
                {}
                MutexGuard::unlocked(&mut state, || self.connect().unwrap_or_else(|error| self.prolong_outage(error)));
                connected_at = Instant::now();
                continue;
            };
            let rest_at = state.last_active.filter(|_| state.commit_at.is_none()).map(|active| active + REST_AFTER);
            if settle_at.is_none() && !state.unsettled.is_empty() {
                settle_at = Some(now + SETTLE_AFTER);
            }
            if is_due(state.commit_at) {
                // A failure has become an outage, which the next round sees to.
                let _ = MutexGuard::unlocked(&mut state, || self.commit());
                state.last_active = Some(Instant::now());
            } else if is_due(settle_at) {
                settle_at = None;
                self.start_settling(&mut state, connection);
            } else if is_due(state.background_scan_at) {
                self.start_background_scan(&mut state, &connection);
            } else if is_due(rest_at) {
                state.last_active = None;
                self.note_quiet(&state);
                if state.workers == state.idle_workers {
                    MutexGuard::unlocked(&mut state, || self.rest());
                }
            } else if let Some(next) =
                [state.commit_at, settle_at, state.background_scan_at, rest_at].into_iter().flatten().min()
            {
                self.upkeep_due.wait_until(&mut state, next);
            } else {
                self.upkeep_due.wait(&mut state);
            }
        }
        drop(state);
        self.wind_down();
    }

    fn rest(&self) {
        self.source.rest();
        self.target.rest();
        self.catalogue.rest();
    }

    /// Whether a two-way scan is over, with all the work that it handed on.
    fn note_quiet(&self, state: &State) -> bool {
        let is_verified =
            state.target_scanned && state.pending.all().all(|work| work.hinted || work.order == BACKGROUND);
        self.after_crash.fetch_and(!is_verified, Relaxed);
        is_verified
    }

    fn wind_down(self: &Arc<Self>) {
        while self.state.lock().workers > 0 {
            std::thread::sleep(Duration::from_micros(200));
        }
        let is_verified = self.note_quiet(&self.state.lock());
        let closed = self.commit().and_then(|()| self.catalogue.doubts()).and_then(|(_, doubts)| {
            let unclean = !doubts.is_empty() || self.after_crash.load(Relaxed);
            self.amend(|manifest| (manifest.unclean, manifest.target_scanned) = (unclean, is_verified))
        });
        if let Err(error) = closed {
            tracing::debug!(migration = self.name, "the next start will scan the target: {error}");
        }
        self.rest();
    }

    pub fn root_scanned(&self, connection: &Connection, scan: Scan, took: Duration) {
        let (least, multiple) =
            if connection.source.shared && !connection.source.metered { SHARED_SCANS } else { LOCAL_SCANS };
        let multiple = if connection.source.shared { SHARED_SCANS.1 } else { multiple };
        let mut state = self.state.lock();
        state.has_caught_up = true;
        state.target_scanned |= scan == Scan::TwoWay && !connection.add_only;
        state.background_scan_at = self.options.live.then(|| Instant::now() + least.max(took * multiple));
        self.upkeep_due.notify_one();
    }

    /// Finds the writes that capture cannot see.
    fn start_background_scan(self: &Arc<Self>, state: &mut State, connection: &Connection) {
        state.background_scan_at = Some(Instant::now() + LOCAL_SCANS.0);
        let is_scanning = state.pending.at_or_above(&RelPath::root()).any(|work| work.scan.is_some());
        if !is_scanning && self.blind_spot(connection).is_some() {
            state
                .pending
                .add(Work { lane: Lane::Scan, ..Work::new(RelPath::root(), Some(Scan::Source), BACKGROUND) }, None);
            self.rouse(state);
        }
    }

    pub fn settle_later(&self, path: &RelPath, appended: bool) {
        let mut state = self.state.lock();
        if state.unsettled.len() < MOST_UNSETTLED {
            state.unsettled.insert(path.clone(), (Instant::now(), appended));
        }
    }

    /// Checks recent copies while they are still cached, so that no later scan has to read them.
    fn start_settling(self: &Arc<Self>, state: &mut State, connection: Arc<Connection>) {
        if state.settling {
            return;
        }
        // A pending region may hide a write that was no append.
        let trusts_appends = state.pending.all().all(|work| work.scan <= Some(Scan::Arrival));
        let due: Vec<_> = state.unsettled.extract_if(.., |_, (made, _)| made.elapsed() >= SETTLE_AFTER).collect();
        let engine = self.clone();
        let settle = move || {
            let whole = (due.len() > SINGLE_FLUSHES).then(|| engine.flush_source(None)).flatten();
            for (path, (_, appended)) in due.into_iter().take_while(|_| !engine.is_stopping()) {
                let work = Work { hinted: true, ..Work::new(path.clone(), None, BACKGROUND) };
                // The scan of a directory that was renamed stands in for the hints under its old name.
                let is_unrelated = |other: &Work| other.path != path && other.scan != Some(Scan::Arrival);
                let is_idle = engine.state.lock().pending.at_or_above(&path).all(is_unrelated);
                let flushed_at =
                    is_idle.then(|| whole.or_else(|| engine.flush_source(Some(std::slice::from_ref(&path))))).flatten();
                if flushed_at.is_some() {
                    let job = Job {
                        hinted: true,
                        takes_large: true,
                        appended: appended && trusts_appends,
                        flushed_at,
                        only_settles: true,
                        ..Job::default()
                    };
                    // Whatever else the path needs, a hint or a scan will ask for it.
                    let _ = Pass::new(&engine, connection.clone(), &work).reconcile(unseen(path), &job);
                }
            }
            let mut state = engine.state.lock();
            (state.settling, state.last_active) = (false, Some(Instant::now()));
            engine.upkeep_due.notify_one();
        };
        state.settling = std::thread::Builder::new().name("settle".into()).spawn(settle).is_ok();
    }
}
