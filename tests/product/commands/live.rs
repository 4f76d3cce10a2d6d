//! `mount` and `watch` under real work.

use rustix::process::Signal;

use super::{assert_says, counts, names};
use crate::support::eventually;
use crate::support::mirror::{Capture, Site, over_both_captures, over_both_captures_and_ssh};

over_both_captures_and_ssh!(
    a_developers_work_reaches_two_targets,
    killing_the_command_hurts_no_application_and_the_next_start_catches_up,
    everything_that_a_file_can_have_arrives,
    a_log_that_is_never_closed_is_followed_and_holds_up_no_gate,
    a_stop_sends_what_remains_and_leaves_a_plain_directory,
    only_our_own_copies_are_removed,
    no_delete_keeps_every_copy,
    target_match_removes_foreign_files_at_each_scan,
    exclusions_apply_to_live_changes,
    a_state_directory_inside_the_source_is_left_out,
);

/// Unpacks `files` real files, commits them, compiles something, and moves and removes subtrees.
fn work(site: &Site, files: usize) -> String {
    site.sh(&format!(
        "find /usr/include /usr/share \"${{CARGO_HOME:-$HOME/.cargo}}/registry/src\" -type f -size -100k > all
        head -{files} all > some; test $(wc -l < some) = {files}; tar cf tree.tar -T some 2>/dev/null"
    ));
    // Tools that sweep a machine for `.git` touch the packs that they find, in the copy too.
    "cd src; mkdir tree; tar xf ../tree.tar -C tree
    export GIT_CONFIG_GLOBAL=/dev/null GIT_DIR=history GIT_WORK_TREE=.; git init -q 2>/dev/null; git add tree
    git -c user.name=test -c user.email=test@localhost -c gc.auto=0 -c maintenance.auto=false commit -qm first; git gc -q
    echo 'int main() { return 0; }' > main.c; gcc -o main main.c; ./main
    mv tree/usr moved; cp -al moved/include linked; rm -r moved/include/[a-l]*; mv linked tree/linked; git fsck --no-progress"
        .to_owned()
}

fn reaches_two_targets(capture: Capture, files: usize) {
    let site = Site::new();
    let work = work(&site, files);
    let _mirror = site.start(capture, "src --to dst --to second");
    assert!(site.application(&work).0.wait().unwrap().success());
    site.run(0, "wait");
    site.assert_same("src", "dst");
    site.assert_same("src", "second");
}

fn a_developers_work_reaches_two_targets(capture: Capture) {
    reaches_two_targets(capture, 300);
}

fn survives_a_kill(capture: Capture, files: usize) {
    let site = Site::new();
    let work = work(&site, files);
    site.sh("mkdir src/doomed; touch src/doomed/{1..20}");
    let mirror = site.mirror(capture);
    let mut application =
        site.application(&format!("{work}; until [ -e ../killed ]; do sleep 0.05; done; rm -r doomed"));
    eventually("the first copies", || site.path("dst/tree/usr").exists() || site.path("dst/moved").exists());
    drop(mirror);
    site.sh("touch killed");
    assert!(application.0.wait().unwrap().success());
    let _mirror = site.mirror(capture);
    site.assert_same("src", "dst");
}

fn killing_the_command_hurts_no_application_and_the_next_start_catches_up(capture: Capture) {
    survives_a_kill(capture, 300);
}

mod long {
    use super::*;

    over_both_captures!(ten_thousand_files_reach_two_targets, ten_thousand_files_survive_a_kill);

    fn ten_thousand_files_reach_two_targets(capture: Capture) {
        reaches_two_targets(capture, 10_000);
    }

    fn ten_thousand_files_survive_a_kill(capture: Capture) {
        survives_a_kill(capture, 10_000);
    }
}

fn everything_that_a_file_can_have_arrives(capture: Capture) {
    let site = Site::new();
    let _mirror = site.mirror(capture);
    for step in [
        "mkdir d; echo 1 > d/f; ln d/f hard; ln -s /nowhere soft; mkfifo fifo; mknod null c 1 3; mkdir -m 1777 sticky",
        "chown -h 12:34 d/f soft d; chmod 4750 d/f; setfattr -n user.a -v 1 d d/f; setfacl -m u:7:r d/f; setfacl -dm g:8:rx d",
        "touch -hd '2001-02-03 04:05:06.123456789' d/f soft d; echo 2 > d/inherits",
        "echo 2 >> hard; setfattr -x user.a d/f; setfacl -b d/f; setfacl -k d; chmod 500 d",
        "cp -p hard copy; mv copy hard; rm soft; mkdir soft; rmdir sticky; ln -s d sticky; rm -r d; echo 3 > d",
    ] {
        site.sh(&format!("cd src; {step}"));
        site.assert_mirrored();
    }
}

