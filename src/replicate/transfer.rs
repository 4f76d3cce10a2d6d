//! Sends one file, or as little of it as will do, and records how far the copy can be trusted.

use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::batch::read_small;
use super::engine::is_outage;
use super::last_copy::marked;
use super::pass::Pass;
use super::plan::{Action, is_replaced};
use super::reader::Reader;
use super::reconcile::{Job, Look, Outcome, changed};
use super::work::Lane;
use crate::catalogue::{Intent, Record, Trust};
use crate::crash_point;
use crate::store::{
    BLOCK, BlockHash, Content, Entry, Kind, Nanos, Patch, Put, Result, SECOND, Stat, Written, blocks, gone_is_changed,
    now,
};

/// How long a file must have been still before a flush for its stat to be trusted. It outlasts
/// coarse clocks, and writes that stamp the file before their bytes land.
const QUIET: Nanos = 2 * SECOND;
const FAR_FUTURE: Nanos = 24 * 3600 * SECOND;
/// How long a whole copy is defended against one that changed while it was read (promise 4).
const MIXED_DELAY: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// Above this a file's hashes would take too much memory, so any change but an append copies it all.
const LARGEST_HASHED: u64 = 4 << 40;
/// On a metered target a file rests for a second, plus the time that its upload takes at this rate.
const METERED_RATE: f64 = (1 << 20) as f64;
/// Small enough that progress keeps moving under a low bandwidth limit.
const PROGRESS_STEP: u64 = 64 << 10;
const LONGEST_REST: Duration = Duration::from_secs(600);

/// How the source's bytes differ from the target's.
struct Delta {
    changed: Vec<Range<u64>>,
    /// Of the source, as far as the old size. Unknown after an append to a copy that had none.
    hashes: Option<Vec<BlockHash>>,
    is_append: bool,
}

/// What was done for one file.
pub struct Sent {
    pub target: Stat,
    pub hashes: Option<Vec<BlockHash>>,
    /// `None` if the target's bytes were right already.
    pub bytes: Option<u64>,
    pub mixed: bool,
}

/// The old version is noted too: a target that loses this write and a later removal has it again.
fn intents(look: &Look, new: &Stat, intended: Option<&Stat>) -> Vec<Intent> {
    let versions = look.record.iter().map(|old| &old.target).chain((intended != Some(new)).then_some(new));
    versions.map(|version| Intent::Write { path: look.path.clone(), source: version.clone() }).collect()
}

