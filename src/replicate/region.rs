//! Scans one pending region.
//!
//! The walk copies as it goes. What would destroy something on the target waits for its end, when
//! every rename has been recognised: first replaced files, then removals.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Audit;
use super::batch::{Room, is_small};
use super::engine::{SINGLE_FLUSHES, is_outage};
use super::pass::{DONE, Pass, Verdict, unseen};
use super::plan::{is_replaced, is_unchanged};
use super::reconcile::{Job, Outcome};
use super::removal::Doomed;
use super::work::{BACKGROUND, Lane, Scan, Work};
use crate::catalogue::Intent;
use crate::path::RelPath;
use crate::scan::{Descend, Row, Seen, Side, Visitor, is_stores_own, run_tasks};
use crate::store::{Error, Fault, Inode, Kind, Nanos, Result, Stat};

/// Beyond this many waiting large files, the scan copies them itself rather than run ahead.
const MOST_BULK: usize = 1_000;
const ROWS_AT_ONCE: usize = 4096;

struct Scanner<'a> {
    pass: &'a Pass<'a>,
    scan: Scan,
    room_made: bool,
    found: &'a Found,
}

/// A path, with the inode that it had and the one that it has.
type Replaced = (RelPath, Option<Inode>, Option<Inode>);

/// What the walk leaves for later.
#[derive(Default)]
struct Found {
    replaced: Mutex<Vec<Replaced>>,
    /// True if the source needs the name for something of another type.
    doomed: Mutex<Vec<(Doomed, bool)>>,
    added: AtomicU64,
    flushed_singly: AtomicUsize,
    flushed_whole: OnceLock<Option<Nanos>>,
    batched: Room,
}

impl Pass<'_> {
    pub fn scan(&self, scan: Scan, is_new: bool) -> Result<Verdict> {
        let (engine, root) = (self.engine, &self.work.path);
        let (started, walk, found) = (Instant::now(), engine.walk(self.connection.pace), Found::default());
        if self.work.order != BACKGROUND {
            // A copy under way has no record yet, so the walk would not see that its original has gone.
            for path in engine.claims.entries_beneath(&self.connection.target, root) {
                engine.add(Work { keeps: Vec::new(), ..self.work.derive(path, None) }, None);
            }
        }
        let progress = root.is_root().then(|| engine.tally.begin_scan());
        let scanner = Scanner { pass: self, scan, room_made: false, found: &found };
        walk.run(vec![scanner.descend(root.clone(), is_new)], &scanner);

        let scanner = Scanner { room_made: true, ..scanner };
        let mut parked = Vec::new();
        let replaced = scanner.replace(&mut parked);
        // Whatever becomes of this scan, no other may find them: they lie in the root.
        parked.into_iter().for_each(|path| engine.add(self.removal_of_parked(path), None));
        replaced?;
        if !scanner.carries_on() || !scanner.remove_doomed()? {
            return Ok(Verdict::Wait);
        }
        if let Some(progress) = progress {
            progress.complete();
            engine.root_scanned(&self.connection, scan, started.elapsed());
        }
        Ok(DONE)
    }
}

