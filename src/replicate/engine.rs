//! What all of a migration's threads share.
//!
//! `state` is held only for bookkeeping, never across a call to a store or the catalogue.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};

use super::claims::Claims;
use super::gate::Watch;
use super::keeps::{Keep, Keeps};
use super::options::{AuditSink, Options, Setup};
use super::pending::{Limits, Pending};
use super::status::{Failure, Tally};
use super::throttle::Throttle;
use super::work::{Lane, Scan, Work};
use crate::capture::Capture;
use crate::catalogue::{Catalogue, Manifest};
use crate::exclusion::Exclusions;
use crate::path::RelPath;
use crate::scan::{Pace, Walk};
use crate::store::{Error, Fault, Nanos, Result, RootId, Store, Traits, now};

pub struct Engine {
    pub name: String,
    pub source: Arc<dyn Store>,
    pub target: Arc<dyn Store>,
    pub catalogue: Catalogue,
    pub options: Options,
    pub capture: Option<Arc<dyn Capture>>,
    pub throttle: Arc<Throttle>,
    pub audit: Option<AuditSink>,
    pub exclusions: RwLock<Arc<Exclusions>>,
    /// Saved by each change, through [`Engine::amend`].
    pub manifest: Mutex<Manifest>,
    pub claims: Claims,
    pub tally: Tally,
    pub state: Mutex<State>,
    pub work_ready: Condvar,
    pub upkeep_due: Condvar,
    /// Serialises commits, and holds when the last one that succeeded began.
    pub last_commit: Mutex<Option<Instant>>,
    /// A crash left the target in doubt, and no scan has been over all of it since.
    pub after_crash: AtomicBool,
    pub stopping: AtomicBool,
}

#[derive(Default)]
pub struct State {
    pub pending: Pending,
    pub keeps: Keeps,
    /// `None` during an outage, which pauses all work.
    pub connection: Option<Arc<Connection>>,
    pub has_started: bool,
    pub has_connected: bool,
    /// The guard has seen all that went missing while we were away.
    pub has_caught_up: bool,
    pub outage: Option<(Instant, Error)>,
    pub outages_reported: u64,
    /// A flush failed, so what it should have covered must be written again.
    pub writes_lost: bool,
    pub workers: usize,
    pub idle_workers: usize,
    pub gates: Vec<Watch>,
    /// Paths that were sent a moment ago, and when their next turn is.
    pub resting: HashMap<RelPath, Instant>,
    /// Copies to check once more, with when they were made and whether only appends led to them.
    pub unsettled: BTreeMap<RelPath, (Instant, bool)>,
    pub settling: bool,
    /// These three wait for the next commit.
    pub touched: BTreeSet<RelPath>,
    pub spent_keeps: Vec<Keep>,
    pub commit_at: Option<Instant>,
    /// The directories that the commit under way has taken. A rename must take these along too.
    pub finishing: Arc<BTreeSet<RelPath>>,
    pub last_active: Option<Instant>,
    pub background_scan_at: Option<Instant>,
    pub target_scanned: bool,
}

/// What was learnt when both stores were last reached.
pub struct Connection {
    pub source: Traits,
    pub target: Traits,
    pub source_root: RootId,
    pub target_root: RootId,
    /// The source may not be the one that we mirrored (promise 3).
    pub add_only: bool,
    pub pace: Pace,
    pub limits: Limits,
    pub roots_checked: Mutex<Instant>,
}

/// Flushing this many files one by one spares the rest of a busy filesystem.
pub const SINGLE_FLUSHES: usize = 16;
/// How long finished writes may wait for a flush when no gate asks for one.
const COMMIT_DELAY: Duration = Duration::from_secs(1);

impl Engine {
    pub fn new(setup: Setup) -> Result<Self> {
        let catalogue = Catalogue::open(&setup.directory)?;
        let manifest = Manifest::load(&setup.directory)?;
        Ok(Self {
            name: setup.name,
            source: setup.source,
            target: setup.target,
            catalogue,
            tally: Tally::new(setup.options.live),
            options: setup.options,
            capture: setup.capture,
            throttle: setup.throttle,
            audit: setup.audit,
            exclusions: RwLock::new(Arc::new(setup.exclusions)),
            after_crash: AtomicBool::new(manifest.unclean),
            state: Mutex::new(State {
                target_scanned: manifest.target_scanned && !manifest.unclean,
                ..State::default()
            }),
            manifest: Mutex::new(manifest),
            claims: Claims::default(),
            work_ready: Condvar::new(),
            upkeep_due: Condvar::new(),
            last_commit: Mutex::new(None),
            stopping: AtomicBool::new(false),
        })
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    pub fn check_stopping(&self) -> Result<()> {
        if self.is_stopping() { Err(Error::new(Fault::Cancelled, "the migration is stopping")) } else { Ok(()) }
    }

    pub fn walk(&self, pace: Pace) -> Walk<'_> {
        Walk { source: &*self.source, target: &*self.target, catalogue: Some(&self.catalogue), pace }
    }

