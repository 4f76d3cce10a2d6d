//! Gates: barriers that complete when all earlier writes under a path are durable (promise 6).
//!
//! A gate drains capture, then waits for the pending work that is older than that moment. If some
//! of it was renamed meanwhile, another round waits for the new names. Last comes a commit.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::engine::{Engine, State, backoff};
use super::guard::{WAY_OUT, explain};
use super::work::{FIRST, Lane, Scan, Work};
use crate::capture::Drain;
use crate::catalogue::Cause;
use crate::path::RelPath;

/// Beyond this many renamed paths, a gate simply waits for everything.
const MOST_FOLLOWED: usize = 10_000;
const MOST_OBSTACLES: usize = 10;
const POLL: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(100));

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum GateState {
    #[default]
    Created,
    Injected,
    Scheduled,
    AwaitingDependentRegions,
    Completed,
}

/// Dropping it gives it up.
pub struct Gate {
    engine: std::sync::Weak<Engine>,
    shared: Arc<Shared>,
}

struct Shared {
    path: RelPath,
    state: Mutex<GateState>,
    changed: Condvar,
    dropped: AtomicBool,
}

/// What keeps a gate open.
#[derive(Clone, Debug, Default)]
pub struct Obstacles {
    pub regions: Vec<RelPath>,
    pub problems: Vec<String>,
    /// Nothing but a confirmation or a repair can complete it.
    pub held: bool,
    pub stopped: bool,
}

/// A gate's place in the engine's state.
pub struct Watch {
    gate: Arc<Shared>,
    order: u64,
    awaited: BTreeSet<RelPath>,
    followed: BTreeSet<RelPath>,
}

fn overlaps_any(paths: &BTreeSet<RelPath>, path: &RelPath) -> bool {
    path.ancestors().any(|above| paths.contains(&above)) || paths.range(path.descendants()).next().is_some()
}

impl Watch {
    pub fn follow(&mut self, from: &RelPath, to: &RelPath) {
        if overlaps_any(&self.awaited, from) || overlaps_any(&self.followed, from) {
            self.followed.insert(if self.followed.len() < MOST_FOLLOWED { to.clone() } else { RelPath::root() });
        }
    }

    /// With `has_own_scan`, a wider region need not finish first.
    fn blockers<'a>(&'a self, state: &'a State, has_own_scan: bool) -> impl Iterator<Item = &'a Work> {
        self.awaited.iter().flat_map(move |path| {
            let is_covered = move |work: &Work| has_own_scan && work.scan.is_some() && !path.contains(&work.path);
            state.pending.around(path).filter(move |work| work.order <= self.order && !is_covered(work))
        })
    }
}

impl State {
    pub fn is_awaited(&self, work: &Work) -> bool {
        self.gates.iter().any(|watch| work.order <= watch.order && overlaps_any(&watch.awaited, &work.path))
    }

    fn watch(&self, gate: &Arc<Shared>) -> Option<&Watch> {
        self.gates.iter().find(|watch| Arc::ptr_eq(&watch.gate, gate))
    }

    fn watch_mut(&mut self, gate: &Arc<Shared>) -> Option<&mut Watch> {
        self.gates.iter_mut().find(|watch| Arc::ptr_eq(&watch.gate, gate))
    }
}

impl Gate {
    pub(super) fn open(engine: &Arc<Engine>, path: RelPath, scan: Option<Scan>) -> Self {
        let shared = Arc::new(Shared {
            path: path.clone(),
            state: Mutex::default(),
            changed: Condvar::new(),
            dropped: AtomicBool::new(false),
        });
        engine.state.lock().gates.push(Watch {
            gate: shared.clone(),
            order: 0,
            awaited: BTreeSet::from([path]),
            followed: BTreeSet::new(),
        });
        let keeper = Keeper { engine: engine.clone(), gate: shared.clone() };
        if let Err(error) = std::thread::Builder::new().name("gate".into()).spawn(move || keeper.run(scan)) {
            tracing::error!(migration = engine.name, "cannot start a thread for a gate, so it stays open: {error}");
        }
        Self { engine: Arc::downgrade(engine), shared }
    }

    pub fn state(&self) -> GateState {
        *self.shared.state.lock()
    }

    /// Whether it completed in time.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(&mut state, |state| *state != GateState::Completed, timeout);
        *state == GateState::Completed
    }

    pub fn obstacles(&self) -> Obstacles {
        let Some(engine) = self.engine.upgrade().filter(|engine| !engine.is_stopping()) else {
            return Obstacles {
                problems: vec!["the migration has stopped".to_owned()],
                stopped: true,
                ..Obstacles::default()
            };
        };
        let (holds, covered) = (engine.manifest.lock().holds.clone(), engine.covered(&self.shared.path));
        let state = engine.state.lock();
        let Some(watch) = state.watch(&self.shared) else { return Obstacles::default() };
        let holds: Vec<_> = holds
            .iter()
            .filter(|hold| !hold.confirmed && hold.path.overlaps(&self.shared.path))
            .map(|hold| format!("{}. {WAY_OUT}", explain(hold)))
            .collect();
        let failures = watch.blockers(&state, false).filter_map(|work| work.failure.clone()).take(MOST_OBSTACLES);
        let regions =
            watch.blockers(&state, false).filter(|work| work.scan > Some(Scan::Arrival)).map(|work| work.path.clone());
        Obstacles {
            stopped: false,
            // While anything is still pending, a scan may yet find the source whole.
            held: !holds.is_empty()
                && watch.order > 0
                && watch.blockers(&state, true).all(|work| work.failure.is_some()),
            regions: regions.take(MOST_OBSTACLES).collect::<BTreeSet<_>>().into_iter().collect(),
            problems: state
                .outage
                .iter()
                .map(|(_, error)| error.message.clone())
                .chain(holds)
                .chain(covered.into_iter().map(|failure| failure.cause))
                .chain(failures)
                .collect(),
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.shared.dropped.store(true, Relaxed);
    }
}

