//! One captured directory, whose hints go to every migration that lies in it.
//!
//! Its capture can be replaced while they run: a dead overlay by a new one, and a watcher by one
//! that covers more. A drain never succeeds on the new one before the old one's gap is accounted for.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Spec;
use super::state_dir::StateDir;
use crate::capture::overlay::{self, Ended, Overlay};
use crate::capture::watcher::Watcher;
use crate::capture::{self, Capture, Condition, Drain, Hint, HintSink};
use crate::exclusion::Exclusions;
use crate::path::{Escaped, RelPath};
use crate::replicate::Migration;
use crate::store::directory::Directory;
use crate::store::{Error, Result, Store, refused};

const REMOUNT_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum CaptureKind {
    /// A FUSE overlay, mounted over the directory
    Overlay,
    /// The overlay without kernel passthrough, even where that is available
    CachedOverlay,
    /// inotify: no mount, no privileges
    #[default]
    Watch,
}

type Subscribers = Arc<RwLock<Vec<(RelPath, HintSink)>>>;

#[derive(Clone)]
enum Current {
    Overlay(Arc<Overlay>),
    Watcher(Arc<Watcher>),
}

/// Dropping it leaves an overlay mounted and serving.
pub struct Source {
    path: PathBuf,
    current: RwLock<Current>,
    subscribers: Subscribers,
    /// Held while the capture is replaced or unmounted.
    wanted: Mutex<Wanted>,
}

struct Wanted {
    /// The keys of the migrations that the watcher covers.
    covered: Vec<String>,
    mounted: bool,
}

/// Hints flow for as long as this is kept.
pub struct Subscription {
    subscribers: Subscribers,
    sink: HintSink,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.subscribers.write().retain(|(_, sink)| !Arc::ptr_eq(sink, &self.sink));
    }
}

fn fan_out(subscribers: &Subscribers) -> HintSink {
    let subscribers = subscribers.clone();
    Arc::new(move |hints| {
        for (base, sink) in &*subscribers.read() {
            let hints: Vec<_> = hints.iter().filter_map(|hint| rebase(hint, base)).collect();
            if !hints.is_empty() {
                sink(hints);
            }
        }
    })
}

/// Watches only what one of `specs` may copy. Templates can be taken off later, so they spare no watch.
fn watch(path: &Path, specs: &[Spec], state: &StateDir, sink: HintSink) -> Result<Current> {
    let part = |spec: &Spec| {
        let rules = Exclusions::new(&spec.rules, &[], &spec.base).map_err(refused)?;
        Ok((spec.base.clone(), rules, spec.hidden(state)))
    };
    let parts: Vec<_> = specs.iter().map(part).collect::<Result<_>>()?;
    let skip = move |path: &RelPath| {
        parts.iter().all(|(base, rules, hidden)| match path.below(base) {
            Some(below) => hidden.contains(&below) || rules.excludes_directory(&below).is_some(),
            None => !path.contains(base),
        })
    };
    Ok(Current::Watcher(Arc::new(Watcher::start(path, Arc::new(skip), sink).map_err(refused)?)))
}

fn coverage(spec: &Spec) -> String {
    format!("{} {:?}", spec.key(), spec.rules)
}

impl Source {
    /// A watcher covers the migrations of `specs`. An overlay covers everything.
    pub fn capture(path: &Path, kind: CaptureKind, specs: &[Spec], state: &StateDir) -> Result<Arc<Self>> {
        let subscribers = Subscribers::default();
        let around = |current| {
            let wanted = Mutex::new(Wanted { covered: specs.iter().map(coverage).collect(), mounted: true });
            let subscribers = subscribers.clone();
            Arc::new(Self { path: path.to_owned(), current: RwLock::new(current), subscribers, wanted })
        };
        if kind == CaptureKind::Watch {
            return watch(path, specs, state, fan_out(&subscribers)).map(around);
        }
        let settings = overlay::Settings {
            runtime_dir: state.overlay_directory(path)?,
            program: std::env::current_exe().map_err(|error| Error::io("find", "this program", error))?,
            passthrough: kind == CaptureKind::Overlay,
        };
        let overlay = Arc::new(Overlay::attach(path, settings.clone(), fan_out(&subscribers)).map_err(refused)?);
        let source = around(Current::Overlay(overlay.clone()));
        Self::outlive(Arc::downgrade(&source), &overlay, settings);
        Ok(source)
    }

