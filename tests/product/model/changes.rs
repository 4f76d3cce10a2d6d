//! Random changes to a tree of few, colliding names, with the hints that a capture would give.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use livemirror::capture::Hint;
use livemirror::path::RelPath;
use livemirror::store::BLOCK;
use rustix::fs::{CWD, FileType, Mode, RenameFlags, XattrFlags};

/// `a-b` sorts between `a` and `a/b` as a key, and after both as a path.
const NAMES: [&str; 3] = ["a", "a-b", "b"];

/// Never through a symlink, so the path names what the engine would find there.
pub fn random_path(rng: &mut Rng, root: &Path) -> RelPath {
    let mut path = RelPath::root();
    loop {
        path = path.child(rng.choice(NAMES).unwrap().as_bytes()).unwrap();
        let is_directory = root.join(path.as_path()).symlink_metadata().is_ok_and(|found| found.is_dir());
        if !is_directory || path.names().count() == 4 || rng.u8(..4) == 0 {
            return path;
        }
    }
}

fn random_bytes(rng: &mut Rng) -> Vec<u8> {
    let length = *rng.choice(&[0, 1, 7, 7, 7, 7, 5000]).unwrap();
    std::iter::repeat_with(|| rng.u8(..)).take(length).collect()
}

/// The kinds of change that one history draws from. A narrow choice reaches states that the full one seldom does.
pub struct Menu(Vec<u8>);

impl Menu {
    pub fn full() -> Self {
        Self((0..24).collect())
    }

    pub fn random(rng: &mut Rng) -> Self {
        let (write, mkdir, rename, exchange, remove) = (0, 8, 15, 18, 19);
        let favourites = [write, write, mkdir, mkdir, rename, rename, exchange, remove].repeat(rng.usize(1..4));
        let share = rng.u8(..4);
        Self(Self::full().0.into_iter().filter(|_| rng.u8(..3) < share).chain(favourites).collect())
    }
}

/// Makes one change, or fails as an application's call would. Returns what it did.
pub fn change(rng: &mut Rng, menu: &Menu, root: &Path) -> io::Result<(String, Vec<Hint>)> {
    let (path, other) = (random_path(rng, root), random_path(rng, root));
    let (full, other_full) = (root.join(path.as_path()), root.join(other.as_path()));
    let before = full.symlink_metadata().ok();
    let open = |append| match &before {
        Some(found) if !found.is_file() => Err(io::Error::other("not a regular file")),
        _ => File::options().create(true).write(true).append(append).open(&full),
    };
    let is_plain = before.as_ref().is_some_and(|found| found.is_file() || found.is_dir());
    let hot = rng.u8(..4) == 0;
    let written = |appended| vec![Hint::Written { path: path.clone(), hot, appended }];
    let changed = vec![Hint::Changed(path.clone())];
    let renamed = |from: &RelPath, to: &RelPath| Hint::Renamed { from: from.clone(), to: to.clone() };
    let (name, mut hints) = match rng.choice(&menu.0).unwrap() {
        0..=2 => (
            "write",
            open(false)
                .and_then(|file| file.set_len(0).and((&file).write_all(&random_bytes(rng))))
                .map(|()| written(false))?,
        ),
        3 | 4 => ("append", open(true)?.write_all(&random_bytes(rng)).map(|()| written(true))?),
        5 => {
            let offset = *rng.choice(&[0, 3, BLOCK - 2, 2 * BLOCK + 5]).unwrap();
            ("overwrite", open(false)?.write_all_at(&random_bytes(rng), offset).map(|()| written(false))?)
        }
        6 => (
            "truncate",
            open(false)?.set_len(*rng.choice(&[0, 3, BLOCK, BLOCK + 9]).unwrap()).map(|()| written(false))?,
        ),
        7 => {
            let file = open(false)?;
            let mtime = file.metadata()?.modified()?;
            file.write_all_at(&[rng.u8(..)], 0)?;
            ("overwrite, keeping the mtime", file.set_modified(mtime).map(|()| written(false))?)
        }
        8..=11 => ("mkdir", fs::create_dir(&full).map(|()| changed)?),
        12 => ("symlink", symlink(rng.choice(["a", "../b", "/nowhere"]).unwrap(), &full).map(|()| changed)?),
        13 => ("mkfifo", rustix::fs::mknodat(CWD, &full, FileType::Fifo, Mode::RUSR, 0).map(|()| changed)?),
        14 => (
            "link",
            fs::hard_link(&full, &other_full)
                .map(|()| vec![Hint::Changed(other.clone()), Hint::Changed(path.clone())])?,
        ),
        15..=17 => ("rename", fs::rename(&full, &other_full).map(|()| vec![renamed(&path, &other)])?),
        18 => {
            rustix::fs::renameat_with(CWD, &full, CWD, &other_full, RenameFlags::EXCHANGE)?;
            ("exchange", vec![renamed(&path, &other), renamed(&other, &path)])
        }
        19 | 20 => {
            let remove =
                if before.as_ref().is_some_and(|found| found.is_dir()) { fs::remove_dir_all } else { fs::remove_file };
            ("remove", remove(&full).map(|()| vec![Hint::Removed(path.clone())])?)
        }
        21 if is_plain => {
            ("chmod", fs::set_permissions(&full, Permissions::from_mode(0o700 | rng.u32(..0o100))).map(|()| changed)?)
        }
        22 if is_plain => (
            "setfattr",
            rustix::fs::lsetxattr(&full, "user.note", &[rng.u8(..)], XattrFlags::empty()).map(|()| changed)?,
        ),
        23 if is_plain => (
            "touch",
            File::open(&full)?.set_modified(UNIX_EPOCH + Duration::from_secs(rng.u64(1..4))).map(|()| changed)?,
        ),
        _ => return Err(io::Error::other("it would follow a symlink")),
    };
    hints.extend(
        before.filter(|found| !found.is_dir() && found.nlink() > 1).map(|found| Hint::Linked { inode: found.ino() }),
    );
    Ok((format!("{name} {path} ({other})"), hints))
}
