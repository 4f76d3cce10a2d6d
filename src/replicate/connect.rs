//! Reaches both stores, at the start and after each outage, and makes sure that they are the ones
//! that the catalogue describes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Setup;
use super::engine::{Connection, Engine};
use super::guard::{WAY_OUT, explain};
use super::work::{FIRST, Lane, Scan, Work};
use crate::catalogue::{Cause, Hold, Manifest, Record, Totals, Trust};
use crate::exclusion::Exclusions;
use crate::path::RelPath;
use crate::scan::{Pace, census};
use crate::store::{Access, Error, Fault, Kind, Result, RootId, Stat, Store, Traits, refused};

/// A busy migration checks its roots this often. One that was idle checks them first.
const ROOT_CHECK: Duration = Duration::from_millis(100);
const LEAST_LANE: usize = 4;

impl Connection {
    pub fn is_same_place(&self, other: &Self) -> bool {
        (&self.source_root, &self.target_root, self.add_only)
            == (&other.source_root, &other.target_root, other.add_only)
    }
}

fn outage(error: Error) -> Error {
    if error.fault == Fault::Refused { error } else { Error { fault: Fault::Outage, ..error } }
}

impl Engine {
    pub fn check_roots(&self, connection: &Connection) -> Result<()> {
        self.source.check_root(Some(&connection.source_root)).map_err(outage)?;
        self.target.check_root(Some(&connection.target_root)).map_err(outage)?;
        *connection.roots_checked.lock() = Instant::now();
        Ok(())
    }

    pub fn check_roots_lately(&self, connection: &Connection) -> Result<()> {
        let is_stale = connection.roots_checked.lock().elapsed() > ROOT_CHECK;
        if is_stale { self.check_roots(connection) } else { Ok(()) }
    }

    /// Must be on disk before the first write to the target.
    pub fn mark_unclean(&self) -> Result<()> {
        if self.manifest.lock().unclean { Ok(()) } else { self.amend(|manifest| manifest.unclean = true) }
    }

    pub fn connect(self: &Arc<Self>) -> Result<()> {
        // Connecting makes a store forget a write error, so it must be collected first.
        if self.state.lock().has_connected && self.target.flush().is_err() {
            self.state.lock().writes_lost = true;
        }
        let source = self.source.connect(Access::Read)?;
        let source_root = self.source.check_root(None)?;
        let (target, target_root) = self.connect_target()?;
        if (source.distant || target.distant) && self.options.only.is_none() {
            self.check_apart()?;
        }
        let pace = Pace::new(&source, &target, self.options.transfers);
        if self.catalogue.is_damaged() {
            tracing::warn!(migration = self.name, "the catalogue is damaged, so a scan will rebuild it");
            self.catalogue.clear()?;
        }
        let was_in_doubt = self.manifest.lock().holds.iter().any(|hold| matches!(hold.cause, Cause::NewSource { .. }));
        let known_source = self.manifest.lock().source_root.clone();
        let add_only = self.doubts_source(&source_root, pace)?;
        let is_blank = !self.catalogue.has_directory(&RelPath::root())?;
        let rescan = is_blank || was_in_doubt || known_source.is_some_and(|known| known != source_root);
        self.amend(|manifest| {
            (manifest.target_root, manifest.target_missing) = (Some(target_root.clone()), false);
            manifest.source_root = if add_only { manifest.source_root.take() } else { Some(source_root.clone()) };
            manifest.unclean |= self.options.live || rescan;
        })?;
        if is_blank {
            let blank = Stat { kind: Kind::Directory, ..Stat::default() };
            self.catalogue.put(&RelPath::root(), Record::new(blank.clone(), blank, Trust::Unsettled), None)?;
        }
        self.tally.name_losses(&self.name, &target);

        let lane = self.options.transfers.unwrap_or(LEAST_LANE.max(pace.threads / 8));
        let limits = [pace.threads, lane, LEAST_LANE, lane];
        let roots_checked = Mutex::new(Instant::now());
        // A write that was under way all through a recovery may fail only now, and needs another.
        let mut state = loop {
            let reported = self.state.lock().outages_reported;
            self.recover(&target)?;
            let state = self.state.lock();
            if state.outages_reported == reported {
                break state;
            }
        };
        state.connection = Some(Arc::new(Connection {
            source,
            target,
            source_root,
            target_root,
            add_only,
            pace,
            limits,
            roots_checked,
        }));
        if state.outage.take().is_some() && self.options.live {
            tracing::info!(migration = self.name, "resumed");
        }
        state.target_scanned &= !rescan;
        state.has_caught_up |= is_blank;
        state.pending.hurry(&RelPath::root());
        state.last_active = Some(Instant::now());
        if rescan && state.has_started && self.options.only.is_none() {
            state.pending.add(Work { lane: Lane::Scan, ..Work::new(RelPath::root(), Some(Scan::TwoWay), FIRST) }, None);
        }
        self.rouse(&mut state);
        Ok(())
    }

