//! Carries one action out on a batch of files.
//!
//! All copies are written first, and share one flush. Only then is each read back, and its original
//! released. A batch that was cut short, or is delivered twice, can simply be done again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::claims::Claims;
use super::delivery::{Destination, preserved};
use super::neighbours::{Neighbour, Passage};
use super::release::Leaving;
use super::site::{Origin, Site};
use super::{Action, Overwrite, Task, aside, doubt};
use crate::crash_point;
use crate::path::RelPath;
use crate::replicate::Throttle;
use crate::scan::run_tasks;
use crate::store::location::{Identity, Location};
use crate::store::{Access, Entry, Error, Fault, Kind, Nanos, Result, Stat, refused};
use crate::stub::{self, Archives, Digest, Stub, mark_of};

/// Releasing a file is mostly waiting.
const RELEASING_THREADS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// It had been done before, at about this time.
    Already(Nanos),
    Skipped(String),
    Failed(String),
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        if error.fault == Fault::Changed { Self::Skipped(error.message) } else { Self::Failed(error.message) }
    }
}

/// What a mover shares with the rest of its process.
#[derive(Clone)]
pub struct Surroundings {
    pub state_dir: std::path::PathBuf,
    pub throttle: Arc<Throttle>,
    /// As they are when it is called.
    pub neighbours: Arc<dyn Fn() -> Vec<Neighbour> + Send + Sync>,
    /// How many files are in flight. By default the stores say what suits them.
    pub transfers: Option<usize>,
}

pub struct Mover {
    task: Task,
    pub(super) origin: Origin,
    /// A recall has none.
    destination: Option<Destination>,
    archives: Archives,
    surroundings: Surroundings,
    stopping: Arc<AtomicBool>,
}

/// What the files of one batch share.
struct Round {
    claims: Claims,
    neighbours: Vec<Neighbour>,
}

enum Progress {
    Over(Outcome),
    /// Done, once the destination is flushed.
    Copied,
    Delivered(Box<Delivered>),
}

/// A copy that is yet to be verified.
struct Delivered {
    entry: Entry,
    wanted: Entry,
    digest: Digest,
    copy: RelPath,
    /// Only a move has one.
    passage: Option<Passage>,
}

impl Mover {
    /// Reaches both filesystems.
    pub fn new(
        task: Task,
        (source, destination): (Site, Option<Site>),
        surroundings: Surroundings,
        stopping: Arc<AtomicBool>,
    ) -> Result<Self> {
        let destination = destination.filter(|_| task.action != Action::Recall);
        destination.iter().try_for_each(|destination| source.check_pair(destination, &task))?;
        let only_reads = task.action == Action::Copy && !task.force_migrate;
        let origin = source.reach(if only_reads { Access::Read } else { Access::Write })?;
        if task.action != Action::Copy {
            origin.refuse_if_seen_through_overlay()?;
        }
        // A missing directory may be a missing disk, which is no place for the only copy.
        let access = if task.action == Action::Copy { Access::Create } else { Access::Write };
        let destination = destination.map(|site| Destination::reach(site, access)).transpose()?;
        if let Some(bare) = destination.as_ref().filter(|to| task.action == Action::Move && !to.traits.xattrs) {
            let cause = "it holds no extended attributes, so the only copy could not be marked as such";
            return Err(refused(format!("cannot move to {}: {cause}. Tier or copy instead", bare.site.name)));
        }
        let archives = Archives::of(&surroundings.state_dir);
        Ok(Self { task, origin, destination, archives, surroundings, stopping })
    }

    /// One outcome for each path, in their order.
    pub fn carry_out(&self, paths: &[RelPath]) -> Vec<Outcome> {
        let neighbours =
            || if self.task.action == Action::Move { (self.surroundings.neighbours)() } else { Vec::new() };
        let round = match Claims::open(&self.surroundings.state_dir) {
            Ok(claims) => Round { claims, neighbours: neighbours() },
            Err(error) => return vec![error.into(); paths.len()],
        };
        let suited =
            self.destination.iter().fold(self.origin.traits.parallelism, |most, to| most.max(to.traits.parallelism));
        let threads = self.surroundings.transfers.unwrap_or(suited);
        let progress = in_parallel(threads, paths.iter().collect(), |path| {
            self.deliver(path, &round).unwrap_or_else(|error| Progress::Over(error.into()))
        });
        crash_point::reached("policy-copied");
        let flushed = self.destination.iter().try_for_each(Destination::flush);
        crash_point::reached("policy-flushed");
        let neighbours = neighbours();
        let threads = self.surroundings.transfers.unwrap_or(suited.max(RELEASING_THREADS));
        in_parallel(threads, paths.iter().zip(progress).collect(), |(path, progress)| match (progress, &flushed) {
            (Progress::Over(outcome), _) => outcome,
            (_, Err(error)) => Outcome::Failed(error.to_string()),
            (Progress::Copied, _) => Outcome::Done,
            (Progress::Delivered(delivered), _) => {
                self.release(path, &delivered, &neighbours).map_or_else(Outcome::from, |()| Outcome::Done)
            }
        })
    }