/// The thread that sees one gate through.
struct Keeper {
    engine: Arc<Engine>,
    gate: Arc<Shared>,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.engine.state.lock().gates.retain(|watch| !Arc::ptr_eq(&watch.gate, &self.gate));
    }
}

impl Keeper {
    fn set(&self, state: GateState) {
        *self.gate.state.lock() = state;
        self.gate.changed.notify_all();
    }

    /// `None` if the gate was given up first.
    fn poll<T>(&self, mut ready: impl FnMut() -> Option<T>) -> Option<T> {
        let started = Instant::now();
        while !self.gate.dropped.load(Relaxed) && !self.engine.is_stopping() {
            if let Some(value) = ready() {
                return Some(value);
            }
            std::thread::sleep((started.elapsed() / 16).clamp(POLL.0, POLL.1));
        }
        None
    }

    fn drain(&self, depth: Drain) -> bool {
        self.engine.capture.as_ref().is_some_and(|capture| capture.drain(depth).is_ok())
    }

    fn run(&self, asked: Option<Scan>) -> Option<()> {
        let (engine, path) = (&self.engine, &self.gate.path);
        self.set(GateState::Injected);
        let connection = self.poll(|| engine.state.lock().connection.clone())?;
        let is_blind = !self.drain(Drain::Writes) || engine.blind_spot(&connection).is_some();
        let scan = asked.or(is_blind.then_some(Scan::Source));
        if let Some(scan) = scan {
            engine.source.outlast_caches();
            engine.request_scan(path.clone(), scan);
        }
        // The source may have come back since.
        let holds = engine.manifest.lock().holds.clone();
        for hold in
            holds.into_iter().filter(|hold| hold.path.overlaps(path) && !matches!(hold.cause, Cause::NewSource { .. }))
        {
            engine.request_scan(hold.path, Scan::Source);
        }
        loop {
            self.wait_for_work()?;
            self.drain(Drain::Names);
            let mut state = engine.state.lock();
            let watch = state.watch_mut(&self.gate)?;
            if watch.followed.is_empty() {
                break;
            }
            watch.awaited = std::mem::take(&mut watch.followed);
        }
        self.poll(|| engine.covered(path).is_empty().then_some(()))?;
        self.set(GateState::Scheduled);
        self.wait_for_commit()?;
        self.set(GateState::Completed);
        Some(())
    }

    /// One round: all that is pending now on the awaited paths.
    fn wait_for_work(&self) -> Option<()> {
        let engine = &self.engine;
        let mut state = engine.state.lock();
        let order = state.pending.next_order();
        let watch = state.watch_mut(&self.gate)?;
        watch.order = order;
        tracing::trace!(migration = engine.name, "gate {order} waits for {:?}", watch.awaited);
        let awaited = watch.awaited.clone();
        state.pending.hurry(&awaited.first().filter(|_| awaited.len() == 1).cloned().unwrap_or_default());
        engine.rouse(&mut state);
        drop(state);
        let mut scanned = BTreeSet::new();
        let mut awaited = awaited.iter().peekable();
        self.poll(|| {
            let is_held = engine.manifest.lock().holds.iter().any(|hold| hold.path.overlaps(&self.gate.path));
            let mut state = engine.state.lock();
            while let Some(&path) = awaited.peek() {
                let is_wider = |work: &Work| work.scan.is_some() && !path.contains(&work.path);
                let wider = state
                    .pending
                    .at_or_above(path)
                    .filter(|work| work.order <= order && is_wider(work))
                    .filter_map(|work| work.scan)
                    .max();
                if wider.is_some() && scanned.insert(path) {
                    state.pending.add(Work { lane: Lane::Scan, ..Work::new(path.clone(), wider, order) }, None);
                    engine.rouse(&mut state);
                }
                let Some(blocker) = state.pending.around(path).find(|work| work.order <= order && !is_wider(work))
                else {
                    awaited.next();
                    continue;
                };
                let awaits_scan = blocker.scan > Some(Scan::Arrival);
                self.set(if awaits_scan { GateState::AwaitingDependentRegions } else { GateState::Injected });
                return None;
            }
            (!is_held).then_some(())
        })
    }

    /// A commit can turn up more work: directories that it could not finish, or writes that it lost.
    fn wait_for_commit(&self) -> Option<()> {
        let engine = &self.engine;
        let is_clear = || {
            let is_held = engine.manifest.lock().holds.iter().any(|hold| hold.path.overlaps(&self.gate.path));
            let state = engine.state.lock();
            let paths = std::iter::once(&self.gate.path)
                .chain(state.watch(&self.gate).into_iter().flat_map(|watch| &watch.awaited));
            !is_held
                && state.connection.is_some()
                && !paths.flat_map(|path| state.pending.around(path)).any(|work| work.order == FIRST)
        };
        let mut tries = 0;
        loop {
            self.poll(|| is_clear().then_some(()))?;
            if engine.commit().is_ok() && is_clear() {
                return Some(());
            }
            std::thread::sleep(backoff(POLL.0, tries, POLL.1));
            tries += 1;
        }
    }
}
