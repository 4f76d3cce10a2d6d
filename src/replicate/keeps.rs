//! Old names that must stay on the target until their new names are durable.
//!
//! A rename puts a [`Keep`] on the old name and hands it to the work for the new one. The name is
//! free again when the last holder lets go.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use crate::path::RelPath;

/// Ordered by age.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Keep {
    number: Arc<u64>,
    /// It ends with one scan, since what that hands on or fails at may have nothing to do with the old name.
    pub is_guess: bool,
}

impl Keep {
    fn new(number: Arc<u64>) -> Self {
        Self { number, is_guess: false }
    }

    pub fn into_guess(self) -> Self {
        Self { is_guess: true, ..self }
    }
}

/// Enough for any chain of renames that can still save a transfer.
const MOST_HELD: usize = 8;

/// Bounds what one piece of work holds.
pub fn newest(mut keeps: Vec<Keep>) -> Vec<Keep> {
    keeps.sort_by(|one, other| other.cmp(one));
    keeps.dedup();
    keeps.truncate(MOST_HELD);
    keeps
}

#[derive(Default)]
pub struct Keeps {
    by_path: BTreeMap<RelPath, Vec<Weak<u64>>>,
    issued: u64,
    prune_at: usize,
}

impl Keeps {
    pub fn issue(&mut self, path: RelPath) -> Keep {
        self.issued += 1;
        let keep = Keep::new(Arc::new(self.issued));
        self.extend(path, &keep);
        keep
    }

    /// Makes `keep` hold one more name.
    pub fn extend(&mut self, path: RelPath, keep: &Keep) {
        if self.by_path.len() >= self.prune_at {
            self.by_path.retain(|_, keeps| keeps.iter().any(|keep| keep.strong_count() > 0));
            self.prune_at = (self.by_path.len() * 2).max(256);
        }
        let keeps = self.by_path.entry(path).or_default();
        keeps.retain(|keep| keep.strong_count() > 0);
        keeps.push(Arc::downgrade(&keep.number));
    }

    pub fn on(&self, path: &RelPath) -> impl Iterator<Item = Keep> + use<'_> {
        self.by_path.get(path).into_iter().flatten().filter_map(Weak::upgrade).map(Keep::new)
    }

    pub fn any_above(&self, path: &RelPath) -> bool {
        path.ancestors().skip(1).any(|above| self.on(&above).next().is_some())
    }

    /// Only renames later than the remover's own count, so that a cycle of renames cannot deadlock.
    /// Nor do those after its first refusal: they move files that came later, and may never end.
    pub fn forbid_removal(&self, path: &RelPath, own: &[Keep], first_refused: &OnceLock<u64>) -> bool {
        let beneath = self.by_path.range(path.descendants()).map(|(path, _)| path.clone());
        let counted =
            own.iter().max().map_or(0, |keep| *keep.number + 1)..=first_refused.get().copied().unwrap_or(u64::MAX);
        let forbidden = !self.by_path.is_empty()
            && path.ancestors().chain(beneath).any(|path| self.on(&path).any(|keep| counted.contains(&keep.number)));
        if forbidden {
            first_refused.get_or_init(|| self.issued);
        }
        forbidden
    }
}
