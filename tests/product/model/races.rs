//! Races that random histories meet too seldom, each played step by step.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use livemirror::capture::Hint;
use livemirror::path::RelPath;
use livemirror::replicate::{Migration, Scan};
use livemirror::store::Fault;

use super::{History, captures};
use crate::support::eventually;

fn path(text: &str) -> RelPath {
    RelPath::new(text).unwrap()
}

impl History {
    /// A mirror of what the script makes.
    fn of(script: &str) -> Self {
        let mut history = Self::new(1, captures::Kind::Scripted, None);
        history.sh(script);
        history.start();
        history.check(Migration::gate, RelPath::root());
        history
    }

    fn sh(&self, script: &str) {
        self.story.tell(script);
        self.scratch.sh(&format!("cd source; {script}"));
    }

    fn hint(&self, hint: Hint) {
        self.running().migration.sink()(vec![hint]);
    }

    fn scan(&self, top: &str, scan: Scan) {
        self.running().migration.rescan(path(top), scan);
    }

    fn end(mut self) {
        self.check(Migration::gate, RelPath::root());
        self.stop();
    }
}

#[test]
fn a_directory_that_is_copied_just_after_a_scan_listed_the_target_keeps_its_records() {
    let history = History::of(":");
    history.sh("mkdir d; echo gone >d/f");
    let listed = history.running().target.pause_after("list");
    history.scan("", Scan::TwoWay);
    listed.await_call();
    history.check(Migration::gate, path("d/f"));
    history.sh("rm d/f");
    drop(listed);
    history.end();
}

#[test]
fn what_a_scan_parked_goes_though_it_must_wait_for_a_wider_scan() {
    let history = History::of("mkdir d; echo one >d/a; echo other >d/b");
    history.sh("touch new; cd d; mv a c; mv b a; mv c b; echo more | tee -a a b");
    let wider = history.running().source.pause_after("flush_writes");
    history.scan("", Scan::Source);
    wider.await_call();
    history.check(Migration::gate, path("d"));
    drop(wider);
    history.end();
}

#[test]
fn a_copy_is_not_moved_to_a_name_that_has_gone_since_a_scan_saw_it() {
    // A settled copy is not compared after the move.
    let history = History::of("mkdir d e; echo gone >d/f; sleep 2.1");
    history.sh("mv -T d e");
    let seen = history.running().source.pause_after("flush_writes");
    history.scan("e", Scan::Source);
    seen.await_call();
    history.sh("rm e/f");
    history.hint(Hint::Removed(path("e/f")));
    history.check(Migration::gate, path("e/f"));
    drop(seen);
    history.check(Migration::gate, path("e"));
    history.scan("", Scan::Source);
    history.end();
}

#[test]
fn nothing_is_written_in_a_directory_that_has_no_record_yet() {
    let history = History::of("mkdir d");
    history.sh("echo gone >d/f");
    let seen = history.running().source.pause_after("flush_writes");
    history.scan("", Scan::Source);
    seen.await_call();
    history.sh("mv d e; mv e/f .");
    history.hint(Hint::Renamed { from: path("d"), to: path("e") });
    history.check(Migration::gate, path("e"));
    history.sh("mkdir d; mv f d");
    let made = history.running().target.pause_after("make_directory");
    history.hint(Hint::Changed(path("d")));
    made.await_call();
    drop(seen);
    std::thread::sleep(Duration::from_millis(200));
    history.sh("rm d/f");
    history.hint(Hint::Removed(path("d/f")));
    drop(made);
    history.end();
}

#[test]
fn a_two_way_scan_follows_a_directory_that_is_renamed_before_it_gets_there() {
    let history = History::of("mkdir d; echo whole >d/f; sleep 2.1");
    history.sh("rm ../target/d/f");
    let listed = history.running().target.pause_after("list");
    history.scan("", Scan::TwoWay);
    listed.await_call();
    history.sh("mv d e");
    history.hint(Hint::Renamed { from: path("d"), to: path("e") });
    eventually("the rename", || history.scratch.path("target/e").exists());
    std::thread::sleep(Duration::from_millis(100));
    drop(listed);
    history.end();
}

#[test]
fn a_write_through_a_passing_name_reaches_a_file_whose_first_copy_is_under_way() {
    let history = History::of(":");
    history.sh("echo old >f");
    let copied = history.running().target.pause_after("put");
    history.hint(Hint::Changed(path("f")));
    copied.await_call();
    history.sh("ln f other; echo more >>other; rm other");
    history.hint(Hint::Linked { inode: history.source.join("f").metadata().unwrap().ino() });
    history.hint(Hint::Removed(path("other")));
    drop(copied);
    history.end();
}

#[test]
fn a_directory_that_was_made_by_a_call_that_failed_is_ours() {
    let history = History::of(":");
    history.sh("mkdir d");
    let described = history.running().source.pause_after("describe");
    history.hint(Hint::Changed(path("d")));
    described.await_call();
    history.sh("rmdir d; touch d");
    history.running().target.fail(1, 1, Fault::Failed);
    drop(described);
    history.end();
}

#[test]
fn a_file_that_is_made_again_and_kept_open_moves_the_time_of_its_directory() {
    let history = History::of("mkdir d; touch d/lock");
    history.sh("rm d/lock; touch d/lock");
    history.hint(Hint::Written { path: path("d/lock"), hot: true, appended: false });
    history.end();
}

#[test]
fn a_rename_does_not_vouch_for_removals_that_nobody_saw() {
    let history = History::of("mkdir d; touch d/{1..150}");
    history.sh("rm d/*; mv d e");
    history.hint(Hint::Renamed { from: path("d"), to: path("e") });
    eventually("the guard", || !history.running().migration.status().holds.is_empty());
    assert_eq!(history.scratch.path("target/e").read_dir().unwrap().count(), 150);
}

#[test]
fn what_was_copied_into_a_directory_that_then_moves_is_copied_again() {
    let history = History::of("mkdir d");
    history.sh("mv d e; mkdir d; echo new >d/f");
    history.hint(Hint::Changed(path("d/f")));
    history.check(Migration::gate, path("d/f"));
    history.hint(Hint::Changed(path("e")));
    history.check(Migration::gate, path("e"));
    history.hint(Hint::Changed(path("d")));
    history.end();
}
