//! One turn at one item of pending work, from the first look to a verdict.

use std::fmt::Arguments;
use std::sync::Arc;
use std::time::Duration;

use super::engine::{Connection, Engine, is_outage};
use super::reconcile::{Job, Outcome};
use super::removal::Doomed;
use super::work::{BACKGROUND, Lane, Scan, Work};
use crate::capture::Drain;
use crate::exclusion::Exclusions;
use crate::path::RelPath;
use crate::scan::{Row, Seen};
use crate::store::{Error, Fault, Nanos, Result};

/// How long a replaced file waits for the rename of a directory above it, which would save a transfer.
const RENAME_PATIENCE: Duration = Duration::from_secs(1);

pub struct Pass<'a> {
    pub engine: &'a Arc<Engine>,
    pub connection: Arc<Connection>,
    pub exclusions: Arc<Exclusions>,
    pub work: &'a Work,
}

#[derive(Debug)]
pub enum Verdict {
    Done {
        /// How long the path should be left alone if it keeps changing.
        rest: Duration,
        look_again: Option<Duration>,
    },
    /// It needs another lane.
    Move(Lane),
    /// Other work is in the way.
    Wait,
    Failed(Error),
}

pub const DONE: Verdict = Verdict::Done { rest: Duration::ZERO, look_again: None };

pub fn unseen(path: RelPath) -> Row {
    Row { path, source: Seen::NotLooked, target: Seen::NotLooked, record: None }
}

impl<'a> Pass<'a> {
    pub fn new(engine: &'a Arc<Engine>, connection: Arc<Connection>, work: &'a Work) -> Self {
        Self { engine, connection, exclusions: engine.exclusions.read().clone(), work }
    }

    pub fn run(&self) -> Verdict {
        self.trace(format_args!("begins as {}", self.work));
        let confirmed = self.confirmed_holds();
        let verdict = self.try_run().and_then(|verdict| match verdict {
            Verdict::Done { .. } => self.drop_holds(confirmed).map(|()| verdict),
            unfinished => Ok(unfinished),
        });
        let verdict = verdict.unwrap_or_else(|error| Verdict::Failed(self.diagnose(error)));
        self.trace(format_args!("ends with {verdict:?}"));
        verdict
    }

    pub fn trace(&self, step: Arguments<'_>) {
        let Work { order, path, .. } = self.work;
        tracing::trace!(migration = self.engine.name, "work {order} on {path}: {step}");
    }

    /// Pauses the migration if the trouble is not with one path.
    pub fn diagnose(&self, error: Error) -> Error {
        let error = match error.fault {
            Fault::Failed | Fault::NotFound => self.engine.check_roots(&self.connection).err().unwrap_or(error),
            _ => error,
        };
        if is_outage(&error) {
            self.engine.begin_outage(error.clone());
        }
        error
    }

    fn try_run(&self) -> Result<Verdict> {
        let path = &self.work.path;
        self.engine.check_roots_lately(&self.connection)?;
        // If the copy is still mixed after this turn, it is named again.
        self.engine.tally.set_mixed(path, false);
        if self.exclusions.excludes_above(path).is_some() || self.is_beneath_lost_mount(path)? {
            return Ok(DONE);
        }
        if let Some(verdict) = self.prepare_ancestors()? {
            return Ok(verdict);
        }
        let outcome = self.settle(path)?;
        // Even a file that came and went, or is excluded, has moved its directory's mtime.
        if !self.work.hot || self.work.order != BACKGROUND {
            self.engine.touch(path.parent());
        }
        match outcome {
            Outcome::Done => {
                // It may have been renamed again, and that hint must find the keeps still here.
                if !self.work.keeps.is_empty() {
                    self.drain_names();
                }
                Ok(DONE)
            }
            Outcome::Sent { rest, look_again } => Ok(Verdict::Done { rest, look_again }),
            Outcome::Large => Ok(Verdict::Move(Lane::Large)),
            Outcome::Directory { is_new, must_scan } => match self.work.scan {
                Some(_) if self.work.lane != Lane::Scan => Ok(Verdict::Move(Lane::Scan)),
                Some(scan) => self.scan(scan, is_new),
                None => {
                    // Removed and made again, it may even have its old inode.
                    self.scan_later(path, must_scan || self.work.witnessed);
                    Ok(DONE)
                }
            },
            Outcome::Remove if self.work.lane == Lane::Quick && self.engine.catalogue.has_directory(path)? => {
                Ok(Verdict::Move(Lane::Large))
            }
            Outcome::Remove | Outcome::MakeRoom | Outcome::Busy | Outcome::Batched(_) => Ok(Verdict::Wait),
        }
    }

    pub fn scan_later(&self, path: &RelPath, wanted: bool) {
        if wanted {
            let scan = if self.work.hinted { Scan::Arrival } else { self.work.scan.unwrap_or(Scan::TwoWay) };
            self.engine.add(
                Work { lane: Lane::Scan, hinted: self.work.hinted, ..self.work.derive(path.clone(), Some(scan)) },
                None,
            );
        }
    }

