//! The directory beneath the mount, and the filesystems in it.
//!
//! With privileges it is a private clone of the source's mounts, which lets `beneath` tell writes
//! that came through the overlay from all others.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatVfsMountFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::mount::OpenTreeFlags;

use super::{syscalls, tiered};
use crate::filesystem_type::FilesystemType;
use crate::mount_table;

/// The overlay's working directory, in which a descriptor's number is a path to its file.
pub const DESCRIPTORS: &str = "/proc/self/fd";

/// A range of inode numbers: one mount, or one btrfs subvolume in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Volume {
    /// 0 for the source's own.
    pub index: u32,
    pub filesystem: FilesystemType,
    pub no_exec: bool,
    /// Changes made beneath the mount are reported to us.
    pub watched: bool,
}

impl Volume {
    pub fn is_shared(self) -> bool {
        self.filesystem.is_shared()
    }

    /// Whether it is one of the filesystems that are known to keep birth times and to tell names apart by their bytes.
    pub fn is_plain(self) -> bool {
        use FilesystemType::{Btrfs, Ext4, Tmpfs, Xfs};
        matches!(self.filesystem, Ext4 | Xfs | Btrfs | Tmpfs)
    }

    /// How long the kernel may keep names and attributes.
    pub fn cache_time(self) -> Duration {
        Duration::from_secs(match self {
            _ if self.is_shared() => 0,
            Self { watched: true, .. } => 3600,
            _ => 1,
        })
    }
}

/// A file as it was seen on the lower.
pub struct Sighting {
    pub stat: Statx,
    pub volume: Volume,
}

impl Sighting {
    pub fn kind(&self) -> FileType {
        kind(&self.stat)
    }
}

pub fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

/// The source's own mount, or one nested in it.
pub struct LowerMount {
    pub point: PathBuf,
    /// Open for reading.
    pub top: OwnedFd,
    pub id: u64,
    pub filesystem: FilesystemType,
    pub flags: StatVfsMountFlags,
    pub watched: bool,
}

pub struct Lower {
    pub root: Arc<OwnedFd>,
    pub is_clone: bool,
    /// The source's own comes first.
    pub mounts: Vec<LowerMount>,
    /// By mount id and device.
    volumes: Mutex<HashMap<(u64, u32, u32), Volume>>,
}

impl Lower {
    /// Must precede the mount, which hides the directory.
    pub fn open(source: &Path) -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let clone = rustix::mount::open_tree(CWD, source, flags)
            .and_then(|tree| syscalls::make_mounts_private(tree.as_fd()).map(|()| tree));
        let is_clone = clone.is_ok();
        let root = clone.or_else(|_| rustix::fs::open(source, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()))?;
        let mut mounts = vec![LowerMount::open(&root, source, Path::new("."))?];
        for mount in mount_table::read()? {
            let below = mount.point.strip_prefix(source).ok().filter(|below| !below.as_os_str().is_empty());
            // One that cannot be opened is hidden, dead, closed to us or a device.
            let nested = below.and_then(|below| LowerMount::open(&root, &mount.point, below).ok());
            let is_new = |nested: &LowerMount| mounts.iter().all(|known| known.id != nested.id);
            mounts.extend(nested.filter(is_new));
        }
        Ok(Self { root: Arc::new(root), is_clone, mounts, volumes: Mutex::default() })
    }

    /// Looks at a name in a directory, or with an empty name at the descriptor itself.
    pub fn sight(&self, at: impl AsFd, name: &[u8]) -> Result<Sighting> {
        let mut stat = stat_at(&at, name, AtFlags::empty())?;
        let hold = || if name.is_empty() { rustix::io::fcntl_dupfd_cloexec(&at, 0) } else { open_path(&at, name) };
        if tiered::may_be_stub(&stat) {
            stat = tiered::disguise(&hold()?)?;
        }
        self.place(stat, hold)
    }

    /// As `sight`, but a stub is not read, which could break someone's lease.
    pub fn identify(&self, file: &OwnedFd) -> Result<Sighting> {
        self.place(quick_stat(file)?, || rustix::io::fcntl_dupfd_cloexec(file, 0))
    }

    fn place(&self, stat: Statx, hold: impl FnOnce() -> Result<OwnedFd>) -> Result<Sighting> {
        let key = (stat.stx_mnt_id, stat.stx_dev_major, stat.stx_dev_minor);
        if let Some(&volume) = self.volumes.lock().get(&key) {
            return Ok(Sighting { stat, volume });
        }
        let file = hold()?;
        let filesystem = FilesystemType::of(&file).map_err(syscalls::errno)?;
        let no_exec = rustix::fs::fstatvfs(&file)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        let watched = self.mounts.iter().any(|mount| mount.id == stat.stx_mnt_id && mount.watched);
        let mut volumes = self.volumes.lock();
        let index = volumes.len() as u32;
        Ok(Sighting { stat, volume: *volumes.entry(key).or_insert(Volume { index, filesystem, no_exec, watched }) })
    }
}

impl LowerMount {
    fn open(root: &OwnedFd, point: &Path, below: &Path) -> io::Result<Self> {
        let stat = rustix::fs::statx(root, below, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE | StatxFlags::MNT_ID)?;
        if !matches!(kind(&stat), FileType::Directory | FileType::RegularFile) {
            return Err(Errno::NOTDIR.into());
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let top = rustix::fs::openat(root, below, flags, Mode::empty())?;
        let (filesystem, flags) = (FilesystemType::of(&top)?, rustix::fs::fstatvfs(&top)?.f_flag);
        Ok(Self { point: point.to_owned(), top, id: stat.stx_mnt_id, filesystem, flags, watched: false })
    }
}

fn stat_at(at: impl AsFd, name: &[u8], flags: AtFlags) -> Result<Statx> {
    let flags = flags | AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
    rustix::fs::statx(at, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID)
}

/// Never waits for a share's server.
pub fn quick_stat(file: impl AsFd) -> Result<Statx> {
    stat_at(file, b"", AtFlags::STATX_DONT_SYNC)
}

pub fn open_path(directory: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    rustix::fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// A path, relative to [`DESCRIPTORS`], that leads to exactly this file: even a symlink, or one with no name left.
pub fn path_to(file: impl AsFd) -> String {
    file.as_fd().as_raw_fd().to_string()
}

pub fn reopen(file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(path_to(file), flags | OFlags::CLOEXEC, Mode::empty())
}
