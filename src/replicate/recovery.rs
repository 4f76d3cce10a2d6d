//! Settles the intents that a crash or an outage left open.
//!
//! Whatever they may have written is recorded as ours and as unproven. So it is checked or copied
//! again, and is removed if the source has lost it meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::claims::{Claim, Reach, as_target_sees};
use super::engine::{Engine, is_outage};
use super::pass::Pass;
use super::reconcile::Look;
use super::work::{FIRST, Work};
use crate::catalogue::{Intent, Record, Trust};
use crate::path::RelPath;
use crate::scan::run_tasks;
use crate::store::{Error, Fault, Result, Stat, Traits};

/// The versions that each path may hold, oldest first.
type Writes = BTreeMap<RelPath, Vec<Stat>>;

fn note(writes: &mut Writes, path: RelPath, version: Stat) {
    let versions = writes.entry(path).or_default();
    if !versions.contains(&version) {
        versions.push(version);
    }
}

/// What may be at or beneath one name may be at or beneath the other too.
fn spread(writes: &mut Writes, from: &RelPath, to: &RelPath) {
    let found = writes.get_key_value(from).into_iter().chain(writes.range(from.descendants()));
    let moved = found.filter_map(|(path, versions)| Some((to.join(&path.below(from)?), versions.clone())));
    for (path, versions) in moved.collect::<Vec<_>>() {
        versions.into_iter().for_each(|version| note(writes, path.clone(), version));
    }
}

impl Engine {
    pub fn recover(self: &Arc<Self>, traits: &Traits) -> Result<()> {
        let (group, intents) = self.catalogue.doubts()?;
        let trust = if self.state.lock().writes_lost { Trust::Lost } else { Trust::Unproven };
        let (mut writes, mut renames) = (Writes::new(), Vec::new());
        for intent in intents {
            match intent {
                Intent::Write { path, source } => note(&mut writes, path, source),
                Intent::Leftover { path, token } => pardon(self.target.abandon(&path, Some(&token)))?,
                Intent::Rename { from, to } => {
                    spread(&mut writes, &from, &to);
                    pardon(self.follow_rename(&from, &to, traits))?;
                    renames.push((from, to));
                }
            }
        }
        // A target that lost power may have lost any number of the last renames, and what followed them.
        for (index, (from, to)) in renames.iter().enumerate().rev() {
            let is_tree = writes.get(to).is_some_and(|versions| versions.iter().any(Stat::is_directory));
            let mut name = to.clone();
            pardon(self.follow_rename(&name, from, traits))?;
            for (old, new) in renames[index + 1..].iter().take_while(|_| is_tree) {
                if let Some(below) = name.below(old) {
                    name = new.join(&below);
                    pardon(self.follow_rename(&name, from, traits))?;
                }
            }
            spread(&mut writes, to, from);
        }
        // A directory needs its record before anything in it can have one.
        let mut writes = Vec::from_iter(writes);
        writes.sort_by_cached_key(|(path, _)| path.names().count());
        for level in writes.chunk_by(|one, other| one.0.names().count() == other.0.names().count()) {
            let failure = Mutex::new(Ok(()));
            run_tasks(traits.parallelism, level.iter().collect(), |(path, versions), _| {
                if let Err(error) = pardon(self.doubt(path, versions, trust, traits)) {
                    *failure.lock() = Err(error);
                }
            });
            failure.into_inner()?;
        }
        crate::crash_point::reached("recovering");
        self.catalogue.commit(group)?;
        let mut state = self.state.lock();
        state.writes_lost = false;
        // At the start a scan follows, which shows the guard all removals at once.
        if std::mem::replace(&mut state.has_connected, true) {
            writes.into_iter().for_each(|(path, _)| state.pending.add(Work::new(path, None, FIRST), None));
        }
        Ok(())
    }

    /// Work that began before the outage may still be at the path.
    fn await_claim(&self, reach: Reach, path: &RelPath, traits: &Traits) -> Result<Claim<'_>> {
        loop {
            match self.claims.insist(reach, traits, path) {
                Some(claim) => return Ok(claim),
                None => self.check_stopping().map_err(|error| Error { fault: Fault::Outage, ..error })?,
            }
        }
    }

    /// Moves the record if the target has its copy at `to` and nothing at `from`.
    fn follow_rename(&self, from: &RelPath, to: &RelPath, traits: &Traits) -> Result<()> {
        if as_target_sees(traits, from).overlaps(&as_target_sees(traits, to)) {
            return Ok(());
        }
        let _claims = (self.await_claim(Reach::Subtree, from, traits)?, self.await_claim(Reach::Subtree, to, traits)?);
        let Some(record) = self.catalogue.get(from)? else { return Ok(()) };
        let is_the_copy = |stat: Option<Stat>| {
            stat.is_some_and(|stat| (stat.kind, stat.inode) == (record.target.kind, record.target.inode))
        };
        if is_the_copy(self.target.stat(to)?) && !is_the_copy(self.target.stat(from)?) {
            tracing::trace!(migration = self.name, "the copy of {from} is at {to}");
            self.catalogue.rename(from, to)?;
        }
        Ok(())
    }

    fn doubt(&self, path: &RelPath, versions: &[Stat], trust: Trust, traits: &Traits) -> Result<()> {
        let _claim = self.await_claim(Reach::Entry, path, traits)?;
        self.target.abandon(path, None)?;
        let record = self.catalogue.get(path)?;
        let Some(target) = self.target.stat(path)? else {
            return record.map_or(Ok(()), |record| self.catalogue.put(path, Record { trust, ..record }, None));
        };
        let source = match (versions.iter().rfind(|source| is_copy(source, &target, traits)), record) {
            // An object is durable as soon as it has an ETag.
            (_, Some(record)) if target.etag.is_some() && target.etag == record.target.etag => return Ok(()),
            (_, Some(record)) if record.target.kind == target.kind => record.source,
            (Some(source), _) => source.clone(),
            _ => return Ok(()),
        };
        tracing::trace!(migration = self.name, "{path} is ours, and in doubt");
        self.catalogue.put(path, Record::new(source, target, trust), None)
    }
}

impl Pass<'_> {
    /// A call that failed may have taken effect: a directory without its owner, or an object whose reply was lost.
    pub fn own_if_arrived(&self, look: &Look, source: &Stat, error: &Error) {
        let (engine, path) = (self.engine, &look.path);
        let is_new = |now: &Stat| look.target.as_ref().is_none_or(|old| !old.same_version(now));
        let target = (error.fault == Fault::Failed).then(|| engine.target.stat(path).ok().flatten()).flatten();
        if let Some(target) = target.filter(|now| is_new(now) && is_copy(source, now, &self.connection.target)) {
            // If this fails too, so will the retry.
            let _ = engine.catalogue.put(path, Record::new(source.clone(), target, Trust::Unproven), None);
            engine.touch(path.parent());
        }
    }
}

fn is_copy(source: &Stat, target: &Stat, traits: &Traits) -> bool {
    // A power cut can keep a new file's name and time, and lose its bytes.
    let fits = source.size == target.size || (traits.mtime_step == 1 && target.size < source.size);
    source.kind == target.kind && (target.is_directory() || (fits && traits.same_mtime(source.mtime, target.mtime)))
}

/// Trouble with one path must not keep the migration from starting. The scan will report it.
fn pardon(result: Result<()>) -> Result<()> {
    result.or_else(|error| if is_outage(&error) { Err(error) } else { Ok(()) })
}
