//! Finds those who can write past the mount with no event to show it, and has their files followed.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering;

use rustix::fs::FileType;

use crate::capture::Hint;
use crate::capture::overlay::holders::{Held, Holders};
use crate::capture::overlay::server::Server;
use crate::path::RelPath;

impl Server {
    /// Follows the files that are already open for writing or mapped, beneath the mount or through a
    /// killed overlay. That ends once a look has found no one who could open more.
    pub fn adopt_older_writers(&self, mount_device: u64) {
        let (beneath, holders) = (&self.beneath, Holders::scan());
        // One who came by a bind mount or an outside hard link shows another path. A false match costs only a look.
        let past_the_mount = holders.writable.iter().filter(|held| held.device != mount_device);
        for inode in past_the_mount.map(|held| held.inode).collect::<HashSet<_>>() {
            self.outbox.hint(Hint::Linked { inode });
        }
        if !beneath.inhabited.load(Ordering::Relaxed) {
            return;
        }
        let in_source = |held: &Held| {
            // A holder on a detached mount shows a path from that mount's root.
            let below = [beneath.source.as_path(), Path::new("/")]
                .into_iter()
                .filter_map(|top| held.path.strip_prefix(top).ok());
            let mut paths = below.filter_map(|below| RelPath::new(below.as_os_str().as_bytes()).ok());
            let matches = |path: &RelPath| self.open_in_source(path).is_ok_and(|seen| seen.stat.stx_ino == held.inode);
            (held.device != mount_device).then(|| paths.find(matches)).flatten()
        };
        let unfollowed = holders.writable.iter().filter_map(in_source).filter(|path| !self.adopt_path(path)).count();
        let engine = beneath.engine.load(Ordering::Relaxed);
        let inhabits = |(pid, held): &(u32, Held)| {
            *pid != engine && held.path.starts_with(&beneath.source) && in_source(held).is_some()
        };
        beneath.inhabited.store(unfollowed > 0 || holders.directories.iter().any(inhabits), Ordering::Relaxed);
        if beneath.too_many_writers.swap(unfollowed > 0, Ordering::Relaxed) != (unfollowed > 0) {
            self.tell_condition();
        }
    }

    /// From now on everyone who opens a file is beneath the mount.
    pub fn note_unmounted(&self) {
        self.beneath.inhabited.store(true, Ordering::Relaxed);
    }

    /// False if the file is there and cannot be followed.
    pub(super) fn adopt_path(&self, path: &RelPath) -> bool {
        let Ok(id) = self.look_up_path(path) else { return true };
        let found = self.locate(id).and_then(|file| Ok((self.lower.sight(&file, b"")?, file)));
        let followed = match found {
            Ok((seen, file)) if seen.kind() == FileType::RegularFile => self.adopt(id, &file, seen.volume),
            _ => true,
        };
        self.forget(id, 1);
        followed
    }
}
