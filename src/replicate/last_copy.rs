//! Files that a policy has moved to the target. They are the only copy, so a mirror spares them.
//!
//! Such a file carries a mark, which is looked for before another file replaces it and before it is
//! removed. A copy whose ctime is still the recorded one has none. So a marked copy's record gets a
//! ctime that matches no real one.

use super::pass::Pass;
use super::plan::{is_ours, is_same_file};
use super::reconcile::Look;
use crate::catalogue::{MARKED, Record, Trust};
use crate::path::RelPath;
use crate::scan::Row;
use crate::store::{Entry, Error, Fault, Kind, Result, Stat, unless_absent};
use crate::stub::mark_of;

pub fn marked(stat: Stat) -> Stat {
    Stat { ctime: MARKED, ..stat }
}

impl Pass<'_> {
    /// Whether a policy is moving this very file here, so that its mark must stay.
    pub fn is_being_moved(&self, original: &Entry, copy: &Entry) -> bool {
        mark_of(copy).is_some() && self.connection.target.same_mtime(original.stat.mtime, copy.stat.mtime)
    }

    /// A new file must not replace what a policy moved to its name, since that is the only copy.
    pub fn spare_last_copy(&self, look: &Look) -> Result<()> {
        let (Some(source), Some(target)) = (&look.source, &look.target) else { return Ok(()) };
        let traits = &self.connection.target;
        let is_plain_copy = look.record.as_ref().is_some_and(|record| {
            // On a bucket the stat may be the record's own.
            (!traits.metered && is_as_written(record, target))
                || (is_same_file(source, &record.source) && is_ours(record, target))
        });
        let is_that_file = source.size == target.size && traits.same_mtime(source.mtime, target.mtime);
        if target.kind != Kind::File || is_plain_copy || is_that_file || !self.has_mark(&look.path)? {
            return Ok(());
        }
        let cause = "a policy moved another file to that name on the target. Rename either";
        Err(Error::new(Fault::Conflict, format!("cannot copy {}: {cause}", look.path)))
    }

    pub fn is_last_copy(&self, row: &Row) -> Result<bool> {
        let Some(target) = row.target.stat().filter(|target| target.kind == Kind::File) else { return Ok(false) };
        Ok(!row.record.as_ref().is_some_and(|record| is_as_written(record, target)) && self.has_mark(&row.path)?)
    }

    fn has_mark(&self, path: &RelPath) -> Result<bool> {
        Ok(unless_absent(self.engine.target.describe(path))?.is_some_and(|entry| mark_of(&entry).is_some()))
    }
}

/// Marking moves only the ctime, which the reply to a bucket's write does not give. Recovery records
/// whatever it finds, marked or not.
fn is_as_written(record: &Record, target: &Stat) -> bool {
    record.trust > Trust::Unproven
        && record.target.ctime.is_some()
        && record.target.ctime == target.ctime
        && target.same_version(&record.target)
}
