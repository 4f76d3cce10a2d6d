//! Turns a file into a stub and back without changing its inode, so its hard links go with it.
//!
//! The caller keeps everyone else out. From the first write to the last, the file ends with the
//! stub's text, so a crash at any step leaves something that is recalled like any stub.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{Timespec, Timestamps, UTIME_OMIT, XattrFlags};

use super::{Archives, PREMIGRATED, STRIDE, STUB_SIZE, Stub, has_stub_size, premigrated};
use crate::crash_point;
use crate::store::{BLOCK, Error, Nanos, Result, SECOND, blocks};

/// Gives the file before each write, or fails if others can no longer be kept out.
pub type Exclusive<'a> = &'a dyn Fn() -> io::Result<&'a File>;

fn failed(cause: io::Error) -> Error {
    Error::io("rewrite", "the file", cause)
}

/// The stub that a file is, with the mtime that it stands for.
pub fn read(file: &File) -> io::Result<Option<Stub>> {
    let stat = file.metadata()?;
    if !stat.is_file() || !has_stub_size(stat.len()) {
        return Ok(None);
    }
    let mut text = [0; STUB_SIZE as usize];
    match file.read_exact_at(&mut text, stat.len() - STUB_SIZE) {
        // It was cut meanwhile: to a plain stub, or to its real size.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && file.metadata()?.len() < stat.len() => {
            return read(file);
        }
        other => other?,
    }
    let own = Nanos::from(stat.mtime()) * SECOND + Nanos::from(stat.mtime_nsec());
    let dated = |stub: Stub| if stat.len() == STUB_SIZE { Stub { mtime: own, ..stub } } else { stub };
    Ok(Stub::at_end(&text, stat.len()).map(dated))
}

/// The copy must be durable and verified.
pub fn tier(file: Exclusive<'_>, stub: &Stub) -> Result<()> {
    let text = stub.encode()?;
    if let Err(error) = add_trailer(file, stub, &text) {
        return Err(cut(file, stub.size, stub.mtime).map_or_else(failed, |()| failed(error)));
    }
    crash_point::reached("tier-trailer");
    reduce(file, stub, &text).map_err(failed)
}

/// On any failure the file is a plain stub again. `carry_on` is asked before each block.
pub fn recall(file: Exclusive<'_>, stub: &Stub, archives: &Archives, carry_on: &dyn Fn() -> Result<()>) -> Result<()> {
    let (text, before) = (stub.encode()?, file().and_then(File::metadata).map_err(failed)?);
    let mut content = archives.open(stub, Some(before.uid()))?;
    if before.len() != STUB_SIZE {
        reduce(file, stub, &text).map_err(failed)?;
    }
    let mut fill = || -> Result<()> {
        add_trailer(file, stub, &text).map_err(failed)?;
        crash_point::reached("recall-trailer");
        // The start is written last, so that what is unfinished still reads as a stub.
        let (mut buffer, mut start) = (vec![0; stub.size.min(BLOCK) as usize], Vec::new());
        let hole = vec![0; STRIDE as usize];
        for block in blocks(stub.size) {
            let bytes = &mut buffer[..(block.end - block.start) as usize];
            carry_on()?;
            content.read_at(block.start, bytes)?;
            for (offset, piece) in (block.start..).step_by(hole.len()).zip(bytes.chunks(hole.len())) {
                if offset == 0 {
                    start = piece.to_vec();
                } else if piece != &hole[..piece.len()] {
                    file().and_then(|file| file.write_all_at(piece, offset)).map_err(failed)?;
                }
            }
        }
        content.confirm()?;
        crash_point::reached("recall-fetched");
        file().and_then(|file| file.write_all_at(&start, 0).and_then(|()| file.sync_data())).map_err(failed)
    };
    if let Err(error) = fill() {
        // If this fails too, the trailer still says what the file is.
        let _ = reduce(file, stub, &text);
        return Err(error);
    }
    crash_point::reached("recall-filled");
    cut(file, stub.size, stub.mtime).map_err(failed)?;
    // Only the `state` facet needs it, and not every filesystem can hold it.
    let _ = rustix::fs::fsetxattr(
        file().map_err(failed)?,
        PREMIGRATED,
        &premigrated(stub.size, stub.mtime),
        XattrFlags::empty(),
    );
    // Were the cut lost in a power failure, the next recall would undo what is written from now on.
    file().and_then(File::sync_all).map_err(failed)?;
    crash_point::reached("recall-done");
    Ok(())
}

fn add_trailer(file: Exclusive<'_>, stub: &Stub, text: &[u8]) -> io::Result<()> {
    file()?.write_all_at(text, stub.trailer_offset())?;
    file()?.sync_data()
}

fn reduce(file: Exclusive<'_>, stub: &Stub, text: &[u8]) -> io::Result<()> {
    file()?.write_all_at(text, 0)?;
    file()?.sync_data()?;
    crash_point::reached("tier-headed");
    cut(file, STUB_SIZE, stub.mtime)
}

fn cut(file: Exclusive<'_>, size: u64, mtime: Nanos) -> io::Result<()> {
    let last_modification = Timespec { tv_sec: mtime.div_euclid(SECOND) as _, tv_nsec: mtime.rem_euclid(SECOND) as _ };
    file()?.set_len(size)?;
    let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
    Ok(rustix::fs::futimens(file()?, &Timestamps { last_access, last_modification })?)
}
