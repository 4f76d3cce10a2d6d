//! Small new files that reach a distant target together, in one round trip.
//!
//! Each is planned and read as usual. Only its write waits for the others, under its claim.

use std::time::Instant;

use tokio::sync::Semaphore;

use super::claims::Reach;
use super::pass::Pass;
use super::reader::Reader;
use super::reconcile::{Job, Look, Outcome};
use super::transfer::Sent;
use crate::crash_point;
use crate::scan::Row;
use crate::store::{Content, Entry, Kind, Result, SmallFile, Stat, Traits, hash_block};

/// From this size on, the calls that can be in flight fill a connection by themselves.
const LARGEST: u64 = 64 << 10;

const ROOM: u32 = 256;
/// Enough to fill ssh's window. More only take memory.
const MOST_BATCHES: u32 = 16;

/// Bounds the batches under way, which live changes and a stop wait behind.
pub struct Room(Semaphore);

impl Default for Room {
    fn default() -> Self {
        Self(Semaphore::new(ROOM as usize))
    }
}

impl Room {
    /// A bucket makes a request of each file.
    pub fn take(&self, files: usize, target: &Traits) -> impl Sized {
        let share = if target.metered { ROOM.min(files as u32) } else { ROOM / MOST_BATCHES };
        futures::executor::block_on(self.0.acquire_many(share))
    }
}

pub fn is_small(stat: &Stat) -> bool {
    stat.kind == Kind::File && stat.size <= LARGEST && !stat.hard_linked
}

/// The whole file, unless it needs a put of its own.
pub fn read_small(look: &Look, entry: &Entry, reader: &mut Reader<'_>) -> Result<Option<SmallFile>> {
    let size = entry.stat.size;
    let xattr_bytes: usize = entry.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum();
    if !is_small(&entry.stat) || xattr_bytes as u64 > LARGEST || look.target.is_some() || look.record.is_some() {
        return Ok(None);
    }
    if size > 0 && reader.next_data(0)?.is_none_or(|data| data.start > 0 || data.end < size) {
        return Ok(None);
    }
    let mut bytes = vec![0; size as usize];
    reader.read_at(0, &mut bytes)?;
    reader.confirm()?;
    Ok(Some(SmallFile { path: look.path.clone(), entry: entry.clone(), bytes }))
}

impl Pass<'_> {
    /// One outcome for each row, in order. Their intents must have been noted.
    pub fn reconcile_together(&self, rows: Vec<Row>, job: &Job) -> Vec<Result<Outcome>> {
        let (started, job) = (Instant::now(), &Job { intended: true, batches: true, ..job.clone() });
        let (mut outcomes, mut files, mut claims) = (Vec::new(), Vec::new(), Vec::new());
        for row in rows {
            let mut claim = self.claim(Reach::Entry, &row.path);
            outcomes.push(
                match claim.as_mut().map_or(Ok(Outcome::Busy), |claim| self.reconcile_claimed(claim, row, job)) {
                    Ok(Outcome::Batched(file)) => {
                        files.push(*file);
                        claims.push((outcomes.len(), claim));
                        Ok(Outcome::Busy)
                    }
                    outcome => outcome,
                },
            );
        }
        let written = self.engine.target.put_all(&files);
        for ((file, written), (index, _claim)) in files.into_iter().zip(written).zip(claims) {
            let look = Look { path: file.path, source: None, target: None, record: None, presumes_absence: false };
            let written =
                self.writing(&[], || written.inspect_err(|error| self.own_if_arrived(&look, &file.entry.stat, error)));
            outcomes[index] = written.and_then(|written| {
                crash_point::reached("written");
                self.engine.tally.copied(written.bytes_sent);
                let hashes = Some(Vec::from_iter((!file.bytes.is_empty()).then(|| hash_block(&file.bytes))));
                let sent = Sent { target: written.stat, hashes, bytes: Some(written.bytes_sent), mixed: false };
                self.engine.touch(look.path.parent());
                self.record(&look, &file.entry, sent, job, job.flushed_at, started)
            });
        }
        outcomes
    }
}
