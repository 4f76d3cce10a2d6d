//! The thread that gives hints to the sink, in order, and answers drains.
//!
//! A removal is witnessed only if the source is still the same tree after its event was read. The
//! first half of a rename holds up what follows until the second half comes, or a marker proves
//! that none will. No timer decides either.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;

use super::inbox::{Change, Inbox, Item};
use super::marker::Markers;
use super::surroundings::Surroundings;
use super::translate::Translator;
use super::walker::Job;
use crate::capture::{Drain, HintSink};
use crate::path::RelPath;

/// Past either, starting afresh is cheaper than keeping track.
const MOST_WALKS: usize = 1 << 14;
const MOST_QUEUED: usize = 1 << 17;

/// How long a drain waits for walks. After that their regions are sent early, and again at the end.
const PATIENCE_WITH_WALKS: Duration = Duration::from_millis(500);

const LIKELY_DESTINATIONS: usize = 8;
const JUST_WALKED: Duration = Duration::from_secs(1);

enum Queued {
    Event(Change, RelPath),
    Marker(u64),
    Walked(u64),
}

/// A drain whose marker has come, and which waits for the walks numbered below `horizon`.
struct Finishing {
    done: Sender<()>,
    horizon: u64,
    deadline: Instant,
}

pub struct Pump {
    inbox: Arc<Inbox>,
    markers: Markers,
    surroundings: Surroundings,
    translator: Translator,
    jobs: Sender<Job>,
    sink: HintSink,
    queue: VecDeque<Queued>,
    /// The second halves of renames in the queue.
    destinations: HashMap<usize, RelPath>,
    /// For a first half that is alone: the marker after which it is a move out of the tree.
    verdicts: HashMap<usize, u64>,
    latest_marker: u64,
    walks: BTreeMap<u64, RelPath>,
    /// The last walks that ended, newest first. Events from before their watches may still be on their way.
    walked: VecDeque<(Instant, RelPath)>,
    next_walk: u64,
    drains: Vec<(u64, Drain, Sender<()>)>,
    finishing: Vec<Finishing>,
}

impl Pump {
    pub fn new(
        inbox: Arc<Inbox>,
        markers: Markers,
        surroundings: Surroundings,
        translator: Translator,
        jobs: Sender<Job>,
        sink: HintSink,
    ) -> Self {
        Self {
            inbox,
            markers,
            surroundings,
            translator,
            jobs,
            sink,
            queue: VecDeque::new(),
            destinations: HashMap::new(),
            verdicts: HashMap::new(),
            latest_marker: 0,
            walks: BTreeMap::new(),
            walked: VecDeque::new(),
            next_walk: 0,
            drains: Vec::new(),
            finishing: Vec::new(),
        }
    }

    pub fn run(mut self) {
        if let Err(cause) = self.serve() {
            self.inbox.close(Some(cause.to_string()));
        }
    }

    fn serve(&mut self) -> io::Result<()> {
        loop {
            let deadlines = self.finishing.iter().map(|drain| drain.deadline).chain(self.translator.next_beat());
            let timeout = deadlines.min().map(|deadline| deadline.saturating_duration_since(Instant::now()));
            self.surroundings.wait(self.inbox.bell(), timeout)?;
            let Some(mail) = self.inbox.take() else { return Ok(()) };
            self.receive(mail.items)?;
            self.drains.extend(mail.drains.into_iter().map(|(depth, done)| (self.markers.request(), depth, done)));
            self.markers.send_if_due()?;
            self.translator.beat_if_due();
            let finished = self.finish_drains();
            let hints = self.translator.take_hints();
            if !hints.is_empty() {
                (self.sink)(hints);
            }
            for drain in finished {
                let _ = drain.done.send(());
            }
        }
    }

    fn receive(&mut self, items: Vec<Item>) -> io::Result<()> {
        let (mut misleading, mut lost) = (self.surroundings.have_changed()?, false);
        for item in items {
            match item {
                Item::Event(change, path) => {
                    if let Change::MovedTo(cookie) = change {
                        self.destinations.insert(cookie, path.clone());
                    }
                    self.queue.push_back(Queued::Event(change, path));
                }
                Item::Overflow => lost = true,
                Item::Upheaval => misleading = true,
                Item::Marker(file) => {
                    if let Some(number) = self.markers.arrive(file) {
                        self.latest_marker = number;
                        self.queue.push_back(Queued::Marker(number));
                    }
                }
                Item::Walked(number) => self.queue.push_back(Queued::Walked(number)),
            }
        }
        if lost {
            self.markers.give_up();
            // The second half of a rename may be among the lost.
            self.verdicts.clear();
        }
        if !misleading {
            self.advance();
        }
        if misleading || lost || self.walks.len() > MOST_WALKS || self.queue.len() > MOST_QUEUED {
            self.restart();
        }
        Ok(())
    }

