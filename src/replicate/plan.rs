//! Decides what one path needs. It is pure: the facts come in, and an action goes out.

use std::fmt;

use super::Overwrite;
use crate::catalogue::{Record, Trust};
use crate::path::RelPath;
use crate::store::{Kind, Stat, Traits};

/// One path, as it is now. `None` is proven absence.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub source: Option<&'a Stat>,
    pub record: Option<&'a Record>,
    pub target: Option<&'a Stat>,
    pub twin: Option<&'a Twin>,
}

impl fmt::Display for Facts<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (source, recorded) = (self.source, self.record.map(|record| &record.source));
        for (name, stat) in [("source", source), ("record", recorded), ("target", self.target)] {
            match stat {
                Some(Stat { kind, size, inode, .. }) => {
                    write!(formatter, "[{name} {kind:?} {size} B #{}]", inode.map_or(0, |inode| inode.number))?
                }
                None => write!(formatter, "[no {name}]")?,
            }
        }
        self.twin.map_or(Ok(()), |twin| write!(formatter, "[twin {}]", twin.path))
    }
}

/// Another path at which the source's inode was recorded, and whose copy is still on the target.
#[derive(Clone, Debug)]
pub struct Twin {
    pub path: RelPath,
    pub record: Record,
    pub target: Stat,
    /// The source no longer has the inode under that name.
    pub moved: bool,
}

#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub target: &'a Traits,
    pub may_remove: bool,
    pub remove_foreign: bool,
    pub overwrite: Overwrite,
    /// The source is in doubt: add what is missing and touch nothing else (promise 3).
    pub add_only: bool,
    /// Equal size and mtime are enough to adopt a file. Not so after a crash.
    pub adopt_unread: bool,
    /// Whatever was at the path has had its chance to be moved to its new name.
    pub room_made: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Keep,
    /// Drop the record and leave the target alone.
    Forget,
    /// Remove the target's entry, if the guard agrees.
    Remove,
    /// Another inode has the name now, and the old one may be wanted elsewhere.
    MakeRoom,
    MakeDirectory,
    SetAttributes,
    /// Rename the twin to here, or copy it inside the target where its name must stay.
    Move,
    Link,
    /// Take the target's bytes as they are.
    Adopt,
    /// Compare contents, and send what differs.
    Patch,
    Copy,
    /// The target cannot hold this kind of file.
    LeaveOut,
    Conflict(&'static str),
}

/// The quick test that lets a scan pass over nearly every file.
pub fn is_unchanged(source: &Stat, record: &Record, target: Option<&Stat>) -> bool {
    record.trust == Trust::Settled
        && source.same_version(&record.source)
        && target.is_some_and(|target| target.same_version(&record.target))
}

/// Whether the target still has what we put there, whatever was done to its attributes.
pub fn is_ours(record: &Record, target: &Stat) -> bool {
    let recorded = &record.target;
    if target.is_directory() || recorded.is_directory() {
        return target.is_directory() == recorded.is_directory();
    }
    if target.etag.is_some() && (target.inode.is_none() || target.inode != recorded.inode) {
        return target.etag == recorded.etag;
    }
    // We may have been writing to it, under this name or another.
    let is_open_to_change = record.trust <= Trust::Unproven
        || (recorded.hard_linked && target.inode.is_some() && target.inode == recorded.inode);
    target.kind == recorded.kind
        && (is_open_to_change || (target.size, target.mtime) == (recorded.size, recorded.mtime))
}

pub fn is_replaced(source: &Stat, record: &Record) -> bool {
    source.inode.zip(record.source.inode).is_some_and(|(now, then)| now != then)
}

/// Whether a record describes the same file. Without a birth time, the number needs more beside it.
pub fn is_same_file(source: &Stat, recorded: &Stat) -> bool {
    let alike = source.is_directory() || (source.size, source.mtime) == (recorded.size, recorded.mtime);
    source.kind == recorded.kind
        && source.inode == recorded.inode
        && source.inode.is_some_and(|inode| inode.birth.is_some() || alike)
}

