//! Turns events, with their renames already paired, into as few hints as say the same.
//!
//! The first write to a file and every close are passed on at once. Further writes to a file that
//! stays open are passed on once a beat. So is a new, empty file of which nothing more is heard.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Skip;
use super::inbox::Change;
use super::walker::{Gaps, open_directory};
use crate::capture::{Drain, Hint};
use crate::path::RelPath;

const BEAT: Duration = Duration::from_millis(50);

/// A file that may be open for writing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Open {
    JustMade,
    /// Made before the last beat.
    Made,
    /// Every write so far has had its hint.
    Reported,
    Written,
}

pub struct Translator {
    root: PathBuf,
    skip: Skip,
    gaps: Arc<Mutex<Gaps>>,
    open: BTreeMap<RelPath, Open>,
    last_beat: Instant,
    hints: Vec<Hint>,
    /// Directories that need watches, and then a region.
    pub unwatched: Vec<RelPath>,
}

impl Translator {
    pub fn new(root: PathBuf, skip: Skip, gaps: Arc<Mutex<Gaps>>) -> Self {
        Self {
            root,
            skip,
            gaps,
            open: BTreeMap::new(),
            last_beat: Instant::now(),
            hints: Vec::new(),
            unwatched: Vec::new(),
        }
    }

    /// Half of a rename is a move into or out of the watched tree.
    pub fn event(&mut self, change: Change, path: RelPath) {
        match change {
            Change::DirectoryMade => self.directory_arrived(path),
            Change::MovedTo(_) if self.is_directory(&path) => self.directory_arrived(path),
            Change::MovedTo(_) | Change::Closed => {
                self.open.remove(&path);
                self.push(written(path, false));
            }
            Change::Made
                if self.look(&path).is_none_or(|file| file.is_file() && file.nlink() == 1 && file.len() == 0) =>
            {
                self.track(path, Open::JustMade);
            }
            Change::Made => self.push(Hint::Changed(path)),
            Change::Attributes => {
                // It may have become readable.
                if self.gaps.lock().has_failed(&path) {
                    self.unwatched.push(path.clone());
                }
                self.push(Hint::Changed(path));
            }
            Change::Modified => match self.open.get_mut(&path) {
                Some(state @ (Open::Reported | Open::Written)) => *state = Open::Written,
                _ => {
                    self.track(path.clone(), Open::Reported);
                    self.push(written(path, true));
                }
            },
            Change::Deleted | Change::MovedFrom(_) => {
                self.leave(&path);
                self.push(Hint::Removed(path));
            }
        }
    }

    pub fn rename(&mut self, from: RelPath, to: RelPath) {
        // What is owed goes out under the old name, which the rename then carries along.
        for (path, state) in self.leave(&from) {
            self.hints.extend(owed(path, state));
        }
        self.open.remove(&to);
        // notify drops the watches of a directory that moves.
        if self.is_directory(&to) && !(self.skip)(&to) {
            self.unwatched.push(to.clone());
        }
        self.push(Hint::Renamed { from, to });
    }

    /// `from` is gone, and may now be somewhere in one of the directories.
    pub fn rename_into(&mut self, from: &RelPath, directories: Vec<RelPath>) {
        self.leave(from);
        self.hints.extend(directories.into_iter().map(|into| Hint::MayHaveMoved { from: from.clone(), into }));
    }

    /// Returns once any rename that is under way in the directory has queued both its events: they
    /// are queued under the directory's lock, which reading it must wait for.
    pub fn outwait_renames_in(&self, directory: &RelPath) {
        if let Ok(mut entries) = open_directory(&self.root.join(directory.as_path())) {
            entries.read();
        }
    }

    pub fn region(&mut self, path: RelPath) {
        self.push(Hint::Region { path, witnessed: false });
    }

    pub fn next_beat(&self) -> Option<Instant> {
        (!self.open.is_empty()).then(|| self.last_beat + BEAT)
    }

    pub fn beat_if_due(&mut self) {
        if self.next_beat().is_some_and(|due| due <= Instant::now()) {
            self.last_beat = Instant::now();
            self.open.retain(|_, state| *state != Open::Reported);
            self.pay(|state| state != Open::JustMade);
            self.open.values_mut().filter(|state| **state == Open::JustMade).for_each(|state| *state = Open::Made);
        }
    }

    pub fn drain(&mut self, depth: Drain) {
        self.pay(|state| depth == Drain::Writes || state != Open::Written);
    }

    /// The hints so far, each change to a file with several names followed by a hint for the rest.
    pub fn take_hints(&mut self) -> Vec<Hint> {
        let mut hints = Vec::with_capacity(self.hints.len());
        for hint in std::mem::take(&mut self.hints) {
            let file = match &hint {
                Hint::Changed(path) | Hint::Written { path, .. } => self.look(path),
                _ => None,
            };
            hints.push(hint);
            hints.extend(
                file.filter(|file| !file.is_dir() && file.nlink() > 1).map(|file| Hint::Linked { inode: file.ino() }),
            );
        }
        hints
    }

    fn directory_arrived(&mut self, path: RelPath) {
        if (self.skip)(&path) { self.push(Hint::Changed(path)) } else { self.unwatched.push(path) }
    }

    fn push(&mut self, hint: Hint) {
        let supersedes = |last: &mut Hint| match (&*last, &hint) {
            (Hint::Changed(earlier) | Hint::Written { path: earlier, .. }, Hint::Written { path, .. }) => {
                earlier == path
            }
            (last, hint) => last == hint && !matches!(hint, Hint::Renamed { .. }),
        };
        self.hints.pop_if(supersedes);
        self.hints.push(hint);
    }

    fn track(&mut self, path: RelPath, state: Open) {
        if self.open.is_empty() {
            self.last_beat = Instant::now();
        }
        self.open.insert(path, state);
    }

    fn pay(&mut self, is_due: impl Fn(Open) -> bool) {
        for (path, state) in self.open.iter_mut().filter(|(_, state)| **state != Open::Reported && is_due(**state)) {
            self.hints.extend(owed(path.clone(), std::mem::replace(state, Open::Reported)));
        }
    }

    /// Forgets all that is known at and beneath a path, and returns the open files there.
    fn leave(&mut self, top: &RelPath) -> Vec<(RelPath, Open)> {
        self.gaps.lock().forget(top);
        let mut left: Vec<_> = self.open.extract_if(top.descendants(), |_, _| true).collect();
        left.extend(self.open.remove_entry(top));
        left
    }

    fn look(&self, path: &RelPath) -> Option<Metadata> {
        self.root.join(path.as_path()).symlink_metadata().ok()
    }

    /// If it has moved on already, its next event will tell.
    fn is_directory(&self, path: &RelPath) -> bool {
        match self.root.join(path.as_path()).symlink_metadata() {
            Ok(found) => found.is_dir(),
            // What cannot be looked at gets the treatment that covers both kinds.
            Err(cause) => cause.kind() != std::io::ErrorKind::NotFound,
        }
    }
}

fn written(path: RelPath, hot: bool) -> Hint {
    Hint::Written { path, hot, appended: false }
}

fn owed(path: RelPath, state: Open) -> Option<Hint> {
    match state {
        Open::JustMade | Open::Made => Some(Hint::Changed(path)),
        Open::Written => Some(written(path, true)),
        Open::Reported => None,
    }
}