impl Pass<'_> {
    pub fn send(&self, action: Action, look: &Look, job: &Job, intended: Option<&Stat>) -> Result<Outcome> {
        let (engine, path, started) = (self.engine, &look.path, Instant::now());
        let mut flushed_at = self.flush_if_still(look, job);
        if let (Action::Adopt, Some(target)) = (action, &look.target) {
            flushed_at = if job.flushes { engine.flush_source(Some(std::slice::from_ref(path))) } else { flushed_at };
            let entry = engine.source.describe(path).map_err(gone_is_changed)?;
            if let Some(target) = self.align_attributes(look, &entry, target, intended)? {
                // No open file has kept a policy from moving it meanwhile, and then this is the only copy.
                if !self.connection.source.metered && engine.source.stat(path)?.is_none() {
                    return Err(changed(path));
                }
                return self.record(
                    look,
                    &entry,
                    Sent { target, hashes: None, bytes: None, mixed: false },
                    job,
                    flushed_at,
                    started,
                );
            }
        }
        let opened = if job.flushes {
            let began = now();
            engine.source.open_flushed(path).map(|(entry, content, flushed)| (entry, content, flushed.then_some(began)))
        } else {
            engine.source.open(path).map(|(entry, content)| (entry, content, flushed_at))
        };
        let (entry, content, flushed_at) = opened.map_err(gone_is_changed)?;
        let is_another = look
            .source
            .as_ref()
            .is_some_and(|seen| (seen.inode, seen.hard_linked) != (entry.stat.inode, entry.stat.hard_linked));
        // A name that is replaced faster than it can be planned for is copied as it comes.
        if entry.stat.is_directory() || (is_another && (self.work.deferrals == 0 || entry.stat.hard_linked)) {
            return Err(changed(path));
        }
        let action = if is_another { Action::Copy } else { action };
        let under_way = engine.tally.under_way();
        let account = |bytes: u64| {
            for step in (0..bytes).step_by(PROGRESS_STEP as usize).map(|done| PROGRESS_STEP.min(bytes - done)) {
                engine.throttle.pay(step, || engine.is_stopping());
                if self.work.lane == Lane::Bulk {
                    engine.tally.scanned(0, step);
                } else if self.work.scan.is_some() {
                    under_way.add(step);
                }
            }
            if engine.claims.must_yield(&self.connection.target, path) {
                Err(changed(path))
            } else {
                engine.check_stopping()
            }
        };
        let mut reader = Reader::new(content, entry.stat.size, &account);
        if job.batches
            && intended == Some(&entry.stat)
            && let Some(file) = read_small(look, &entry, &mut reader)?
        {
            return Ok(Outcome::Batched(Box::new(file)));
        }
        let base = look.target.as_ref().filter(|target| action == Action::Patch && target.kind == entry.stat.kind);
        let delta = base.map(|base| self.compare(look, base, &entry, &mut reader, job)).transpose()?.flatten();
        if let (Some(base), Some(delta)) = (base, &delta)
            && delta.changed.is_empty()
            && base.size == entry.stat.size
            && let Some(target) = self.align_attributes(look, &entry, base, intended)?
        {
            reader.tolerate_change = true;
            reader.confirm()?;
            let sent = Sent { target, hashes: delta.hashes.clone(), bytes: None, mixed: reader.changed };
            return self.record(look, &entry, sent, job, flushed_at, started);
        }
        self.writing(&intents(look, &entry.stat, intended), || {
            let sent = self.write(look, &entry, &mut reader, base.zip(delta), job)?;
            crash_point::reached("written");
            engine.tally.copied(sent.bytes.unwrap_or(0));
            let outcome = self.record(look, &entry, sent, job, flushed_at, started);
            engine.touch(path.parent());
            outcome
        })
    }

    /// A store to a mapped page that is already dirty moves no timestamp. Flushing a hot file that
    /// looks still makes the next one visible, and lets the file settle.
    fn flush_if_still(&self, look: &Look, job: &Job) -> Option<Nanos> {
        if job.flushed_at.is_some() || !(job.hot && look.is_still()) || job.appended {
            return job.flushed_at;
        }
        self.engine.flush_source(Some(std::slice::from_ref(&look.path)))
    }

    /// `None` if it is cheaper to copy the file than to find out.
    fn compare(
        &self,
        look: &Look,
        base: &Stat,
        entry: &Entry,
        reader: &mut Reader<'_>,
        job: &Job,
    ) -> Result<Option<Delta>> {
        let (old_size, size) = (base.size, entry.stat.size);
        if entry.stat.kind != Kind::File {
            return Ok(Some(Delta { changed: Vec::new(), hashes: None, is_append: false }));
        }
        let record =
            look.record.as_ref().filter(|record| record.trust > Trust::Unproven && base.same_version(&record.target));
        let known = record.map(|record| self.engine.catalogue.hashes(&look.path, record)).transpose()?.flatten();
        let tail = || Vec::from_iter((old_size < size).then_some(old_size..size));
        if job.appended && size >= old_size && record.is_some_and(|record| !is_replaced(&entry.stat, record)) {
            let intact = known.as_ref().map_or(Ok(true), |known| reader.resume_block(old_size, known.last()))?;
            if intact {
                return Ok(Some(Delta { changed: tail(), hashes: known, is_append: true }));
            }
        }
        let same_stamp = size == old_size && self.connection.target.same_mtime(entry.stat.mtime, base.mtime);
        let worth_reading_target = same_stamp || (!self.connection.target.metered && (size > BLOCK || job.hot));
        if size.max(old_size) > LARGEST_HASHED
            || (known.is_none() && !worth_reading_target)
            || (size < old_size && size <= BLOCK)
        {
            return Ok(None);
        }
        let common = old_size.min(size);
        let (hashes, old) = std::thread::scope(|scope| {
            let read_target = || self.engine.target.open(&look.path)?.1.block_hashes(old_size);
            let reading = (known.is_none() && size > BLOCK).then(|| scope.spawn(read_target));
            let hashes = reader.source().block_hashes(common).map_err(gone_is_changed);
            let old =
                reading.and_then(|thread| thread.join().ok()).unwrap_or_else(|| known.map_or_else(read_target, Ok));
            (hashes, old)
        });
        let hashes = hashes?;
        let old = match old {
            Err(error) if is_outage(&error) => return Err(error),
            Err(_) => return Ok(None),
            Ok(old) => old,
        };
        let mut ranges: Vec<Range<u64>> = Vec::new();
        let differing =
            blocks(common).zip(hashes.iter().zip(&old)).filter(|(_, (new, old))| new != old).map(|(block, _)| block);
        for range in differing.chain(tail()) {
            match ranges.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => ranges.push(range),
            }
        }
        let is_append = size > old_size && ranges == tail() && reader.resume_block(old_size, old.last())?;
        let all_differs = ranges.first() == Some(&(0..size)) && !is_append && !self.engine.options.in_place;
        Ok((!all_differs).then_some(Delta { changed: ranges, hashes: Some(hashes), is_append }))
    }

    /// For a copy whose bytes are right. `None` if only a new copy can mend it.
    fn align_attributes(
        &self,
        look: &Look,
        entry: &Entry,
        base: &Stat,
        intended: Option<&Stat>,
    ) -> Result<Option<Stat>> {
        let (engine, path, traits) = (self.engine, &look.path, &self.connection.target);
        let recorded =
            look.record.as_ref().filter(|record| record.trust > Trust::Unproven && base.same_version(&record.target));
        if recorded.is_some_and(|record| entry.stat.same_version(&record.source)) {
            return Ok(Some(base.clone()));
        }
        let copy = engine.target.describe(path)?;
        if !copy.stat.same_version(base) {
            return Err(changed(path));
        }
        if (&entry.link_target, entry.stat.device, entry.stat.size) != (&copy.link_target, copy.stat.device, base.size)
        {
            return Ok(None);
        }
        if self.is_being_moved(entry, &copy) {
            return Ok(Some(marked(copy.stat)));
        }
        let differs = traits.difference(entry, &copy).is_some();
        if differs && base.hard_linked && !entry.stat.hard_linked {
            return Ok(None);
        }
        // Writing to a file that we did not write ourselves also makes the next flush cover it.
        if !differs && (recorded.is_some() || traits.metered || base.hard_linked) {
            return Ok(Some(copy.stat));
        }
        self.writing(&intents(look, &entry.stat, intended), || engine.target.set_attributes(path, entry).map(Some))
    }

    fn write(
        &self,
        look: &Look,
        entry: &Entry,
        reader: &mut Reader<'_>,
        delta: Option<(&Stat, Delta)>,
        job: &Job,
    ) -> Result<Sent> {
        let engine = self.engine;
        let delta = delta.filter(|_| entry.stat.kind == Kind::File);
        let is_append = delta.as_ref().is_some_and(|(_, delta)| delta.is_append);
        let patch = delta.as_ref().map(|(base, delta)| {
            // Other names of the copy that the source does not share, such as snapshots, must not change.
            let unshared = !base.hard_linked || entry.stat.hard_linked;
            Patch {
                base: (*base).clone(),
                changed: delta.changed.clone(),
                in_place: unshared && (is_append || engine.options.in_place),
            }
        });
        let in_place = patch.as_ref().is_some_and(|patch| patch.in_place);
        let defends_a_whole_copy =
            look.target.is_some() && look.record.as_ref().is_none_or(|record| record.trust > Trust::Mixed);
        let overdue = || self.work.since.elapsed() > MIXED_DELAY || engine.state.lock().is_awaited(self.work);
        reader.tolerate_change = is_append || in_place || !defends_a_whole_copy || overdue();
        if let Some((base, Delta { hashes: Some(hashes), is_append: true, .. })) = &delta {
            reader.extends = (base.size, hashes.clone());
        }
        reader.hide_file = delta.as_ref().is_some_and(|(_, delta)| delta.hashes.is_some());
        let written = self.put(look, entry, reader, patch).inspect_err(|error| {
            // It is still ours, though it may no longer look as recorded.
            if let Some(record) = look.record.clone().filter(|_| in_place && !self.connection.target.metered) {
                let _ = engine.catalogue.put(&look.path, Record { trust: Trust::Unproven, ..record }, None);
            }
            self.own_if_arrived(look, &entry.stat, error);
        })?;
        let unread = |index: u64| {
            let (base, delta) = delta.as_ref()?;
            let block = index * BLOCK..entry.stat.size.min((index + 1) * BLOCK);
            let rewritten = || {
                delta
                    .changed
                    .get(delta.changed.partition_point(|range| range.end <= block.start))
                    .is_some_and(|range| range.start < block.end)
            };
            let usable = block.end <= base.size && !(reader.changed && rewritten());
            delta.hashes.as_ref()?.get(index as usize).copied().filter(|_| usable)
        };
        let hashes = (entry.stat.kind == Kind::File && entry.stat.size <= LARGEST_HASHED)
            .then(|| reader.hashes(unread))
            .flatten();
        Ok(Sent {
            target: written.stat,
            hashes,
            bytes: Some(written.bytes_sent),
            mixed: reader.changed && !(is_append && job.appended),
        })
    }

    fn put(&self, look: &Look, entry: &Entry, content: &mut dyn Content, patch: Option<Patch>) -> Result<Written> {
        let (catalogue, target, path) = (&self.engine.catalogue, &self.engine.target, &look.path);
        let leftovers = Mutex::new(Vec::new());
        let note_leftover = |token: &str| {
            leftovers
                .lock()
                .push(catalogue.intend(&[Intent::Leftover { path: path.clone(), token: token.to_owned() }])?);
            catalogue.flush()
        };
        let put = Put { entry, content, patch, note_leftover: &note_leftover };
        let written = if look.presumes_absence { target.put_new(path, put) } else { target.put(path, put) };
        if !written.as_ref().is_err_and(is_outage) {
            leftovers.into_inner().into_iter().for_each(|leftover| leftover.finish());
        }
        written
    }

    pub fn record(
        &self,
        look: &Look,
        entry: &Entry,
        sent: Sent,
        job: &Job,
        flushed_at: Option<Nanos>,
        started: Instant,
    ) -> Result<Outcome> {
        let (engine, path, source) = (self.engine, &look.path, &self.connection.source);
        let stamp = entry.stat.ctime.unwrap_or(entry.stat.mtime);
        // A stamp far in the future would be moved by any write too.
        let is_quiet = |flushed_at| stamp + QUIET.max(source.tick) < flushed_at || stamp > flushed_at + FAR_FUTURE;
        let flushed = source.flush_rearms_ctime && flushed_at.is_some_and(is_quiet);
        let trust = match () {
            () if sent.mixed => Trust::Mixed,
            () if flushed || entry.stat.etag.is_some() => Trust::Settled,
            () => Trust::Unsettled,
        };
        let record = Record::new(entry.stat.clone(), sent.target, trust);
        if entry.stat.hard_linked {
            let is_new =
                sent.bytes.is_some() || look.record.as_ref().is_none_or(|old| !old.source.same_version(&entry.stat));
            self.update_other_names(path, &record, sent.hashes.as_deref(), is_new)?;
        }
        engine.catalogue.put(path, record, sent.hashes.as_deref())?;
        engine.touch(None);
        engine.tally.set_mixed(path, sent.mixed);
        engine.tally.dropped_xattrs(path, &engine.target.dropped_xattrs(entry));
        if trust == Trust::Unsettled && engine.options.live && source.flush_rearms_ctime {
            engine.settle_later(path, job.appended);
        }
        let rest = match sent.bytes {
            Some(bytes) if self.connection.target.metered => Duration::from_secs_f64(1.0 + bytes as f64 / METERED_RATE),
            _ if job.hot => started.elapsed() * 2,
            _ => Duration::ZERO,
        };
        let restless = sent.mixed || (job.hot && !job.appended && trust < Trust::Settled);
        Ok(Outcome::Sent {
            rest: rest.min(LONGEST_REST),
            look_again: (engine.options.live && restless).then_some(LOOK_AGAIN),
        })
    }
}