    /// Changes the manifest, on disk first.
    pub fn amend<T>(&self, change: impl FnOnce(&mut Manifest) -> T) -> Result<T> {
        let mut manifest = self.manifest.lock();
        let mut changed = manifest.clone();
        let result = change(&mut changed);
        if changed != *manifest {
            changed.save(self.catalogue.directory())?;
            *manifest = changed;
        }
        Ok(result)
    }

    /// Queues work, and returns nothing: it is never refused.
    pub fn add(self: &Arc<Self>, work: Work, due: Option<Instant>) {
        let mut state = self.state.lock();
        state.pending.add(work, due);
        self.rouse(&mut state);
    }

    pub fn request_scan(self: &Arc<Self>, path: RelPath, scan: Scan) {
        let order = self.state.lock().pending.next_order();
        self.add(Work { lane: Lane::Scan, ..Work::new(path, Some(scan), order) }, None);
    }

    /// Asks for a commit within `delay`.
    pub fn commit_within(&self, state: &mut State, delay: Duration) {
        let due = Instant::now() + delay;
        if state.commit_at.is_none_or(|planned| due < planned) {
            state.commit_at = Some(due);
            self.upkeep_due.notify_one();
        }
    }

    /// Notes a write to the target, and the directory whose attributes must then be set again.
    pub fn touch(&self, directory: Option<RelPath>) {
        let mut state = self.state.lock();
        state.touched.extend(directory);
        if state.commit_at.is_none() {
            self.commit_within(&mut state, COMMIT_DELAY);
        }
    }

    /// Pauses all work until both stores can be reached again.
    pub fn begin_outage(&self, error: Error) {
        // Every call that was in flight reports the same outage, each in its own words.
        let mut state = self.state.lock();
        state.outages_reported += 1;
        if state.outage.is_none() {
            drop(state);
            self.prolong_outage(error);
        }
    }

    pub fn prolong_outage(&self, error: Error) {
        let mut state = self.state.lock();
        if state.outage.as_ref().is_none_or(|(_, known)| known.message != error.message) && self.options.live {
            tracing::warn!(migration = self.name, "paused, and will retry: {error}");
        }
        let since = state.outage.take().map_or_else(Instant::now, |(since, _)| since);
        (state.connection, state.outage) = (None, Some((since, error)));
        self.upkeep_due.notify_one();
    }

    /// Flushes the source's files, or all of them. Returns when that began, if it can be relied on.
    pub fn flush_source(&self, files: Option<&[RelPath]>) -> Option<Nanos> {
        let began = now();
        self.source.flush_writes(files).is_ok_and(|all| all).then_some(began)
    }

    /// Why some writes to the source may give no hint.
    pub fn blind_spot(&self, connection: &Connection) -> Option<String> {
        match &self.capture {
            _ if connection.source.shared => Some("other clients write to the source unseen".to_owned()),
            Some(capture) => capture.condition().blind_spot,
            None => Some("the source has no capture".to_owned()),
        }
    }

    /// The mounts around `path` that hide files from us.
    pub fn covered(&self, path: &RelPath) -> Vec<Failure> {
        let rules = self.exclusions.read().clone();
        let is_wanted = |point: &RelPath| {
            !self.options.hides(point) && rules.excludes_above(point).or(rules.excludes_directory(point)).is_none()
        };
        let way_out = "Exclude it, or stop the mirror and start it again";
        let failure = |point: RelPath| Failure {
            cause: format!("cannot mirror {point}: it was mounted after the overlay. {way_out}"),
            path: point.to_string(),
        };
        let points = self.capture.iter().flat_map(|capture| capture.condition().covered);
        points.filter(|point| point.overlaps(path) && is_wanted(point)).map(failure).collect()
    }
}

pub fn is_outage(error: &Error) -> bool {
    matches!(error.fault, Fault::Outage | Fault::Refused)
}

/// Doubles from `first` with each try, up to `most`.
pub fn backoff(first: Duration, tries: u32, most: Duration) -> Duration {
    first.saturating_mul(1 << tries.min(20)).min(most)
}
