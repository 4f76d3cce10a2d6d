//! Directories, renames and awkward names.

use rustix::process::Signal;

use super::{await_transfer, bytes_sent};
use crate::commands::{assert_says, names};
use crate::support::mirror::{Capture, Site, over_both_captures_and_ssh};

over_both_captures_and_ssh!(
    files_in_directories_that_were_just_made_all_arrive,
    a_rename_arrives_though_the_old_copy_is_gone,
    renames_and_swaps_send_no_bytes,
    a_move_into_a_directory_that_was_just_made_sends_no_bytes,
    a_file_renamed_during_its_transfer_arrives_under_the_new_name_only,
    removing_deep_trees_leaves_nothing_and_empty_directories_are_kept,
    names_are_bytes,
    more_changes_than_any_queue_holds_all_arrive,
);

fn files_in_directories_that_were_just_made_all_arrive(capture: Capture) {
    let site = Site::new();
    let _mirror = site.mirror(capture);
    site.sh("for n in {1..100}; do mkdir -p src/$n/a/b && echo x > src/$n/a/b/f; done");
    site.assert_mirrored();
}

fn a_rename_arrives_though_the_old_copy_is_gone(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/{d,e}; echo 1 | tee src/a src/d/f src/e/f");
    let _mirror = site.mirror(capture);
    site.sh("rm -r dst/a dst/d dst/e/f; cd src; mv a b; mv d d2; mv e e2");
    site.wait();
    assert_eq!(site.sh("cat dst/b dst/d2/f"), "1\n1\n");
    site.run(0, "rescan --wait");
    site.assert_same("src", "dst");
}

fn renames_and_swaps_send_no_bytes(capture: Capture) {
    let site = Site::new();
    site.sh("cd src; mkdir large; for n in {1..200}; do echo $n > large/$n; done; seq 100 > x; seq 200 > y");
    let mirror = site.mirror(capture);
    let before = bytes_sent(&site);
    for step in ["mv large once; mv once twice", "mv x t; mv y x; mv t y", "mkdir new; mv twice new/; mv x new/"] {
        site.sh(&format!("cd src; {step}"));
        site.assert_mirrored();
        assert_eq!(bytes_sent(&site), before, "{step}");
    }
    site.stop(mirror);
    site.sh("cd src; mv new/twice unseen; mv y t; mv new/x y; mv t new/x");
    let _mirror = site.mirror(capture);
    site.assert_same("src", "dst");
    assert_eq!(bytes_sent(&site), 0);
}

fn a_move_into_a_directory_that_was_just_made_sends_no_bytes(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/old; for n in {1..20}; do echo $n > src/old/$n; done");
    let mirror = site.mirror(capture);
    let before = bytes_sent(&site);
    // So the new directory has no watch yet.
    mirror.signal(Signal::STOP);
    site.sh("mkdir -p src/new/{1..300}/below; mv src/old src/new/300/below");
    mirror.signal(Signal::CONT);
    site.assert_mirrored();
    assert_eq!(bytes_sent(&site), before);
}

fn a_file_renamed_during_its_transfer_arrives_under_the_new_name_only(capture: Capture) {
    let site = Site::new();
    let _mirror = site.start(capture, "src --to dst --bandwidth 2MB");
    site.sh("head -c 4M /dev/urandom > src/f.part");
    await_transfer(&site);
    site.sh("mv src/f.part src/f");
    site.assert_mirrored();
}

fn removing_deep_trees_leaves_nothing_and_empty_directories_are_kept(capture: Capture) {
    let site = Site::new();
    let _mirror = site.mirror(capture);
    let make = "p=src/$(seq -s/ 30); mkdir -p $p/empty; touch $p/f src/1/2/f";
    site.sh(make);
    site.assert_mirrored();
    site.sh(&format!("for round in {{1..15}}; do rm -r src/1; {make}; sleep 0.0$((round % 5)); done; rm -r src/1"));
    site.wait();
    assert_eq!(names(&site, "dst"), "");
}

fn names_are_bytes(capture: Capture) {
    let site = Site::new();
    let _mirror = site.mirror(capture);
    let each = r#"cd src; for name in $'\xff' $'a\nb' "'" '"' '[a]' '%41' 'a+b' '#' -rf ' ' '\' '*' 'end.' $'\e[2J' $(printf 'n%.0s' {1..255})"#;
    for step in [
        r#"mkdir -- "$name"; echo 1 > "$name/$name""#,
        r#"mv -- "$name/$name" "$name/2"; ln -s -- "$name" "$name/$name""#,
    ] {
        site.sh(&format!("{each}; do {step}; done"));
        site.assert_mirrored();
    }
    site.run(0, "verify src dst --checksum");
    site.sh(&format!(r#"{each}; do rm -r -- "$name"; done"#));
    site.assert_mirrored();
}

fn more_changes_than_any_queue_holds_all_arrive(capture: Capture) {
    let site = Site::new();
    site.sh("mkdir src/old; touch src/old/{1..20}");
    let mirror = site.mirror(capture);
    let queue: usize = site.sh("cat /proc/sys/fs/inotify/max_queued_events").trim().parse().unwrap();
    let files = ["src/a", "src/b"].map(|name| std::fs::File::create(site.path(name)).unwrap());
    for round in 1..=2 {
        mirror.signal(Signal::STOP);
        // The kernel merges an event only with an equal one just before it.
        files.iter().cycle().take(queue + 100).for_each(|mut file| std::io::Write::write_all(&mut file, b"x").unwrap());
        site.sh(&format!("cd src; mkdir -p {round}/d; echo 1 > {round}/d/f; rm old/{round}; mv old/1{round} {round}/"));
        mirror.signal(Signal::CONT);
    }
    site.assert_mirrored();
    site.sh("echo 2 > src/2/d/later");
    site.assert_mirrored();
}

#[test]
#[ignore = "needs root and user namespaces: use tests/run"]
fn scans_cover_the_directories_beyond_the_limit_of_watches() {
    let mut site = Site::new();
    site.sh("mkdir src/{1..60}");
    let limited = r#"unshare -Ur sh -c 'echo 30 > /proc/sys/user/max_inotify_watches && exec "$@"' -"#;
    site.program = format!("{limited} {}", site.program);
    let _mirror = site.mirror(Capture::Watch);
    assert_says(site.run(0, "status").stdout, "max_user_watches");
    site.sh("touch src/{1..60}/f");
    site.assert_mirrored();
}
