//! The inodes that the kernel knows, each with its parent and name.
//!
//! A node's id is also its `st_ino`, so it is the lower's inode number wherever that is free. A
//! node lives while the kernel counts lookups of it or a child names it. It holds a descriptor only
//! while it is open, has lost its last name, or is among the directories used lately.
//! No system call that can block is made while the table is locked: descriptors are handed out to be dropped.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use lru::LruCache;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::files::Opened;
use super::lower::{Sighting, Volume};
use crate::path::RelPath;

pub type NodeId = u64;
pub const ROOT: NodeId = 1;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub parent: NodeId,
    pub bytes: Box<[u8]>,
}

impl Name {
    pub fn new(parent: NodeId, bytes: &[u8]) -> Self {
        Self { parent, bytes: bytes.into() }
    }
}

pub struct Node {
    pub volume: Volume,
    pub inode: u64,
    pub kind: FileType,
    /// With `kind`, tells a new file from an old one that had the same number.
    birth: u32,
    generation: u32,
    lookups: u64,
    children: u32,
    /// Counts the names that left this directory, to show that something read earlier may be stale.
    departures: u32,
    /// Sorted. A directory has at most one.
    names: Vec<Name>,
    /// Keeps a node reachable after its last name has gone, and its number from being used again.
    pinned: Option<Arc<OwnedFd>>,
    pub opened: Option<Box<Opened>>,
    /// It was opened read-write with passthrough, so a mapping may outlive its handles.
    pub mappable: bool,
}

impl Node {
    pub fn is(&self, seen: &Sighting) -> bool {
        (self.volume.index, self.inode, self.kind) == (seen.volume.index, seen.stat.stx_ino, seen.kind())
            && (self.birth == birth(seen) || self.opened.is_some())
    }
}

fn birth(seen: &Sighting) -> u32 {
    let time = seen.stat.stx_btime;
    if seen.volume.is_plain() { time.tv_nsec ^ time.tv_sec as u32 } else { 0 }
}

/// One name to open on the way to a node.
pub struct Step {
    pub id: NodeId,
    pub name: Name,
    pub departures: u32,
}

pub struct Nodes {
    root: Arc<OwnedFd>,
    /// A tree, since it neither stalls to grow nor keeps its memory when it shrinks.
    table: BTreeMap<NodeId, Box<Node>>,
    /// The nodes whose id is not their [`number`], by volume and inode.
    displaced: HashMap<(u32, u64), NodeId>,
    directories: LruCache<NodeId, Arc<OwnedFd>>,
}

/// The inode number that the mount shows. Nested volumes differ in the high bits.
pub fn number(volume: Volume, inode: u64) -> u64 {
    inode ^ u64::from(volume.index) << 48
}

impl Nodes {
    pub fn new(root: Arc<OwnedFd>, seen: &Sighting, descriptors: NonZeroUsize) -> Self {
        let mut nodes =
            Self { root, table: BTreeMap::new(), displaced: HashMap::new(), directories: LruCache::new(descriptors) };
        nodes.insert(ROOT, seen).lookups = 1;
        nodes
    }

    fn insert(&mut self, id: NodeId, seen: &Sighting) -> &mut Node {
        let (volume, inode) = (seen.volume, seen.stat.stx_ino);
        if id != number(volume, inode) {
            self.displaced.insert((volume.index, inode), id);
        }
        self.table.entry(id).or_insert(Box::new(Node {
            volume,
            inode,
            kind: seen.kind(),
            birth: birth(seen),
            generation: 0,
            lookups: 0,
            children: 0,
            departures: 0,
            names: Vec::new(),
            pinned: None,
            opened: None,
            mappable: false,
        }))
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.table.get(&id).map(|node| &**node).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.table.get_mut(&id).map(|node| &mut **node).ok_or(Errno::STALE)
    }

    pub fn departures(&self, id: NodeId) -> u32 {
        self.get(id).map_or(0, |node| node.departures)
    }

