//! Keeps two threads from writing the same part of the target at once.
//!
//! A claim is waited for only briefly. The loser defers its work, so claims cannot deadlock and no
//! thread is parked behind a long copy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::path::{RelPath, fold_case};
use crate::store::Traits;

const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub enum Reach {
    Entry,
    Subtree,
}

#[derive(Default)]
pub struct Claims {
    held: Mutex<Held>,
    released: Condvar,
}

#[derive(Default)]
struct Held {
    entries: BTreeSet<RelPath>,
    subtrees: BTreeSet<RelPath>,
    /// With the name under which each is being copied.
    inodes: BTreeMap<u64, RelPath>,
}

pub struct Claim<'a> {
    claims: &'a Claims,
    reach: Reach,
    path: RelPath,
    inode: Option<u64>,
}

pub fn as_target_sees(target: &Traits, path: &RelPath) -> RelPath {
    let folded = target.folds_case.then(|| RelPath::new(fold_case(path.as_bytes())).ok());
    folded.flatten().unwrap_or_else(|| path.clone())
}

impl Held {
    fn try_take(&mut self, reach: Reach, path: &RelPath) -> bool {
        match reach {
            Reach::Entry => !self.subtrees.iter().any(|tree| tree.contains(path)) && self.entries.insert(path.clone()),
            Reach::Subtree => {
                !self.subtrees.iter().any(|tree| tree.overlaps(path))
                    && !self.entries.iter().any(|entry| path.contains(entry))
                    && self.subtrees.insert(path.clone())
            }
        }
    }
}

impl Claims {
    pub fn entries_beneath(&self, directory: &RelPath) -> Vec<RelPath> {
        self.held.lock().entries.range(directory.descendants()).cloned().collect()
    }

    pub fn name_of(&self, inode: u64) -> Option<RelPath> {
        self.held.lock().inodes.get(&inode).cloned()
    }

    pub fn take(&self, reach: Reach, target: &Traits, path: &RelPath) -> Option<Claim<'_>> {
        let path = as_target_sees(target, path);
        self.wait_for(|held| held.try_take(reach, &path)).then(|| Claim { claims: self, reach, path, inode: None })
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
    pub fn include_inode(&mut self, number: u64, name: &RelPath) -> bool {
        let is_taken = self
            .claims
            .wait_for(|held| !held.inodes.contains_key(&number) && held.inodes.insert(number, name.clone()).is_none());
        self.inode = is_taken.then_some(number);
        is_taken
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut held = self.claims.held.lock();
        match self.reach {
            Reach::Entry => held.entries.remove(&self.path),
            Reach::Subtree => held.subtrees.remove(&self.path),
        };
        self.inode.and_then(|number| held.inodes.remove(&number));
        self.claims.released.notify_all();
    }
}
