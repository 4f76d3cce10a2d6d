//! Keeps two threads from writing the same part of the target at once.
//!
//! A worker waits for a claim only briefly, and then defers its work. So claims cannot deadlock, and
//! no thread is parked behind a long copy. Recovery insists, and the copy yields.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::path::{RelPath, fold_case};
use crate::store::{Inode, Traits};

const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub enum Reach {
    Entry,
    Subtree,
}

/// The number, then the volume.
type InodeKey = (u64, u64);

#[derive(Default)]
pub struct Claims {
    held: Mutex<Held>,
    released: Condvar,
}

#[derive(Default)]
struct Held {
    /// Paths as the target sees them, with their spelling at the source.
    entries: BTreeMap<RelPath, RelPath>,
    subtrees: BTreeSet<RelPath>,
    /// With the name under which each is being copied.
    inodes: BTreeMap<InodeKey, RelPath>,
    wanted: Vec<RelPath>,
}

pub struct Claim<'a> {
    claims: &'a Claims,
    reach: Reach,
    path: RelPath,
    inode: Option<InodeKey>,
}

pub fn as_target_sees(target: &Traits, path: &RelPath) -> RelPath {
    let folded = target.folds_case.then(|| RelPath::new(fold_case(path.as_bytes())).ok());
    folded.flatten().unwrap_or_else(|| path.clone())
}

impl Held {
    fn try_take(&mut self, reach: Reach, path: &RelPath, spelling: &RelPath) -> bool {
        match reach {
            Reach::Entry => {
                !self.subtrees.iter().any(|tree| tree.contains(path))
                    && !self.entries.contains_key(path)
                    && self.entries.insert(path.clone(), spelling.clone()).is_none()
            }
            Reach::Subtree => {
                !self.subtrees.iter().any(|tree| tree.overlaps(path))
                    && !self.entries.keys().any(|entry| path.contains(entry))
                    && self.subtrees.insert(path.clone())
            }
        }
    }
}

impl Claims {
    pub fn entries_beneath(&self, target: &Traits, directory: &RelPath) -> Vec<RelPath> {
        let beneath = as_target_sees(target, directory).descendants();
        self.held.lock().entries.range(beneath).map(|(_, spelling)| spelling.clone()).collect()
    }

    pub fn names_of(&self, number: u64) -> Vec<RelPath> {
        self.held.lock().inodes.range((number, 0)..=(number, u64::MAX)).map(|(_, name)| name.clone()).collect()
    }

    pub fn take(&self, reach: Reach, target: &Traits, spelling: &RelPath) -> Option<Claim<'_>> {
        let path = as_target_sees(target, spelling);
        let is_taken = self.wait_for(|held| held.try_take(reach, &path, spelling));
        is_taken.then(|| Claim { claims: self, reach, path, inode: None })
    }

    /// As `take`, but asks the copies that are in the way to yield if it fails.
    pub fn insist(&self, reach: Reach, target: &Traits, spelling: &RelPath) -> Option<Claim<'_>> {
        let (claim, path) = (self.take(reach, target, spelling), as_target_sees(target, spelling));
        let wanted = &mut self.held.lock().wanted;
        wanted.retain(|other| *other != path);
        wanted.extend(claim.is_none().then_some(path));
        claim
    }

    pub fn must_yield(&self, target: &Traits, path: &RelPath) -> bool {
        self.held.lock().wanted.iter().any(|wanted| wanted.contains(&as_target_sees(target, path)))
    }

    fn wait_for(&self, mut try_take: impl FnMut(&mut Held) -> bool) -> bool {
        let mut held = self.held.lock();
        let mut deadline = None;
        while !try_take(&mut held) {
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
            if self.released.wait_until(&mut held, deadline).timed_out() {
                return false;
            }
        }
        true
    }
}

impl Claim<'_> {
    /// Takes in every other name of the source's file, even one that it gets while it is being copied.
    pub fn include_inode(&mut self, inode: Inode, name: &RelPath) -> bool {
        let key = (inode.number, inode.volume);
        let take = |held: &mut Held| !held.inodes.contains_key(&key) && held.inodes.insert(key, name.clone()).is_none();
        let is_taken = self.claims.wait_for(take);
        self.inode = is_taken.then_some(key);
        is_taken
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut held = self.claims.held.lock();
        match self.reach {
            Reach::Entry => held.entries.remove(&self.path).is_some(),
            Reach::Subtree => held.subtrees.remove(&self.path),
        };
        self.inode.and_then(|key| held.inodes.remove(&key));
        self.claims.released.notify_all();
    }
}
