//! Holds back removals that look like an accident at the source (promises 1 and 3).
//!
//! A hold stores no work. Confirming it marks it, and the scan that follows finds the same set again.

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::pass::Pass;
use super::removal::{Doomed, Toll};
use super::work::{Scan, Work};
use crate::catalogue::{Cause, Hold, Record};
use crate::path::RelPath;
use crate::scan::run_tasks;
use crate::store::{Result, Stat};

const FREE_REMOVALS: u64 = 100;
const SAMPLE: usize = 20;

pub const WAY_OUT: &str = "Put the source right, or run `livemirror confirm SOURCE`";

#[derive(Default)]
struct Counted {
    doomed: Vec<Doomed>,
    toll: Toll,
    /// Of their paths, in any order.
    digest: u64,
}

/// Why a tree may lack more than the removals that capture saw in it.
pub struct Suspicion {
    pub is_holding: bool,
    is_catching_up: bool,
}

impl Suspicion {
    /// Whether the work vouches for all that is missing beneath its path.
    pub fn clears_tree(&self, work: &Work) -> bool {
        work.witnessed && !self.is_holding && !(work.scan.is_some() && self.is_catching_up)
    }
}

/// Says what is held, and why.
pub fn explain(hold: &Hold) -> String {
    let Hold { path, files, .. } = hold;
    match hold.cause {
        Cause::MassRemoval { .. } => format!(
            "{files} files under {path} went missing from the source unseen, in what may be an accident, so their copies are kept"
        ),
        Cause::NewSource { .. } => format!(
            "the source is not the directory that was mirrored, and is much smaller, so none of the {files} files on the target is removed or overwritten"
        ),
        Cause::LostMount => format!("{path} was a mount point and no longer is, so its copy is kept"),
    }
}

fn is_mass(hold: &Hold) -> bool {
    matches!(hold.cause, Cause::MassRemoval { .. })
}

