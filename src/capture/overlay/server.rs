//! The state that the overlay's threads share, and the way from a node to its file on the lower.
//!
//! Locks are taken in this order: writers, nodes, outbox. A hint's path is worked out and queued
//! under the nodes' lock, so hints agree with the renames around them.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, Statx, StatxFlags};
use rustix::io::{Errno, Result};

use super::beneath::Beneath;
use super::caller::{Caller, Role};
use super::files::Handles;
use super::in_flight::InFlight;
use super::kernel_cache::KernelCache;
use super::locks::Locks;
use super::lower::{self, Lower, Sighting, Volume};
use super::nodes::{Name, NodeId, Nodes, ROOT, Step};
use super::outbox::Outbox;
use super::tiered::Tiered;
use super::writers::Writers;
use crate::capture::{Condition, Hint};
use crate::filesystem_type::FilesystemType;
use crate::path::RelPath;

pub struct Server {
    pub lower: Lower,
    pub nodes: Mutex<Nodes>,
    pub changes: InFlight,
    pub handles: Handles,
    pub locks: Locks,
    pub writers: Writers,
    pub beneath: Beneath,
    pub kernel_cache: KernelCache,
    pub outbox: Outbox,
    pub tiered: Tiered,
    pub passthrough: AtomicBool,
    /// The points of the mounts that lie on top of ours.
    pub covered: Mutex<Vec<RelPath>>,
    /// The most nodes there have been since memory was last given back.
    peak_nodes: AtomicUsize,
}

/// A node's file on the lower. The descriptor may be `O_PATH`.
pub struct Located {
    pub id: NodeId,
    pub file: Arc<OwnedFd>,
    pub volume: Volume,
}

/// A sighting that has been counted as a lookup.
pub struct Entry {
    pub id: NodeId,
    pub generation: u32,
    pub seen: Sighting,
}

impl Server {
    /// `descriptors` is the process's limit, most of which is left for the files that applications open.
    pub fn new(
        lower: Lower,
        beneath: Beneath,
        tiered: Tiered,
        passthrough: bool,
        descriptors: usize,
    ) -> io::Result<Self> {
        let share = NonZeroUsize::new((descriptors / 8).min(4096)).unwrap_or(NonZeroUsize::MIN);
        let root = lower.sight(&lower.root, b"")?;
        Ok(Self {
            nodes: Mutex::new(Nodes::new(lower.root.clone(), &root, share)),
            lower,
            changes: InFlight::default(),
            handles: Handles::default(),
            locks: Locks::default(),
            writers: Writers::new(share.get())?,
            beneath,
            kernel_cache: KernelCache::default(),
            outbox: Outbox::default(),
            tiered,
            passthrough: AtomicBool::new(passthrough && !root.volume.is_shared()),
            covered: Mutex::default(),
            peak_nodes: AtomicUsize::new(0),
        })
    }

    pub fn condition(&self) -> Condition {
        let name = if self.passthrough.load(Ordering::Relaxed) { "overlay-passthrough" } else { "overlay-cached" };
        Condition { name: name.into(), blind_spot: self.beneath.blind_spot(), covered: self.covered.lock().clone() }
    }

    pub fn tell_condition(&self) {
        self.outbox.tell(|report| report.condition = Some(self.condition()));
    }

    /// Takes on the caller's identity, and finds the node's file.
    pub fn enter(&self, caller: Caller, id: NodeId) -> Result<Located> {
        let volume = self.nodes.lock().get(id)?.volume;
        caller.act(if volume.is_shared() { Role::Exact } else { Role::Checked })?;
        Ok(Located { id, file: self.locate(id)?, volume })
    }