    /// Translates the queue as far as the first rename whose outcome is open.
    fn advance(&mut self) {
        while let Some(next) = self.queue.pop_front() {
            match next {
                Queued::Event(Change::MovedFrom(cookie), from) => {
                    if let Some(to) = self.destinations.remove(&cookie) {
                        self.translator.rename(from, to);
                    } else if self.verdicts.get(&cookie).is_some_and(|&marker| marker <= self.latest_marker) {
                        self.moved_out_of_sight(cookie, from);
                    } else {
                        self.queue.push_front(Queued::Event(Change::MovedFrom(cookie), from));
                        if !self.verdicts.contains_key(&cookie) {
                            self.seek_verdicts();
                        }
                        return;
                    }
                    self.verdicts.remove(&cookie);
                }
                Queued::Event(Change::MovedTo(cookie), _) if self.destinations.remove(&cookie).is_none() => {}
                Queued::Event(change, path) => self.translator.event(change, path),
                Queued::Walked(number) => {
                    if let Some(path) = self.walks.remove(&number) {
                        self.translator.region(path.clone());
                        self.walked.truncate(LIKELY_DESTINATIONS - 1);
                        self.walked.push_front((Instant::now(), path));
                    }
                }
                Queued::Marker(number) => {
                    let (horizon, deadline) = (self.next_walk, Instant::now() + PATIENCE_WITH_WALKS);
                    for (_, depth, done) in self.drains.extract_if(.., |(wanted, ..)| *wanted <= number) {
                        self.translator.drain(depth);
                        self.finishing.push(Finishing { done, horizon, deadline });
                    }
                }
            }
            while let Some(directory) = self.translator.unwatched.pop() {
                self.begin_walk(directory.clone(), |number| Job::Walk(number, directory));
            }
        }
    }

    /// It may have gone into a directory that had no watch yet, as in `mkdir new && mv old new`.
    fn moved_out_of_sight(&mut self, cookie: usize, from: RelPath) {
        let lately = self.walked.iter().filter(|(ended, _)| ended.elapsed() < JUST_WALKED).map(|(_, path)| path);
        let unwatched = self.walks.values().rev().chain(lately).filter(|to| !to.is_root() && !from.contains(to));
        let destinations: Vec<_> = unwatched.take(LIKELY_DESTINATIONS).cloned().collect();
        if destinations.is_empty() {
            self.translator.event(Change::MovedFrom(cookie), from);
        } else {
            self.translator.rename_into(&from, destinations);
        }
    }

    /// One marker settles every lone first half in the queue.
    fn seek_verdicts(&mut self) {
        let marker = self.markers.request();
        let mut directories = HashSet::new();
        for queued in &self.queue {
            if let Queued::Event(Change::MovedFrom(cookie), from) = queued
                && !self.destinations.contains_key(cookie)
            {
                self.verdicts.entry(*cookie).or_insert(marker);
                directories.extend(from.parent());
            }
        }
        directories.iter().for_each(|directory| self.translator.outwait_renames_in(directory));
    }

    /// Gives up all watches and waiting events for new watches and a region over everything.
    fn restart(&mut self) {
        let generation = self.inbox.disown_watches();
        self.queue.retain(|queued| matches!(queued, Queued::Marker(_)));
        self.destinations.clear();
        self.verdicts.clear();
        self.walks.clear();
        self.begin_walk(RelPath::root(), |number| Job::Restart(number, generation));
        self.finishing.iter_mut().for_each(|drain| drain.horizon = self.next_walk);
        self.advance();
    }

    fn begin_walk(&mut self, top: RelPath, job: impl FnOnce(u64) -> Job) {
        if self.jobs.send(job(self.next_walk)).is_err() {
            self.inbox.close(Some("the thread that places watches has ended".into()));
        }
        self.walks.insert(self.next_walk, top);
        self.next_walk += 1;
    }

    fn finish_drains(&mut self) -> Vec<Finishing> {
        let oldest_walk = self.walks.keys().next().copied().unwrap_or(u64::MAX);
        let is_finished = |drain: &mut Finishing| drain.horizon <= oldest_walk || drain.deadline <= Instant::now();
        let finished: Vec<_> = self.finishing.extract_if(.., is_finished).collect();
        for (_, path) in self.walks.range(..finished.iter().map(|drain| drain.horizon).max().unwrap_or(0)) {
            self.translator.region(path.clone());
        }
        finished
    }
}

impl Drop for Pump {
    /// Also after a panic in the sink, so that no drain waits for ever.
    fn drop(&mut self) {
        self.inbox.close(None);
    }
}
