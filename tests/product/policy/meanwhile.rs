//! Others change a file, or its name at the destination, while a policy is at work on it.

use super::{Served, counts};

#[test]
#[ignore = "needs root: use tests/run"]
fn a_file_that_appears_at_the_destination_during_the_transfer_is_not_overwritten() {
    for action in ["copy", "move"] {
        let mut site = Served::new("watch", "echo ours >f");
        site.define("p", action, "");
        let _request = site.stop_at("drafted");
        site.sh("echo theirs >dst/f; sleep 0.1");
        site.go_on();
        assert_eq!(counts(&site.outcome("p")), [0, 1, 0]);
        assert_eq!([site.read("src/f"), site.read("dst/f")], ["ours\n", "theirs\n"]);
    }
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_file_that_is_given_away_while_it_is_being_tiered_stays_whole() {
    for (capture, label) in [("overlay", "policy-held"), ("watch", "policy-held"), ("watch", "replace-staged")] {
        let mut site = Served::new(capture, "seq 9999 >f");
        site.define("p", "tier", "");
        let _request = site.stop_at(label);
        site.sh("chown 1234 src/f");
        site.go_on();
        assert_eq!(counts(&site.outcome("p")), [0, 1, 0], "{capture} {label}");
        assert_eq!(site.sh("cmp src/f original/f; stat -c %u src/f"), "1234\n");
    }
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_write_that_outwaits_the_lease_of_a_frozen_policy_is_kept() {
    let mut site = Served::new("overlay", "seq 9999 >f");
    site.define("p", "tier", "");
    let _request = site.stop_at("tier-trailer");
    // It returns when the kernel has revoked the lease, which takes 45 s for each of two opens.
    site.sh("echo new >src/f");
    site.go_on();
    assert_eq!(counts(&site.outcome("p"))[0], 0);
    assert_eq!(site.read("src/f"), "new\n");
}
