//! Catches the changes that go past the mount: through an older working directory or descriptor, a
//! bind mount, or a hard link outside the source. Each gives a hint, and refreshes the kernel's cache.
//!
//! This needs fanotify, and so root. Where a filesystem cannot be watched, the capture has a blind
//! spot and the kernel's cache is short-lived.

mod older_writers;

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use libc::{FAN_ATTRIB, FAN_CLOSE_WRITE, FAN_CREATE, FAN_DELETE, FAN_Q_OVERFLOW, FAN_RENAME};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

use super::fanotify::{Entry, Event, Fanotify, FileId, WRITES};
use super::kernel_cache::Stale;
use super::lower::{self, Lower, Sighting};
use super::nodes::{Name, NodeId};
use super::server::Server;
use super::syscalls;
use crate::capture::Hint;
use crate::path::{Escaped, RelPath};

/// Most events are about other parts of the filesystem. After a batch of only those, more are left to gather.
const REST: Duration = Duration::from_millis(10);
const BUFFER_SIZE: usize = 256 << 10;
/// Enough reads to empty a full queue, but not to chase a busy filesystem for ever.
const MAX_READS: usize = 64;

pub struct Beneath {
    source: PathBuf,
    fanotify: Option<Fanotify>,
    /// The index of each watched mount, with its filesystem's id.
    watched: Vec<(usize, u64)>,
    /// Held while events are read and handled.
    buffer: Mutex<Vec<u8>>,
    unwatched: Option<String>,
    too_many_writers: AtomicBool,
    /// Some process has a directory beneath the mount, from which it could map a file unseen.
    inhabited: AtomicBool,
    /// A rename went past the mount, so a file may have lost a name without our knowledge.
    names_in_doubt: AtomicBool,
    engine: AtomicU32,
}

/// Where the directories of one batch of events are. None is outside the source, or gone.
type Directories<'a> = HashMap<FileId<'a>, Option<(RelPath, Option<NodeId>)>>;

/// An event's name, inside the source.
struct Spot {
    path: RelPath,
    /// Set if the kernel knows the directory.
    name: Option<Name>,
}

fn is_at(directory: impl AsFd, path: &[u8], file: &Statx) -> bool {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(directory, path, flags, StatxFlags::INO).is_ok_and(|there| there.stx_ino == file.stx_ino)
}

impl Beneath {
    pub fn watch(source: &Path, lower: &mut Lower) -> Self {
        let fanotify = if lower.is_clone { Fanotify::new() } else { Err(Errno::PERM) };
        let (mut watched, mut unwatched) = (Vec::new(), None);
        for (index, mount) in lower.mounts.iter_mut().enumerate() {
            let point = Escaped::path(&mount.point);
            if mount.filesystem.is_shared() {
                unwatched.get_or_insert(format!("other clients can write to the share at {point}"));
                continue;
            }
            let marked = fanotify.as_ref().map_err(|&error| error).and_then(|fanotify| fanotify.watch(&mount.top));
            match marked.and_then(|()| rustix::fs::fstatvfs(&mount.top)) {
                Ok(filesystem) => {
                    mount.watched = true;
                    watched.push((index, filesystem.f_fsid));
                }
                Err(error) => {
                    let cause =
                        if error == Errno::PERM { "that needs root".into() } else { format!("fanotify: {error}") };
                    unwatched.get_or_insert(format!("writes beneath the mount at {point} cannot be watched ({cause})"));
                }
            }
        }
        Self {
            source: source.to_owned(),
            fanotify: fanotify.ok(),
            watched,
            buffer: Mutex::new(vec![0; BUFFER_SIZE]),
            unwatched,
            too_many_writers: AtomicBool::new(false),
            inhabited: AtomicBool::new(true),
            names_in_doubt: AtomicBool::new(false),
            engine: AtomicU32::new(0),
        }
    }

    pub fn blind_spot(&self) -> Option<String> {
        let too_many = self.too_many_writers.load(Ordering::Relaxed);
        self.unwatched.clone().or_else(|| too_many.then(|| "too many files are being written beneath the mount".into()))
    }

    pub fn sees_all_writers(&self) -> bool {
        self.unwatched.is_none() && !self.too_many_writers.load(Ordering::Relaxed)
    }

    /// The engine is beneath the mount by design, and writes a great deal beside it.
    pub fn set_engine(&self, pid: u32) {
        self.engine.store(pid, Ordering::Relaxed);
    }
}