    /// Makes the directories above the path, top down. A verdict means that this is as far as it goes.
    fn prepare_ancestors(&self) -> Result<Option<Verdict>> {
        let catalogue = &self.engine.catalogue;
        // A scan may stand in for a gate, which must not build on a directory that is about to move.
        let check_all = self.work.scan.is_some() && !self.work.hinted;
        let mut missing = Vec::new();
        for above in self.work.path.ancestors().skip(1).filter(|above| !above.is_root()) {
            if !check_all && catalogue.has_directory(&above)? {
                break;
            }
            missing.push(above);
        }
        for above in missing.iter().rev() {
            match self.settle(above)? {
                Outcome::Directory { must_scan, .. } => self.scan_later(above, must_scan),
                Outcome::Done | Outcome::Sent { .. } => return Ok(Some(DONE)),
                _ => return Ok(Some(Verdict::Wait)),
            }
        }
        Ok(None)
    }

    /// Reconciles one path, taking the steps that need capture's word first. A step that cannot be
    /// taken yet is returned.
    fn settle(&self, path: &RelPath) -> Result<Outcome> {
        let own = *path == self.work.path;
        let mut job = Job { room_made: path.is_root(), flushed_at: self.flush_for_bulk(), ..Job::new(self.work, own) };
        let mut removed = false;
        loop {
            match self.reconcile(unseen(path.clone()), &job) {
                Ok(Outcome::MakeRoom) => {
                    if !self.make_room(path)? {
                        return Ok(Outcome::MakeRoom);
                    }
                    job.room_made = true;
                }
                Ok(Outcome::Remove) if removed => return self.left_standing(path),
                Ok(Outcome::Remove) => {
                    let too_slow = own && self.work.lane == Lane::Quick && self.engine.catalogue.has_directory(path)?;
                    if too_slow || !self.remove_one(path)? {
                        return Ok(Outcome::Remove);
                    }
                    removed = true;
                }
                Ok(Outcome::Directory { is_new, must_scan }) => {
                    return Ok(Outcome::Directory { is_new, must_scan: must_scan || removed });
                }
                // The target lost a directory above, so all that was in it is missing too.
                Err(error) if error.fault == Fault::NotFound && !path.is_root() => {
                    let parent = self.work.derive(path.parent().unwrap_or_default(), Some(Scan::TwoWay));
                    self.engine.add(parent, None);
                    return Err(Error { fault: Fault::Changed, ..error });
                }
                other => return other,
            }
        }
    }

    /// Lets a large file that a scan handed over settle, like the small ones that it copied itself.
    fn flush_for_bulk(&self) -> Option<Nanos> {
        let wanted = self.work.lane == Lane::Bulk && !self.work.hinted;
        wanted.then(|| self.engine.flush_source(Some(std::slice::from_ref(&self.work.path)))).flatten()
    }

    /// A removal was held, or spared something. That matters only if the source needs the name.
    fn left_standing(&self, path: &RelPath) -> Result<Outcome> {
        if self.is_held(path) || self.look_at_source(path)?.is_none() {
            return Ok(Outcome::Done);
        }
        Err(Error::new(Fault::Conflict, format!("cannot replace {path}: the target's directory holds excluded files")))
    }

    pub fn drain_names(&self) {
        // If the capture is dead, removals count as unwitnessed and meet the guard.
        let _ = self.engine.capture.as_ref().map(|capture| capture.drain(Drain::Names));
    }

    fn remove_one(&self, path: &RelPath) -> Result<bool> {
        self.drain_names();
        let suspicion = self.suspicion();
        let is_tree = suspicion.is_holding && self.engine.catalogue.has_directory(path)?;
        let saw_it = |work: &Work| work.witnessed && work.scan.is_none() && work.path == *path && !is_tree;
        let witnessed = {
            let mut state = self.engine.state.lock();
            if state.keeps.forbid_removal(path, &self.work.keeps, &self.work.first_refused) {
                self.engine.free_keeps_soon(&mut state);
                return Ok(false);
            }
            state.pending.at_or_above(path).any(|work| saw_it(work) || suspicion.clears_tree(work))
        };
        let doomed = vec![Doomed { path: path.clone(), foreign: false, is_file: false }];
        let Some(doomed) = (if witnessed { Some(doomed) } else { self.pass_guard(path, doomed, 0)? }) else {
            return Ok(false);
        };
        doomed.iter().try_fold(true, |all, doomed| Ok(all && self.remove(doomed)?))
    }

    /// Sets the path's old file aside if a rename still needs it. False if it is better to wait.
    fn make_room(&self, path: &RelPath) -> Result<bool> {
        self.drain_names();
        let wanted_by: Vec<_> = {
            let mut state = self.engine.state.lock();
            if state.keeps.any_above(path) && self.work.since.elapsed() < RENAME_PATIENCE {
                self.engine.free_keeps_soon(&mut state);
                return Ok(false);
            }
            state.keeps.on(path).collect()
        };
        if wanted_by.is_empty() {
            return Ok(true);
        }
        let Some(parked) = self.park(path)? else { return Ok(true) };
        let mut state = self.engine.state.lock();
        // The old file also stays until what replaces it is durable.
        let (keeps, order) = (vec![state.keeps.issue(parked.clone())], state.pending.next_order());
        let replacement = Work { keeps, ..Work::new(path.clone(), self.work.scan, order) };
        wanted_by.iter().for_each(|keep| state.keeps.extend(parked.clone(), keep));
        state.pending.add(Work { hinted: self.work.hinted, ..replacement }, None);
        state.pending.add(self.removal_of_parked(parked), None);
        self.engine.rouse(&mut state);
        Ok(true)
    }
}
