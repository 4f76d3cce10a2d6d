//! The same seeded operations on a mount and on a plain directory give the same results and trees,
//! and the hints cover every difference that they make.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use livemirror::capture::{Capture, Drain, Hint};
use livemirror::path::RelPath;
use rustix::fs::{self, AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, Stat, XattrFlags};
use rustix::io::{Errno, Result};

use super::{Mounted, on_both_paths};

on_both_paths! { random_operations_match_a_plain_directory_and_are_all_hinted }

struct Player<'a> {
    root: &'a Path,
    random: fastrand::Rng,
    files: [Option<OwnedFd>; 4],
}

fn describe(stat: Stat) -> String {
    let size = if FileType::from_raw_mode(stat.st_mode) == FileType::Directory { 0 } else { stat.st_size };
    format!("{:o} {} {} {size}", stat.st_mode, stat.st_nlink, stat.st_uid)
}

impl Player<'_> {
    fn step(&mut self) -> (u8, Result<String>) {
        let random = &mut self.random;
        // Few names, so that they collide.
        let mut name = || {
            (0..random.usize(1..=3).min(random.usize(1..=3)))
                .fold(self.root.to_owned(), |path, _| path.join(["a", "b", "c"][random.usize(..3)]))
        };
        let (one, other) = (name(), name());
        let (slot, offset, length) = (random.usize(..4), random.u64(..20_000), random.usize(1..9_000));
        let (mode, choice, operation) =
            (Mode::from_raw_mode(random.u32(..0o10000)), random.usize(..6), random.u8(..22));
        let file = self.files[slot].as_ref().ok_or(Errno::BADF);
        let done = |result: Result<()>| result.map(|()| String::new());
        let result = match operation {
            0..=3 => {
                let access =
                    [OFlags::RDONLY, OFlags::WRONLY, OFlags::RDWR][choice % 3] | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let extras = [OFlags::CREATE, OFlags::CREATE, OFlags::EXCL, OFlags::TRUNC, OFlags::APPEND];
                let flags = extras.into_iter().filter(|_| random.u8(..5) < 2).fold(access, OFlags::union);
                done(fs::open(one, flags, mode).map(|file| self.files[slot] = Some(file)))
            }
            4 | 5 => file
                .and_then(|file| rustix::io::pwrite(file, &vec![random.u8(..); length], offset))
                .map(|count| count.to_string()),
            6 => file.and_then(|file| {
                let mut data = vec![0; length];
                rustix::io::pread(file, &mut data[..], offset).map(|count| format!("{:?}", &data[..count]))
            }),
            7 => done(file.and_then(|file| fs::ftruncate(file, offset))),
            8 => {
                let how = [FallocateFlags::empty(), FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE][choice % 2];
                done(file.and_then(|file| fs::fallocate(file, how, offset, length as u64)))
            }
            9 => file.and_then(fs::fstat).map(describe),
            10 => fs::lstat(one).map(describe),
            11 => done(fs::mkdir(one, mode)),
            12 => done(fs::rmdir(one)),
            13 | 14 => done(fs::unlink(one)),
            15 | 16 => {
                let flags = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE][choice % 3];
                done(fs::renameat_with(CWD, one, CWD, other, flags))
            }
            17 => done(fs::link(one, other)),
            18 => done(fs::symlink(["a", "b", "c"][choice % 3], one)),
            19 => done(fs::chmod(one, mode)),
            20 => done(fs::chownat(CWD, one, Some(fs::Uid::from_raw(choice as u32)), None, AtFlags::SYMLINK_NOFOLLOW)),
            _ => done(fs::setxattr(
                one,
                "user.a",
                &[choice as u8],
                [XattrFlags::empty(), XattrFlags::CREATE][choice % 2],
            )),
        };
        (operation, result)
    }
}

/// The inode number and the whole state of each path.
fn tree(root: &Path) -> BTreeMap<RelPath, (u64, String)> {
    let (mut found, mut directories) = (BTreeMap::new(), vec![RelPath::root()]);
    while let Some(directory) = directories.pop() {
        for entry in std::fs::read_dir(root.join(directory.as_path())).unwrap().map(|entry| entry.unwrap()) {
            let (path, metadata) =
                (directory.child(entry.file_name().as_encoded_bytes()).unwrap(), entry.metadata().unwrap());
            let content = metadata.is_file().then(|| xxhash_rust::xxh3::xxh3_64(&std::fs::read(entry.path()).unwrap()));
            let mut xattr = [0xff];
            let _ = fs::lgetxattr(entry.path(), "user.a", &mut xattr[..]);
            let links = if metadata.is_dir() { 0 } else { metadata.nlink() };
            let state = (metadata.mode(), metadata.uid(), links, content, std::fs::read_link(entry.path()).ok(), xattr);
            directories.extend(metadata.is_dir().then(|| path.clone()));
            found.insert(path, (metadata.ino(), format!("{state:?}")));
        }
    }
    found
}

fn covers(hint: &Hint, path: &RelPath, inode: Option<u64>) -> bool {
    match hint {
        Hint::Changed(hinted) | Hint::Written { path: hinted, .. } => hinted == path,
        Hint::Removed(top) | Hint::Region { path: top, .. } => top.contains(path),
        Hint::Renamed { from, to } => from.contains(path) || to.contains(path),
        Hint::MayHaveMoved { .. } => unreachable!("the overlay sees both names of a rename"),
        Hint::Linked { inode: linked } => inode == Some(*linked),
    }
}

fn random_operations_match_a_plain_directory_and_are_all_hinted(passthrough: bool) {
    for seed in 0..4 {
        let mounted = Mounted::after(passthrough, "mkdir plain");
        let roots = ["src", "plain"].map(|name| mounted.scratch.path(name));
        let mut players = roots.each_ref().map(|root| Player {
            root,
            random: fastrand::Rng::with_seed(seed),
            files: Default::default(),
        });
        let (mut before, mut successes) = (BTreeMap::new(), 0);
        for step in 0..1500 {
            let [through, plain] = players.each_mut().map(Player::step);
            assert_eq!(through, plain, "seed {seed}, step {step}");
            successes += usize::from(plain.1.is_ok());
            if step % 10 != 9 {
                continue;
            }
            mounted.overlay().drain(Drain::Writes).unwrap();
            let (hints, after) = (std::mem::take(&mut *mounted.hints.lock()), tree(&mounted.beneath("")));
            for path in before.keys().chain(after.keys()).filter(|&path| before.get(path) != after.get(path)) {
                let inode = after.get(path).map(|(inode, _)| *inode);
                assert!(
                    hints.iter().any(|hint| covers(hint, path, inode)),
                    "seed {seed}, step {step}: {path} in {hints:?}"
                );
            }
            assert_eq!(tree(&roots[0]), after, "seed {seed}, step {step}");
            before = after;
        }
        let states = |root| Vec::from_iter(tree(root).into_iter().map(|(path, (_, state))| (path, state)));
        assert_eq!(states(&roots[0]), states(&roots[1]), "seed {seed}");
        assert!(successes > 200, "seed {seed}: only {successes} operations succeeded");
    }
}