impl Scanner<'_> {
    fn descend(&self, path: RelPath, is_new: bool) -> Descend {
        let target = match self.scan {
            Scan::TwoWay if !is_new => Side::List,
            Scan::TwoWay => Side::KnownEmpty,
            _ => Side::Ignore,
        };
        Descend { path, source: Side::List, target }
    }

    fn is_witnessed(&self) -> bool {
        self.pass.suspicion().clears_tree(self.pass.work)
    }

    fn removes_foreign(&self) -> bool {
        self.scan == Scan::TwoWay && self.pass.engine.options.removes_foreign()
    }

    /// Hands a path to the pending set, where a gate that waits for this scan will find it.
    fn hand_over(&self, path: RelPath, is_tree: bool, lane: Lane, error: Option<Error>) {
        let (engine, scanning) = (self.pass.engine, self.pass.work);
        let mut work = Work {
            lane,
            hinted: scanning.hinted,
            witnessed: self.is_witnessed(),
            attempts: scanning.attempts,
            ..scanning.derive(path, is_tree.then_some(self.scan))
        };
        self.pass.trace(format_args!("hands over {}, with {error:?}", work.path));
        if work.order == BACKGROUND {
            (work.order, work.since) = (engine.state.lock().pending.next_order(), Instant::now());
        }
        let (work, due) = match error {
            Some(error) => engine.failed(work, &self.pass.diagnose(error)),
            None => (work, None),
        };
        engine.add(work, due);
    }

    /// When a flush began that covers these files, so that what is read afterwards can settle.
    /// True leaves each to be flushed as it is opened.
    fn flush(&self, rows: &[Row]) -> (Option<Nanos>, bool) {
        let engine = self.pass.engine;
        let is_file = |row: &&Row| !row.source.stat().is_some_and(Stat::is_directory);
        let files: Vec<_> = rows.iter().filter(is_file).collect();
        if files.is_empty() || self.pass.work.hinted || self.pass.connection.source.metered {
            return (None, false);
        }
        if self.found.flushed_singly.fetch_add(files.len(), Relaxed) + files.len() > SINGLE_FLUSHES
            && let Some(began) = self.found.flushed_whole.get_or_init(|| engine.flush_source(None))
        {
            return (Some(*began), false);
        }
        if self.pass.connection.source.distant {
            return (None, true);
        }
        (engine.flush_source(Some(&files.iter().map(|row| row.path.clone()).collect::<Vec<_>>())), false)
    }

    fn doom(&self, path: RelPath, target: &Seen, in_the_way: bool) {
        self.pass.trace(format_args!("finds {path} to remove"));
        let is_file = target.stat().is_some_and(|stat| !stat.is_directory());
        self.found.doomed.lock().push((Doomed { path, foreign: self.removes_foreign(), is_file }, in_the_way));
    }

    /// Does what a row's outcome leaves to the scan. Fails only for an outage.
    fn follow_up(&self, row: Row, outcome: Result<Outcome>) -> Result<Option<Descend>> {
        let (engine, path, source) = (self.pass.engine, row.path, row.source.stat());
        let recorded = row.record.as_ref().map(|record| record.source.inode);
        let is_tree = source.is_none_or(Stat::is_directory);
        let is_addition = recorded.is_none() && row.target.stat().is_none() && !is_tree;
        let mut size = source.map_or(0, |source| source.size);
        let mut result = Ok(None);
        match outcome {
            Ok(Outcome::Directory { is_new, .. }) => return Ok(Some(self.descend(path, is_new))),
            Ok(Outcome::Done | Outcome::Sent { look_again: None, .. }) => {
                _ = self.found.added.fetch_add(is_addition.into(), Relaxed)
            }
            Ok(Outcome::Sent { look_again: Some(delay), .. }) => {
                engine.add(Work::new(path, None, BACKGROUND), Some(Instant::now() + delay))
            }
            Ok(Outcome::MakeRoom) => {
                self.found.replaced.lock().push((path, recorded.flatten(), source.and_then(|source| source.inode)))
            }
            Ok(Outcome::Remove) => self.doom(path, &row.target, true),
            Ok(Outcome::Busy | Outcome::Batched(_)) => self.hand_over(path, is_tree, Lane::Quick, None),
            Ok(Outcome::Large) => {
                size = 0;
                self.hand_over(path, false, Lane::Bulk, None);
            }
            Err(error)
                if error.fault == Fault::Conflict && self.removes_foreign() && self.is_of_another_type(&path) =>
            {
                self.doom(path, &row.target, true)
            }
            Err(error) => {
                result = if is_outage(&error) { Err(error.clone()) } else { result };
                self.hand_over(path, is_tree, Lane::Quick, Some(error));
            }
        }
        engine.tally.scanned(0, size);
        result
    }

    fn is_of_another_type(&self, path: &RelPath) -> bool {
        let kind = |store: &dyn crate::store::Store| -> Option<Kind> { Some(store.stat(path).ok()??.kind) };
        kind(&*self.pass.engine.source)
            .zip(kind(&*self.pass.engine.target))
            .is_some_and(|(source, target)| source != target)
    }

    /// Sees to the names that have another inode now. An old copy that is wanted under another of them is parked first.
    fn replace(&self, parked: &mut Vec<RelPath>) -> Result<()> {
        let pass = self.pass;
        let replaced = std::mem::take(&mut *self.found.replaced.lock());
        let wanted: HashSet<_> = replaced.iter().filter_map(|(_, _, new)| *new).collect();
        for (path, ..) in replaced.iter().filter(|(_, old, _)| old.is_some_and(|old| wanted.contains(&old))) {
            match pass.park(path) {
                Err(error) if error.fault == Fault::Changed => {}
                name => parked.extend(name?),
            }
        }
        let walk = pass.engine.walk(pass.connection.pace);
        for chunk in replaced.chunks(ROWS_AT_ONCE) {
            walk.run_rows(chunk.iter().map(|(path, ..)| unseen(path.clone())).collect(), self);
        }
        Ok(())
    }

    /// False if they must wait for a wider scan.
    fn remove_doomed(&self) -> Result<bool> {
        let (pass, engine) = (self.pass, self.pass.engine);
        let found = std::mem::take(&mut *self.found.doomed.lock());
        if !found.is_empty() {
            pass.drain_names();
            engine.check_roots(&pass.connection)?;
        }
        let (mut doomed, mut in_the_way) = (Vec::new(), Vec::new());
        for (candidate, is_in_the_way) in found {
            let path = &candidate.path;
            let is_captured = {
                let state = engine.state.lock();
                let is_witness = |work: &Work| work.witnessed && work.scan.is_none();
                state.keeps.forbid_removal(path, &pass.work.keeps, &OnceLock::new())
                    || state.pending.at_or_above(path).any(is_witness)
            };
            if is_captured {
                self.hand_over(candidate.path, is_in_the_way, Lane::Quick, None);
            } else if !self.is_respelt(path)? {
                in_the_way.extend(is_in_the_way.then(|| path.clone()));
                doomed.push(candidate);
            }
        }
        if !self.is_witnessed() || self.removes_foreign() {
            let Some(passed) = pass.pass_guard(&pass.work.path, doomed, self.found.added.load(Relaxed))? else {
                return Ok(false);
            };
            doomed = passed;
        }
        run_tasks(pass.connection.pace.threads, doomed, |doomed, _| {
            match self.carries_on().then(|| pass.remove(&doomed)) {
                Some(Ok(true)) | None => {}
                // Only a scan of the directory above would find a foreign path again.
                Some(unfinished) if doomed.foreign => {
                    let error = unfinished.err().unwrap_or_else(|| super::reconcile::changed(&doomed.path));
                    self.hand_over(
                        doomed.path.parent().unwrap_or_default(),
                        true,
                        Lane::Scan,
                        Some(Error { fault: Fault::Failed, ..error }),
                    );
                }
                Some(unfinished) => self.hand_over(doomed.path, false, Lane::Quick, unfinished.err()),
            }
        });
        in_the_way.into_iter().for_each(|path| self.hand_over(path, true, Lane::Quick, None));
        engine.check_stopping().map(|()| true)
    }

    /// On a target that folds case, an old spelling leads to the copy of the new one.
    fn is_respelt(&self, path: &RelPath) -> Result<bool> {
        let Some(parent) = path.parent().filter(|_| self.pass.connection.target.folds_case) else { return Ok(false) };
        if self.pass.engine.catalogue.get(path)?.is_some() {
            return Ok(false);
        }
        let listing = self.pass.engine.target.list(&parent)?;
        Ok(!(0..listing.count()).any(|index| listing.name(index) == path.name()))
    }
}

