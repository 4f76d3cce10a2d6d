//! Opens, reads, writes and closes regular files.
//!
//! Every open, of an old file or a new one, ends in [`Server::register`]. Each handle has a
//! descriptor of its own on the lower, opened as the caller asked. While a node is open, all its
//! handles use the same backing file or all use none, as the kernel demands.

use std::collections::HashMap;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fuser::{BackingId, FopenFlags, WriteFlags};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::caller::{Caller, Role};
use super::lower;
use super::nodes::{Name, NodeId};
use super::server::{Entry, Located, Server};
use super::syscalls;
use super::writers::{Closing, NewWriter};

/// The kernel's mark on an open for `execve`.
const FOR_EXECUTION: OFlags = OFlags::from_bits_retain(0x20);

pub struct Handle {
    pub node: Located,
    pub flags: OFlags,
}

impl Handle {
    pub fn writes(&self) -> bool {
        self.flags.intersects(OFlags::WRONLY | OFlags::RDWR)
    }

    pub fn only_appends(&self) -> bool {
        self.flags.contains(OFlags::WRONLY | OFlags::APPEND)
    }
}

#[derive(Default)]
pub struct Handles {
    last: AtomicU64,
    open: Mutex<HashMap<u64, Arc<Handle>>>,
}

impl Handles {
    pub fn add(&self, handle: impl Into<Arc<Handle>>) -> u64 {
        let number = self.last.fetch_add(1, Ordering::Relaxed) + 1;
        self.open.lock().insert(number, handle.into());
        number
    }

    pub fn newest(&self) -> u64 {
        self.last.load(Ordering::Relaxed)
    }

    pub fn get(&self, number: u64) -> Result<Arc<Handle>> {
        self.open.lock().get(&number).cloned().ok_or(Errno::BADF)
    }

    fn executes(&self, id: NodeId) -> bool {
        self.open.lock().values().any(|handle| handle.node.id == id && handle.flags.contains(FOR_EXECUTION))
    }

    pub fn remove(&self, number: u64) -> Result<Arc<Handle>> {
        self.open.lock().remove(&number).ok_or(Errno::BADF)
    }
}

/// What the open handles of one node share.
pub struct Opened {
    files: Vec<Arc<OwnedFd>>,
    backing: Option<Arc<BackingId>>,
    /// The kernel keeps the first handle's descriptor open for as long as the backing file.
    first_writes: bool,
}

impl Opened {
    pub fn any_file(&self) -> Option<&Arc<OwnedFd>> {
        self.files.first()
    }
}

/// The answer to an open.
pub struct Grant<'a> {
    pub handle: u64,
    pub flags: FopenFlags,
    pub backing: Option<Arc<BackingId>>,
    /// The file may be closed before this answer is dropped, and the backing file with it.
    _closing: Option<Closing<'a>>,
}

/// Registers a backing file with the kernel.
pub type OpenBacking<'a> = &'a dyn Fn(&OwnedFd) -> std::io::Result<BackingId>;

/// The flags that the lower's descriptor is opened with. Each write says for itself whether it appends.
fn forwarded(flags: OFlags) -> OFlags {
    let kept = OFlags::ACCMODE | OFlags::TRUNC | OFlags::SYNC | OFlags::DIRECT | OFlags::NOATIME | OFlags::NONBLOCK;
    flags & kept | OFlags::CLOEXEC
}

