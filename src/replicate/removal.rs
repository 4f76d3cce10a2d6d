//! The only code that removes anything from a target.
//!
//! It looks at the source once more first (promise 1), takes only what we put there unless Target
//! Match applies (promise 2), and spares what exclusions protect and what was a mount point.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Audit;
use super::claims::Reach;
use super::last_copy::marked;
use super::pass::Pass;
use super::plan::{Action, Facts, Rules, is_ours, plan};
use crate::catalogue::{Intent, Record};
use crate::crash_point;
use crate::path::RelPath;
use crate::scan::{Descend, Row, Seen, Side, Visitor, is_stores_own, run_tasks};
use crate::store::{Error, Fault, Result};

/// A path, with all beneath it, that the source seems to have lost.
#[derive(Clone, Debug)]
pub struct Doomed {
    pub path: RelPath,
    /// Target Match found it, so what others put there goes too.
    pub foreign: bool,
    /// A scan saw that it is no directory.
    pub is_file: bool,
}

/// How many files a removal takes.
#[derive(Clone, Copy, Default)]
pub struct Toll {
    pub ours: u64,
    pub foreign: u64,
}

impl Toll {
    pub fn files(self) -> u64 {
        self.ours + self.foreign
    }
}

impl Pass<'_> {
    /// The path as it is now, if it is still to be removed.
    fn look_again(&self, doomed: &Doomed) -> Result<Option<(Action, Row)>> {
        let (engine, path) = (self.engine, &doomed.path);
        let (record, source) = (engine.catalogue.get(path)?, self.look_at_source(path)?);
        if (record.is_none() && !doomed.foreign)
            || path.is_root()
            || self.is_lost_mount(path, source.as_ref(), record.as_ref())?
        {
            return Ok(None);
        }
        let target = engine.target.stat(path)?;
        let facts = Facts { source: source.as_ref(), record: record.as_ref(), target: target.as_ref(), twin: None };
        let action = plan(facts, Rules { remove_foreign: doomed.foreign, ..self.rules(path) });
        let row = Row { path: path.clone(), source: Seen::Absent, target: target.into(), record };
        Ok(matches!(action, Action::Remove | Action::Forget).then_some((action, row)))
    }

    /// `None` if there is nothing to do any more.
    pub fn count(&self, doomed: &Doomed) -> Result<Option<Toll>> {
        let Some((action, row)) = self.look_again(doomed)? else { return Ok(None) };
        if action == Action::Forget {
            Ok(Some(Toll::default()))
        } else {
            Sweep::run(self, doomed, row, false).map(Some)
        }
    }

    /// False if other work is using the path.
    pub fn remove(&self, doomed: &Doomed) -> Result<bool> {
        let (engine, path) = (self.engine, &doomed.path);
        let Some(_claim) = self.claim(Reach::Subtree, path) else { return Ok(false) };
        engine.check_roots_lately(&self.connection)?;
        let Some((action, row)) = self.look_again(doomed)? else { return Ok(true) };
        self.trace(format_args!("{action:?} {path} and all beneath it"));
        let is_directory = row.target.stat().is_some_and(|stat| stat.is_directory());
        let toll = match action {
            Action::Remove => Sweep::run(self, doomed, row, true),
            _ => engine.catalogue.remove(path).map(|()| Toll::default()),
        };
        engine.touch(path.parent());
        let toll = toll?;
        if doomed.foreign && (if is_directory { engine.target.stat(path)?.is_none() } else { toll.files() > 0 }) {
            engine.tally.target_matched(is_directory);
            engine.audit.iter().for_each(|audit| audit(Audit::Removed, path));
        }
        Ok(true)
    }
}

/// Goes through one doomed tree on the target, to count it or to remove it.
struct Sweep<'a> {
    pass: &'a Pass<'a>,
    foreign: bool,
    removes: bool,
    /// Ours, then foreign.
    files: [AtomicU64; 2],
    directories: Mutex<Vec<Row>>,
    error: Mutex<Option<Error>>,
}