impl Visitor for Scanner<'_> {
    fn passes_over(&self, path: &RelPath, source: &Seen) -> bool {
        let is_plain = |source: &&Stat| !source.is_directory() && self.pass.exclusions.excludes(path, source).is_none();
        source.stat().filter(is_plain).map(|source| self.pass.engine.tally.scanned(1, source.size)).is_some()
    }

    fn wants(&self, row: &Row) -> bool {
        let (pass, path) = (self.pass, &row.path);
        let Some(source) = row.source.stat().filter(|source| !pass.exclusions.condemns(path, source.is_directory()))
        else {
            let rules = pass.rules(path);
            let is_extra = self.removes_foreign() && row.target.stat().is_some() && !is_stores_own(path);
            let is_spared = row
                .target
                .stat()
                .or(row.record.as_ref().map(|record| &record.target))
                .is_some_and(|stat| pass.exclusions.protects(path, stat.is_directory()));
            let is_recorded = row.record.is_some() && (rules.may_remove || row.target == Seen::Absent);
            if (is_extra || is_recorded) && !is_spared && !rules.add_only && !pass.engine.options.hides(path) {
                pass.engine.audit.iter().filter(|_| is_extra).for_each(|audit| audit(Audit::Found, path));
                self.doom(path.clone(), &row.target, false);
            }
            return false;
        };
        if source.is_directory() {
            return true;
        }
        let tally = &pass.engine.tally;
        tally.scanned(1, 0);
        let excluded =
            if source.partial && pass.exclusions.needs_mtime() { None } else { pass.exclusions.excludes(path, source) };
        if let Some(reason) = excluded {
            tally.excluded(path, reason);
        } else if !row.record.as_ref().is_some_and(|record| {
            is_unchanged(
                source,
                record,
                if row.target == Seen::NotLooked { Some(&record.target) } else { row.target.stat() },
            )
        }) {
            return true;
        }
        tally.scanned(0, source.size);
        false
    }

    fn batches(&self, row: &Row) -> bool {
        let is_new = row.record.is_none() && row.target == Seen::Absent;
        let pays = self.pass.engine.target.batches_puts() && !self.pass.connection.source.distant;
        pays && is_new && row.source.stat().is_some_and(is_small)
    }

    fn visit(&self, rows: Vec<Row>) -> Vec<Descend> {
        let (pass, engine) = (self.pass, self.pass.engine);
        let (known, rows): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| self.is_known_directory(row));
        let mut descents: Vec<_> = known.into_iter().map(|row| self.descend(row.path, false)).collect();
        // One commit notes the intents of a whole batch of new files.
        let is_new = |row: &Row| rows.len() > 1 && row.record.is_none() && row.source.stat().is_some();
        let flags: Vec<_> = rows.iter().map(is_new).collect();
        let intents: Vec<_> = rows
            .iter()
            .filter(|row| is_new(row))
            .filter_map(|row| Some(Intent::Write { path: row.path.clone(), source: row.source.stat()?.clone() }))
            .collect();
        let (flushed_at, flushes) = self.flush(&rows);
        let job = Job {
            hinted: pass.work.hinted,
            takes_large: !rows.is_empty() && engine.state.lock().pending.backlog(Lane::Bulk) > MOST_BULK,
            room_made: self.room_made,
            flushed_at,
            flushes,
            ..Job::default()
        };
        let is_batch = rows.len() > 1 && rows.iter().all(|row| self.batches(row));
        let turn = is_batch.then(|| self.found.batched.take(rows.len(), &pass.connection.target));
        if turn.is_some() && !self.carries_on() {
            return descents;
        }
        let batch = is_batch.then(|| rows.clone());
        let mut rows = rows.into_iter().zip(flags);
        let written = pass.writing(&intents, || {
            let mut outcomes = batch.map(|batch| pass.reconcile_together(batch, &job)).into_iter().flatten();
            rows.by_ref().take_while(|_| is_batch || !engine.is_stopping()).try_for_each(|(row, intended)| {
                let alone = || pass.reconcile(row.clone(), &Job { intended, ..job.clone() });
                let outcome = outcomes.next().unwrap_or_else(alone);
                self.follow_up(row, outcome).map(|descend| descents.extend(descend))
            })
        });
        if let Err(error) = written {
            pass.diagnose(error);
            rows.for_each(|(row, _)| {
                self.hand_over(row.path, row.source.stat().is_none_or(Stat::is_directory), Lane::Quick, None)
            });
        }
        descents
    }

    fn entered(&self, row: Row) {
        self.pass.trace(format_args!("has listed {}", row.path));
        let (Some(source), Some(record)) = (row.source.stat(), &row.record) else { return };
        if !is_unchanged(source, record, row.target.stat().or(Some(&record.target))) {
            match self.pass.engine.unsettle(&row.path, record) {
                Ok(()) => self.pass.engine.touch(Some(row.path)),
                Err(error) => self.unreadable(row.path, error),
            }
        }
    }

    fn unreadable(&self, path: RelPath, error: Error) {
        // A directory that went away under the walk is no failure, but its absence needs its own proof.
        let fault = if error.fault == Fault::NotFound { Fault::Changed } else { error.fault };
        let fault = if fault == Fault::Changed && path == self.pass.work.path && self.pass.work.deferrals > 0 {
            Fault::Failed
        } else {
            fault
        };
        self.hand_over(path, true, Lane::Quick, Some(Error { fault, ..error }));
    }

    fn carries_on(&self) -> bool {
        let engine = self.pass.engine;
        if let Err(error) = engine.check_roots_lately(&self.pass.connection) {
            engine.begin_outage(error);
        }
        loop {
            match engine.state.lock().connection.clone() {
                _ if engine.is_stopping() => return false,
                Some(current) if current.is_same_place(&self.pass.connection) => return true,
                // Another source or target has taken over, and has asked for a scan of its own.
                Some(_) => return false,
                None => {}
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Scanner<'_> {
    /// A directory that needs nothing but a look inside. Its attributes are checked on entry.
    fn is_known_directory(&self, row: &Row) -> bool {
        let (Some(source), Some(record)) = (row.source.stat(), &row.record) else { return false };
        let on_target = row.target == Seen::NotLooked || row.target.stat().is_some_and(Stat::is_directory);
        let is_plain = !source.mount_point && !record.source.mount_point && !is_replaced(source, record);
        source.is_directory()
            && record.source.is_directory()
            && on_target
            && is_plain
            && self.pass.exclusions.excludes(&row.path, source).is_none()
    }
}
