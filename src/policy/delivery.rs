//! The destination's side of an action: where a file goes, whether it may, and the proof that it arrived.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::site::{Origin, Site};
use super::{Overwrite, Preserve, Task, doubt};
use crate::path::RelPath;
use crate::replicate::Reader;
use crate::store::{Access, Content, Entry, Error, Fault, Kind, Put, Result, RootId, Stat, Store, Traits, now};
use crate::stub::{Digest, drop_own_xattrs, is_tiered_copy, mark_of};

const REMEMBERED_DIRECTORIES: usize = 4096;
/// A quicker transfer is not worth a second look at its name.
const FRESH_LOOK: Duration = Duration::from_millis(20);

pub type Account<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

pub struct Destination {
    pub site: Site,
    pub store: Arc<dyn Store>,
    pub traits: Traits,
    id: RootId,
    made: Mutex<HashSet<RelPath>>,
}

/// The entry with only the metadata that is to be preserved.
pub fn preserved(mut entry: Entry, preserve: &[Preserve]) -> Entry {
    drop_own_xattrs(&mut entry);
    let kind_of = |name: &[u8]| if name.starts_with(b"system.") { Preserve::Permissions } else { Preserve::Attributes };
    entry.xattrs.retain(|(name, _)| preserve.contains(&kind_of(name)));
    if !preserve.contains(&Preserve::Permissions) {
        (entry.stat.mode, entry.stat.owner) = (None, None);
    }
    if !preserve.contains(&Preserve::Timestamps) {
        entry.stat.mtime = now();
    }
    entry
}

impl Destination {
    pub fn reach(site: Site, access: Access) -> Result<Self> {
        let store = site.location.store(&site.settings);
        let traits = store.connect(access)?;
        let id = store.check_root(None)?;
        Ok(Self { site, store, traits, id, made: Mutex::default() })
    }

    /// Makes all that was written durable, on the root that it was meant for.
    pub fn flush(&self) -> Result<()> {
        self.store.flush()?;
        self.store.check_root(Some(&self.id)).map(drop)
    }

    pub fn existing(&self, path: &RelPath) -> Result<Option<Entry>> {
        match self.store.describe(path) {
            Err(error) if error.fault == Fault::NotFound => Ok(None),
            Ok(entry) if entry.stat.kind != Kind::File => {
                Err(Error::new(Fault::Conflict, format!("the destination has a {} at {path}", entry.stat.kind)))
            }
            entry => entry.map(Some),
        }
    }

    pub fn check_overwrite(&self, overwrite: Overwrite, file: &Stat, copy: &Stat) -> Result<()> {
        let is_newer = file.mtime > copy.mtime && !self.traits.same_mtime(file.mtime, copy.mtime);
        match overwrite {
            Overwrite::Never => Err(doubt("the destination has a file of that name, and overwrite is never")),
            Overwrite::IfNewer if !is_newer => Err(doubt("the destination's file is no older")),
            _ => Ok(()),
        }
    }

    /// Makes the missing directories above `copy`, each as closed as its counterpart above `path`.
    pub fn make_parents(&self, origin: &Origin, task: &Task, path: Option<&RelPath>, copy: &RelPath) -> Result<()> {
        let Some(directory) = copy.parent().filter(|directory| !directory.is_root()) else { return Ok(()) };
        if self.traits.metered || self.made.lock().contains(&directory) {
            return Ok(());
        }
        if self.store.stat(&directory)?.is_none() {
            let is_mapped = task.path == task.destination_path || task.destination_path.contains(&directory);
            let counterpart = path.and_then(RelPath::parent).filter(|_| is_mapped);
            self.make_parents(origin, task, counterpart.as_ref(), &directory)?;
            let mode = is_tiered_copy(&directory).then_some(0o700);
            let blank = Entry {
                stat: Stat { kind: Kind::Directory, mtime: now(), mode, ..Stat::default() },
                ..Entry::default()
            };
            let entry = match counterpart.filter(|_| mode.is_none()) {
                Some(counterpart) => preserved(origin.store.describe(&counterpart)?, &task.preserve),
                None => blank,
            };
            self.store.make_directory(&directory, &entry)?;
        }
        let mut made = self.made.lock();
        if made.len() >= REMEMBERED_DIRECTORIES {
            made.clear();
        }
        made.insert(directory);
        Ok(())
    }

    /// `existing` is what `overwrite` has allowed it to replace.
    pub fn send(
        &self,
        (copy, existing, overwrite): (&RelPath, Option<&Entry>, Overwrite),
        entry: &Entry,
        content: Box<dyn Content>,
        account: Account,
    ) -> Result<()> {
        let started = Instant::now();
        let check_name = || {
            if overwrite == Overwrite::Always || started.elapsed() < FRESH_LOOK {
                return Ok(());
            }
            match (existing, self.store.stat(copy)?) {
                (Some(before), Some(now)) if before.stat.same_version(&now) => Ok(()),
                (_, None) => Ok(()),
                _ => Err(doubt("the destination got a file of that name meanwhile")),
            }
        };
        let content = &mut Reader::new(content, entry.stat.size, account);
        content.last_check = &check_name;
        self.store.put(copy, Put { entry, content, patch: None, note_leftover: &|_| Ok(()) }).map(drop)
    }

    /// Reads a copy back, and gives its entry if it has these contents.
    pub fn read_back(&self, copy: &RelPath, size: u64, digest: &Digest, account: Account) -> Result<Option<Entry>> {
        let (entry, mut content) = self.store.open(copy)?;
        let is_same = (entry.stat.kind, entry.stat.size) == (Kind::File, size)
            && Digest::of(&mut *content, size, &|| account(0))? == *digest;
        Ok(is_same.then_some(entry))
    }

    /// Checks that the copy is still the one that was read back.
    pub fn check_unchanged(&self, copy: &RelPath, verified: &Entry) -> Result<()> {
        let is_same = |now: Entry| now.stat.same_version(&verified.stat) && mark_of(&now) == mark_of(verified);
        if self.existing(copy)?.is_some_and(is_same) { Ok(()) } else { Err(doubt("its copy changed meanwhile")) }
    }
}
