//! Policies beside migrations of the same source.

use rustix::process::Signal;

use super::{Served, counts};
use crate::support::eventually;
use crate::support::mirror::Capture;
use crate::support::servers::{Service, TestBucket};

#[test]
#[ignore = "needs root: use tests/run"]
fn a_mirror_has_the_real_contents_of_tiered_files() {
    for capture in ["watch", "overlay"] {
        let site = Served::new(capture, "seq 100000 >a; echo b >b");
        for target in ["early", "late", "once"] {
            site.run(0, &format!("filesystem add {target} {target}"));
        }
        site.run(0, "migration add --source src --path / --target early --auto-start");
        site.wait();
        eventually("both to be tiered", || {
            site.apply("tier", "");
            site.selected("state = 'migrtd'").len() == 2
        });
        site.sh("mv src/b src/c; mv original/b original/c");
        site.run(0, "migration add --source src --path / --target late --auto-start");
        site.wait();
        site.assert_original("early");
        site.assert_original("late");
        site.run(0, "migration add --source src --path / --target once --name once --scan-only --auto-start");
        eventually("the one-time copy", || site.run(0, "migration show --name once").stdout.contains("COMPLETED"));
        site.assert_original("once");
        assert_eq!(site.selected("state = 'migrtd'").len(), 2);
        site.run(0, "verify src late --checksum");
    }
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_stub_that_cannot_be_read_through_fails_and_spoils_no_copy() {
    let site = Served::new("watch", "seq 1000 >a");
    site.run(0, "sync src backup");
    site.apply("tier", "");
    site.sh("rm -r dst/.livemirror-tiered");
    site.run(1, "sync src backup");
    site.assert_original("backup");
}

#[test]
#[ignore = "needs root and MinIO: use tests/run"]
fn no_live_delete_or_target_match_takes_a_last_copy() {
    let bucket = TestBucket::new(Service::Minio);
    for (capture, target) in [("overlay", "both".to_owned()), ("watch", format!("'{}'", bucket.url("p")))] {
        let site = Served::new(capture, "mkdir d; for name in moved tiered plain; do echo $name >d/$name; done");
        site.run(0, &format!("filesystem add both {target}"));
        site.run(0, "migration add --source src --path / --target both --auto-start --target-match --yes");
        site.wait();
        for (action, name) in [("move", "moved"), ("tier", "tiered")] {
            let options = format!("--destination both --filter \"filename = '{name}'\"");
            eventually("the file to go", || counts(&site.apply(action, &options)) == [1, 0, 0]);
        }
        site.sh("mv src/d/tiered src/tiered; rm -r src/d");
        site.wait();
        site.run(0, "rescan --wait");
        site.sh("mkdir src/d; echo 'another file' >src/d/moved");
        site.await_conflict();
        site.run(0, &format!("sync {target} restored --exclude .livemirror-tiered"));
        assert_eq!(site.sh("cd restored; find . -type f | sort | xargs cat"), "moved\ntiered\n");
        assert_eq!(counts(&site.apply("recall", "")), [1, 0, 0]);
        assert_eq!(site.read("src/tiered"), "tiered\n");
    }
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_mirror_does_not_put_a_new_file_over_a_moved_one() {
    for was_mirrored in [false, true] {
        let site = Served::new("watch", "echo first >f");
        if was_mirrored {
            site.run(0, "sync src dst");
        }
        eventually("the file to go", || counts(&site.apply("move", "")) == [1, 0, 0]);
        site.sh("echo the second >src/f");
        assert!(site.run(1, "sync src dst").stderr.contains("a policy moved another file"));
        assert_eq!(site.read("dst/f"), "first\n");
    }
}

#[test]
#[ignore = "needs root and MinIO: use tests/run"]
fn a_mirror_that_missed_a_move_to_its_bucket_spares_the_moved_files() {
    let bucket = TestBucket::new(Service::Minio);
    let site = beside_a_bucket(&bucket);
    site.sh("echo moved too >src/g");
    let mirror = site.start(Capture::Watch, &format!("src --to '{}'", bucket.url("p")));
    site.wait();
    mirror.signal(Signal::STOP);
    eventually("the files to go", || {
        site.apply("move", "--destination lake");
        site.sh("ls src").is_empty()
    });
    site.sh("echo 'another file' >src/f");
    mirror.signal(Signal::CONT);
    site.await_conflict();
    site.run(0, "wait src/g");
    assert_eq!(["p/f", "p/g"].map(|key| bucket.get(key).unwrap()), [&b"moved\n"[..], b"moved too\n"]);
}

/// A service that also knows the directory `other`, and `lake` in the bucket.
fn beside_a_bucket(bucket: &TestBucket) -> Served {
    let site = Served::new("watch", "echo moved >f");
    site.sh("mkdir other");
    site.run(0, "filesystem add other other");
    site.run(0, &format!("filesystem add lake '{}'", bucket.url("p")));
    site
}

#[test]
#[ignore = "needs root and MinIO: use tests/run"]
fn nothing_is_moved_into_the_target_of_another_sources_running_mirror() {
    let bucket = TestBucket::new(Service::Minio);
    let site = beside_a_bucket(&bucket);
    site.sh("mkdir {src,other}/d; echo inside >src/d/g");
    site.define("whole", "move", "--destination lake");
    site.define("inside", "move", "--destination lake --path d");
    site.run(0, "migration add --source other --path /d --target lake --auto-start");
    site.wait();
    assert!(site.run(2, "policy update inside --overwrite always").stderr.contains("could overwrite the only copy"));
    assert_eq!(site.json(1, "policy run inside --wait")["state"], "FAILED");
    assert_eq!(counts(&site.json(0, "policy run whole --wait")), [1, 1, 0]);
    assert_eq!((site.read("src/d/g"), bucket.get("p/d/g")), ("inside\n".into(), None));
}

#[test]
#[ignore = "needs root and MinIO: use tests/run"]
fn a_mirror_that_starts_after_a_move_to_a_bucket_spares_the_moved_file() {
    let bucket = TestBucket::new(Service::Minio);
    let site = beside_a_bucket(&bucket);
    assert_eq!(counts(&site.apply("move", "--destination lake")), [1, 0, 0]);
    site.run(0, "migration add --source other --path / --target lake --auto-start");
    site.wait();
    site.sh("echo 'another file' >other/f");
    site.await_conflict();
    assert_eq!(bucket.get("p/f").unwrap(), b"moved\n");
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_file_stays_if_a_mirror_starts_while_it_is_being_moved() {
    let mut site = Served::new("watch", "echo moved >f");
    site.define("p", "move", "");
    let _request = site.stop_at("policy-copied");
    site.sh("mkdir other");
    let _mirror = site.start(Capture::Watch, "other --to dst");
    site.go_on();
    assert_eq!((counts(&site.outcome("p")), site.read("src/f")), ([0, 1, 0], "moved\n".into()));
}

#[test]
#[ignore = "needs root: use tests/run"]
fn another_migrations_copy_is_not_taken_for_the_last_one() {
    let site = Served::new("watch", "echo same >f");
    site.run(0, "sync original dst");
    assert_eq!(counts(&site.apply("move", "")), [0, 1, 0]);
    site.sh("echo edited >>original/f");
    site.run(0, "sync original dst");
    assert_eq!(site.read("src/f"), "same\n");
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_mirror_that_crashed_before_a_move_spares_the_moved_file() {
    let site = Served::new("watch", "echo moved >f");
    let crashed = site.command("watch src --to dst").env("LIVEMIRROR_CRASH_AT", "written").output().unwrap();
    assert_eq!(crashed.status.code(), None);
    assert_eq!(counts(&site.apply("move", "")), [1, 0, 0]);
    let _mirror = site.mirror(Capture::Watch);
    assert_eq!(site.read("dst/f"), "moved\n");
}
