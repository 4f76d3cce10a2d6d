//! One item of the pending set.

use std::fmt;
use std::sync::OnceLock;
use std::time::Instant;

use super::keeps::{Keep, newest};
use crate::path::RelPath;

/// The order of work that every gate waits for.
pub const FIRST: u64 = 0;
/// The order of work that no gate waits for.
pub const BACKGROUND: u64 = u64::MAX;

/// What a pending region asks for, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scan {
    /// Something was renamed to here. If it is a directory, it is compared with the catalogue.
    Arrival,
    /// The source against the catalogue: a catch-up.
    Source,
    /// The target too, so that damage is repaired and Target Match applies.
    TwoWay,
}

/// Each lane has its own threads, so that nothing small or live waits behind bulk work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Quick,
    Large,
    Scan,
    /// Large files that a scan found.
    Bulk,
}

#[derive(Clone, Debug)]
pub struct Work {
    pub path: RelPath,
    /// Set for a pending region.
    pub scan: Option<Scan>,
    /// Its place among all hints. Work that derives from it inherits this, so a gate waits for both.
    pub order: u64,
    pub since: Instant,
    pub lane: Lane,
    /// It comes from capture alone, so nothing suggests that the target differs from the catalogue.
    pub hinted: bool,
    pub witnessed: bool,
    pub hot: bool,
    pub appended: bool,
    pub deferrals: u32,
    pub attempts: u32,
    pub failure: Option<String>,
    /// Old names that stay on the target until this work is durable.
    pub keeps: Vec<Keep>,
    /// The last keep that was issued when its removal first had to wait.
    pub first_refused: OnceLock<u64>,
}

impl fmt::Display for Work {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scan, hinted, witnessed, keeps, .. } = self;
        write!(formatter, "scan {scan:?}, hinted {hinted}, witnessed {witnessed}, {} keeps", keeps.len())
    }
}

impl Work {
    pub fn new(path: RelPath, scan: Option<Scan>, order: u64) -> Self {
        Self {
            path,
            scan,
            order,
            since: Instant::now(),
            lane: Lane::Quick,
            hinted: false,
            witnessed: false,
            hot: false,
            appended: false,
            deferrals: 0,
            attempts: 0,
            failure: None,
            keeps: Vec::new(),
            first_refused: OnceLock::new(),
        }
    }

    /// Work that must be done before this counts as done.
    pub fn derive(&self, path: RelPath, scan: Option<Scan>) -> Self {
        Self {
            since: self.since,
            witnessed: self.witnessed,
            keeps: self.lasting_keeps(),
            ..Self::new(path, scan, self.order)
        }
    }

    pub fn lasting_keeps(&self) -> Vec<Keep> {
        self.keeps.iter().filter(|keep| !keep.is_guess).cloned().collect()
    }

    /// Takes in what was asked for earlier, at the same path.
    pub fn absorb(&mut self, earlier: Self) {
        if earlier.order != BACKGROUND {
            self.since = self.since.min(earlier.since);
        }
        self.scan = self.scan.max(earlier.scan);
        self.order = self.order.min(earlier.order);
        self.hinted &= earlier.hinted;
        self.witnessed |= earlier.witnessed;
        self.appended &= earlier.appended;
        self.attempts = self.attempts.max(earlier.attempts);
        self.failure = self.failure.take().or(earlier.failure);
        self.first_refused = earlier.first_refused;
        self.keeps.extend(earlier.keeps);
        self.keeps = newest(std::mem::take(&mut self.keeps));
    }
}
