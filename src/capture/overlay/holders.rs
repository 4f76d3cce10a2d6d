//! Finds in `/proc` the files that other processes can write, by descriptor or by shared mapping.
//!
//! This is slow, and blind to other pid namespaces, so it is asked only what no event can tell us.
//! It takes no lease and sends no request to any filesystem.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};

use super::lower;

pub struct Held {
    /// As the kernel shows it: for a detached mount, from that mount's root.
    pub path: PathBuf,
    pub device: u64,
    pub inode: u64,
}

#[derive(Default)]
pub struct Holders {
    pub writable: Vec<Held>,
    /// Working directories and open directories, with their holder's pid.
    pub directories: Vec<(u32, Held)>,
}

impl Holders {
    /// Processes that end meanwhile, or that we may not inspect, are left out.
    pub fn scan() -> Self {
        let mut holders = Self::default();
        for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
            let pid = process.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(pid) = pid.filter(|&pid| pid != std::process::id()) else { continue };
            let process = process.path();
            if !holders.add_thread(pid, &process) {
                let mut threads = std::fs::read_dir(process.join("task")).into_iter().flatten().flatten().skip(1);
                threads.any(|thread| holders.add_thread(pid, &thread.path()));
            }
        }
        holders
    }

    /// False if it has no memory, like a main thread that has ended before the others.
    fn add_thread(&mut self, pid: u32, thread: &Path) -> bool {
        let descriptors = std::fs::read_dir(thread.join("fd")).into_iter().flatten().flatten();
        for link in descriptors.map(|entry| entry.path()).chain([thread.join("cwd")]) {
            self.add_link(pid, &link);
        }
        // After the descriptors, so that a file which is mapped and then closed is seen one way or the other.
        let maps = std::fs::read(thread.join("maps")).unwrap_or_default();
        self.writable.extend(maps.split(|&byte| byte == b'\n').filter_map(|line| writable_mapping(thread, line)));
        !maps.is_empty()
    }

    fn add_link(&mut self, pid: u32, link: &Path) -> Option<()> {
        let path = std::fs::read_link(link).ok().filter(|path| path.is_absolute())?;
        let stat = rustix::fs::statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO).ok()?;
        let held =
            Held { path, device: rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), inode: stat.stx_ino };
        match lower::kind(&stat) {
            FileType::Directory => self.directories.push((pid, held)),
            FileType::RegularFile if opened_for_writing(link)? => self.writable.push(held),
            _ => {}
        }
        Some(())
    }
}

/// The mode of a link in `/proc` is the access with which its file was opened.
fn opened_for_writing(link: &Path) -> Option<bool> {
    Some(std::fs::symlink_metadata(link).ok()?.mode() & libc::S_IWUSR != 0)
}

/// A line is `start-end rwxs offset major:minor inode path`.
fn writable_mapping(process: &Path, line: &[u8]) -> Option<Held> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (range, access) = (text()?, text().filter(|access| access.ends_with('s'))?);
    let (_offset, (major, minor), inode) = (text()?, text()?.split_once(':')?, text()?.parse().ok()?);
    // A read-only mapping of a writable file can be made writable later. The link's name has no leading zeros.
    let (start, end) = range.split_once('-')?;
    let link = process.join(format!("map_files/{}-{}", start.trim_start_matches('0'), end.trim_start_matches('0')));
    if !access.contains('w') && opened_for_writing(&link) == Some(false) {
        return None;
    }
    let device = rustix::fs::makedev(u32::from_str_radix(major, 16).ok()?, u32::from_str_radix(minor, 16).ok()?);
    let shown = OsStr::from_bytes(fields.next()?.trim_ascii_start());
    Some(Held { path: std::fs::read_link(link).unwrap_or_else(|_| shown.into()), device, inode })
}
