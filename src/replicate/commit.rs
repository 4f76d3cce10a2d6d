//! The group commit: directories get their attributes, the target is flushed, and only then are the
//! intents dropped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::claims::Reach;
use super::engine::{Connection, Engine, State};
use super::pass::Pass;
use super::plan::{is_replaced, is_unchanged};
use super::reconcile::changed;
use super::work::{FIRST, Work};
use crate::catalogue::{Record, Trust};
use crate::crash_point;
use crate::path::RelPath;
use crate::scan::run_tasks;
use crate::store::{Error, Fault, Result, Stat};

impl Engine {
    /// Something waits for an old name that only a commit will free.
    pub fn free_keeps_soon(&self, state: &mut State) {
        if !state.spent_keeps.is_empty() {
            self.commit_within(state, Duration::ZERO);
        }
    }

    /// Makes durable all that was written before the call. Callers that wait together share one flush.
    pub fn commit(self: &Arc<Self>) -> Result<()> {
        let asked = Instant::now();
        let mut last = self.last_commit.lock();
        if last.is_some_and(|began| began > asked) {
            return Ok(());
        }
        let began = Instant::now();
        let (connection, touched, keeps, is_dirty) = {
            let mut state = self.state.lock();
            let paused = || {
                state
                    .outage
                    .clone()
                    .map_or_else(|| Error::new(Fault::Outage, "the migration has not started"), |(_, error)| error)
            };
            let connection = state.connection.clone().ok_or_else(paused)?;
            state.finishing = Arc::new(std::mem::take(&mut state.touched));
            (
                connection,
                state.finishing.clone(),
                std::mem::take(&mut state.spent_keeps),
                state.commit_at.take().is_some(),
            )
        };
        let flushed = self.check_roots(&connection).and_then(|()| {
            if !is_dirty {
                return Ok(());
            }
            self.finish_directories(&connection, touched.iter().collect());
            let group = self.catalogue.close_group();
            crash_point::reached("flushing");
            self.target.flush().inspect_err(|_| self.state.lock().writes_lost = true)?;
            self.check_roots(&connection)?;
            crash_point::reached("flushed");
            self.catalogue.commit(group)?;
            crash_point::reached("committed");
            self.catalogue.flush()
        });
        if let Err(error) = &flushed {
            self.begin_outage(Error { fault: Fault::Outage, ..error.clone() });
            let mut state = self.state.lock();
            state.touched.extend(touched.iter().cloned());
            state.spent_keeps.extend(keeps);
            self.commit_within(&mut state, Duration::ZERO);
        } else {
            *last = Some(began);
        }
        self.state.lock().finishing = Arc::default();
        flushed
    }

    /// Makes the next scan that enters the directory set its attributes, if its record is still this one.
    pub fn unsettle(&self, directory: &RelPath, record: &Record) -> Result<()> {
        self.catalogue.replace(directory, record, Record { trust: Trust::Unsettled, ..record.clone() }, None)
    }

    fn finish_directories(self: &Arc<Self>, connection: &Arc<Connection>, touched: Vec<&RelPath>) {
        if connection.add_only {
            return;
        }
        run_tasks(connection.pace.threads, touched, |path, _| {
            let work = Work::new(path.clone(), None, FIRST);
            let pass = Pass::new(self, connection.clone(), &work);
            if let Err(error) = pass.finish_directory(path) {
                // A rename of a directory above would leave the retry behind.
                if error.fault == Fault::Changed {
                    self.touch(Some(path.clone()));
                } else if let Ok(Some(record)) = self.catalogue.get(path)
                    && record.source.is_directory()
                {
                    let _ = self.unsettle(path, &record);
                }
                let (work, due) = self.failed(work.clone(), &pass.diagnose(error));
                self.add(work, due);
            }
        });
    }
}

impl Pass<'_> {
    fn finish_directory(&self, path: &RelPath) -> Result<()> {
        let engine = self.engine;
        let _claim = self.claim(Reach::Entry, path).ok_or_else(|| changed(path))?;
        let Some(record) = engine.catalogue.get(path)?.filter(|record| record.source.is_directory()) else {
            return Ok(());
        };
        let is_the_same = |source: &Stat| source.is_directory() && (path.is_root() || !is_replaced(source, &record));
        match engine.source.stat(path)?.filter(is_the_same) {
            Some(source) if self.is_finished(path, &source, &record)? => Ok(()),
            Some(source) => self.write_directory_attributes(path, &source),
            // It has moved on.
            None => engine.unsettle(path, &record),
        }
    }

    fn is_finished(&self, path: &RelPath, source: &Stat, record: &Record) -> Result<bool> {
        let can_have_moved = self.connection.target.directory_times_move && source.same_version(&record.source);
        let target = if can_have_moved { self.engine.target.stat(path)? } else { Some(record.target.clone()) };
        Ok(is_unchanged(source, record, target.as_ref()))
    }
}
