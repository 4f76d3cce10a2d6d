//! The source's side of MOVE, TIER and recall: the only code that takes a user's bytes away.

use std::fs::FileTimes;
use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;

use super::aside::{self, aside_of};
use super::doubt;
use super::hold::{Hold, check_assumed_idle};
use super::site::Origin;
use crate::crash_point;
use crate::path::RelPath;
use crate::store::{Access, Content, Entry, Error, Fault, InMemory, Put, Result, Stat};
use crate::stub::{self, Archives, Digest, PREMIGRATED, STUB_SIZE, Stub, in_place};

/// One file of a source, as it was when it was read.
pub struct Leaving<'a> {
    pub origin: &'a Origin,
    pub path: &'a RelPath,
    pub entry: &'a Entry,
    pub assume_idle: bool,
}

impl Leaving<'_> {
    /// Proves that the file has no writer and has not changed. A bucket's cannot be held.
    pub fn hold(&self, access: OFlags) -> Result<Option<Hold>> {
        let hold = self.origin.is_directory().then(|| Hold::take(self.origin, self.path, access)).transpose()?;
        if !hold.as_ref().is_some_and(|hold| hold.leased) {
            check_assumed_idle(&self.entry.stat, self.assume_idle)?;
        }
        self.check_still()?;
        hold.iter().try_for_each(|hold| hold.check_named(self.path.name()))?;
        Ok(hold)
    }

    fn check_still(&self) -> Result<()> {
        let is_still = self.origin.store.stat(self.path)?.is_some_and(|now| now.same_version(&self.entry.stat));
        if is_still { Ok(()) } else { Err(doubt("it changed meanwhile")) }
    }

    fn hold_contents(&self, access: OFlags, digest: &Digest) -> Result<Option<Hold>> {
        let hold = self.hold(access)?;
        if hold.as_ref().map(Hold::digest).transpose()?.is_some_and(|now| now != *digest) {
            return Err(doubt("it changed meanwhile"));
        }
        crash_point::reached("policy-held");
        Ok(hold)
    }

    /// `check_copy` has the last word.
    pub fn remove(&self, digest: &Digest, check_copy: &dyn Fn() -> Result<()>) -> Result<()> {
        let Some(hold) = self.hold_contents(OFlags::RDONLY, digest)? else {
            check_copy()?;
            self.hold(OFlags::RDONLY)?;
            return self.origin.store.remove_file(self.path);
        };
        let (aside, before) = (aside_of(self.path)?, &self.entry.stat);
        aside::remove(&hold, &|| {
            check_copy()?;
            let essence = |stat: &Stat| (stat.size, stat.mtime, stat.mode, stat.owner);
            let is_still = self.origin.store.stat(&aside)?.is_some_and(|now| essence(&now) == essence(before));
            if is_still { Ok(()) } else { Err(doubt("it changed meanwhile")) }
        })
    }

    pub fn tier(&self, stub: &Stub) -> Result<()> {
        let has_overlay = self.origin.site.lower.is_some();
        // Without privilege a read-only file cannot be opened for writing, but it can be replaced.
        let is_writable = rustix::process::geteuid().is_root() || self.entry.stat.mode.unwrap_or(0) & 0o200 != 0;
        let access = if has_overlay && is_writable { OFlags::RDWR } else { OFlags::RDONLY };
        if access == OFlags::RDWR {
            // If the file is in use, the overlay would take the close of a writable descriptor for a mapping's end.
            self.hold(OFlags::RDONLY)?;
        }
        let hold =
            self.hold_contents(access, &stub.digest)?.ok_or_else(|| doubt("only a directory can hold a stub"))?;
        // A new owner or mode breaks no lease.
        self.check_still()?;
        // The overlay looks for a stub after each open, and the lease holds every open back until we are done.
        if access == OFlags::RDWR && hold.leased {
            return in_place::tier(&|| hold.file_if_ours(), stub);
        }
        let mut entry = self.entry.clone();
        entry.stat.size = STUB_SIZE;
        self.stage(&entry, &mut InMemory(stub.encode()?))?;
        self.swap(&hold)
    }

    /// Brings back the contents of the stub that this is.
    pub fn recall(&self, stub: &Stub, archives: &Archives, carry_on: &dyn Fn() -> Result<()>) -> Result<()> {
        let (site, stat) = (&self.origin.site, stub.disguise(self.entry.stat.clone()));
        let mut content = archives.open(stub, stat.owner.map(|owner| owner.uid))?;
        if site.lower.is_some() {
            // Only the overlay can keep its other openers waiting. The open above gave the better error.
            drop(content);
            let mount = site.location.store(&site.settings);
            return mount.connect(Access::Read).and_then(|_| mount.open(self.path)).map(drop);
        }
        if stat.hard_linked {
            let hold = self.hold(OFlags::RDWR)?.ok_or_else(|| doubt("only a directory can hold a stub"))?;
            let stub = Stub { mtime: stat.mtime, ..stub.clone() };
            return in_place::recall(&|| hold.file_if_ours(), &stub, archives, &|| {
                carry_on().and(hold.check_unbroken())
            });
        }
        let mut entry = Entry { stat, ..self.entry.clone() };
        stub::drop_own_xattrs(&mut entry);
        entry.xattrs.push((PREMIGRATED.into(), stub::premigrated(stub.size, entry.stat.mtime)));
        entry.xattrs.sort();
        // Nobody has a reason to write to a stub, so on a share it is replaced without the user's word.
        let take = || {
            let hold = Hold::take(self.origin, self.path, OFlags::RDONLY)?;
            self.check_still()?;
            if hold.stub()?.is_some() { Ok(hold) } else { Err(doubt("it changed meanwhile")) }
        };
        self.stage(&entry, &mut *content)?;
        crash_point::reached("recall-staged");
        self.swap(&take().or_else(|error| self.unstage(error))?)
    }

    /// Writes the file's replacement under the name aside.
    fn stage(&self, entry: &Entry, content: &mut dyn Content) -> Result<()> {
        let (store, aside) = (&self.origin.store, aside_of(self.path)?);
        if entry.stat.hard_linked {
            return Err(doubt("it has hard links, which only the overlay can tier together"));
        }
        if store.stat(&aside)?.is_some() {
            return Err(doubt("another policy is at work on it"));
        }
        let written = store.put(&aside, Put { entry, content, patch: None, note_leftover: &|_| Ok(()) })?.stat;
        // The store keeps it open until then, which would deny us its lease.
        store.flush()?;
        if (written.owner, written.mode) != (entry.stat.owner, entry.stat.mode) {
            store.remove_file(&aside)?;
            return Err(Error::new(Fault::Failed, "its owner and mode could not be kept: run as its owner or as root"));
        }
        Ok(())
    }

    fn unstage(&self, cause: Error) -> Result<Hold> {
        self.origin.store.remove_file(&aside_of(self.path)?).and(Err(cause))
    }

    fn swap(&self, hold: &Hold) -> Result<()> {
        let staged = Hold::take(self.origin, &aside_of(self.path)?, OFlags::RDONLY);
        let staged = staged.or_else(|error| self.unstage(error))?;
        let keep_atime = || {
            let times = FileTimes::new().set_accessed(hold.file.metadata()?.accessed()?);
            // Some shares ignore a call that leaves either time out.
            staged.file.set_times(times.set_modified(staged.file.metadata()?.modified()?))
        };
        keep_atime().map_err(|cause: std::io::Error| hold.failed("set the times of", cause))?;
        let access = |held: &Hold| held.file.metadata().map(|now| (now.mode(), now.uid(), now.gid())).ok();
        aside::replace(hold, &staged, &|| {
            if access(hold) == access(&staged) { Ok(()) } else { Err(doubt("it changed meanwhile")) }
        })
    }
}