pub fn plan(facts: Facts<'_>, rules: Rules<'_>) -> Action {
    let Facts { source, record, target, .. } = facts;
    let ours = record.zip(target).is_some_and(|(record, target)| is_ours(record, target));
    let Some(source) = source else {
        return match target {
            _ if rules.add_only => Action::Keep,
            Some(_) if rules.remove_foreign || (ours && rules.may_remove) => Action::Remove,
            _ if record.is_some() && !ours => Action::Forget,
            _ => Action::Keep,
        };
    };
    if !rules.target.holds(source.kind) {
        return if ours && rules.may_remove && !rules.add_only { Action::Remove } else { Action::LeaveOut };
    }
    if let Some(target) = target {
        if rules.add_only || !may_overwrite(source, target, rules) {
            return Action::Keep;
        }
        if ours && !rules.room_made && record.is_some_and(|record| is_replaced(source, record)) {
            return Action::MakeRoom;
        }
        if target.kind != source.kind {
            if !ours && !rules.remove_foreign {
                return Action::Conflict("the target has something of another type there, which we did not put there");
            }
            if target.is_directory() && !rules.may_remove {
                return Action::Conflict("the target has a directory there, which this migration may not remove");
            }
            if target.is_directory() || source.is_directory() {
                return Action::Remove;
            }
        }
    }
    if source.is_directory() { plan_directory(source, facts, rules) } else { plan_file(source, facts, rules) }
}

fn may_overwrite(source: &Stat, target: &Stat, rules: Rules<'_>) -> bool {
    match rules.overwrite {
        _ if source.is_directory() && target.is_directory() => true,
        Overwrite::Always => true,
        Overwrite::IfNewer => source.mtime > target.mtime && !rules.target.same_mtime(source.mtime, target.mtime),
        Overwrite::IfSizeDiffers => (source.kind, source.size) != (target.kind, target.size),
        Overwrite::Never => false,
    }
}

fn plan_directory(source: &Stat, facts: Facts<'_>, rules: Rules<'_>) -> Action {
    let can_move = rules.target.renames && rules.may_remove && facts.twin.is_some_and(|twin| twin.moved);
    match (facts.record.filter(|record| record.source.is_directory()), facts.target) {
        (Some(record), Some(target)) if is_unchanged(source, record, Some(target)) => Action::Keep,
        (Some(_), Some(_)) => Action::SetAttributes,
        (_, None) if can_move => Action::Move,
        _ => Action::MakeDirectory,
    }
}