    /// Must not be called during a change of names, which it may wait for.
    pub fn locate(&self, id: NodeId) -> Result<Arc<OwnedFd>> {
        'route: loop {
            let (mut file, steps) = self.nodes.lock().route(id)?;
            for step in steps.iter().rev() {
                let Some(next) = self.take_step(&file, step)? else {
                    // Either a rename through the mount is about to be recorded, or the name is stale.
                    self.changes.wait_for_earlier();
                    let mut nodes = self.nodes.lock();
                    if nodes.departures(step.name.parent) == step.departures {
                        nodes.remove_name(step.id, &step.name, None);
                    }
                    continue 'route;
                };
                file = next;
            }
            return Ok(file);
        }
    }

    /// None if the name no longer leads to the node.
    fn take_step(&self, directory: &OwnedFd, step: &Step) -> Result<Option<Arc<OwnedFd>>> {
        let file = match lower::open_path(directory, &step.name.bytes) {
            Err(Errno::NOENT) => return Ok(None),
            file => Arc::new(file?),
        };
        let seen = self.lower.sight(&file, b"")?;
        let mut nodes = self.nodes.lock();
        let node = nodes.get(step.id)?;
        // A share may number the same file differently each time.
        if !(node.is(&seen) || node.volume.is_shared() && node.kind == seen.kind()) {
            return Ok(None);
        }
        if seen.kind() == FileType::Directory {
            nodes.keep_directory(step.id, &file);
        }
        Ok(Some(file))
    }

    pub fn look_up(&self, parent: NodeId, directory: impl AsFd, name: &[u8]) -> Result<Entry> {
        let name = Name::new(parent, name);
        loop {
            let departures = self.nodes.lock().departures(parent);
            let seen = self.lower.sight(&directory, &name.bytes)?;
            if seen.volume.filesystem == FilesystemType::Nfs {
                self.retire_if_stale(&seen);
            }
            let mut nodes = self.nodes.lock();
            // A rename since we looked must not be undone by recording the old name.
            let overtaken = nodes.departures(parent) != departures
                && nodes.find(&seen).is_some_and(|id| !nodes.has_name(id, &name));
            if !overtaken {
                let (id, generation) = nodes.remember(&seen, Some(name))?;
                return Ok(Entry { id, generation, seen });
            }
        }
    }

    /// An NFS server gives away the number of a removed file while we still have it open.
    fn retire_if_stale(&self, seen: &Sighting) {
        let Some((id, file)) = self.nodes.lock().find_open(seen) else { return };
        let fresh = rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::NLINK);
        if fresh.err() == Some(Errno::STALE) {
            self.nodes.lock().retire(id);
        }
    }

    /// Looks up each name of a path. The last lookup is the caller's to forget.
    pub fn look_up_path(&self, path: &RelPath) -> Result<NodeId> {
        self.nodes.lock().hold(ROOT);
        path.names().try_fold(ROOT, |parent, name| {
            let child = self.locate(parent).and_then(|directory| self.look_up(parent, directory, name));
            self.forget(parent, 1);
            Ok(child?.id)
        })
    }

    pub fn forget(&self, id: NodeId, lookups: u64) {
        let mut nodes = self.nodes.lock();
        let _pinned = nodes.forget(id, lookups);
        let count = nodes.len();
        drop(nodes);
        let peak = self.peak_nodes.fetch_max(count, Ordering::Relaxed);
        if peak > 4096 && count < peak / 2 {
            self.peak_nodes.store(count, Ordering::Relaxed);
            crate::heap::trim();
        }
    }

    /// Queues a hint under a file's present name, and another for its other names.
    pub fn hint_file(&self, id: NodeId, stat: Option<&Statx>, hint: impl FnOnce(RelPath) -> Hint) {
        let nodes = self.nodes.lock();
        let path = nodes.path(id);
        if let Some(path) = &path {
            self.outbox.hint(hint(path.clone()));
        }
        drop(nodes);
        let has_other_names = |stat: &&Statx| match &path {
            Some(path) if stat.stx_nlink == 1 => self.is_misnamed(path, stat),
            _ => stat.stx_nlink > 0,
        };
        if let Some(stat) = stat.filter(|stat| lower::kind(stat) != FileType::Directory).filter(has_other_names) {
            self.outbox.hint(Hint::Linked { inode: stat.stx_ino });
        }
    }
}
