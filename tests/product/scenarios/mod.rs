//! What goes wrong in mirrors. Each scenario runs under both captures.

mod accidents;
mod beneath;
mod names;
mod stops;
mod targets;
mod writers;

use crate::support::eventually;
use crate::support::mirror::Site;

fn bytes_sent(site: &Site) -> u64 {
    site.status()["bytesSent"].as_u64().unwrap()
}

/// Returns once a transfer that `--bandwidth` slows down is under way.
#[track_caller]
fn await_transfer(site: &Site) {
    eventually("a transfer to take its time", || site.status()["lagSeconds"].as_f64() > Some(0.4));
}