impl Server {
    pub fn open(
        &self,
        caller: Caller,
        id: NodeId,
        flags: OFlags,
        clear_set_id: bool,
        backing: OpenBacking,
    ) -> Result<Grant<'_>> {
        let node = self.enter(caller, id)?;
        if flags.contains(FOR_EXECUTION) && node.volume.no_exec {
            return Err(Errno::ACCESS);
        }
        // For an open that does not write, the kernel checks this only afterwards, when the file would be empty.
        if flags & (OFlags::ACCMODE | OFlags::TRUNC) == OFlags::TRUNC && self.handles.executes(id) {
            return Err(Errno::TXTBSY);
        }
        let _resident = flags.contains(OFlags::TRUNC).then(|| self.keep_resident(id, &node.file)).transpose()?;
        let file = match lower::reopen(&node.file, forwarded(flags)) {
            // The file is append-only.
            Err(Errno::PERM) if flags.contains(OFlags::APPEND) => {
                lower::reopen(&node.file, forwarded(flags) | OFlags::APPEND)
            }
            file => file,
        };
        let node = Located { file: Arc::new(file?), ..node };
        self.check_resident(id, &node.file)?;
        if clear_set_id {
            self.clear_set_id(caller, &node)?;
        }
        let handle = Arc::new(Handle { node, flags });
        if flags.contains(OFlags::TRUNC) && !handle.writes() {
            self.note_overwrite(id, lower::quick_stat(&handle.node.file).ok().as_ref());
        }
        self.register(handle, false, backing)
    }

    /// With no name, makes a file for `O_TMPFILE`.
    pub fn create(
        &self,
        caller: Caller,
        (parent, name): (NodeId, Option<&[u8]>),
        flags: OFlags,
        mode: Mode,
        backing: OpenBacking,
    ) -> Result<(Entry, Grant<'_>)> {
        let directory = self.enter(caller, parent)?;
        let _change = self.changes.begin();
        let how = if name.is_some() { OFlags::CREATE | OFlags::EXCL } else { OFlags::TMPFILE | flags & OFlags::EXCL };
        let file = match rustix::fs::openat(&directory.file, name.unwrap_or(b"."), forwarded(flags) | how, mode) {
            // Someone made it beneath the mount. This has the kernel look again, and check access to that file.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::STALE),
            file => Arc::new(file?),
        };
        let seen = self.lower.sight(&file, b"")?;
        let pin = name.is_none().then(|| lower::reopen(&file, OFlags::PATH)).transpose()?;
        let (id, generation) = self.nodes.lock().remember(&seen, name.map(|name| Name::new(parent, name)))?;
        if let Some(pin) = pin {
            self.nodes.lock().pin(id, pin);
        }
        let handle = Arc::new(Handle { node: Located { id, file, volume: seen.volume }, flags });
        if !handle.writes() {
            self.note_overwrite(id, Some(&seen.stat));
        }
        let grant = self.register(handle, true, backing).inspect_err(|_| self.forget(id, 1))?;
        Ok((Entry { id, generation, seen }, grant))
    }

    fn register(&self, handle: Arc<Handle>, created: bool, open_backing: OpenBacking) -> Result<Grant<'_>> {
        let Located { id, ref file, volume } = handle.node;
        if handle.flags.contains(OFlags::DIRECT) {
            // The lower has accepted the flag. What comes to us in requests is not aligned for it.
            rustix::fs::fcntl_setfl(file, rustix::fs::fcntl_getfl(file)? - OFlags::DIRECT)?;
        }
        let passthrough = self.passthrough.load(Ordering::Relaxed);
        let mut nodes = self.nodes.lock();
        let node = nodes.get_mut(id)?;
        let shares_a_writable_backing = node.opened.as_ref().is_some_and(|opened| opened.first_writes);
        let opened = node.opened.get_or_insert_with(|| {
            // A share's server must see each user's own open, and a backing file has only the first one's.
            let backing = (passthrough && !volume.is_shared()).then(|| open_backing(file).ok()).flatten();
            Box::new(Opened { files: Vec::new(), backing: backing.map(Arc::new), first_writes: handle.writes() })
        });
        opened.files.push(file.clone());
        let backing = opened.backing.clone();
        node.mappable |= backing.is_some() && handle.flags.contains(OFlags::RDWR);
        // The release may come after the kernel's last forget.
        nodes.hold(id);
        drop(nodes);
        if handle.writes() {
            self.writer_opened(
                &handle,
                NewWriter { created, passthrough: backing.is_some(), shares_a_writable_backing },
            );
        }
        let flags = if volume.is_shared() && self.kernel_cache.maps_uncached_files() {
            FopenFlags::FOPEN_DIRECT_IO
        } else if volume.watched && !passthrough {
            FopenFlags::FOPEN_KEEP_CACHE
        } else {
            FopenFlags::empty()
        };
        let may_close_a_writer = backing.is_some() && (handle.writes() || shares_a_writable_backing);
        let _closing = may_close_a_writer.then(|| self.writers.closing(id));
        Ok(Grant { handle: self.handles.add(handle), flags, backing, _closing })
    }

    pub fn read(&self, handle: u64, offset: u64, size: usize) -> Result<Vec<u8>> {
        let handle = self.handles.get(handle)?;
        let mut data = Vec::with_capacity(size);
        // The kernel takes a short answer for the end of the file.
        while data.len() < size {
            let position = offset + data.len() as u64;
            if rustix::io::pread(&handle.node.file, rustix::buffer::spare_capacity(&mut data), position)? == 0 {
                break;
            }
        }
        data.truncate(size);
        Ok(data)
    }

    pub fn write(
        &self,
        caller: Caller,
        handle: u64,
        offset: u64,
        data: &[u8],
        how: (WriteFlags, OFlags),
    ) -> Result<usize> {
        let handle = self.handles.get(handle)?;
        caller.act(Role::Checked)?;
        if how.0.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
            self.clear_set_id(caller, &handle.node)?;
        }
        // The kernel's idea of the end is stale if someone has appended beneath the mount.
        let appends = how.1.contains(OFlags::APPEND) && !how.0.contains(WriteFlags::FUSE_WRITE_CACHE);
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        let mut written = 0;
        let result = loop {
            let rest = [IoSlice::new(&data[written..])];
            match rustix::io::pwritev2(&handle.node.file, &rest, offset + written as u64, flags) {
                Ok(count) if count > 0 && written + count < data.len() => written += count,
                Ok(count) => break Ok(written + count),
                // A short answer to a mapping's writeback would be taken for success.
                Err(_) if written > 0 && !how.0.contains(WriteFlags::FUSE_WRITE_CACHE) => break Ok(written),
                Err(error) => break Err(error),
            }
        };
        self.note_write(handle.node.id, appends);
        result
    }

    /// Changes a file's bytes by some call other than `write`.
    pub fn modify<T>(&self, caller: Caller, handle: u64, change: impl FnOnce(&OwnedFd) -> Result<T>) -> Result<T> {
        let handle = self.handles.get(handle)?;
        caller.act(Role::Checked)?;
        if caller.uid != 0 {
            self.clear_set_id(caller, &handle.node)?;
        }
        let result = change(&handle.node.file);
        self.note_write(handle.node.id, false);
        result
    }

    /// One descriptor of the handle is being closed.
    pub fn flush(&self, number: u64, lock_owner: u64) -> Result<()> {
        let handle = self.handles.get(number)?;
        self.release_process_locks(&handle, number, lock_owner);
        if !handle.writes() {
            return Ok(());
        }
        self.writer_closing(&handle);
        if handle.node.volume.is_shared() { syscalls::close_duplicate(&handle.node.file) } else { Ok(()) }
    }

    pub fn release(&self, number: u64) -> Result<()> {
        // Declared first, so that it outlasts the handle's descriptor.
        let _closing;
        let handle = self.handles.remove(number)?;
        let id = handle.node.id;
        _closing = handle.writes().then(|| self.writers.closing(id));
        self.release_handle_locks(&handle, number);
        let _last = self.nodes.lock().get_mut(id)?.opened.take_if(|opened| {
            opened.files.retain(|file| !Arc::ptr_eq(file, &handle.node.file));
            opened.files.is_empty()
        });
        if handle.writes() {
            self.writer_released(&handle);
        }
        self.forget(id, 1);
        Ok(())
    }
}