    fn account(&self, bytes: u64) -> Result<()> {
        let is_stopping = || self.stopping.load(Relaxed);
        self.surroundings.throttle.pay(bytes, is_stopping);
        if is_stopping() { Err(doubt("the run was stopped")) } else { Ok(()) }
    }

    fn leaving<'a>(&'a self, path: &'a RelPath, entry: &'a Entry) -> Leaving<'a> {
        Leaving { origin: &self.origin, path, entry, assume_idle: self.task.assume_idle }
    }

    fn to(&self) -> Result<&Destination> {
        self.destination.as_ref().ok_or_else(|| refused("this action needs a destination"))
    }

    fn deliver(&self, path: &RelPath, round: &Round) -> Result<Progress> {
        self.account(0)?;
        let (task, store) = (&self.task, &self.origin.store);
        let below = path.below(&task.path).ok_or_else(|| refused(format!("{path} is not in {}", task.path)))?;
        let copy = task.destination_path.join(&below);
        let (place, state) =
            (self.origin.site.place_of(path), Location::Directory(self.surroundings.state_dir.clone()));
        if stub::is_tiered_copy(path) || stub::is_aside(path) || place.below(&state.identity()).is_some() {
            return Err(doubt("it is one of livemirror's own files"));
        }
        if task.action != Action::Copy {
            round.claims.take_file(&place)?;
            aside::recover(&self.origin, path)?;
        }
        let Some(stat) = store.stat(path)? else {
            let moved = if task.action == Action::Move { self.to()?.existing(&copy)? } else { None };
            let moved = moved.filter(|moved| mark_of(moved).is_some());
            let absent = || Error::new(Fault::NotFound, format!("{path} does not exist"));
            return moved.map(|moved| already(&moved.stat)).ok_or_else(absent);
        };
        if stat.kind != Kind::File {
            return Err(doubt(format!("it is a {}, not a regular file", stat.kind)));
        }
        if stat.hard_linked && matches!(task.action, Action::Tier | Action::Recall) {
            round.claims.take_all_names(&self.origin.id, stat.inode)?;
        }
        match (self.origin.stub_at(path, &stat)?, task.action) {
            (None, Action::Recall) => return Err(doubt("it is not tiered")),
            (None, _) => {}
            (Some(stub), _) if task.action == Action::Recall || task.force_migrate => {
                if task.action == Action::Copy {
                    round.claims.take_file(&place)?;
                }
                let entry = Entry { stat, ..store.describe(path)? };
                self.leaving(path, &entry).recall(&stub, &self.archives, &|| self.account(0))?;
            }
            (Some(stub), Action::Tier) if stub.filesystem == self.to()?.site.name => return Ok(already(&stat)),
            (Some(_), _) => return Err(doubt(TIERED)),
        }
        if task.action == Action::Recall {
            return Ok(Progress::Over(Outcome::Done));
        }
        // A tiered copy's name comes from its contents, so it has no rival.
        if task.action != Action::Tier {
            let to = self.to()?;
            round.claims.take_name(&to.site.place_of(&copy), to.traits.folds_case, task.action == Action::Move)?;
        }
        if task.action == Action::Copy {
            self.copy(path, &copy)
        } else {
            self.deliver_last_copy((path, place), copy, round)
        }
    }

    /// Opens a file that must not be a stub, whatever has happened since the last look.
    fn open(&self, path: &RelPath) -> Result<(Entry, Box<dyn crate::store::Content>)> {
        let (entry, mut content) = self.origin.store.open(path)?;
        if entry.stat.kind != Kind::File || Stub::read(&entry.stat, &mut *content)?.is_some() {
            return Err(doubt("it changed meanwhile"));
        }
        Ok((entry, content))
    }

    fn copy(&self, path: &RelPath, copy: &RelPath) -> Result<Progress> {
        let (to, (entry, content)) = (self.to()?, self.open(path)?);
        let existing = to.existing(copy)?;
        if let Some(existing) = &existing {
            let is_alike = existing.stat.size == entry.stat.size
                && (to.traits.same_mtime(existing.stat.mtime, entry.stat.mtime)
                    || !self.task.preserve.contains(&super::Preserve::Timestamps));
            match to.check_overwrite(self.task.overwrite, &entry.stat, &existing.stat) {
                _ if mark_of(existing).is_some() => {
                    return Err(doubt("the destination has a moved file of that name"));
                }
                Err(_) if is_alike => return Ok(already(&existing.stat)),
                allowed => allowed?,
            }
        }
        to.make_parents(&self.origin, &self.task, Some(path), copy)?;
        let name = (copy, existing.as_ref(), self.task.overwrite);
        to.send(name, &preserved(entry, &self.task.preserve), content, &|bytes| self.account(bytes))?;
        Ok(Progress::Copied)
    }

    fn deliver_last_copy(&self, (path, from): (&RelPath, Identity), copy: RelPath, round: &Round) -> Result<Progress> {
        let (to, task, account) = (self.to()?, &self.task, &|bytes| self.account(bytes));
        let entry = self.origin.store.describe(path)?;
        self.check_may_leave(path, &entry)?;
        // It saves sending a file that could not be released.
        drop(self.leaving(path, &entry).hold(OFlags::RDONLY)?);
        let (opened, mut content) = self.open(path)?;
        if !opened.stat.same_version(&entry.stat) {
            return Err(doubt("it changed meanwhile"));
        }
        let size = entry.stat.size;
        let digest = Digest::of(&mut *content, size, &|| account(0))?;
        let copy = match task.action {
            Action::Tier => {
                let name = Stub::copy_name(&digest, owner_of(&entry), path.name());
                let directory = self.origin.tier_directory()?.join(&copy.parent().unwrap_or_default());
                directory.child(&name).map_err(refused)?
            }
            _ => copy,
        };
        let mut wanted = preserved(entry.clone(), &task.preserve);
        let mark = stub::mark(&self.origin_of(path, &entry.stat));
        wanted.xattrs.push(mark.clone());
        wanted.xattrs.sort();

        let existing = to.existing(&copy)?;
        if existing.as_ref().is_some_and(|existing| mark_of(&entry).is_some_and(|own| mark_of(existing) == Some(own))) {
            return Err(doubt("the destination's file may be this very file, reached another way"));
        }
        let same = existing.as_ref().map(|_| to.read_back(&copy, size, &digest, account)).transpose()?.flatten();
        let was_taken = existing.as_ref().is_some_and(|existing| mark_of(existing).is_none());
        let passage = (task.action == Action::Move).then(|| Passage {
            from,
            to: to.site.place_of(&copy),
            was_taken,
            is_sent: same.is_none(),
        });
        passage.iter().try_for_each(|passage| passage.check(&round.neighbours))?;
        match (same, &existing) {
            (Some(same), _) if task.action == Action::Move && same.stat.hard_linked => {
                return Err(doubt("the destination's file has hard links"));
            }
            (Some(same), _) => self.adopt(&copy, &same, &wanted)?,
            (None, existing) => {
                if task.action == Action::Move {
                    // A copy from an unfinished move of this very file is ours to replace.
                    let is_unfinished = |copy: &&Entry| mark_of(copy) == Some(&mark) && has_identity(&entry.stat);
                    let foreign = existing.as_ref().filter(|copy| !is_unfinished(copy));
                    foreign.iter().try_for_each(|copy| to.check_overwrite(task.overwrite, &entry.stat, &copy.stat))?;
                }
                to.make_parents(&self.origin, task, Some(path), &copy)?;
                // The name of a tiered copy says what is in it.
                let overwrite = if task.action == Action::Tier { Overwrite::Always } else { task.overwrite };
                to.send((&copy, existing.as_ref(), overwrite), &wanted, content, account)?;
            }
        }
        Ok(Progress::Delivered(Box::new(Delivered { entry, wanted, digest, copy, passage })))
    }

    fn check_may_leave(&self, path: &RelPath, entry: &Entry) -> Result<()> {
        let (stat, tiers) = (&entry.stat, self.task.action == Action::Tier);
        let is_privileged = stat.mode.unwrap_or(0) & (libc::S_ISUID | libc::S_ISGID) != 0
            || entry.xattrs.iter().any(|(name, _)| name == b"security.capability");
        let in_place = tiers && self.origin.site.lower.is_some();
        let reasons = [
            (stat.hard_linked && !in_place, "it has hard links, which only TIER under the overlay takes together"),
            (tiers && stat.size == 0, "it is empty"),
            (tiers && is_privileged, "it is setuid or setgid, or has capabilities"),
            // Its stubs could be out of sight when copies are pruned.
            (tiers && stat.inode.is_some_and(|inode| inode.volume != 0), "it is on another mount than the root"),
        ];
        reasons.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, reason)| Err(doubt(reason)))?;
        if in_place { Ok(()) } else { aside::aside_of(path).map(drop) }
    }

    /// Takes a file that has the right contents as the copy. Writing to it makes the next flush cover it.
    fn adopt(&self, copy: &RelPath, found: &Entry, wanted: &Entry) -> Result<()> {
        let to = self.to()?;
        if to.traits.metered && (self.task.action == Action::Tier || found.xattrs == wanted.xattrs) {
            return Ok(());
        }
        let is_alike = to.traits.same_mtime(found.stat.mtime, wanted.stat.mtime) || mark_of(found) == mark_of(wanted);
        if self.task.action == Action::Move && self.task.overwrite == Overwrite::Never && !is_alike {
            return to.check_overwrite(Overwrite::Never, &wanted.stat, &found.stat);
        }
        // A mirror looks for the mark on an object only if its version is new, and a bucket's clock counts seconds.
        if to.store.set_attributes(copy, wanted)?.same_version(&found.stat) && to.traits.metered {
            std::thread::sleep(Duration::from_millis(1100));
            to.store.set_attributes(copy, wanted)?;
        }
        Ok(())
    }

    /// Names this very file, as far as its filesystem allows.
    fn origin_of(&self, path: &RelPath, stat: &Stat) -> String {
        let inode = stat.inode.map(|inode| (inode.number, inode.birth));
        let name = postcard::to_vec(&(&self.origin.id, path, inode)).unwrap_or_default();
        format!("{} {:032x}", self.task.action.id(), xxhash_rust::xxh3::xxh3_128(&name))
    }

    fn release(&self, path: &RelPath, delivered: &Delivered, neighbours: &[Neighbour]) -> Result<()> {
        let (to, Delivered { entry, wanted, digest, copy, passage }) = (self.to()?, delivered);
        passage.iter().try_for_each(|passage| passage.check(neighbours))?;
        let failed = |cause: &str| Error::new(Fault::Failed, format!("its copy {copy} {cause}, so the file stays"));
        let verified = to.read_back(copy, entry.stat.size, digest, &|bytes| self.account(bytes))?;
        let verified = verified.ok_or_else(|| failed("reads back differently"))?;
        crash_point::reached("policy-verified");
        let leaving = self.leaving(path, entry);
        if self.task.action == Action::Move {
            if wanted.xattrs.iter().any(|xattr| xattr.0.starts_with(b"user.") && !verified.xattrs.contains(xattr)) {
                return Err(failed("could not hold its tags and its mark"));
            }
            return leaving.remove(digest, &|| to.check_unchanged(copy, &verified));
        }
        leaving.tier(&Stub {
            size: entry.stat.size,
            mtime: entry.stat.mtime,
            owner: owner_of(entry),
            digest: digest.clone(),
            filesystem: to.site.name.clone(),
            place: Archives::place(&to.site.location),
            copy: copy.clone(),
        })
    }
}

pub(super) const TIERED: &str = "it is tiered: give --force-migrate to recall it first";

fn already(stat: &Stat) -> Progress {
    // A bucket rounds down to the second.
    let rounding = if stat.etag.is_some() { crate::store::SECOND } else { 0 };
    Progress::Over(Outcome::Already(stat.ctime.map_or(0, |ctime| ctime + rounding)))
}

fn owner_of(entry: &Entry) -> u32 {
    entry.stat.owner.map_or(0, |owner| owner.uid)
}

/// Without a birth time, a later file could have the same number.
fn has_identity(stat: &Stat) -> bool {
    stat.inode.is_some_and(|inode| inode.birth.is_some())
}

fn in_parallel<T: Send, R: Send>(threads: usize, items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let results = Mutex::new(Vec::with_capacity(items.len()));
    run_tasks(threads, items.into_iter().enumerate().rev().collect(), |(index, item), _| {
        let result = work(item);
        results.lock().push((index, result));
    });
    let mut results = results.into_inner();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