impl Server {
    fn open_in_source(&self, path: &RelPath) -> Result<Sighting> {
        let path = if path.is_root() { Path::new(".") } else { path.as_path() };
        let (flags, resolve) = (OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        self.lower.sight(rustix::fs::openat2(&self.lower.root, path, flags, Mode::empty(), resolve)?, b"")
    }

    /// Runs for ever, if anything is watched.
    pub fn follow_beneath(&self) {
        let Some(fanotify) = &self.beneath.fanotify else { return };
        loop {
            let _ = rustix::event::poll(&mut [PollFd::new(fanotify, PollFlags::IN)], None);
            if !self.catch_up_beneath() {
                std::thread::sleep(REST);
            }
        }
    }

    /// Handles the events so far, and returns whether any concerned the source.
    pub fn catch_up_beneath(&self) -> bool {
        let Some(fanotify) = &self.beneath.fanotify else { return false };
        let mut buffer = self.beneath.buffer.lock();
        let (mut relevant, own_pid) = (false, std::process::id());
        for _ in 0..MAX_READS {
            let (length, events) = fanotify.read(&mut buffer);
            let mut directories = Directories::new();
            let mut lost = false;
            for event in events.filter(|event| event.pid != own_pid) {
                let handled = self.handle(&event, &mut directories);
                relevant |= handled != Ok(false);
                lost |= handled.is_err();
            }
            if lost {
                self.find_names_again();
                self.kernel_cache.drop_soon(Stale::Everything);
                self.outbox.hint(Hint::Region { path: RelPath::root(), witnessed: false });
            }
            if length < BUFFER_SIZE / 2 {
                break;
            }
        }
        relevant
    }

    /// Returns whether the event concerned the source, or an error if that cannot be told.
    fn handle<'a>(&self, event: &Event<'a>, directories: &mut Directories<'a>) -> Result<bool> {
        let has = |kinds: u64| event.mask & kinds != 0;
        if has(FAN_Q_OVERFLOW) {
            return Err(Errno::OVERFLOW);
        }
        let (from, spot) = (self.spot(event.renamed_from, directories)?, self.spot(event.entry, directories)?);
        let inside = from.is_some() || spot.is_some();
        // A file that is changed under a name outside may have another inside.
        let changes_a_file = has(WRITES | FAN_ATTRIB) && event.entry.is_some();
        if !inside && (!changes_a_file || event.pid == self.beneath.engine.load(Ordering::Relaxed)) {
            return Ok(false);
        }
        let file = event.file.or(event.entry.filter(|(_, name)| name == b".").map(|(directory, _)| directory));
        let file = file.and_then(|file| self.open_handle(file).next()?.ok()).map(Arc::new);
        let seen = file.as_ref().and_then(|file| self.lower.identify(file).ok());
        // The name that was used may have gone by now, and left the file with just one other.
        let has_another_name = |stat: &Statx| match stat.stx_nlink {
            1 => changes_a_file && !event.entry.is_some_and(|entry| self.leads_to(entry, stat)),
            names => names > 1,
        };
        let linked = seen
            .as_ref()
            .map(|seen| &seen.stat)
            .filter(|stat| lower::kind(stat) != FileType::Directory && has_another_name(stat));
        if !inside && linked.is_none() {
            return Ok(false);
        }
        let id = seen.as_ref().and_then(|seen| self.nodes.lock().find(seen));
        if let Some(id) = id {
            self.kernel_cache.drop_attributes(id);
            if has(WRITES) {
                self.kernel_cache.drop_soon(Stale::Contents(id));
            }
        }
        if has(FAN_CREATE | FAN_DELETE | FAN_RENAME) {
            for name in [&from, &spot].into_iter().filter_map(|spot| spot.as_ref()?.name.clone()) {
                self.kernel_cache.drop_attributes(name.parent);
                self.kernel_cache.drop_soon(Stale::Contents(name.parent));
                self.kernel_cache.drop_soon(Stale::Name(name));
            }
        }
        if has(FAN_RENAME) {
            self.renamed_beneath(id, from, spot);
        } else {
            // Someone's close may have been taken for that of a mapping made through the mount.
            let disturbed = has(WRITES)
                && id.is_some_and(|id| {
                    self.note_write(id, false) || self.nodes.lock().get(id).is_ok_and(|node| node.mappable)
                });
            let followed = disturbed
                && id
                    .zip(file.as_ref())
                    .zip(seen.as_ref())
                    .is_some_and(|((id, file), seen)| self.adopt(id, file, seen.volume));
            if let Some(spot) = spot {
                // Setting only the mtime counts as a write, even on what has no bytes.
                let has_bytes = seen.as_ref().is_none_or(|seen| seen.kind() == FileType::RegularFile);
                let mask = if has_bytes || !has(WRITES) { event.mask } else { event.mask & !WRITES | FAN_ATTRIB };
                self.changed_beneath(mask, id, spot, followed);
            }
        }
        if let Some(stat) = linked {
            self.outbox.hint(Hint::Linked { inode: stat.stx_ino });
        }
        Ok(inside)
    }

    fn leads_to(&self, (directory, name): Entry<'_>, file: &Statx) -> bool {
        let directory = self.open_handle(directory).next().and_then(Result::ok);
        directory.is_some_and(|directory| is_at(directory, name, file))
    }

    /// Whether a node may have kept this path after its file lost it.
    pub fn is_misnamed(&self, path: &RelPath, file: &Statx) -> bool {
        self.beneath.names_in_doubt.load(Ordering::Relaxed) && !is_at(&self.lower.root, path.as_bytes(), file)
    }

