//! Takes a held file's name away, or gives it to another file, without losing a late opener's writes.
//!
//! The file first gets a second-best name, so nobody new can find it. If its lease is still unbroken
//! a moment later, it is unlinked. Otherwise it is put back, and the opener that waits gets it whole.
//! After a crash, [`recover`] prefers real contents to a stub, and keeps both files when in doubt.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FileType, OFlags, RenameFlags, XattrFlags, renameat, renameat_with, statat, unlinkat};
use rustix::io::Errno;

use super::doubt;
use super::hold::Hold;
use super::site::Origin;
use crate::crash_point;
use crate::path::{Escaped, RelPath};
use crate::store::{Error, Fault, Result};
use crate::stub::{ASIDE_SUFFIX, DEPARTED};

/// Lets an open that found the old name get as far as the lease.
const GRACE: Duration = Duration::from_millis(25);
const LONGEST_NAME: usize = 255;

pub fn aside_of(path: &RelPath) -> Result<RelPath> {
    let aside = RelPath::new([path.as_bytes(), ASIDE_SUFFIX.as_bytes()].concat()).ok();
    aside
        .filter(|aside| aside.name().len() <= LONGEST_NAME)
        .ok_or_else(|| doubt("its name is too long to be set aside"))
}

pub fn original_of(aside: &RelPath) -> Option<RelPath> {
    RelPath::new(aside.as_bytes().strip_suffix(ASIDE_SUFFIX.as_bytes())?).ok().filter(|path| !path.is_root())
}

fn rename_if_free(hold: &Hold, from: &[u8], to: &[u8]) -> rustix::io::Result<()> {
    let directory = &hold.directory;
    match renameat_with(directory, from, directory, to, RenameFlags::NOREPLACE) {
        // Shares have no such flag.
        Err(Errno::INVAL) => match statat(directory, to, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => renameat(directory, from, directory, to),
            found => found.and(Err(Errno::EXIST)),
        },
        renamed => renamed,
    }
}

fn unlink(hold: &Hold, name: &[u8]) -> Result<()> {
    unlinkat(&hold.directory, name, AtFlags::empty()).map_err(|cause| hold.failed("remove", cause))
}

/// Whether the file, which is now under the name `aside`, may go.
fn outlast_openers(hold: &Hold, aside: &[u8], last_check: &dyn Fn() -> Result<()>) -> Result<()> {
    let started = Instant::now();
    while hold.leased && started.elapsed() < GRACE {
        hold.check_unbroken()?;
        std::thread::sleep(GRACE / 10);
    }
    last_check()?;
    hold.check_named(aside)?;
    if hold.file.metadata().map_err(|cause| hold.failed("look at", cause))?.nlink() > 1 {
        return Err(doubt("it got another hard link meanwhile"));
    }
    // The overlay may have found the file long ago and be yet to open it.
    let _ = rustix::fs::fsetxattr(&hold.file, DEPARTED, b"1", XattrFlags::empty());
    hold.check_unbroken()
}

/// Gives a file its name back, or if that is taken a name beside it, and then fails.
fn put_back(hold: &Hold, aside: &[u8], path: &RelPath) -> Result<()> {
    let _ = rustix::fs::fremovexattr(&hold.file, DEPARTED);
    match rename_if_free(hold, aside, path.name()) {
        Err(Errno::EXIST) => {}
        renamed => return renamed.map_err(|cause| hold.failed("put back", cause)),
    }
    let names = (1..10).map(|number| [path.name(), format!(".livemirror-kept{number}").as_bytes()].concat());
    let kept = names.into_iter().find(|name| rename_if_free(hold, aside, name).is_ok());
    let kept = Escaped(kept.as_deref().unwrap_or(aside));
    Err(Error::new(Fault::Conflict, format!("{path} was made anew while it was set aside: the earlier file is {kept}")))
}

