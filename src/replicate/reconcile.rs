//! Gathers the facts about one path, and carries out what [`plan`] makes of them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::batch::is_small;
use super::claims::{Claim, Reach};
use super::moves::is_parked;
use super::pass::Pass;
use super::plan::{Action, Facts, Rules, is_replaced, plan};
use super::work::{Lane, Work};
use super::{Overwrite, engine::is_outage};
use crate::catalogue::{Intended, Intent, Record, Trust};
use crate::crash_point;
use crate::path::RelPath;
use crate::scan::{Row, Seen};
use crate::store::{Entry, Error, Fault, Kind, Nanos, Result, SmallFile, Stat, gone_is_changed};
use crate::stub::is_tiered_copy;

/// A file above this size leaves the lanes of small files.
pub const LARGE: u64 = 8 << 20;
/// An append that has been put off this often is compared like any other change.
const DOUBTED_APPENDS: u32 = 6;

/// The circumstances of one reconciliation.
#[derive(Clone, Default)]
pub struct Job {
    pub hinted: bool,
    pub hot: bool,
    pub appended: bool,
    pub takes_large: bool,
    pub room_made: bool,
    /// The scan has already noted an intent to write what the row shows.
    pub intended: bool,
    /// A small new file is only read, and left to the caller to write.
    pub batches: bool,
    /// Nothing is to be done unless the file looks unchanged.
    pub only_settles: bool,
    /// When a flush of the source that covers this file began.
    pub flushed_at: Option<Nanos>,
    /// The file is to be flushed as it is opened, which spares a share a second lookup.
    pub flushes: bool,
}

impl Job {
    /// `own` is false for a directory above the work's path.
    pub fn new(work: &Work, own: bool) -> Self {
        let takes_large = matches!(work.lane, Lane::Large | Lane::Bulk);
        // What got in the way last time may have been a target that is not as recorded.
        Self {
            hinted: work.hinted && work.deferrals == 0,
            hot: own && work.hot,
            appended: own && work.appended && work.deferrals < DOUBTED_APPENDS,
            takes_large,
            ..Self::default()
        }
    }
}

pub enum Outcome {
    Done,
    Sent {
        rest: Duration,
        look_again: Option<Duration>,
    },
    Directory {
        /// Just made, so there is nothing in it on the target.
        is_new: bool,
        /// Its contents may differ from the catalogue's although no hint says so.
        must_scan: bool,
    },
    /// Only for a job that batches.
    Batched(Box<SmallFile>),
    /// These need more than the caller's claim, lane or knowledge.
    Remove,
    MakeRoom,
    Large,
    Busy,
}

/// One path under a claim, with full stats.
pub struct Look {
    pub path: RelPath,
    pub source: Option<Stat>,
    pub target: Option<Stat>,
    pub record: Option<Record>,
    /// Nobody has looked at the target, so a write must find the name free.
    pub presumes_absence: bool,
}

impl Look {
    /// Whether the source's stat is still the recorded one.
    pub fn is_still(&self) -> bool {
        self.source
            .as_ref()
            .zip(self.record.as_ref())
            .is_some_and(|(source, record)| source.same_version(&record.source))
    }
}