    /// Has a new overlay mounted if this one's process dies.
    fn outlive(source: Weak<Self>, overlay: &Overlay, settings: overlay::Settings) {
        let remount = move || {
            tracing::warn!("the overlay process died, so a new one is mounted");
            while let Some(Err(error)) = source.upgrade().map(|source| source.remount(&settings)) {
                tracing::error!("{error}");
                std::thread::sleep(REMOUNT_EVERY);
            }
        };
        overlay.on_end(move |how| {
            if how == Ended::Died
                && let Err(error) = std::thread::Builder::new().name("remount".into()).spawn(remount)
            {
                tracing::error!("the overlay process died, and no thread can be started to replace it: {error}");
            }
        });
    }

    fn remount(self: &Arc<Self>, settings: &overlay::Settings) -> Result<(), capture::Error> {
        let wanted = self.wanted.lock();
        if wanted.mounted {
            let sink = fan_out(&self.subscribers);
            let overlay = Arc::new(Overlay::attach(&self.path, settings.clone(), sink.clone())?);
            sink(vec![Hint::Region { path: RelPath::root(), witnessed: false }]);
            *self.current.write() = Current::Overlay(overlay.clone());
            Self::outlive(Arc::downgrade(self), &overlay, settings.clone());
        }
        Ok(())
    }

    /// Makes sure that changes to `spec`'s source are seen from now on. `all` has it and all others that count.
    pub fn cover(&self, spec: &Spec, all: impl FnOnce() -> Vec<Spec>, state: &StateDir) -> Result<()> {
        let mut wanted = self.wanted.lock();
        if self.overlay().is_none() && !wanted.covered.contains(&coverage(spec)) {
            let all = all();
            let wider = watch(&self.path, &all, state, fan_out(&self.subscribers))?;
            if self.current().drain(Drain::Writes).is_err() {
                fan_out(&self.subscribers)(vec![Hint::Region { path: RelPath::root(), witnessed: false }]);
            }
            let narrower = std::mem::replace(&mut *self.current.write(), wider);
            drop(narrower);
            wanted.covered = all.iter().map(coverage).collect();
        }
        Ok(())
    }

    /// The one that is mounted now, if this source is captured by an overlay.
    pub fn overlay(&self) -> Option<Arc<Overlay>> {
        match &*self.current.read() {
            Current::Overlay(overlay) => Some(overlay.clone()),
            Current::Watcher(_) => None,
        }
    }

    /// For status.
    pub fn name(&self) -> String {
        self.current().condition().name
    }

    fn current(&self) -> Arc<dyn Capture> {
        match self.current.read().clone() {
            Current::Overlay(overlay) => overlay,
            Current::Watcher(watcher) => watcher,
        }
    }

    /// Beneath an overlay the engine holds its root open, and would go on reading it under another
    /// name. So the migration is stopped when its path comes to mean something else.
    pub fn subscribe(&self, base: RelPath, migration: &Migration) -> Subscription {
        let mut sink = migration.sink();
        if let Some(lower) = self.overlay().filter(|_| !base.is_root()).and_then(|overlay| overlay.lower().ok()) {
            let base = base.clone();
            let identify = move || {
                let stat = rustix::fs::fstat(open_below(&lower, &base).ok()?).ok()?;
                Some((stat.st_dev, stat.st_ino))
            };
            let (known, take, stop) = (identify(), sink, migration.stopper());
            sink = Arc::new(move |hints| {
                let is_wholesale = |hint: &Hint| matches!(hint, Hint::Region { path, .. } if path.is_root());
                if hints.iter().any(is_wholesale) && identify() != known { stop() } else { take(hints) }
            });
        }
        self.subscribers.write().push((base, sink.clone()));
        Subscription { subscribers: self.subscribers.clone(), sink }
    }

