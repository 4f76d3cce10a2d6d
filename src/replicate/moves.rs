//! Renames and hard links: giving a copy that the target already has a new name.
//!
//! An inode match only chooses where to start. The moved record keeps the source's old stat, so the
//! file's contents are then compared as for any other change.

use super::claims::Reach;
use super::pass::Pass;
use super::plan::{Twin, is_ours, is_replaced, is_same_file};
use super::reconcile::{LARGE, Look, changed};
use super::work::{Scan, Work};
use crate::catalogue::{Intent, Record, Trust};
use crate::crash_point;
use crate::path::{RelPath, fold_case};
use crate::store::{BLOCK, BlockHash, Error, Fault, Kind, Result, Stat, Store};

/// Names, in the target's root, what waits there while two names are swapped.
const PARKED_PREFIX: &str = ".livemirror-parked-";
/// Enough names of one inode to find a usable one, and few enough for a file with thousands.
const MOST_TWINS: usize = 8;
/// A new link changes the copy's ctime under every name. Names beyond these are compared once more instead.
const MOST_REFRESHED: usize = 64;

pub fn is_parked(path: &RelPath) -> bool {
    path.as_bytes().starts_with(PARKED_PREFIX.as_bytes())
}

impl Pass<'_> {
    pub fn find_twin(&self, look: &Look) -> Result<Option<Twin>> {
        let engine = self.engine;
        let Some((source, inode)) = look.source.as_ref().and_then(|source| Some((source, source.inode?))) else {
            return Ok(None);
        };
        let own = look.record.as_ref().filter(|record| look.target.is_some() && !is_replaced(source, record));
        if (own.is_some() && !source.hard_linked) || self.connection.add_only || source.mount_point {
            return Ok(None);
        }
        let mut fallback = None;
        for (path, record) in engine.catalogue.with_inode(inode.number, MOST_TWINS)? {
            let is_current = source.same_version(&record.source) && record.trust > Trust::Unproven;
            if path == look.path {
                // Of several current copies the first is the one that the others link to.
                if is_current && own.zip(look.target.as_ref()).is_some_and(|(record, target)| is_ours(record, target)) {
                    return Ok(None);
                }
                continue;
            }
            if path.overlaps(&look.path)
                || record.trust <= Trust::Unproven
                || record.source.mount_point
                || !is_same_file(source, &record.source)
            {
                continue;
            }
            // What cannot be looked at is no lead, and is not this path's failure.
            let Ok(at_source) = engine.source.stat(&path) else { continue };
            let moved = at_source.is_none_or(|stat| stat.inode != source.inode);
            if (moved && own.is_some()) || (!moved && !source.hard_linked) {
                continue;
            }
            let target =
                if self.connection.target.metered { Some(record.target.clone()) } else { engine.target.stat(&path)? };
            let Some(target) = target.filter(|target| is_ours(&record, target)) else { continue };
            let twin = Twin { path, record, target, moved };
            if is_current && !moved {
                return Ok(Some(twin));
            }
            fallback = fallback.filter(|earlier: &Twin| earlier.moved || !moved).or(Some(twin));
        }
        Ok(fallback)
    }

    fn renames(&self, twin: &Twin) -> bool {
        self.connection.target.renames && self.rules(&twin.path).may_remove
    }

    /// Whether taking the twin's copy means copying or reading a large file.
    pub fn is_slow_to_bring(&self, twin: &Twin, look: &Look) -> bool {
        twin.target.size > LARGE && (look.target.is_some() || (twin.moved && !self.renames(twin)))
    }

    /// The twin's copy may be of an unfinished version, or of another file that had the inode. It
    /// replaces a good copy only if it has the source's bytes. A new name may start as an old
    /// version only where that saves a large transfer.
    pub fn may_bring(&self, twin: &Twin, look: &Look) -> Result<bool> {
        let engine = self.engine;
        let Some(source) = look.source.as_ref().filter(|source| !source.is_directory()) else { return Ok(true) };
        let looks_current = (source.size, source.mtime) == (twin.record.source.size, twin.record.source.mtime);
        if look.target.is_none() || !looks_current {
            return Ok(look.target.is_none() && (looks_current || source.size > BLOCK));
        }
        let contents = |store: &dyn Store, path| {
            let (entry, mut content) = store.open(path).ok()?;
            let size = if entry.stat.kind == Kind::File { entry.stat.size } else { 0 };
            Some((entry.link_target, content.block_hashes(size).ok()?))
        };
        let known = engine
            .catalogue
            .hashes(&twin.path, &twin.record)?
            .filter(|_| source.kind == Kind::File && twin.target.same_version(&twin.record.target));
        let copied = known.map(|hashes| (None, hashes)).or_else(|| contents(&*engine.target, &twin.path));
        Ok(copied.is_some() && copied == contents(&*engine.source, &look.path))
    }

    /// Puts the twin's copy at the looked-at path. False if the twin is in use, or either has changed.
    pub fn bring(&self, twin: &Twin, look: &mut Look, link: bool) -> Result<bool> {
        let engine = self.engine;
        let reach = if twin.target.is_directory() { Reach::Subtree } else { Reach::Entry };
        let Some(_claim) = self.claim(reach, &twin.path) else { return Ok(false) };
        if engine.catalogue.get(&twin.path)?.as_ref() != Some(&twin.record) {
            return Ok(false);
        }
        // A scan looked before it had the claim, and the hint of a later change may have been spent by then.
        if engine.source.stat(&look.path)?.is_none_or(|now| now.inode != twin.record.source.inode) {
            return Ok(false);
        }
        // A name that the source still has should not go missing meanwhile.
        let is_reused = || {
            !twin.target.is_directory()
                && twin.target.size <= BLOCK
                && engine.source.stat(&twin.path).is_ok_and(|stat| stat.is_some_and(|stat| !stat.is_directory()))
        };
        let way = match () {
            () if link => Way::Link,
            () if self.renames(twin) && !is_reused() => Way::Rename,
            () => Way::Duplicate,
        };
        match self.relocate(twin, &look.path, way) {
            Ok(record) => (look.target, look.record) = (Some(record.target.clone()), Some(record)),
            // Nobody looked at a metered target, and the twin is not there as recorded.
            Err(error) if self.connection.target.metered && matches!(error.fault, Fault::NotFound | Fault::Changed) => {
                return Ok(true);
            }
            // It lies on another mount of the target.
            Err(error) if error.fault == Fault::Unsupported => return Ok(true),
            Err(error) => return Err(error),
        }
        if link {
            engine.tally.copied(0)
        } else {
            engine.tally.renamed()
        }
        Ok(true)
    }

    fn relocate(&self, twin: &Twin, to: &RelPath, way: Way) -> Result<Record> {
        let (engine, from) = (self.engine, &twin.path);
        let intact = twin.target.same_version(&twin.record.target);
        let hashes = engine.catalogue.hashes(from, &twin.record)?.filter(|_| intact);
        let as_copied = Stat { size: twin.target.size, mtime: twin.target.mtime, ..twin.record.source.clone() };
        // If the target loses the rename, the copy that it replaced is back, and still ours.
        let versions = engine.catalogue.get(to)?.map(|replaced| replaced.target).into_iter().chain([as_copied]);
        let mut intents: Vec<_> = versions.map(|source| Intent::Write { path: to.clone(), source }).collect();
        intents.extend((way == Way::Rename).then(|| Intent::Rename { from: from.clone(), to: to.clone() }));
        self.writing(&intents, || {
            let target = match way {
                Way::Link => engine.target.link(from, to)?,
                Way::Duplicate => engine.target.duplicate(from, &twin.target, to)?,
                Way::Rename => engine.target.rename(from, to)?,
            };
            self.trace(format_args!("{way:?} from {from} to {to}"));
            crash_point::reached("relocated");
            if way == Way::Rename {
                engine.catalogue.rename(from, to)?;
                self.move_holds(from, to)?;
                self.take_along(from, to, target.is_directory());
            }
            let trust = if intact { twin.record.trust } else { twin.record.trust.min(Trust::Unsettled) };
            let trust = if target.is_directory() { Trust::Unsettled } else { trust };
            let record = Record::new(twin.record.source.clone(), target, trust);
            if record.target.hard_linked {
                self.update_other_names(to, &record, hashes.as_deref(), false)?;
            }
            engine.catalogue.put(to, record, hashes.as_deref())?;
            engine.touch(to.parent());
            engine.catalogue.get(to)?.ok_or_else(|| changed(to))
        })
    }

    /// What was still owed to the old name on the target is now owed to the new one.
    fn take_along(&self, from: &RelPath, to: &RelPath, is_tree: bool) {
        // What was copied for a new directory of the old name has just been carried off.
        let has_successor = is_tree && !matches!(self.engine.source.stat(from), Ok(None));
        let scan = |path, scan| Work { keeps: Vec::new(), ..self.work.derive(path, Some(scan)) };
        let mut state = self.engine.state.lock();
        if has_successor {
            state.pending.add(Work { witnessed: false, ..scan(from.clone(), Scan::Arrival) }, None);
        }
        let beneath = state.touched.range(from.descendants()).chain(state.finishing.range(from.descendants()));
        let moved: Vec<_> = beneath.filter_map(|path| path.below(from)).collect();
        state.touched.extend(moved.iter().map(|below| to.join(below)).chain(from.parent()));
        let is_two_way = |work: &Work| work.scan == Some(Scan::TwoWay);
        let top = &self.work.path;
        let goes_there_itself = is_two_way(self.work) && (top.contains(to) || (top.contains(from) && top != from));
        let scans = state.pending.around(from).filter(|work| is_tree && !goes_there_itself && is_two_way(work));
        for path in Vec::from_iter(scans.map(|work| to.join(&work.path.below(from).unwrap_or_default()))) {
            state.pending.add(scan(path, Scan::TwoWay), None);
        }
        self.engine.rouse(&mut state);
    }

    /// Other names of the same copy share its new record. If it `is_new`, those that have
    /// another copy are out of date, and must be linked to this one.
    pub fn update_other_names(
        &self,
        path: &RelPath,
        record: &Record,
        hashes: Option<&[BlockHash]>,
        is_new: bool,
    ) -> Result<()> {
        let (engine, links) = (self.engine, self.connection.target.hard_links);
        let Some(inode) = record.source.inode else { return Ok(()) };
        let names = engine.catalogue.with_inode(inode.number, if is_new { usize::MAX } else { MOST_REFRESHED })?;
        for (other, old) in names.into_iter().filter(|(other, old)| other != path && old.source.inode == Some(inode)) {
            let is_outdated = is_new && (links || !old.source.same_version(&record.source));
            let shares_copy = links && old.target.inode.is_some() && old.target.inode == record.target.inode;
            if shares_copy && (old.source != record.source || old.target != record.target || old.trust < record.trust) {
                engine.catalogue.replace(&other, &old, record.clone(), hashes)?;
            } else if is_outdated && !shares_copy {
                if links {
                    engine.catalogue.replace(
                        &other,
                        &old,
                        Record { trust: old.trust.min(Trust::Unproven), ..old.clone() },
                        None,
                    )?;
                }
                engine.add(self.work.derive(other, None), None);
            }
        }
        Ok(())
    }

    /// Keeps the path's copy under another name, where its inode will find it. A file stays
    /// readable under the old name too.
    pub fn park(&self, path: &RelPath) -> Result<Option<RelPath>> {
        let (engine, traits) = (self.engine, &self.connection.target);
        let Some(_claim) = self.claim(Reach::Subtree, path) else { return Err(changed(path)) };
        let (Some(record), Some(target)) = (engine.catalogue.get(path)?, engine.target.stat(path)?) else {
            return Ok(None);
        };
        let still_replaced = engine.source.stat(path)?.is_some_and(|source| is_replaced(&source, &record));
        let names =
            record.source.inode.map(|inode| engine.catalogue.with_inode(inode.number, MOST_TWINS)).transpose()?;
        let has_another_name =
            names.iter().flatten().any(|(other, found)| other != path && found.source.inode == record.source.inode);
        let way = match () {
            () if !still_replaced
                || has_another_name
                || record.trust <= Trust::Unproven
                || !is_ours(&record, &target) =>
            {
                return Ok(None);
            }
            () if !target.is_directory() => {
                if traits.hard_links {
                    Way::Link
                } else {
                    Way::Duplicate
                }
            }
            () if traits.renames && engine.options.may_remove() => Way::Rename,
            () => return Ok(None),
        };
        let parked = parked_name(path, &record.source);
        let Some(_parked_claim) = self.claim(Reach::Subtree, &parked) else { return Ok(None) };
        match self.relocate(&Twin { path: path.clone(), record, target, moved: true }, &parked, way) {
            Err(error) if super::engine::is_outage(&error) => Err(error),
            // Parking only saves a transfer.
            parking => Ok(parking.ok().map(|_| parked)),
        }
    }

    pub fn removal_of_parked(&self, parked: RelPath) -> Work {
        Work { witnessed: true, keeps: Vec::new(), ..self.work.derive(parked, None) }
    }

    /// On a target that folds case, what a stat finds may be another name's copy.
    pub fn untangle_case(&self, look: &mut Look) -> Result<()> {
        let (engine, path) = (self.engine, &look.path);
        let (Some(parent), Some(source), Some(_), None) = (path.parent(), &look.source, &look.target, &look.record)
        else {
            return Ok(());
        };
        let (listing, folded) = (engine.target.list(&parent)?, fold_case(path.name()));
        let mut names = (0..listing.count()).map(|index| listing.name(index));
        let other = names
            .find(|name| *name != path.name() && fold_case(name) == folded)
            .and_then(|name| parent.child(name).ok());
        let Some(other) = other else { return Ok(()) };
        if engine.source.stat(&other)?.is_some() || self.connection.add_only {
            let message =
                format!("cannot copy {path}: the target ignores letter case, and {other} has that name already");
            return Err(Error::new(Fault::Conflict, message));
        }
        // Renaming straight to another spelling does nothing on some filesystems.
        let parked = parked_name(path, source);
        let intents = [&other, &parked]
            .into_iter()
            .zip([&parked, path])
            .map(|(from, to)| Intent::Rename { from: from.clone(), to: to.clone() });
        self.writing(&intents.collect::<Vec<_>>(), || {
            engine.target.rename(&other, &parked)?;
            engine.catalogue.rename(&other, &parked)?;
            let remove_later = |_: &Error| engine.add(self.removal_of_parked(parked.clone()), None);
            look.target = Some(engine.target.rename(&parked, path).inspect_err(remove_later)?);
            engine.catalogue.rename(&parked, path)?;
            look.record = engine.catalogue.get(path)?;
            engine.touch(Some(parent));
            engine.touch(Some(RelPath::root()));
            Ok(())
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Rename,
    Duplicate,
    Link,
}

fn parked_name(path: &RelPath, source: &Stat) -> RelPath {
    let digest = xxhash_rust::xxh3::xxh3_64_with_seed(path.as_bytes(), source.inode.map_or(0, |inode| inode.number));
    RelPath::new(format!("{PARKED_PREFIX}{digest:016x}")).unwrap_or_default()
}
