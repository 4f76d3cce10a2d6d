//! A source file that is open, and that provably nobody else has open.
//!
//! The proof is a write lease. Whoever opens the file meanwhile breaks it, and waits until the hold
//! is dropped. Where a lease proves nothing, the user's word is taken for a file that has long been still.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::site::Origin;
use super::{doubt, sys};
use crate::filesystem_type::FilesystemType;
use crate::path::RelPath;
use crate::store::{Content, Error, Nanos, Result, SECOND, Stat, now};
use crate::stub::Digest;

/// How long a file must have been unchanged for `--assume-idle` to cover it.
const STILL: Nanos = 60 * SECOND;
/// A mirror's read, or a close that the overlay has yet to hear of, is over in a moment.
const LEASE_ATTEMPTS: u32 = 5;
const LEASE_PAUSE: Duration = Duration::from_millis(10);

pub struct Hold {
    pub file: File,
    pub directory: OwnedFd,
    pub path: RelPath,
    pub leased: bool,
    last_unbroken: Mutex<Instant>,
}

/// What is asked of a file where no lease can be had.
pub fn check_assumed_idle(stat: &Stat, assume_idle: bool) -> Result<()> {
    if !assume_idle {
        return Err(doubt("nothing can prove here that it has no writer: give --assume-idle if it has none"));
    }
    if now() - stat.mtime.max(stat.ctime.unwrap_or(stat.mtime)) < STILL {
        return Err(doubt("it changed within the last minute"));
    }
    Ok(())
}

impl Hold {
    /// Opens a regular file, and takes a lease where that means something.
    pub fn take(origin: &Origin, path: &RelPath, access: OFlags) -> Result<Self> {
        let failed = |cause: Errno| Error::io("open", path, cause);
        let in_use = || doubt("another process has it open");
        let directory = origin.find(&path.parent().unwrap_or_default())?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let found = rustix::fs::openat(&directory, path.name(), flags, Mode::empty()).map_err(failed)?;
        if FileType::from_raw_mode(rustix::fs::fstat(&found).map_err(failed)?.st_mode) != FileType::RegularFile {
            return Err(doubt("it is not a regular file"));
        }
        let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = |flags| rustix::fs::open(format!("/proc/self/fd/{}", found.as_raw_fd()), flags, Mode::empty());
        let file = match open(flags | OFlags::NOATIME).or_else(|_| open(flags)) {
            Err(Errno::WOULDBLOCK | Errno::TXTBSY) => return Err(in_use()),
            opened => File::from(opened.map_err(failed)?),
        };
        let filesystem = FilesystemType::of(&file).map_err(|cause| Error::io("look at", path, cause))?;
        if matches!(filesystem, FilesystemType::Overlay { .. }) {
            return Err(doubt("it lies in another overlay"));
        }
        let mut hold =
            Self { file, directory, path: path.clone(), leased: false, last_unbroken: Mutex::new(Instant::now()) };
        if filesystem.is_shared() {
            return Ok(hold);
        }
        for _ in 0..LEASE_ATTEMPTS {
            match sys::take_lease(&hold.file) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => std::thread::sleep(LEASE_PAUSE),
                // A refusal means that it is another user's, or that leases are turned off.
                taken => {
                    hold.leased = taken.is_ok();
                    return Ok(hold);
                }
            }
        }
        Err(in_use())
    }

    pub fn failed(&self, operation: &str, cause: impl Into<std::io::Error>) -> Error {
        Error::io(operation, &self.path, cause)
    }

    pub fn check_unbroken(&self) -> Result<()> {
        let asked = Instant::now();
        if self.leased && !sys::lease_is_unbroken(&self.file) {
            return Err(doubt("it was opened meanwhile"));
        }
        *self.last_unbroken.lock() = asked;
        Ok(())
    }

    /// The file, unless an opener may have waited so long that the kernel has let it in.
    pub fn file_if_ours(&self) -> std::io::Result<&File> {
        if self.check_unbroken().is_ok() {
            return Ok(&self.file);
        }
        let seconds = std::fs::read_to_string("/proc/sys/fs/lease-break-time")?;
        let patience = Duration::from_secs(seconds.trim().parse().map_err(std::io::Error::other)?);
        if patience.is_zero() || self.last_unbroken.lock().elapsed() < patience / 2 {
            return Ok(&self.file);
        }
        Err(std::io::Error::other("it was opened while the policy was held up"))
    }

    /// Checks that this name in the directory leads to the held file.
    pub fn check_named(&self, name: &[u8]) -> Result<()> {
        let named = rustix::fs::statat(&self.directory, name, AtFlags::SYMLINK_NOFOLLOW);
        let held = self.file.metadata().map_err(|cause| self.failed("look at", cause))?;
        // A share may number one file differently under each name.
        let is_same = |named: rustix::fs::Stat| {
            (named.st_size as u64, named.st_mtime) == (held.len(), held.mtime())
                && (!self.leased || named.st_ino == held.ino())
        };
        if named.is_ok_and(is_same) { Ok(()) } else { Err(doubt("it was replaced meanwhile")) }
    }

    /// Of the bytes as they are now, since a store to a mapping need not have moved any timestamp.
    pub fn digest(&self) -> Result<Digest> {
        let size = self.file.metadata().map_err(|cause| self.failed("look at", cause))?.len();
        Digest::of(&mut &*self, size, &|| self.check_unbroken())
    }

    pub fn stub(&self) -> Result<Option<crate::stub::Stub>> {
        crate::stub::in_place::read(&self.file).map_err(|cause| self.failed("read", cause))
    }
}

impl Content for &Hold {
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset).map_err(|cause| self.failed("read", cause))
    }

    fn confirm(&mut self) -> Result<()> {
        self.check_unbroken()
    }
}