impl Pass<'_> {
    /// None is given during an outage: a write may be in doubt, and only recovery can tell what became of it.
    pub fn claim(&self, reach: Reach, path: &RelPath) -> Option<Claim<'_>> {
        let claim = self.engine.claims.take(reach, &self.connection.target, path);
        claim.filter(|_| self.engine.state.lock().connection.is_some())
    }

    pub fn rules(&self, path: &RelPath) -> Rules<'_> {
        let options = &self.engine.options;
        Rules {
            target: &self.connection.target,
            may_remove: options.may_remove() || is_parked(path),
            remove_foreign: false,
            overwrite: if is_tiered_copy(path) { Overwrite::Never } else { options.overwrite },
            add_only: self.connection.add_only,
            adopt_unread: !self.engine.after_crash.load(Relaxed),
            room_made: true,
        }
    }

    /// The source's entry, or `None` if it has none whose copy should exist.
    pub fn look_at_source(&self, path: &RelPath) -> Result<Option<Stat>> {
        Ok(self.engine.source.stat(path)?.filter(|stat| !self.exclusions.condemns(path, stat.is_directory())))
    }

    /// Completes a row. What a scan saw still counts if nobody has worked on the path since.
    fn look(&self, row: Row, job: &Job) -> Result<Look> {
        let (engine, traits) = (self.engine, &self.connection.target);
        let record = engine.catalogue.get(&row.path)?;
        let (source, target) =
            if record == row.record { (row.source, row.target) } else { (Seen::NotLooked, Seen::NotLooked) };
        let source = match source {
            // A plain copy learns the rest when it opens the file.
            Seen::Present(stat) if !stat.partial || (target == Seen::Absent && !self.exclusions.needs_mtime()) => {
                Some(stat)
            }
            _ => self.look_at_source(&row.path)?,
        };
        let recorded = record.as_ref().map(|record| &record.target);
        // A scan sees the directory that it starts from in the listing, and comes back if that fails.
        let is_listed_next = self.work.scan.is_some()
            && self.work.deferrals == 0
            && row.path == self.work.path
            && [source.as_ref(), recorded].iter().all(|stat| stat.is_some_and(Stat::is_directory));
        let may_presume = job.hinted && engine.options.overwrite == Overwrite::Always && !self.connection.add_only;
        let unasked = traits.metered && (is_listed_next || (may_presume && record.is_some()));
        let is_new_and_small = record.is_none() && source.as_ref().is_some_and(is_small);
        let presumes_absence = may_presume && traits.distant && is_new_and_small && target == Seen::NotLooked;
        // A scan reads the records after it has listed the target, so a listing that disagrees may just be older.
        let target = match target {
            Seen::Present(stat) if recorded.is_some_and(|recorded| stat.same_version(recorded)) => {
                if stat.partial {
                    recorded.cloned()
                } else {
                    Some(stat)
                }
            }
            Seen::Present(stat) if !stat.partial && record.is_none() => Some(stat),
            Seen::Absent if !traits.folds_case && record.is_none() => None,
            Seen::NotLooked if unasked || presumes_absence || (source.is_none() && record.is_none()) => {
                recorded.cloned()
            }
            _ => engine.target.stat(&row.path)?,
        };
        // Without a ctime, a hint is all that shows a rewrite which kept the size and the mtime.
        let hides_rewrites = |stat: &Stat| stat.kind == Kind::File && stat.ctime.is_none() && stat.etag.is_none();
        let most_trust = match &source {
            Some(source) if row.path == self.work.path && hides_rewrites(source) => Trust::Unsettled,
            _ => Trust::Settled,
        };
        let record = record.map(|record| Record { trust: record.trust.min(most_trust), ..record });
        Ok(Look { path: row.path, source, target, record, presumes_absence })
    }

    fn look_after_all(&self, look: &mut Look) -> Result<()> {
        if std::mem::take(&mut look.presumes_absence) {
            look.target = self.engine.target.stat(&look.path)?;
        }
        Ok(())
    }

    pub fn reconcile(&self, row: Row, job: &Job) -> Result<Outcome> {
        let Some(mut claim) = self.claim(Reach::Entry, &row.path) else { return Ok(Outcome::Busy) };
        self.reconcile_claimed(&mut claim, row, job)
    }

    pub fn reconcile_claimed(&self, claim: &mut Claim<'_>, row: Row, job: &Job) -> Result<Outcome> {
        let listed = matches!(row.target, Seen::Present(_));
        let intended = row.source.stat().filter(|_| job.intended).cloned();
        let mut look = self.look(row, job)?;
        if (job.only_settles && !look.is_still()) || self.is_left_out(&look, job)? {
            return Ok(Outcome::Done);
        }
        // The directory may have moved before the claim, and a copy in its successor could not be recorded yet.
        let is_new = look.source.is_some() && look.record.is_none();
        if let Some(parent) = look.path.parent().filter(|_| is_new)
            && !self.engine.catalogue.has_directory(&parent)?
        {
            return Ok(Outcome::Busy);
        }
        let inode = look.source.as_ref().filter(|stat| !stat.is_directory()).and_then(|stat| stat.inode);
        if inode.is_some_and(|inode| !claim.include_inode(inode, &look.path)) {
            return Ok(Outcome::Busy);
        }
        if self.connection.target.folds_case && !listed {
            self.look_after_all(&mut look)?;
            self.untangle_case(&mut look)?;
        }
        let rules = Rules { room_made: job.room_made, ..self.rules(&look.path) };
        let mut twin = self.find_twin(&look)?;
        if twin.is_some() {
            self.look_after_all(&mut look)?;
        }
        let mut arrived = false;
        loop {
            let facts = Facts {
                source: look.source.as_ref(),
                record: look.record.as_ref(),
                target: look.target.as_ref(),
                twin: twin.as_ref(),
            };
            // What has just been moved here is not the user's file to protect from overwriting.
            let action = plan(
                facts,
                if arrived { Rules { overwrite: Overwrite::Always, room_made: true, ..rules } } else { rules },
            );
            self.trace(format_args!("{action:?} {} given {facts}", look.path));
            if !arrived && matches!(action, Action::Copy | Action::Patch | Action::Move | Action::Link) {
                self.spare_last_copy(&look)?;
            }
            let (Action::Move | Action::Link, Some(twin)) = (action, twin.take()) else {
                return self.act(action, &look, job, arrived, intended.as_ref());
            };
            if self.is_slow_to_bring(&twin, &look) && !job.takes_large {
                return Ok(Outcome::Large);
            }
            if !self.may_bring(&twin, &look)? {
                continue;
            }
            if !self.bring(&twin, &mut look, action == Action::Link)? {
                return Ok(Outcome::Busy);
            }
            arrived = true;
        }
    }

    fn is_left_out(&self, look: &Look, job: &Job) -> Result<bool> {
        let path = &look.path;
        if self.engine.options.hides(path) || self.is_lost_mount(path, look.source.as_ref(), look.record.as_ref())? {
            return Ok(true);
        }
        let Some(source) = &look.source else {
            return Ok(look
                .target
                .as_ref()
                .is_some_and(|target| self.exclusions.protects(path, target.is_directory())));
        };
        let reason = self.exclusions.excludes(path, source);
        if let Some(reason) = reason.filter(|_| !job.hot) {
            self.engine.tally.excluded(path, reason);
        }
        Ok(reason.is_some())
    }

    fn act(&self, action: Action, look: &Look, job: &Job, arrived: bool, intended: Option<&Stat>) -> Result<Outcome> {
        let path = &look.path;
        let Some(source) = &look.source else {
            if action == Action::Forget {
                self.engine.catalogue.remove(path)?;
                self.engine.touch(path.parent());
            }
            return Ok(if action == Action::Remove { Outcome::Remove } else { Outcome::Done });
        };
        let replaced = look.record.as_ref().is_some_and(|record| is_replaced(source, record));
        let directory = |is_new| Outcome::Directory { is_new, must_scan: arrived || replaced };
        match action {
            Action::Keep if source.is_directory() && self.engine.catalogue.has_directory(path)? => Ok(directory(false)),
            Action::Keep | Action::Forget | Action::Move | Action::Link => Ok(Outcome::Done),
            Action::Remove => Ok(Outcome::Remove),
            Action::MakeRoom => Ok(Outcome::MakeRoom),
            Action::LeaveOut => {
                self.engine.tally.unsupported(path, source.kind);
                Ok(Outcome::Done)
            }
            Action::Conflict(cause) => Err(Error::new(Fault::Conflict, format!("cannot copy {path}: {cause}"))),
            Action::SetAttributes => {
                self.write_directory_attributes(path, source)?;
                self.engine.touch(None);
                Ok(directory(false))
            }
            Action::MakeDirectory => {
                self.make_directory(look, source, intended)?;
                // A directory that had a record has lost its contents.
                Ok(Outcome::Directory { is_new: look.target.is_none(), must_scan: look.record.is_some() })
            }
            Action::Adopt | Action::Patch | Action::Copy => {
                let appended = look.record.as_ref().filter(|_| job.appended).map_or(0, |record| record.target.size);
                let cost = if action == Action::Adopt || source.kind != Kind::File {
                    0
                } else {
                    source.size.saturating_sub(appended)
                };
                if cost > LARGE && !job.takes_large {
                    return Ok(Outcome::Large);
                }
                self.send(action, look, job, intended)
            }
        }
    }

    /// Runs writes to the target under their intents. After an outage nobody knows what arrived, so
    /// the intents then stay for recovery, and work is paused before the caller's claims go.
    pub fn writing<T>(&self, intents: &[Intent], write: impl FnOnce() -> Result<T>) -> Result<T> {
        let intend = || {
            self.engine.mark_unclean()?;
            self.engine.catalogue.intend(intents).inspect(|_| crash_point::reached("intended"))
        };
        let intended = (!intents.is_empty()).then(intend).transpose()?;
        let result = write();
        match result.as_ref().err().filter(|error| is_outage(error)) {
            Some(outage) => {
                drop(intended);
                self.engine.begin_outage(outage.clone());
            }
            None => intended.into_iter().for_each(Intended::finish),
        }
        if !intents.is_empty() {
            self.engine.touch(None);
        }
        result
    }

    /// Another directory in its place would need a scan, so it must not be recorded unnoticed.
    fn describe_directory(&self, path: &RelPath, seen: &Stat) -> Result<Entry> {
        let entry = self.engine.source.describe(path).map_err(gone_is_changed)?;
        if entry.stat.is_directory() && entry.stat.inode == seen.inode { Ok(entry) } else { Err(changed(path)) }
    }

    fn make_directory(&self, look: &Look, seen: &Stat, intended: Option<&Stat>) -> Result<()> {
        let (engine, path) = (self.engine, &look.path);
        let entry = self.describe_directory(path, seen)?;
        let intent = intended.is_none().then(|| Intent::Write { path: path.clone(), source: entry.stat.clone() });
        self.writing(intent.as_slice(), || {
            let made = engine
                .target
                .make_directory(path, &entry)
                .inspect_err(|error| self.own_if_arrived(look, &entry.stat, error))?;
            crash_point::reached("directory-made");
            if look.record.is_some() {
                engine.catalogue.remove(path)?;
            }
            self.record_directory(path, &entry, made)
        })?;
        engine.touch(path.parent());
        Ok(())
    }

    pub fn write_directory_attributes(&self, path: &RelPath, seen: &Stat) -> Result<()> {
        let engine = self.engine;
        if path.is_root() && engine.options.only.is_some() {
            return Ok(());
        }
        let entry = self.describe_directory(path, seen)?;
        engine.mark_unclean()?;
        let written = engine.target.set_attributes(path, &entry)?;
        self.record_directory(path, &entry, written)
    }

    fn record_directory(&self, path: &RelPath, entry: &Entry, target: Stat) -> Result<()> {
        self.engine.tally.dropped_xattrs(path, &self.engine.target.dropped_xattrs(entry));
        let source = entry.stat.clone();
        if source.mount_point && !path.is_root() {
            self.engine.amend(|manifest| manifest.has_mount_points = true)?;
        }
        // Another thread's write into the directory may have moved its mtime again already.
        let is_right = !source.has_mtime() || self.connection.target.same_mtime(source.mtime, target.mtime);
        let trust = if is_right { Trust::Settled } else { Trust::Unsettled };
        self.engine.catalogue.put(path, Record::new(source, target, trust), None)
    }
}

pub fn changed(path: &RelPath) -> Error {
    Error::new(Fault::Changed, format!("cannot copy {path}: it keeps changing"))
}