    pub fn find(&self, seen: &Sighting) -> Option<NodeId> {
        let (volume, inode) = (seen.volume, seen.stat.stx_ino);
        let id = number(volume, inode);
        let in_place = self.table.get(&id).is_some_and(|node| (node.volume.index, node.inode) == (volume.index, inode));
        if in_place { Some(id) } else { self.displaced.get(&(volume.index, inode)).copied() }
    }

    /// The nodes after `id`, a few at a time.
    pub fn after(&self, id: NodeId) -> Vec<(NodeId, Vec<Name>)> {
        let later = self.table.range((std::ops::Bound::Excluded(id), std::ops::Bound::Unbounded));
        later.take(256).map(|(&id, node)| (id, node.names.clone())).collect()
    }

    pub fn has_name(&self, id: NodeId, name: &Name) -> bool {
        self.get(id).is_ok_and(|node| node.names.binary_search(name).is_ok())
    }

    /// Counts one lookup, and returns the id and generation. A file from `O_TMPFILE` has no name.
    pub fn remember(&mut self, seen: &Sighting, name: Option<Name>) -> Result<(NodeId, u32)> {
        let id = self.find(seen).unwrap_or_else(|| {
            let mut id = number(seen.volume, seen.stat.stx_ino);
            while id == 0 || self.table.contains_key(&id) {
                id = id.wrapping_add(1 << 63 | 1 << 40);
            }
            id
        });
        let node = self.insert(id, seen);
        if !node.is(seen) {
            // The number was used again. A new generation makes the kernel drop the old inode.
            (node.kind, node.birth, node.mappable) = (seen.kind(), birth(seen), false);
            node.generation += 1;
            self.directories.pop(&id);
            self.drop_names(id);
        }
        if seen.volume.is_shared() {
            // Another client may have replaced the directory with one of the same number.
            self.directories.pop(&id);
        }
        name.map_or(Ok(()), |name| self.add_name(id, name))?;
        let node = self.get_mut(id)?;
        node.lookups += 1;
        Ok((id, node.generation))
    }

    /// The node of this number, and a descriptor of it, if it is open.
    pub fn find_open(&self, seen: &Sighting) -> Option<(NodeId, Arc<OwnedFd>)> {
        let id = self.find(seen)?;
        Some((id, self.get(id).ok()?.opened.as_ref()?.any_file()?.clone()))
    }

    /// Leaves a node to its open handles, so that a new file with its number gets a node of its own.
    pub fn retire(&mut self, id: NodeId) {
        let Ok(node) = self.get_mut(id) else { return };
        let identity = (node.volume.index, std::mem::replace(&mut node.inode, u64::MAX));
        self.displaced.remove(&identity);
        self.drop_names(id);
    }

    /// Keeps a node, as a lookup does.
    pub fn hold(&mut self, id: NodeId) {
        if let Ok(node) = self.get_mut(id) {
            node.lookups += 1;
        }
    }

    /// Returns the node's pinned descriptor if that was the last lookup, since closing it may be slow.
    pub fn forget(&mut self, id: NodeId, lookups: u64) -> Option<Arc<OwnedFd>> {
        let node = self.get_mut(id).ok()?;
        node.lookups = node.lookups.saturating_sub(lookups);
        let pinned = node.pinned.take_if(|_| node.lookups == 0);
        self.collect(id);
        pinned
    }

    fn collect(&mut self, id: NodeId) {
        let mut candidates = vec![id];
        while let Some(id) = candidates.pop() {
            let unused = id != ROOT && self.get(id).is_ok_and(|node| node.lookups == 0 && node.children == 0);
            let Some(node) = unused.then(|| self.table.remove(&id)).flatten() else { continue };
            self.displaced.remove(&(node.volume.index, node.inode));
            self.directories.pop(&id);
            for name in &node.names {
                if let Ok(parent) = self.get_mut(name.parent) {
                    parent.children -= 1;
                    candidates.push(name.parent);
                }
            }
        }
    }