    /// Their names cannot show that ssh leads back to this machine.
    fn check_apart(&self) -> Result<()> {
        let (source, target) = (self.source.lineage()?, self.target.lineage()?);
        let holds = |outer: &[(u64, u64)], inner: &[(u64, u64)]| outer.first().is_some_and(|root| inner.contains(root));
        if holds(&source, &target) || holds(&target, &source) {
            return Err(refused(
                "the source and the target are on one machine, and one contains the other: choose a target elsewhere",
            ));
        }
        Ok(())
    }

    /// A missing target is made on first use only. Later it is an outage, not an empty target.
    fn connect_target(&self) -> Result<(Traits, RootId)> {
        let Some(known) = self.manifest.lock().target_root.clone() else {
            // The store may still insist on a root that `confirm` has given up.
            let forget = |error: &Error| _ = (error.fault == Fault::Outage).then(|| self.target.check_root(None));
            return Ok((self.target.connect(Access::Create).inspect_err(forget)?, self.target.check_root(None)?));
        };
        // Probing writes, so the root must be recognised first.
        recognise(&*self.target, &known, || self.amend(|manifest| manifest.target_missing = true))?;
        Ok((self.target.connect(Access::Write)?, known))
    }

    /// Promise 3: whether the source is another directory than the one recorded, and much smaller.
    fn doubts_source(&self, root: &RootId, pace: Pace) -> Result<bool> {
        let manifest = self.manifest.lock().clone();
        let cause = Cause::NewSource { root: root.clone() };
        let is_about_source = |hold: &Hold| matches!(hold.cause, Cause::NewSource { .. });
        let hold = match manifest.holds.iter().find(|hold| hold.cause == cause) {
            Some(hold) => return Ok(!hold.confirmed),
            None if manifest.source_root.is_none_or(|known| known == *root) => None,
            None => {
                let recorded = self.catalogue.totals()?;
                let is_small = |found: Totals| found.files * 2 < recorded.files || found.bytes * 2 < recorded.bytes;
                is_small(census(&*self.source, pace, &Exclusions::default(), &is_small)).then(|| Hold {
                    path: RelPath::root(),
                    cause,
                    files: recorded.files,
                    sample: Vec::new(),
                    confirmed: false,
                })
            }
        };
        if let Some(hold) = hold.as_ref().filter(|_| self.options.live) {
            tracing::warn!(migration = self.name, "{}. {WAY_OUT}", explain(hold));
        }
        self.amend(|manifest| {
            manifest.holds.retain(|hold| !is_about_source(hold));
            manifest.holds.extend(hold.clone());
        })?;
        Ok(hold.is_some())
    }
}

impl Setup {
    /// Fails as a run would if the target was used before, and is now missing or another one.
    pub fn check_known_target(&self) -> Result<()> {
        let known = Manifest::load(&self.directory)?.target_root;
        known.map_or(Ok(()), |known| recognise(&*self.target, &known, || Ok(())))
    }
}

fn recognise(target: &dyn Store, known: &RootId, note_missing: impl FnOnce() -> Result<()>) -> Result<()> {
    let reached = match target.connect(Access::Read) {
        Err(error) if error.fault == Fault::Refused => return Err(error),
        // An empty prefix of a bucket is missing only as a source.
        Err(error) if error.fault != Fault::NotFound => Err(error),
        _ => Ok(()),
    };
    if let Err(error) = target.check_root(Some(known)) {
        note_missing()?;
        let advice = "Bring the target back, or if it is gone for good run `livemirror confirm --new-target`";
        return Err(Error::new(Fault::Outage, format!("{error}. {advice}")));
    }
    reached
}
