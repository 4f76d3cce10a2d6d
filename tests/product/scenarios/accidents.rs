//! An accident at the source does not destroy the copy.

use crate::commands::{assert_says, names};
use crate::support::eventually;
use crate::support::mirror::{Capture, Site, over_both_captures, over_both_captures_and_ssh};

/// This user has no login at the far end.
mod local {
    use super::*;

    over_both_captures!(the_copy_of_a_directory_that_may_not_be_read_stays);
}

over_both_captures_and_ssh!(
    a_source_that_is_not_mounted_removes_nothing,
    a_source_that_is_unmounted_during_a_scan_removes_nothing,
    a_source_that_was_emptied_while_stopped_is_held_until_confirmed,
    renaming_a_directory_does_not_release_the_removals_that_are_held_in_it,
    what_is_held_stays_held_when_it_is_renamed_and_outnumbered,
    the_last_held_files_stay_until_they_too_are_restored,
    a_witnessed_mass_removal_is_replicated_at_once,
    a_fresh_file_on_a_new_disk_does_not_replace_the_good_copy,
    the_copy_of_a_nested_filesystem_stays_when_that_is_unmounted,
    the_copy_of_a_directory_on_a_failed_disk_stays,
);

fn count(site: &Site) -> usize {
    site.sh("find dst -type f").lines().count()
}

/// A gate must say that the guard holds it, and so must status.
#[track_caller]
fn assert_held(site: &Site, reason: &str) {
    assert_says(site.run(3, "wait --timeout 1m").stderr, reason);
    assert_says(site.run(0, "status").stdout, reason);
}

fn a_source_that_is_not_mounted_removes_nothing(capture: Capture) {
    let site = Site::new();
    site.disk("src", "ext4", "32M");
    site.sh("touch src/{1..5}");
    site.stop(site.mirror(capture));
    site.sh("umount src");
    let mirror = site.start(capture, "src --to dst");
    assert_held(&site, "not the directory that was mirrored");
    assert_eq!(count(&site), 5);
    site.stop_with(mirror, 3);
    site.sh("mount -o loop src.img src; rm src/5");
    let _mirror = site.mirror(capture);
    site.assert_same("src", "dst");
}

fn a_source_that_is_unmounted_during_a_scan_removes_nothing(capture: Capture) {
    let site = Site::new();
    site.disk("src", "ext4", "32M");
    site.sh("mkdir src/{1..100}; touch src/{1..100}/{1..3}");
    let mut mirror = site.mirror(capture);
    site.run(0, "rescan");
    site.sh("while mountpoint -q src; do umount -l src; done");
    if capture == Capture::Watch {
        eventually("status to say why", || site.run(0, "status").stdout.contains("unmounted"));
        site.run(1, "wait --timeout 1s");
    } else {
        mirror.exit_code();
    }
    assert_eq!(count(&site), 300);
}

fn a_source_that_was_emptied_while_stopped_is_held_until_confirmed(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/{a,b,c}; touch src/{a,b,c}/{1..50}");
    site.stop(site.mirror(capture));
    site.sh("rm -r src/a src/{b,c}/*");
    let _mirror = site.start(capture, "src --to dst");
    assert_held(&site, "150 files");
    site.sh("echo 1 > src/new");
    eventually("copying to go on", || site.read("dst/new") == "1\n");
    assert_eq!(count(&site), 151);
    assert_says(site.run(0, "confirm src").stdout, "150 files");
    site.assert_mirrored();
}

fn renaming_a_directory_does_not_release_the_removals_that_are_held_in_it(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/a; touch src/a/{1..150} src/other");
    site.stop(site.mirror(capture));
    site.sh("rm src/a/*");
    let _mirror = site.start(capture, "src --to dst");
    assert_held(&site, "150 files");
    site.sh("mv src/a src/broken; mkdir src/a; rm src/other");
    eventually("the changes", || site.path("dst/broken").exists() && !site.path("dst/other").exists());
    assert_held(&site, "150 files");
    assert_eq!(count(&site), 150);
    site.run(0, "confirm src");
    site.assert_mirrored();
}