    /// Nobody looks up a directory in which they already are, so a rename that was lost would never be learnt.
    fn find_names_again(&self) {
        self.beneath.names_in_doubt.store(true, Ordering::Relaxed);
        let directories = self.nodes.lock().kept_directories();
        for directory in directories {
            let shown = rustix::fs::readlink(lower::path_to(&directory), Vec::new()).ok();
            shown.and_then(|shown| RelPath::from_typed(shown.as_bytes()).ok()).inspect(|path| self.learn_name(path));
        }
    }

    /// Looking a name up records it, for the sake of hot files and working directories.
    fn learn_name(&self, path: &RelPath) {
        if let Ok(found) = self.look_up_path(path) {
            self.forget(found, 1);
        }
    }

    fn renamed_beneath(&self, id: Option<NodeId>, from: Option<Spot>, to: Option<Spot>) {
        // The event does not say which file it replaced.
        self.beneath.names_in_doubt.fetch_or(to.is_some(), Ordering::Relaxed);
        if let Some(id) = id {
            to.iter().for_each(|to| self.learn_name(&to.path));
            self.drop_if_stale(id, from.as_ref());
        }
        self.outbox.hint(match (from, to) {
            (Some(from), Some(to)) => Hint::Renamed { from: from.path, to: to.path },
            (Some(from), None) => Hint::Removed(from.path),
            (None, Some(to)) => Hint::Region { path: to.path, witnessed: false },
            (None, None) => return,
        });
    }

    fn changed_beneath(&self, mask: u64, id: Option<NodeId>, spot: Spot, followed: bool) {
        if mask & FAN_DELETE != 0 {
            id.inspect(|&id| self.drop_if_stale(id, Some(&spot)));
            self.outbox.hint(Hint::Removed(spot.path.clone()));
        }
        if mask & WRITES == 0 {
            if mask & (FAN_CREATE | FAN_ATTRIB) != 0 {
                self.outbox.hint(Hint::Changed(spot.path));
            }
        } else if mask & FAN_CLOSE_WRITE != 0 || !followed && !self.adopt_path(&spot.path) {
            self.outbox.hint(Hint::Written { path: spot.path, hot: followed, appended: false });
        }
    }

    /// Events lag, so the file may have got this name back since.
    fn drop_if_stale(&self, id: NodeId, spot: Option<&Spot>) {
        let Some(Spot { path, name: Some(name) }) = spot else { return };
        let occupant = self.open_in_source(path);
        let mut nodes = self.nodes.lock();
        if !occupant.is_ok_and(|seen| nodes.find(&seen) == Some(id)) {
            nodes.remove_name(id, name, None);
        }
    }

    /// The file, through each of the lower's mounts of its filesystem.
    fn open_handle(&self, file: FileId<'_>) -> impl Iterator<Item = Result<OwnedFd>> {
        let mounts = self.beneath.watched.iter().filter(move |(_, filesystem)| *filesystem == file.filesystem);
        mounts.map(move |&(index, _)| {
            let open = || syscalls::open_by_handle(&self.lower.mounts[index].top, file.handle);
            // ext4 says this while a new file is being given the handle's number.
            match open() {
                Err(Errno::NOMEM) => std::thread::sleep(REST),
                opened => return opened,
            }
            open()
        })
    }

    fn spot<'a>(&self, entry: Option<Entry<'a>>, directories: &mut Directories<'a>) -> Result<Option<Spot>> {
        let Some((directory, name)) = entry else { return Ok(None) };
        let found = match directories.get(&directory) {
            Some(found) => found,
            None => {
                let found = self.find_directory(directory)?;
                directories.entry(directory).or_insert(found)
            }
        };
        Ok(found.as_ref().map(|(path, id)| match path.child(name) {
            Ok(path) => Spot { path, name: id.map(|id| Name::new(id, name)) },
            Err(_) => Spot { path: path.clone(), name: None },
        }))
    }

    fn find_directory(&self, directory: FileId<'_>) -> Result<Option<(RelPath, Option<NodeId>)>> {
        for opened in self.open_handle(directory) {
            // If it is gone, the event for its own removal covers what was in it.
            let opened = match opened {
                Err(Errno::STALE | Errno::NOENT) => return Ok(None),
                opened => opened?,
            };
            let seen = self.lower.sight(&opened, b"")?;
            // The kernel gives a path from the top of the clone, and just `/` for a directory outside it.
            let shown = match rustix::fs::readlink(lower::path_to(&opened), Vec::new()) {
                // Too deep to be named. Outside the clone, a directory has no parent either.
                Err(Errno::NAMETOOLONG) if lower::open_path(&opened, b"..").err() == Some(Errno::NOENT) => continue,
                shown => shown?,
            };
            let path = RelPath::from_typed(shown.as_bytes()).map_err(|_| Errno::INVAL)?;
            let is_it = |there: Sighting| (there.volume, there.stat.stx_ino) == (seen.volume, seen.stat.stx_ino);
            let outside = path.is_root() && !self.lower.sight(&self.lower.root, b"").is_ok_and(is_it);
            if !outside && lower::quick_stat(&opened)?.stx_nlink > 0 {
                return Ok(Some((path, self.nodes.lock().find(&seen))));
            }
        }
        Ok(None)
    }
}
