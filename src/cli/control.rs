//! The commands that act on whichever process runs a path's migrations.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::time::{Duration, Instant};

use clap::Args;
use futures::future::join_all;
use http::Method;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::Context;
use super::output::{Exit, note, say, show_reports, troubles};
use crate::capture::overlay;
use crate::control::client::Client;
use crate::control::mirrors::{Outcome, Request, Statuses};
use crate::path::RelPath;
use crate::replicate::{Held, Status};
use crate::service::{Confirmation, Registration, Report};
use crate::store::location::Location;
use crate::store::runtime::block_on;
use crate::store::{Error, Fault, Result};
use crate::units::parse_period;

const RETRY: Duration = Duration::from_millis(20);
/// How often a long wait says what it is waiting for.
const EXPLAIN_EVERY: Duration = Duration::from_secs(2);
/// How long a process gets to answer, beyond the time that it was given.
const GRACE: Duration = Duration::from_secs(2);
const UNMOUNT_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Scope {
    /// A path in or above a mirrored source [default: all sources]
    path: Option<OsString>,
}

#[derive(Args)]
pub struct Wait {
    #[command(flatten)]
    scope: Scope,
    /// Give up after this long. Until then, also wait for the mirror to start
    #[arg(long, value_name = "PERIOD", value_parser = parse_period)]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Rescan {
    #[command(flatten)]
    scope: Scope,
    /// Return when the repairs are durable
    #[arg(long)]
    wait: bool,
    /// Give up waiting after this long
    #[arg(long, value_name = "PERIOD", value_parser = parse_period, requires = "wait")]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Confirm {
    #[command(flatten)]
    scope: Scope,
    /// Instead, accept that a missing target is gone for good, and copy everything to its location again
    #[arg(long)]
    new_target: bool,
}

#[derive(Args)]
pub struct Unmount {
    source: OsString,
}

pub fn milliseconds(period: Duration) -> u32 {
    u32::try_from(period.as_millis()).unwrap_or(u32::MAX)
}

/// The replies of all processes. One that is gone leaves a socket behind, and gives none.
async fn ask_all<T: DeserializeOwned>(context: &Context, route: &str, request: &Request) -> Result<Vec<T>> {
    let clients: Vec<_> = context.state.sockets()?.into_iter().map(Client).collect();
    let replies = join_all(clients.iter().map(|client| client.call(Method::POST, route, Some(request)))).await;
    replies.into_iter().filter(|reply| !reply.as_ref().is_err_and(|error| error.fault == Fault::Outage)).collect()
}

pub async fn command(context: &Context, route: &str, request: &Request) -> Result<Outcome> {
    let mut all = Outcome::default();
    for outcome in ask_all::<Outcome>(context, route, request).await? {
        all.migrations.extend(outcome.migrations);
        all.problems.extend(outcome.problems);
        all.released.extend(outcome.released);
        all.finished.extend(outcome.finished);
        all.unmounted |= outcome.unmounted;
        (all.incomplete, all.held) = (all.incomplete || outcome.incomplete, all.held || outcome.held);
    }
    Ok(all)
}

pub async fn running(context: &Context, request: &Request) -> Result<Vec<Report>> {
    Ok(ask_all::<Statuses>(context, "/mirrors/status", request)
        .await?
        .into_iter()
        .flat_map(|statuses| statuses.migrations)
        .collect())
}

fn dormant(context: &Context, request: &Request) -> Vec<(Registration, RelPath)> {
    let concerned = context
        .state
        .registrations()
        .into_iter()
        .filter_map(|found| found.share_of(request.place.as_ref()).map(|path| (found, path)));
    concerned.filter(|(registration, _)| !registration.is_running()).collect()
}

impl Scope {
    fn request(&self) -> Result<Request> {
        Ok(Request {
            place: self.path.as_ref().map(Location::parse).transpose()?.map(|location| location.identity()),
            ..Request::default()
        })
    }

    fn location(&self) -> Option<Location> {
        Location::parse(self.path.as_ref()?).ok()
    }

    /// It may have been removed, and is more often mistyped.
    fn missing(&self) -> Option<Location> {
        let is_missing = |path: &std::path::Path| {
            path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        };
        self.location().filter(|location| location.as_directory().is_some_and(is_missing))
    }

