//! Changes that go past the mount, where no scan makes up for a hint that is missing.

use rustix::process::{Signal, kill_process};

use crate::support::mirror::{Capture, Site, overlay_of};
use crate::support::{Running, eventually};

/// A mirror of what the script makes. `lower` leads beneath the mount.
fn mirrored(script: &str) -> (Site, Running) {
    let site = Site::new();
    site.sh(&format!("mkdir lower; mount --bind src lower; {script}"));
    let mirror = site.mirror(Capture::Mount);
    (site, mirror)
}

/// The overlay reads the script's events late, when the kernel has merged them.
fn behind_its_back(site: &Site, mirror: &Running, script: &str) {
    let overlay = overlay_of(mirror);
    kill_process(overlay, Signal::STOP).unwrap();
    site.sh(script);
    kill_process(overlay, Signal::CONT).unwrap();
}

/// Opens `log` and enters `d`, and uses both again once `go` exists.
fn start_writer(site: &Site) -> Running {
    let writer = site.application(
        "top=$PWD; exec 3>>src/log; echo 1 >&3; cd src/d; mkdir 1
        until [ -e $top/go ]; do sleep 0.05; done; echo 2 >&3; mkdir 2",
    );
    eventually("the writer", || site.path("dst/d/1").exists());
    writer
}

#[track_caller]
fn assert_writer_is_followed(site: &Site, mut writer: Running) {
    site.wait();
    site.sh("touch go");
    assert_eq!(writer.exit_code(), Some(0));
    site.wait();
    site.assert_same("lower", "dst");
}

#[test]
#[ignore = "needs root and installed tools: use tests/run"]
fn a_write_through_an_outside_link_arrives_though_that_link_has_gone() {
    let (site, mirror) = mirrored("echo old >src/f; ln src/f outside");
    behind_its_back(&site, &mirror, "echo new >>outside; rm outside");
    site.wait();
    assert_eq!([site.read("src/f"), site.read("dst/f")], ["old\nnew\n"; 2]);
}

#[test]
#[ignore = "needs root and installed tools: use tests/run"]
fn symlinks_and_directories_that_only_get_an_mtime_arrive() {
    let (site, mirror) = mirrored("mkdir src/d src/e");
    behind_its_back(&site, &mirror, "ln -s x l; tar c l | tar xC lower/d; touch -md 2001-01-01 lower/e");
    site.assert_mirrored();
}

#[test]
#[ignore = "needs root and installed tools: use tests/run"]
fn an_open_log_is_followed_when_it_is_rotated_by_a_link() {
    let (site, _mirror) = mirrored("mkdir src/d");
    let writer = start_writer(&site);
    site.sh("cd lower; ln log log.1; touch new; mv new log");
    assert_writer_is_followed(&site, writer);
}

#[test]
#[ignore = "needs root and installed tools: use tests/run"]
fn an_open_log_and_a_working_directory_are_followed_through_renames_that_were_lost() {
    let site = Site::new();
    // A filesystem of its own, so that no other test's queue overflows.
    site.sh("mkdir disk; mount -t tmpfs none disk; mkdir -p disk/{src/d,junk} lower; mount --bind disk/src lower");
    site.sh("mount --bind disk/src src");
    let mirror = site.mirror(Capture::Mount);
    let writer = start_writer(&site);
    let overflow = "seq $(($(cat /proc/sys/fs/fanotify/max_queued_events) + 9)) | (cd disk/junk; xargs touch)";
    behind_its_back(&site, &mirror, &format!("{overflow}; cd lower; mv log log.1; mv d e"));
    assert_writer_is_followed(&site, writer);
}

#[test]
#[ignore = "needs root and installed tools: use tests/run"]
fn a_mapping_is_followed_when_the_main_thread_of_its_process_has_ended() {
    let (site, _mirror) = mirrored("echo old >src/f");
    let script = "
import ctypes, os, threading, time
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
files = [os.open('src/f', os.O_RDWR) for _ in 'ab']
mapping = libc.mmap(None, 3, 3, 1, files[0], 0)
def store():
    list(map(os.close, files)); time.sleep(2); ctypes.memmove(mapping, b'new', 3); os.mkdir('stored'); time.sleep(99)
threading.Thread(target=store).start()
libc.syscall(60 if os.uname().machine == 'x86_64' else 93, 0)";
    let _application = site.application(&format!("exec python3 -c \"{script}\""));
    eventually("the store", || site.path("stored").exists());
    site.wait();
    assert_eq!(site.read("dst/f"), "new\n");
}