fn plan_file(source: &Stat, facts: Facts<'_>, rules: Rules<'_>) -> Action {
    let Facts { record, target, twin, .. } = facts;
    let replaced = record.is_some_and(|record| is_replaced(source, record));
    let has_own_copy = record.is_some() && target.is_some() && !replaced;
    if let Some(twin) = twin {
        if twin.moved && !has_own_copy {
            return Action::Move;
        }
        let recorded = &twin.record.source;
        let worth_linking = if has_own_copy {
            source.same_version(recorded) && target.is_some_and(|target| target.inode != twin.target.inode)
        } else {
            (source.size, source.mtime) == (recorded.size, recorded.mtime)
        };
        if !twin.moved && source.hard_linked && rules.target.hard_links && worth_linking {
            return Action::Link;
        }
    }
    let Some(target) = target.filter(|target| target.kind == source.kind) else { return Action::Copy };
    let looks_alike = source.size == target.size && rules.target.same_mtime(source.mtime, target.mtime);
    match record {
        Some(record) if is_unchanged(source, record, Some(target)) => Action::Keep,
        Some(record) if record.trust == Trust::Lost => Action::Copy,
        // The copy's other names belong to the old inode.
        Some(_) if replaced && target.hard_linked => Action::Copy,
        Some(record) if target.same_version(&record.target) => Action::Patch,
        None if looks_alike && rules.adopt_unread => Action::Adopt,
        _ if looks_alike || (source.kind == Kind::File && !rules.target.metered) => Action::Patch,
        _ => Action::Copy,
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::*;
    use crate::store::Inode;

    const FULL: Traits = Traits {
        mtime_step: 1,
        modes: true,
        owners: true,
        xattrs: true,
        symlinks: true,
        hard_links: true,
        special_files: true,
        devices: false,
        folds_case: false,
        renames: true,
        directory_times_move: true,
        shared: false,
        distant: false,
        metered: false,
        flush_rearms_ctime: true,
        tick: 1,
        parallelism: 1,
    };
    const SYNC: Rules<'_> = Rules {
        target: &FULL,
        may_remove: false,
        remove_foreign: false,
        overwrite: Overwrite::Always,
        add_only: false,
        adopt_unread: true,
        room_made: true,
    };
    const LIVE: Rules<'_> = Rules { may_remove: true, ..SYNC };
    const MATCH: Rules<'_> = Rules { remove_foreign: true, ..LIVE };

    fn stat(kind: Kind, number: u64, mtime: i128) -> Stat {
        Stat {
            kind,
            size: 5,
            mtime,
            ctime: Some(mtime),
            inode: Some(Inode { volume: 0, number, birth: Some(1) }),
            ..Stat::default()
        }
    }

    fn settled(stat: &Stat) -> Record {
        Record::new(stat.clone(), stat.clone(), Trust::Settled)
    }

    #[test]
    fn each_state_of_a_path_gets_its_action() {
        let (file, newer, other) = (stat(Kind::File, 1, 10), stat(Kind::File, 1, 20), stat(Kind::File, 2, 20));
        let (directory, link, device) =
            (stat(Kind::Directory, 3, 10), stat(Kind::Symlink, 4, 10), stat(Kind::CharDevice, 5, 10));
        let (copied, made) = (settled(&file), settled(&directory));
        let (unsettled, lost) =
            (Record { trust: Trust::Unsettled, ..settled(&file) }, Record { trust: Trust::Lost, ..settled(&file) });
        let foreign = Conflict("the target has something of another type there, which we did not put there");
        let unremovable = Conflict("the target has a directory there, which this migration may not remove");
        let cases = [
            ("new", Some(&file), None, None, SYNC, Copy),
            ("unchanged", Some(&file), Some(&copied), Some(&file), SYNC, Keep),
            ("unsettled", Some(&file), Some(&unsettled), Some(&file), SYNC, Patch),
            ("lost by the disk", Some(&file), Some(&lost), Some(&file), SYNC, Copy),
            ("modified", Some(&newer), Some(&copied), Some(&file), SYNC, Patch),
            ("damaged", Some(&file), Some(&copied), Some(&newer), SYNC, Patch),
            ("put there by rsync", Some(&file), None, Some(&file), SYNC, Adopt),
            ("the same after a crash", Some(&file), None, Some(&file), Rules { adopt_unread: false, ..SYNC }, Patch),
            ("replaced", Some(&other), Some(&copied), Some(&file), Rules { room_made: false, ..LIVE }, MakeRoom),
            ("deleted, in a sync", None, Some(&copied), Some(&file), SYNC, Keep),
            ("deleted, live", None, Some(&copied), Some(&file), LIVE, Remove),
            ("deleted, and rewritten by another", None, Some(&copied), Some(&newer), LIVE, Forget),
            ("foreign, live", None, None, Some(&file), LIVE, Keep),
            ("foreign, with Target Match", None, None, Some(&file), MATCH, Remove),
            (
                "deleted from a doubtful source",
                None,
                Some(&copied),
                Some(&file),
                Rules { add_only: true, ..MATCH },
                Keep,
            ),
            (
                "rewritten on a doubtful source",
                Some(&other),
                Some(&copied),
                Some(&file),
                Rules { add_only: true, ..LIVE },
                Keep,
            ),
            ("a foreign file in the way", Some(&link), None, Some(&file), LIVE, foreign),
            ("our file in the way", Some(&directory), Some(&copied), Some(&file), SYNC, Remove),
            ("our directory in the way", Some(&file), Some(&made), Some(&directory), SYNC, unremovable),
            ("older", Some(&file), None, Some(&newer), Rules { overwrite: Overwrite::IfNewer, ..SYNC }, Keep),
            ("too exotic", Some(&device), None, None, SYNC, LeaveOut),
        ];
        for (name, source, record, target, rules, expected) in cases {
            assert_eq!(plan(Facts { source, record, target, twin: None }, rules), expected, "{name}");
        }
    }

    #[test]
    fn a_known_inode_under_a_new_name_is_moved_or_linked() {
        let action = |source: &Stat, moved, rules| {
            let twin = Twin { path: RelPath::root(), record: settled(source), target: source.clone(), moved };
            plan(Facts { source: Some(source), record: None, target: None, twin: Some(&twin) }, rules)
        };
        let (file, directory) = (stat(Kind::File, 1, 10), stat(Kind::Directory, 2, 10));
        assert_eq!(action(&file, true, SYNC), Move);
        assert_eq!(action(&Stat { hard_linked: true, ..file }, false, SYNC), Link);
        assert_eq!(action(&directory, true, LIVE), Move);
        assert_eq!(action(&directory, true, SYNC), MakeDirectory);
    }

    #[test]
    fn a_reused_inode_number_is_not_the_same_file() {
        let with_birth =
            |birth, mtime| Stat { inode: Some(Inode { volume: 0, number: 1, birth }), mtime, ..Stat::default() };
        assert!(!is_same_file(&with_birth(Some(2), 1), &with_birth(Some(1), 1)));
        assert!(!is_same_file(&with_birth(None, 2), &with_birth(None, 1)));
        assert!(is_same_file(&with_birth(Some(1), 2), &with_birth(Some(1), 1)));
    }
}
