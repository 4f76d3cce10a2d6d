//! Shows a stub as the file that it stands for, and recalls it for whoever opens it.
//!
//! A policy makes a stub only under a lease, which it cannot get while we have the file open. So a
//! look at a file that is open settles whether it is one. Requests that need the contents wait in a
//! queue for each node, off the threads that serve the mount, and share one recall.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::{FileType, Mode, OFlags, Statx};
use rustix::io::{Errno, Result};

use super::caller::{self, Caller};
use super::lower;
use super::nodes::NodeId;
use super::server::Server;
use super::syscalls::errno;
use crate::store::SECOND;
use crate::stub::{Archives, DEPARTED, has_stub_size, in_place};

/// What a request fails with when it must be made again through [`Server::after_recall`]. No filesystem gives it.
pub const NEEDS_RECALL: Errno = Errno::NOANO;
const MOST_THREADS: usize = 16;

thread_local! {
    /// This thread works through a node's queue, and keeps the file open meanwhile.
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

struct Waiter {
    /// It empties the file, so nothing need be fetched.
    discards: bool,
    request: Box<dyn FnOnce(Result<()>) + Send>,
}

/// Each waiter is a blocked process, which bounds their number.
#[derive(Default)]
struct Queues {
    waiting: HashMap<NodeId, VecDeque<Waiter>>,
    unattended: VecDeque<(NodeId, Caller)>,
    threads: usize,
}

pub struct Tiered {
    archives: Archives,
    queues: Mutex<Queues>,
}

impl Tiered {
    pub fn new(state_dir: &Path) -> Self {
        Self { archives: Archives::of(state_dir), queues: Mutex::default() }
    }
}

pub fn may_be_stub(stat: &Statx) -> bool {
    has_stub_size(stat.stx_size) && lower::kind(stat) == FileType::RegularFile
}

fn open_to_read(file: impl AsFd) -> Result<File> {
    lower::reopen(&file, OFlags::RDONLY | OFlags::NOATIME)
        .or_else(|_| lower::reopen(&file, OFlags::RDONLY))
        .map(File::from)
}

/// The attributes of a file that has a stub's size, as applications are to see them.
pub fn disguise(file: &OwnedFd) -> Result<Statx> {
    let stub = match open_to_read(file) {
        // Whoever may not read it cannot open it either.
        Err(Errno::ACCESS | Errno::PERM) => None,
        opened => in_place::read(&opened?).map_err(errno)?,
    };
    // A recall may have ended since the first look.
    let mut stat = lower::quick_stat(file)?;
    if let Some(stub) = stub {
        stat.stx_size = stub.size;
        stat.stx_mtime.tv_sec = stub.mtime.div_euclid(SECOND) as i64;
        stat.stx_mtime.tv_nsec = stub.mtime.rem_euclid(SECOND) as u32;
    }
    Ok(stat)
}

/// Without privilege, we can write to our own read-only file only by lending it the right.
fn open_to_recall(file: &File) -> Result<File> {
    match lower::reopen(file, OFlags::RDWR) {
        Err(Errno::ACCESS) => {
            let mode = Mode::from_raw_mode(lower::quick_stat(file)?.stx_mode.into());
            rustix::fs::fchmod(file, mode | Mode::WUSR)?;
            let opened = lower::reopen(file, OFlags::RDWR);
            rustix::fs::fchmod(file, mode).and(opened)
        }
        opened => opened,
    }
    .map(File::from)
}

impl Server {
    /// Checks that a file which has just been opened on the lower has its contents, and is still wanted.
    pub fn check_resident(&self, id: NodeId, opened: &OwnedFd) -> Result<()> {
        let stat = lower::quick_stat(opened)?;
        if stat.stx_nlink == 0 && rustix::fs::fgetxattr(opened, DEPARTED, &mut [0u8; 1]).is_ok() {
            // A policy moved it while we waited. This has the kernel look the name up again.
            return Err(Errno::STALE);
        }
        if HAS_TURN.get() {
            return Ok(());
        }
        let is_stub = may_be_stub(&stat) && in_place::read(&open_to_read(opened)?).map_err(errno)?.is_some();
        if is_stub || self.tiered.queues.lock().waiting.contains_key(&id) { Err(NEEDS_RECALL) } else { Ok(()) }
    }

    /// For a change that takes effect before it could be checked. The file stays resident while the result is kept.
    pub fn keep_resident(&self, id: NodeId, file: &OwnedFd) -> Result<Option<OwnedFd>> {
        if lower::kind(&lower::quick_stat(file)?) != FileType::RegularFile {
            return Ok(None);
        }
        match open_to_read(file).map(OwnedFd::from) {
            Err(Errno::ACCESS | Errno::PERM) => Ok(None),
            opened => opened.and_then(|opened| self.check_resident(id, &opened).map(|()| Some(opened))),
        }
    }

    /// Makes a request again once the node has its contents, or tells it why not.
    pub fn after_recall(
        &'static self,
        caller: Caller,
        id: NodeId,
        discards: bool,
        request: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let mut queues = self.tiered.queues.lock();
        if !queues.waiting.contains_key(&id) {
            queues.unattended.push_back((id, caller));
        }
        queues.waiting.entry(id).or_default().push_back(Waiter { discards, request: Box::new(request) });
        if queues.threads < MOST_THREADS && !queues.unattended.is_empty() {
            queues.threads += 1;
            drop(queues);
            if std::thread::Builder::new().name("recall".into()).spawn(|| self.attend()).is_err() {
                self.attend();
            }
        }
    }

    fn attend(&self) {
        loop {
            let mut queues = self.tiered.queues.lock();
            let Some((id, caller)) = queues.unattended.pop_front() else {
                queues.threads -= 1;
                return;
            };
            drop(queues);
            HAS_TURN.set(true);
            self.work_through(caller, id);
            HAS_TURN.set(false);
        }
    }

    fn work_through(&self, caller: Caller, id: NodeId) {
        let file = self.enter(caller, id).and_then(|node| open_to_read(node.file));
        let mut failure = None;
        loop {
            let mut queues = self.tiered.queues.lock();
            let Some(waiter) = queues.waiting.get_mut(&id).and_then(VecDeque::pop_front) else {
                queues.waiting.remove(&id);
                return;
            };
            drop(queues);
            let ready = match (&file, failure) {
                (Err(error), _) => Err(*error),
                _ if waiter.discards => Ok(()),
                (_, Some(error)) => Err(error),
                (Ok(file), None) => self.recall(id, file).inspect_err(|error| failure = Some(*error)),
            };
            (waiter.request)(ready);
        }
    }

    fn recall(&self, id: NodeId, file: &File) -> Result<()> {
        let Some(stub) = in_place::read(file).map_err(errno)? else { return Ok(()) };
        // The archive and its credentials are ours, and the kernel has already let the caller in.
        caller::act_as_self()?;
        let writable = open_to_recall(file)?;
        let recalled = in_place::recall(&|| Ok(&writable), &stub, &self.tiered.archives, &|| Ok(()));
        drop(writable);
        self.kernel_cache.drop_attributes(id);
        recalled.map_err(|error| {
            let path = self.nodes.lock().path(id).unwrap_or_default();
            eprintln!("cannot recall {path}: {error}");
            Errno::IO
        })
    }
}