    fn nothing_running(&self, context: &Context) -> String {
        let what = self.location().map_or_else(|| "anything".to_owned(), |location| location.to_string());
        format!("no livemirror process is mirroring {what} (state directory: {})", context.state)
    }

    fn reports(&self, context: &Context) -> Result<Vec<Report>> {
        let request = self.request()?;
        let mut migrations = block_on(running(context, &request))?;
        for (registration, _) in dormant(context, &request) {
            let report = Report::dormant(&registration)?;
            let is_listed = migrations.iter().any(|listed| listed.migration_id == report.migration_id);
            migrations.extend((!is_listed && (registration.live || !report.status.holds.is_empty())).then_some(report));
        }
        Ok(migrations)
    }

    pub fn status(&self, context: &Context) -> Result<Exit> {
        let statuses = Statuses { migrations: self.reports(context)? };
        context.output.print(&statuses, || match &statuses.migrations[..] {
            [] => say(self.nothing_running(context)),
            reports => show_reports(reports),
        });
        Ok(Exit::Done)
    }

    fn wait(&self, context: &Context, rescan: bool, timeout: Option<Duration>) -> Result<Exit> {
        let (started, request) = (Instant::now(), Request { rescan, ..self.request()? });
        let mut said = HashSet::new();
        let outcome = block_on(async {
            tokio::select! {
                outcome = self.gate(context, &request, timeout) => outcome,
                () = explain(context, &request, &mut said) => Ok(Outcome::default()),
                () = tokio::time::sleep(timeout.unwrap_or_default().saturating_add(GRACE)), if timeout.is_some() => {
                    Ok(Outcome { incomplete: true, problems: vec!["livemirror does not answer".to_owned()], ..Outcome::default() })
                }
            }
        })?;
        let Outcome { migrations, incomplete, held, problems, .. } = &outcome;
        let result = json!({ "completed": !incomplete, "held": held, "migrations": migrations, "problems": problems, "seconds": started.elapsed().as_secs_f64() });
        context.output.print(&result, || ());
        if *incomplete {
            note("livemirror: not everything is on the target yet");
            for problem in problems {
                if !said.iter().any(|line| line.contains(problem)) {
                    note(format_args!("  {problem}"));
                    said.insert(problem.clone());
                }
            }
        } else if let Some(path) = self.missing() {
            note(format_args!("livemirror: {path} does not exist, so only its removal could be waited for"));
        }
        Ok(if *held {
            Exit::Held
        } else if *incomplete {
            Exit::Incomplete
        } else {
            Exit::Done
        })
    }