impl<'a> Sweep<'a> {
    fn run(pass: &'a Pass<'a>, doomed: &Doomed, row: Row, removes: bool) -> Result<Toll> {
        let sweep = Self {
            pass,
            foreign: doomed.foreign,
            removes,
            files: Default::default(),
            directories: Mutex::default(),
            error: Mutex::default(),
        };
        let pace = pass.connection.pace;
        pass.engine.walk(pace).run_rows(vec![row], &sweep);
        let mut directories = std::mem::take(&mut *sweep.directories.lock());
        let depth = |row: &Row| row.path.names().count();
        directories.sort_by_cached_key(|row| Reverse(depth(row)));
        for level in directories.chunk_by(|one, other| depth(one) == depth(other)) {
            run_tasks(pace.threads, level.iter().collect(), |row, _| sweep.note(sweep.remove_directory(row)));
        }
        pass.engine.check_stopping()?;
        let [ours, foreign] = sweep.files.map(AtomicU64::into_inner);
        sweep.error.into_inner().map_or(Ok(Toll { ours, foreign }), Err)
    }

    fn note(&self, result: Result<()>) {
        if let Err(error) = result {
            self.error.lock().get_or_insert(error);
        }
    }

    fn intent(row: &Row) -> Option<Intent> {
        row.record.as_ref().map(|record| Intent::Write { path: row.path.clone(), source: record.target.clone() })
    }

    fn remove_directory(&self, row: &Row) -> Result<()> {
        let (engine, path) = (self.pass.engine, &row.path);
        if engine.catalogue.children(path, b"", 1)?.iter().len() > 0 {
            return Ok(());
        }
        self.pass.writing(Self::intent(row).as_slice(), || match engine.target.remove_directory(path) {
            // It stays for the sake of what others put in it, and is no longer ours.
            Err(error) if error.fault != Fault::Conflict => Err(error),
            _ => engine.catalogue.remove(path),
        })
    }

    /// Whether the row's entry is to go. Drops a record that has nothing of ours behind it.
    fn takes(&self, row: &Row) -> Result<bool> {
        let (pass, path) = (self.pass, &row.path);
        let target = row.target.stat();
        if target.is_some_and(|target| pass.exclusions.protects(path, target.is_directory()))
            || pass.engine.options.hides(path)
            || pass.is_lost_mount(path, None, row.record.as_ref())?
        {
            return Ok(false);
        }
        let ours = row.record.as_ref().zip(target).is_some_and(|(record, target)| is_ours(record, target));
        let is_doomed = ours || (self.foreign && target.is_some() && !is_stores_own(path));
        let takes = is_doomed && !pass.is_last_copy(row)?;
        match row.record.clone().filter(|_| self.removes && !takes) {
            Some(record) if is_doomed && pass.connection.target.metered => {
                pass.engine.catalogue.put(path, Record { target: marked(record.target), ..record }, None)?
            }
            Some(_) => pass.engine.catalogue.remove(path)?,
            None => {}
        }
        Ok(takes)
    }
}

impl Visitor for Sweep<'_> {
    fn visit(&self, rows: Vec<Row>) -> Vec<Descend> {
        let engine = self.pass.engine;
        let taken = rows.into_iter().filter(|row| self.takes(row).map_err(|error| self.note(Err(error))) == Ok(true));
        let (directories, files): (Vec<_>, Vec<_>) =
            taken.partition(|row| row.target.stat().is_some_and(|stat| stat.is_directory()));
        let descents = directories
            .iter()
            .map(|row| Descend { path: row.path.clone(), source: Side::Ignore, target: Side::List })
            .collect();
        files.iter().for_each(|row| _ = self.files[usize::from(row.record.is_none())].fetch_add(1, Relaxed));
        if self.removes {
            self.directories.lock().extend(directories);
            let remove = |row: &Row| {
                engine.target.remove_file(&row.path)?;
                crash_point::reached("removed");
                engine.tally.removed(&row.path);
                row.record.as_ref().map_or(Ok(()), |_| engine.catalogue.remove(&row.path))
            };
            let intents: Vec<_> = files.iter().filter_map(Self::intent).collect();
            self.note(self.pass.writing(&intents, || files.iter().map(remove).fold(Ok(()), Result::and)));
        }
        descents
    }

    fn unreadable(&self, path: RelPath, error: Error) {
        let gone = error.fault == Fault::NotFound;
        self.note(if !gone {
            Err(error)
        } else if self.removes {
            self.pass.engine.catalogue.remove(&path)
        } else {
            Ok(())
        });
    }

    fn carries_on(&self) -> bool {
        !self.pass.engine.is_stopping() && !self.error.lock().as_ref().is_some_and(super::engine::is_outage)
    }
}
