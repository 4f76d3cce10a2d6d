//! Policies, through the real service and its commands.

mod actions;
mod crashes;
mod kafka;
mod meanwhile;
mod mirrors;
mod tiering;

use std::ops::Deref;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::mirror::Site;
use crate::support::servers::free_port;
use crate::support::service::await_stop;
use crate::support::{Running, eventually};

/// A service that knows `src` and an empty directory `dst`.
struct Served {
    service: Option<Running>,
    port: u16,
    site: Site,
}

impl Deref for Served {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Served {
    /// `files` is a script that fills `src`, which is then copied to `original`.
    fn new(capture: &str, files: &str) -> Self {
        Self::on(Site::new(), capture, files)
    }

    fn on(site: Site, capture: &str, files: &str) -> Self {
        let give_away = if site.program.starts_with(Site::NOBODY) { "chown -R 65534:65534 src dst" } else { "true" };
        site.sh(&format!("mkdir dst; (cd src; {files}); {give_away}; cp -a src original"));
        let mut served = Self { service: None, port: free_port(), site };
        served.serve("", "");
        served.run(0, &format!("filesystem add src src --capture {capture}"));
        served.run(0, "filesystem add dst dst");
        served
    }

    /// Kills the service if it runs, and starts it with these variables.
    fn serve(&mut self, variables: &str, options: &str) {
        self.service = None;
        let (program, port) = (&self.program, self.port);
        let command = format!("{variables} exec {program} serve --listen 127.0.0.1:{port} {options}");
        self.service = Some(self.application(&format!("{command} 2>>log")));
        eventually("the service", || self.command("policy list").output().unwrap().status.success());
    }

    /// Has a new service run the policy `p`, and returns when that is stopped at the label.
    #[track_caller]
    fn stop_at(&mut self, label: &str) -> Running {
        self.serve(&format!("LIVEMIRROR_STOP_AT={label}"), "");
        let request = self.spawn("policy run p");
        await_stop(self.service.as_ref().unwrap());
        request
    }

    fn go_on(&self) {
        self.service.as_ref().unwrap().signal(Signal::CONT);
    }

    fn define(&self, name: &str, action: &str, options: &str) {
        let filter = if options.contains("--filter") { "" } else { "--filter 'size >= 0'" };
        let destination =
            if action == "recall" || options.contains("--destination ") { "" } else { "--destination dst" };
        self.run(0, &format!("policy add {name} --action {action} --source src {destination} {filter} {options}"));
    }

    /// Defines a policy, runs it without a failure, and forgets it.
    #[track_caller]
    fn apply(&self, action: &str, options: &str) -> Value {
        self.define("once", action, options);
        let summary = self.json(0, "policy run once --wait");
        println!("{action} skipped {}", summary["skipped"]);
        self.run(0, "policy del once");
        summary
    }

    /// The summary of the policy's latest run, when that is over.
    #[track_caller]
    fn outcome(&self, name: &str) -> Value {
        let mut view = Value::Null;
        eventually("the run to end", || {
            view = self.json(0, &format!("policy show {name}"));
            view["running"] == false && view["runs"][0].is_object()
        });
        view["runs"][0].take()
    }

    /// Waits until a migration has refused to write over a moved file.
    #[track_caller]
    fn await_conflict(&self) {
        eventually("the conflict", || self.status()["failures"].to_string().contains("a policy moved another file"));
    }

    fn selected(&self, filter: &str) -> Vec<String> {
        self.define("probe", "copy", &format!("--filter \"{filter}\""));
        let found = self.json(0, "policy preview probe");
        self.run(0, "policy del probe");
        found["sample"].as_array().unwrap().iter().map(|file| file["path"].as_str().unwrap().to_owned()).collect()
    }

    /// The names, bytes, modes, owners, times and links of the files in a tree must be the original ones.
    #[track_caller]
    fn assert_original(&self, tree: &str) {
        let differences = self.sh(&format!("rsync -naHAcO --modify-window=-1 --delete -i original/ {tree}/"));
        assert!(differences.is_empty(), "{tree} differs from the original:\n{differences}");
    }
}

/// Succeeded, skipped and failed.
fn counts(summary: &Value) -> [u64; 3] {
    ["filesSucceeded", "filesSkipped", "filesFailed"].map(|name| summary[name].as_u64().unwrap())
}

fn is_stub(text: &str) -> bool {
    text.starts_with("LIVEMIRROR STUB")
}