fn a_log_that_is_never_closed_is_followed_and_holds_up_no_gate(capture: Capture) {
    let site = Site::new();
    let _mirror = site.mirror(capture);
    let _writer = site.application("exec >> src/log; for ((n = 0; ; n++)); do echo line $n; sleep 0.01; done");
    let mut written = String::new();
    for _ in 0..3 {
        eventually("the log to grow", || site.read("src/log").len() > written.len());
        written = site.read("src/log");
        eventually("the log to follow", || site.read("dst/log").starts_with(&written));
    }
    let written = site.read("src/log");
    site.wait();
    let copy = site.read("dst/log");
    assert!(!written.is_empty() && copy.starts_with(&written) && site.read("src/log").starts_with(&copy));
}

fn a_stop_sends_what_remains_and_leaves_a_plain_directory(capture: Capture) {
    let site = Site::new();
    for signal in [Signal::INT, Signal::TERM] {
        site.sh(": > stdout");
        let mut mirror = site.start(capture, "src --to dst --json");
        site.sh(&format!("echo 1 > src/{}", signal.as_raw()));
        mirror.signal(signal);
        assert_eq!(mirror.exit_code(), Some(0));
        site.sh("if mountpoint -q src; then false; fi");
        site.assert_same("src", "dst");
        let printed: serde_json::Value = serde_json::from_str(&site.read("stdout")).unwrap();
        assert_eq!(counts(&printed["migrations"][0], ["pendingChanges", "filesFailed"]), [0, 0]);
        assert_eq!(site.status()["state"], "STOPPED");
    }
}

fn only_our_own_copies_are_removed(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir -p src/d dst/d; touch src/d/ours dst/d/theirs dst/foreign");
    let _mirror = site.mirror(capture);
    site.sh("rm -r src/d");
    site.wait();
    assert_eq!(names(&site, "dst"), "d d/theirs foreign");
}

fn no_delete_keeps_every_copy(capture: Capture) {
    let site = Site::new();
    site.sh("echo 1 | tee src/removed src/old");
    let _mirror = site.start(capture, "src --to dst --no-delete");
    site.wait();
    site.sh("rm src/removed; mv src/old src/new");
    site.wait();
    assert_eq!(names(&site, "dst"), "new old removed");
}

fn target_match_removes_foreign_files_at_each_scan(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir dst; touch src/a dst/early");
    let _mirror = site.start(capture, "src --to dst --target-match --yes");
    site.assert_mirrored();
    site.sh("touch dst/late");
    site.run(0, "rescan --wait");
    site.assert_same("src", "dst");
}

fn exclusions_apply_to_live_changes(capture: Capture) {
    let site = Site::new();
    let _mirror = site.start(capture, "src --to dst --exclude '*.tmp' --exclude build/ --max-size 1kb");
    site.sh("cd src; mkdir -p build/d; touch a.tmp b.tmp build/d/f; head -c 2000 /dev/zero > large");
    site.wait();
    assert_eq!(names(&site, "dst"), "");
    site.sh("cd src; mv a.tmp a; mv build built; : > large");
    site.wait();
    assert_eq!(names(&site, "dst"), "a built built/d built/d/f large");
}

fn a_state_directory_inside_the_source_is_left_out(capture: Capture) {
    let mut site = Site::new();
    site.program += " --state-dir src/.local/state";
    for round in ["1", "2"] {
        let mirror = site.mirror(capture);
        site.sh(&format!("echo {round} > src/f"));
        site.wait();
        assert_eq!((names(&site, "dst"), site.read("dst/f").trim()), (".local f".into(), round));
        site.run(0, "verify src dst");
        if round == "2" {
            site.stop(mirror);
        }
    }
    assert_says(site.run(0, "sync src dst").stdout, "0 copied");
}