    /// A process that goes away has proved nothing, so every one that was asked must answer.
    async fn gate(&self, context: &Context, request: &Request, timeout: Option<Duration>) -> Result<Outcome> {
        let (started, mut expected) = (Instant::now(), HashSet::new());
        loop {
            let active = running(context, request).await?.into_iter().filter(|report| report.state.is_active());
            expected.extend(active.map(|report| report.migration_id));
            let left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
            let timeout_milliseconds = left.map(milliseconds);
            let mut outcome =
                command(context, "/mirrors/wait", &Request { timeout_milliseconds, ..request.clone() }).await?;
            if outcome.migrations.is_empty() || !expected.iter().all(|id| outcome.migrations.contains(id)) {
                if timeout.is_none() && expected.is_empty() {
                    return Err(Error::new(Fault::Refused, self.nothing_running(context)));
                }
                outcome.incomplete = true;
                outcome.problems.push(if expected.is_empty() {
                    self.nothing_running(context)
                } else {
                    "the mirror has stopped".to_owned()
                });
            }
            if !outcome.incomplete || outcome.held || timeout.is_none_or(|timeout| started.elapsed() + RETRY >= timeout)
            {
                return Ok(outcome);
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// Never returns. `said` has the troubles that the user has been told of, and that still stand.
async fn explain(context: &Context, request: &Request, said: &mut HashSet<String>) {
    loop {
        tokio::time::sleep(EXPLAIN_EVERY).await;
        let lines: Vec<_> = running(context, request)
            .await
            .iter()
            .flatten()
            .flat_map(|report| troubles(&Status { mixed_copies: Vec::new(), ..report.status.clone() }))
            .collect();
        said.retain(|line| lines.contains(line));
        for line in lines.into_iter().filter(|line| said.insert(line.clone())) {
            note(format_args!("still waiting; {line}"));
        }
    }
}

impl Wait {
    pub fn run(&self, context: &Context) -> Result<Exit> {
        self.scope.wait(context, false, self.timeout)
    }
}

impl Rescan {
    pub fn run(&self, context: &Context) -> Result<Exit> {
        if self.wait {
            return self.scope.wait(context, true, self.timeout);
        }
        let outcome = block_on(command(context, "/mirrors/rescan", &self.scope.request()?))?;
        if outcome.migrations.is_empty() {
            return Err(Error::new(Fault::Refused, self.scope.nothing_running(context)));
        }
        context.output.print(&json!({ "migrations": outcome.migrations }), || {
            say("The rescan has begun. `livemirror wait` returns when it is over.")
        });
        Ok(Exit::Done)
    }
}

pub fn show_released(context: &Context, released: &[Held], new_target: bool) {
    context.output.print(&json!({ "released": released }), || {
        for hold in released {
            say(format_args!(
                "Released, so the target will now follow the source. The guard had said: {}",
                hold.reason
            ));
            hold.sample.iter().for_each(|path| say(format_args!("  {path}")));
        }
        if released.is_empty() {
            say(if new_target {
                "No target is missing."
            } else {
                "The guard holds nothing. For a missing target, give --new-target."
            });
        }
    });
}

impl Confirm {
    pub fn run(&self, context: &Context) -> Result<Exit> {
        let mut held = self.scope.reports(context)?;
        held.retain(|report| !self.new_target && !report.status.holds.is_empty());
        // One deletion that was meant must not release another source's accident.
        let sources = Vec::from_iter(held.iter().map(|report| &*report.source).collect::<BTreeSet<_>>());
        if sources.len() > 1 {
            return Err(Error::new(
                Fault::Refused,
                format!("the guard holds several sources, so name one: {}", sources.join(", ")),
            ));
        }
        let holds = held.into_iter().flat_map(|report| report.status.holds).collect();
        let request =
            Request { confirmation: Confirmation { holds, new_target: self.new_target }, ..self.scope.request()? };
        let mut released = block_on(command(context, "/mirrors/confirm", &request))?.released;
        let while_running = released.len();
        for (registration, path) in dormant(context, &request) {
            released.extend(registration.release(&path, &request.confirmation)?);
        }
        show_released(context, &released, self.new_target);
        if released.len() > while_running {
            note("Run the same command as before to carry that out.");
        }
        Ok(Exit::Done)
    }
}

impl Unmount {
    pub fn run(&self, context: &Context) -> Result<Exit> {
        let source = Location::parse(&self.source)?;
        let not_mounted = || {
            Error::new(
                Fault::Refused,
                format!("livemirror has no overlay on {source}. To stop a `watch`, send it SIGTERM"),
            )
        };
        let path = source.as_directory().filter(|path| overlay::is_overlay(path)).ok_or_else(not_mounted)?;
        let request = Request { place: Some(source.identity()), ..Request::default() };
        let asked = block_on(async {
            tokio::time::timeout(UNMOUNT_PATIENCE, command(context, "/mirrors/unmount", &request)).await
        });
        // Its process drains and unmounts. If there is none, or it is stuck, the directory still comes back.
        let deadline = Instant::now() + UNMOUNT_PATIENCE;
        let is_stopping = asked.is_ok_and(|outcome| outcome.is_ok_and(|outcome| outcome.unmounted));
        let is_busy = || {
            overlay::is_overlay(path)
                || block_on(running(context, &request)).is_ok_and(|reports| {
                    reports
                        .iter()
                        .any(|report| report.capture.starts_with("overlay") && report.source == source.to_string())
                })
        };
        while is_stopping && is_busy() && Instant::now() < deadline {
            std::thread::sleep(RETRY);
        }
        overlay::unmount(path).map_err(|error| Error::new(Fault::Failed, error.0))?;
        context.output.print(&json!({ "unmounted": source.to_string() }), || {
            say(format_args!("{source} is a plain directory again."))
        });
        Ok(Exit::Done)
    }
}