fn what_is_held_stays_held_when_it_is_renamed_and_outnumbered(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/a; touch src/a/{1..150}");
    site.stop(site.mirror(capture));
    site.sh("rm src/a/*");
    let _mirror = site.start(capture, "src --to dst");
    assert_held(&site, "150 files");
    site.sh("touch src/{1..200}; mv src/a src/broken");
    eventually("the changes", || site.path("dst/broken").exists() && count(&site) == 350);
    assert_held(&site, "150 files");
    assert_eq!(count(&site), 350);
}

fn the_last_held_files_stay_until_they_too_are_restored(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/{a,b}; touch src/a/{1..150} src/b/{1..5}");
    site.stop(site.mirror(capture));
    site.sh("rm -r src/*");
    let _mirror = site.start(capture, "src --to dst");
    assert_held(&site, "155 files");
    site.sh("cp -a dst/a src");
    assert_held(&site, " 5 files");
    site.sh("cp -a dst/b src");
    site.assert_mirrored();
    assert_eq!(count(&site), 155);
}

fn a_witnessed_mass_removal_is_replicated_at_once(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/{a,b}; touch src/{,a/,b/}{1..120}");
    let _mirror = site.mirror(capture);
    site.sh("mv src/a outside; rm -r src/*");
    site.assert_mirrored();
}

fn a_fresh_file_on_a_new_disk_does_not_replace_the_good_copy(capture: Capture) {
    let site = Site::new();
    site.sh("seq 10000 | tee good src/app.db");
    site.stop(site.mirror(capture));
    site.disk("src", "ext4", "32M");
    site.sh("echo fresh > src/app.db");
    let _mirror = site.start(capture, "src --to dst");
    assert_held(&site, "overwritten");
    site.sh("rm src/app.db; seq 20000 > src/app.db");
    assert_held(&site, "overwritten");
    site.sh("cmp good dst/app.db");
    site.run(0, "confirm");
    site.assert_mirrored();
}

fn the_copy_of_a_nested_filesystem_stays_when_that_is_unmounted(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/nested; mount -t tmpfs none src/nested; echo 1 > src/nested/f");
    let mut mirror = site.mirror(capture);
    if capture == Capture::Watch {
        site.sh("umount src/nested");
    } else {
        // The overlay hides the nested mount from `umount`.
        site.stop(mirror);
        site.sh("umount src/nested");
        mirror = site.start(capture, "src --to dst");
    }
    assert_held(&site, "mount point");
    assert_eq!(names(&site, "dst"), "nested nested/f");
    drop(mirror);
}

fn the_copy_of_a_directory_that_may_not_be_read_stays(capture: Capture) {
    let site = Site::as_nobody();
    site.sh("mkdir src/d; touch src/d/f; chown -R 65534:65534 src");
    site.stop(site.mirror(capture));
    site.sh("chmod 000 src/d");
    let mirror = site.start(capture, "src --to dst");
    assert_failed_and_kept(&site, "Permission denied");
    site.stop_with(mirror, 1);
    site.sh("chmod 755 src/d");
    let _mirror = site.mirror(capture);
    site.run(0, "verify src dst");
}

fn the_copy_of_a_directory_on_a_failed_disk_stays(capture: Capture) {
    let site = Site::new();
    site.disk("disk", "xfs", "300M");
    site.sh("mkdir src/d; mount --bind disk src/d; touch src/d/f");
    let _mirror = site.mirror(capture);
    site.sh("xfs_io -x -c shutdown disk");
    site.run(0, "rescan");
    assert_failed_and_kept(&site, "Input/output error");
}

#[track_caller]
fn assert_failed_and_kept(site: &Site, cause: &str) {
    eventually("the failure", || site.status()["failures"].to_string().contains(cause));
    assert_says(site.run(1, "wait --timeout 1s").stderr, cause);
    assert_eq!(names(site, "dst"), "d d/f");
}