impl Pass<'_> {
    pub fn is_held(&self, path: &RelPath) -> bool {
        self.engine.manifest.lock().holds.iter().any(|hold| hold.path.overlaps(path))
    }

    pub fn suspicion(&self) -> Suspicion {
        let is_near = |hold: &Hold| !hold.confirmed && is_mass(hold) && hold.path.overlaps(&self.work.path);
        let is_holding = self.engine.manifest.lock().holds.iter().any(is_near);
        Suspicion { is_holding, is_catching_up: !self.engine.state.lock().has_caught_up }
    }

    /// Those that this work, being a scan over them, will have carried out when it is done.
    pub fn confirmed_holds(&self) -> Vec<Hold> {
        if self.work.scan.is_none() {
            return Vec::new();
        }
        let is_covered = |hold: &&Hold| {
            hold.confirmed && self.work.path.contains(&hold.path) && !matches!(hold.cause, Cause::NewSource { .. })
        };
        self.engine.manifest.lock().holds.iter().filter(is_covered).cloned().collect()
    }

    /// Drops these, and any beneath this work that has no copies left to hold.
    pub fn drop_holds(&self, mut spent: Vec<Hold>) -> Result<()> {
        let is_beneath = |hold: &&Hold| is_mass(hold) && self.work.path.contains(&hold.path);
        let holds: Vec<_> = self.engine.manifest.lock().holds.iter().filter(is_beneath).cloned().collect();
        for hold in holds {
            spent.extend(self.engine.catalogue.get(&hold.path)?.is_none().then_some(hold));
        }
        if spent.is_empty() {
            Ok(())
        } else {
            self.engine.amend(|manifest| manifest.holds.retain(|hold| !spent.contains(hold)))
        }
    }

    pub fn move_holds(&self, from: &RelPath, to: &RelPath) -> Result<()> {
        self.engine.amend(|manifest| {
            for hold in manifest.holds.iter_mut().filter(|hold| is_mass(hold)) {
                if let Some(below) = hold.path.below(from) {
                    hold.path = to.join(&below);
                }
            }
        })
    }

    fn hold(&self, hold: Hold) -> Result<()> {
        let is_news = self.engine.amend(|manifest| {
            let is_news = !manifest.holds.contains(&hold);
            manifest.holds.retain(|other| other.path != hold.path || matches!(other.cause, Cause::NewSource { .. }));
            manifest.holds.push(hold.clone());
            is_news
        })?;
        if is_news && self.engine.options.live {
            tracing::warn!(migration = self.engine.name, "{}. {WAY_OUT}", explain(&hold));
        }
        Ok(())
    }

    /// Of removals that no capture witnessed, all found under `scope`, returns those that may go
    /// ahead. `None` means that a wider scan is under way, which must count them with the rest.
    /// `just_added` files do not make the others look fewer.
    pub fn pass_guard(&self, scope: &RelPath, doomed: Vec<Doomed>, just_added: u64) -> Result<Option<Vec<Doomed>>> {
        let engine = self.engine;
        let (single_files, trees): (Vec<_>, Vec<_>) = doomed.into_iter().partition(|doomed| doomed.is_file);
        let counted = self.count_all(trees, Counted::default())?;
        // Looking at each file is needless if the guard would pass them even if all were to go.
        let at_most = Toll { ours: counted.toll.files() + single_files.len() as u64, foreign: 0 };
        let stands_alone = scope.is_root() && engine.manifest.lock().holds.is_empty();
        if stands_alone && (at_most.files() <= FREE_REMOVALS || !self.is_over_half(at_most, just_added)?) {
            return Ok(Some([counted.doomed, single_files].concat()));
        }
        let Counted { mut doomed, toll, digest } = self.count_all(single_files, counted)?;
        let files = toll.files();
        let cause = Cause::MassRemoval { digest: digest ^ files };
        let holds = engine.manifest.lock().holds.clone();
        let confirmed =
            holds.iter().any(|hold| hold.confirmed && hold.path == *scope && (hold.cause == cause || !is_mass(hold)));
        if files > 0 && !confirmed && !engine.options.allow_mass_delete {
            let is_wider = |path: &RelPath| path != scope && path.contains(scope);
            if holds.iter().any(|hold| is_mass(hold) && is_wider(&hold.path)) {
                return Ok(Some(Vec::new()));
            }
            let is_counting = |work: &Work| {
                let counts = work.scan > Some(Scan::Arrival) || (work.scan.is_some() && work.witnessed);
                let may_wait_for_us = work.deferrals > 0 && !self.work.keeps.is_empty();
                counts && work.failure.is_none() && !may_wait_for_us && is_wider(&work.path)
            };
            if engine.state.lock().pending.at_or_above(scope).any(is_counting) {
                return Ok(None);
            }
            // What was held stays so though most of it comes back, new files outnumber it, or a rename splits it.
            let is_standing = |hold: &&Hold| is_mass(hold) && !hold.confirmed;
            let is_the_rest = holds.iter().filter(is_standing).any(|hold| scope.contains(&hold.path));
            let may_be_part = holds.iter().any(|hold| hold.cause == cause || is_standing(&hold));
            if is_the_rest || (files > FREE_REMOVALS && (may_be_part || self.is_over_half(toll, just_added)?)) {
                doomed.sort_by(|one, other| one.path.cmp(&other.path));
                let sample = doomed.iter().take(SAMPLE).map(|doomed| doomed.path.to_string()).collect();
                self.hold(Hold { path: scope.clone(), cause, files, sample, confirmed: false })?;
                return Ok(Some(Vec::new()));
            }
        }
        engine.amend(|manifest| {
            manifest.holds.retain(|hold| {
                !(scope.contains(&hold.path) && (is_mass(hold) || (hold.confirmed && hold.path == *scope)))
            })
        })?;
        Ok(Some(doomed))
    }

    /// Adds those that are still to be removed.
    fn count_all(&self, doomed: Vec<Doomed>, so_far: Counted) -> Result<Counted> {
        let counted = Mutex::new(Ok(so_far));
        run_tasks(self.connection.pace.threads, doomed, |doomed, _| {
            let toll = self.count(&doomed);
            let mut counted = counted.lock();
            match (toll, &mut *counted) {
                (Ok(Some(toll)), Ok(Counted { doomed: all, toll: total, digest })) => {
                    *total = Toll { ours: total.ours + toll.ours, foreign: total.foreign + toll.foreign };
                    *digest ^= xxh3_64(doomed.path.as_bytes());
                    all.push(doomed);
                }
                (Err(error), _) => *counted = Err(error),
                _ => {}
            }
        });
        counted.into_inner()
    }

    fn is_over_half(&self, toll: Toll, just_added: u64) -> Result<bool> {
        let recorded = self.engine.catalogue.totals()?.files;
        let ours_alone = toll.ours > FREE_REMOVALS && toll.ours * 2 > recorded.saturating_sub(just_added);
        Ok(ours_alone || toll.files() * 2 > recorded + toll.foreign)
    }

    /// Whether the path was a mount point and no longer is, which makes its contents unknown.
    pub fn is_lost_mount(&self, path: &RelPath, source: Option<&Stat>, record: Option<&Record>) -> Result<bool> {
        if path.is_root() || !record.is_some_and(|record| record.source.mount_point && record.source.is_directory()) {
            return Ok(false);
        }
        let is_this = |hold: &Hold| hold.path == *path && hold.cause == Cause::LostMount;
        if source.is_some_and(|source| source.mount_point) {
            self.engine.amend(|manifest| manifest.holds.retain(|hold| !is_this(hold)))?;
            return Ok(false);
        }
        if self.engine.manifest.lock().holds.iter().any(|hold| is_this(hold) && hold.confirmed) {
            return Ok(false);
        }
        self.hold(Hold {
            path: path.clone(),
            cause: Cause::LostMount,
            files: 0,
            sample: Vec::new(),
            confirmed: false,
        })?;
        Ok(true)
    }

    pub fn is_beneath_lost_mount(&self, path: &RelPath) -> Result<bool> {
        if !self.engine.manifest.lock().has_mount_points {
            return Ok(false);
        }
        for above in path.ancestors().skip(1).filter(|above| !above.is_root()) {
            let record = self.engine.catalogue.get(&above)?.filter(|record| record.source.mount_point);
            if record.is_some()
                && self.is_lost_mount(&above, self.engine.source.stat(&above)?.as_ref(), record.as_ref())?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