/// Unlinks the held file, if `last_check` agrees once it is out of everyone's reach.
pub fn remove(hold: &Hold, last_check: &dyn Fn() -> Result<()>) -> Result<()> {
    let aside = aside_of(&hold.path)?;
    rename_if_free(hold, hold.path.name(), aside.name()).map_err(|cause| hold.failed("set aside", cause))?;
    crash_point::reached("move-aside");
    if let Err(error) = outlast_openers(hold, aside.name(), last_check) {
        return put_back(hold, aside.name(), &hold.path).and(Err(error));
    }
    crash_point::reached("move-checked");
    unlink(hold, aside.name())?;
    crash_point::reached("move-unlinked");
    Ok(())
}

/// Gives the held file's name to `staged`, which has the name aside, if `last_check` agrees. Otherwise `staged` is removed.
pub fn replace(hold: &Hold, staged: &Hold, last_check: &dyn Fn() -> Result<()>) -> Result<()> {
    let (directory, name, aside) = (&hold.directory, hold.path.name(), staged.path.name());
    let exchange = || renameat_with(directory, name, directory, aside, RenameFlags::EXCHANGE);
    let discard = |error| staged.check_named(aside).and_then(|()| unlink(staged, aside)).and(Err(error));
    let synced = staged.file.sync_all().map_err(|cause| staged.failed("flush", cause));
    crash_point::reached("replace-staged");
    if let Err(error) = synced.and_then(|()| hold.check_unbroken()).and_then(|()| hold.check_named(name)) {
        return discard(error);
    }
    match exchange() {
        Ok(()) => {}
        Err(Errno::INVAL) if !hold.leased => {
            let renamed = renameat(directory, aside, directory, name);
            return renamed.or_else(|cause| discard(hold.failed("replace", cause)));
        }
        Err(cause) => return discard(hold.failed("replace", cause)),
    }
    crash_point::reached("replace-exchanged");
    // Were the unlink to outlive the exchange in a power failure, it could take the wrong file.
    let listing = std::fs::File::open(format!("/proc/self/fd/{}", directory.as_raw_fd()));
    let synced = listing.and_then(|listing| listing.sync_all()).map_err(|cause| hold.failed("flush", cause));
    if let Err(error) = synced.and_then(|()| outlast_openers(hold, aside, last_check)) {
        if staged.check_named(name).is_err() {
            return put_back(hold, aside, &hold.path).and(Err(error));
        }
        let _ = rustix::fs::fremovexattr(&hold.file, DEPARTED);
        exchange().map_err(|cause| hold.failed("put back", cause))?;
        // Someone may be waiting for the newcomer too.
        return match outlast_openers(staged, aside, &|| Ok(())) {
            Ok(()) => discard(error),
            Err(_) => put_back(staged, aside, &hold.path).and(Err(error)),
        };
    }
    crash_point::reached("replace-checked");
    unlink(hold, aside)?;
    crash_point::reached("replace-unlinked");
    Ok(())
}

/// Undoes what a crash left of [`remove`] or [`replace`] at this path. True if the name had been missing.
pub fn recover(origin: &Origin, path: &RelPath) -> Result<bool> {
    let Ok(aside) = aside_of(path) else { return Ok(false) };
    if !origin.is_directory() || origin.store.stat(&aside)?.is_none() {
        return Ok(false);
    }
    let left = Hold::take(origin, &aside, OFlags::RDONLY)?;
    // The real file always has the other name by then, or still.
    if left.stub()?.is_some() {
        return unlink(&left, aside.name()).map(|()| false);
    }
    let named = statat(&left.directory, path.name(), AtFlags::SYMLINK_NOFOLLOW);
    if named.is_ok_and(|named| FileType::from_raw_mode(named.st_mode) == FileType::RegularFile) {
        let current = Hold::take(origin, path, OFlags::RDONLY)?;
        if let Some(stub) = current.stub()?
            && left.digest()? == stub.digest
        {
            return replace(&current, &left, &|| Ok(())).map(|()| false);
        }
    }
    put_back(&left, aside.name(), path).map(|()| true)
}