    /// The directory `base` beneath the overlay, if there is one: the engine never reads the mount.
    pub fn lower(&self, base: &RelPath) -> Result<Option<Arc<dyn Store>>> {
        let Some(overlay) = self.overlay() else { return Ok(None) };
        let path: PathBuf = self.path.join(base.as_path()).components().collect();
        let lower = overlay.lower().and_then(|root| open_below(&root, base));
        let lower = lower.map_err(|error| Error::io("open", Escaped::path(&path), error))?;
        Ok(Some(Arc::new(Directory::beneath(path, lower))))
    }

    pub fn is_unmounted(&self) -> bool {
        self.overlay().is_some_and(|overlay| overlay.ended() == Some(Ended::Unmounted))
    }

    pub fn unmount(&self) -> Result<()> {
        self.wanted.lock().mounted = false;
        self.overlay().map_or(Ok(()), |overlay| overlay.unmount().map_err(refused))
    }
}

/// A source's capture, as the migration of one directory in it sees it.
pub struct Part(pub Arc<Source>, pub RelPath);

impl Capture for Part {
    fn drain(&self, depth: Drain) -> Result<(), capture::Error> {
        self.0.current().drain(depth)
    }

    fn condition(&self) -> Condition {
        let whole = self.0.current().condition();
        Condition { covered: whole.covered.iter().filter_map(|point| overlap(point, &self.1)).collect(), ..whole }
    }
}

/// What a subtree covers of the migration of `base`.
fn overlap(subtree: &RelPath, base: &RelPath) -> Option<RelPath> {
    subtree.below(base).or_else(|| subtree.contains(base).then(RelPath::root))
}

fn open_below(root: &OwnedFd, base: &RelPath) -> std::io::Result<OwnedFd> {
    let (flags, resolve) =
        (OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
    Ok(rustix::fs::openat2(root, Path::new(".").join(base.as_path()), flags, Mode::empty(), resolve)?)
}

/// The hint as a migration of `base` sees it.
fn rebase(hint: &Hint, base: &RelPath) -> Option<Hint> {
    // What happens to the migration's root, or above it, is no witnessed removal of its contents.
    let everything =
        |path: &RelPath| path.contains(base).then(|| Hint::Region { path: RelPath::root(), witnessed: false });
    let inside = |path: &RelPath| path.below(base).filter(|below| !below.is_root());
    match hint {
        _ if base.is_root() => Some(hint.clone()),
        Hint::Linked { .. } => Some(hint.clone()),
        Hint::Changed(path) => path.below(base).map(Hint::Changed),
        Hint::Written { path, hot, appended } => {
            Some(Hint::Written { path: inside(path)?, hot: *hot, appended: *appended })
        }
        Hint::Removed(path) => inside(path).map(Hint::Removed).or_else(|| everything(path)),
        Hint::Region { path, witnessed } => Some(Hint::Region { path: overlap(path, base)?, witnessed: *witnessed }),
        Hint::MayHaveMoved { from, into } => match inside(from).zip(inside(into)) {
            Some((from, into)) => Some(Hint::MayHaveMoved { from, into }),
            None => rebase(&Hint::Removed(from.clone()), base),
        },
        Hint::Renamed { from, to } => match (inside(from), inside(to)) {
            (Some(from), Some(to)) => Some(Hint::Renamed { from, to }),
            (Some(from), None) => Some(Hint::Removed(from)),
            (None, Some(path)) => Some(Hint::Region { path, witnessed: false }),
            (None, None) => everything(from).or_else(|| everything(to)),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rename_across_a_migrations_edge_is_a_removal_or_a_region() {
        let path = |text| RelPath::new(text).unwrap();
        let seen = |from, to| rebase(&Hint::Renamed { from: path(from), to: path(to) }, &path("a/b"));
        assert_eq!(seen("a/b/x", "a/b/y"), Some(Hint::Renamed { from: path("x"), to: path("y") }));
        assert_eq!(seen("a/b/x", "a/x"), Some(Hint::Removed(path("x"))));
        assert_eq!(seen("a/x", "a/b/x"), Some(Hint::Region { path: path("x"), witnessed: false }));
        assert_eq!(seen("a", "z"), Some(Hint::Region { path: path(""), witnessed: false }));
        assert_eq!(seen("a/x", "a/bc"), None);
    }
}