    pub fn add_name(&mut self, id: NodeId, name: Name) -> Result<()> {
        if self.has_name(id, &name) {
            return Ok(());
        }
        let node = self.get(id)?;
        let is_directory = node.kind == FileType::Directory;
        // Only stale names can put a directory inside itself, and the table must hold no cycle.
        let may_loop = is_directory && (node.children > 0 || name.parent == id);
        if id == ROOT || may_loop && self.chain(name.parent).any(|(ancestor, _)| ancestor == id) {
            return Err(Errno::LOOP);
        }
        self.get_mut(name.parent)?.children += 1;
        if is_directory {
            self.drop_names(id);
        }
        let node = self.get_mut(id)?;
        node.pinned = None;
        node.names.reserve_exact(usize::from(node.names.is_empty()));
        node.names.insert(node.names.partition_point(|known| *known < name), name);
        Ok(())
    }

    fn drop_names(&mut self, id: NodeId) {
        let names = self.get_mut(id).map(|node| std::mem::take(&mut node.names)).unwrap_or_default();
        names.iter().for_each(|name| self.depart(name.parent));
    }

    fn depart(&mut self, parent: NodeId) {
        if let Ok(node) = self.get_mut(parent) {
            node.children -= 1;
            node.departures = node.departures.wrapping_add(1);
            self.collect(parent);
        }
    }

    /// If that was the node's last name, `pin` takes its place.
    pub fn remove_name(&mut self, id: NodeId, name: &Name, pin: Option<&Arc<OwnedFd>>) {
        let Ok(node) = self.get_mut(id) else { return };
        let Ok(index) = node.names.binary_search(name) else { return };
        node.names.remove(index);
        if node.names.is_empty() && node.lookups > 0 {
            node.pinned = pin.cloned();
        }
        if pin.is_some() || node.volume.is_shared() {
            self.directories.pop(&id);
        }
        self.depart(name.parent);
    }

    pub fn pin(&mut self, id: NodeId, file: OwnedFd) {
        if let Ok(node) = self.get_mut(id) {
            node.pinned = Some(Arc::new(file));
        }
    }

    /// A node and those above it, each with its first name.
    fn chain(&self, id: NodeId) -> impl Iterator<Item = (NodeId, Option<&Name>)> {
        let named = |id| (id, self.get(id).ok().and_then(|node| node.names.first()));
        std::iter::successors(Some(named(id)), move |(_, name)| name.map(|name| named(name.parent)))
    }

    /// None if the node, or a directory above it, has no name that we know.
    pub fn path(&self, id: NodeId) -> Option<RelPath> {
        let named = self.chain(id).filter(|&(id, _)| id != ROOT).map(|(_, name)| Some(&name?.bytes[..]));
        let mut names = named.collect::<Option<Vec<_>>>()?;
        names.reverse();
        RelPath::new(names.join(&b'/')).ok()
    }

    pub fn path_of(&self, name: &Name) -> Option<RelPath> {
        self.path(name.parent)?.child(&name.bytes).ok()
    }

    /// The nearest descriptor at or above a node, and the steps down from it, last step first.
    pub fn route(&mut self, mut id: NodeId) -> Result<(Arc<OwnedFd>, Vec<Step>)> {
        let mut steps = Vec::new();
        while id != ROOT {
            if let Some(directory) = self.directories.get(&id) {
                return Ok((directory.clone(), steps));
            }
            let node = self.get(id)?;
            if let Some(file) = node.pinned.as_ref().or_else(|| node.opened.as_ref()?.any_file()) {
                return Ok((file.clone(), steps));
            }
            let name = node.names.first().ok_or(Errno::STALE)?.clone();
            let parent = name.parent;
            steps.push(Step { id, name, departures: self.departures(parent) });
            id = parent;
        }
        Ok((self.root.clone(), steps))
    }

    pub fn kept_directories(&self) -> Vec<Arc<OwnedFd>> {
        self.directories.iter().map(|(_, directory)| directory.clone()).collect()
    }

    pub fn keep_directory(&mut self, id: NodeId, directory: &Arc<OwnedFd>) {
        self.directories.put(id, directory.clone());
    }
}
