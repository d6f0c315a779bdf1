use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::{Exit, outcome};
use crate::control::{self, Client, DaemonInfo, Ending, Request};
use crate::error::{Error, Result};
use crate::mount::point;
use crate::output::outcome::{Effect, Outcome, RESUME};
use crate::output::spool::Watcher;
use crate::staging::Pending;
use crate::storage::mount_table::{self, Mount};
use crate::text::shown;

/// The extra time allowed for the unmount itself, after the deadline for the daemon's answers.
const LAST_STEP: Duration = Duration::from_millis(300);

/// Unmount, and wait for the commit if there is a staging; also clears a dead mount
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(value_name = "MNT")]
    mount_point: PathBuf,
    /// Drop the staged changes
    #[arg(long)]
    discard: bool,
    /// Keep the staged changes for a later mount, without committing them
    #[arg(long, conflicts_with = "discard")]
    keep: bool,
    /// For Python, which removes the record once it has the result
    #[arg(long, hide = true, conflicts_with_all = ["discard", "keep"])]
    leave_record: bool,
    #[command(flatten)]
    format: outcome::Format,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        self.format.show(&self.unmount()?)
    }

    fn unmount(&self) -> Result<Outcome> {
        let deadline = Instant::now() + control::TIMEOUT;
        let limit = self.keep.then_some(deadline);
        let mount = match limit {
            Some(deadline) => control::find_mount(&self.mount_point, deadline)?,
            None => mount_table::ours_at(&self.mount_point)?,
        };
        // A working directory inside the mount would make it busy.
        let _ = std::env::set_current_dir("/");
        // With nothing to commit there is no need to ask the daemon, which may be stuck.
        if mount.is_read_only {
            return take_off(&mount, false, limit).map(|()| Outcome::default()).or_else(|error| {
                let probed = mount.clone();
                let is_dead = control::by(deadline, move || probed.is_dead()) == Some(true);
                if is_dead { self.clear(&mount, limit) } else { Err(error) }
            });
        }
        let info = if self.keep {
            let point = mount.point.clone();
            control::by(deadline, move || DaemonInfo::read(&point)).ok_or_else(|| silent(&mount))?
        } else {
            DaemonInfo::read(&mount.point)
        };
        match info {
            Err(error) if mount_table::means_dead(error.raw_os_error()) => {
                self.clear(&mount, limit)
            }
            info if self.keep => keep(&mount, &info?, deadline),
            info => {
                let ending = match (self.discard, self.leave_record) {
                    (true, _) => Ending::Discard,
                    (_, true) => Ending::CommitAndRecord,
                    _ => Ending::Commit,
                };
                end_and_watch(&mount, &info?, ending)?.unless_kept()
            }
        }
    }

    fn clear(&self, mount: &Mount, deadline: Option<Instant>) -> Result<Outcome> {
        take_off(mount, true, deadline)?;
        let cleared = format!("cleared a dead mount at {}", shown(&mount.point));
        if mount.is_read_only || self.keep {
            let effect = if mount.is_read_only { Effect::Nothing } else { Effect::Kept };
            return Ok(Outcome { effect, warnings: vec![cleared], ..Outcome::default() });
        }
        // Only its daemon knew where the spool is.
        Err(if self.discard {
            Error::invalid(format!("{cleared}, but could not discard its staged changes"))
                .with_hint("give --discard to the next mount with that output")
        } else {
            Error::invalid(format!("{cleared}, but could not commit its staging"))
                .with_hint(format!("the staged changes are kept: {RESUME}"))
        })
    }
}

fn take_off(mount: &Mount, lazy: bool, deadline: Option<Instant>) -> Result<()> {
    match deadline {
        Some(deadline) => point::unmount_by(deadline + LAST_STEP, &mount.point, lazy),
        None => point::unmount(&mount.point, lazy),
    }
}

fn tell(mount: &Mount, client: &mut Client, request: &Request) -> Result<()> {
    let told = client.ask(request);
    told.map_err(|error| if control::is_timeout(&error) { silent(mount) } else { error })
}

/// Tells the daemon the `ending`, and then unmounts. A daemon that had not been told would commit.
fn end(mount: &Mount, client: &mut Client, ending: Ending) -> Result<()> {
    tell(mount, client, &Request::Intend(ending))?;
    let result = take_off(mount, false, client.deadline);
    // An unmount that was given up on can still happen, and must not commit then.
    if result.as_ref().err().is_none_or(control::is_timeout) {
        let _ = client.ask::<()>(&Request::Confirm);
    }
    result
}

/// Unmounts and waits for the daemon's outcome, with no time limit.
fn end_and_watch(mount: &Mount, info: &DaemonInfo, ending: Ending) -> Result<Outcome> {
    let mut client = Client::connect(&mount.point, info, None)?;
    if ending != Ending::Discard {
        let pending: Pending = client.ask(&Request::Status)?;
        pending.check().map_err(|error| {
            error.with_hint("it stays mounted: cure them and unmount again, or give --discard")
        })?;
    }
    let watcher = Watcher::of(&client.output)?;
    end(mount, &mut client, ending)?;
    let Some(watcher) = watcher else { return Ok(Outcome::nothing_written(&client.output)) };
    outcome::of_daemon(&watcher, &client.output)
}

/// Unmounts and keeps the changes. It touches neither the source nor the spool, and so can finish
/// by the `deadline`.
fn keep(mount: &Mount, info: &DaemonInfo, deadline: Instant) -> Result<Outcome> {
    let connect = || Client::connect(&mount.point, info, Some(deadline));
    let mut follower = connect()?;
    tell(mount, &mut follower, &Request::Follow)?;
    end(mount, &mut connect()?, Ending::Keep)?;
    follower.next_answer().map_err(|error| {
        if !control::is_timeout(&error) {
            return error;
        }
        let point = shown(&mount.point);
        let out = shown(&follower.output);
        Error::invalid(format!(
            "unmounted {point} without committing, but the staged changes may not be on the disk yet"
        ))
        .with_hint(format!(
            "the disk has stalled, or a bind mount or a container has a copy of the mount; \
             `safetfs wait {out}` returns once the daemon is done"
        ))
    })
}

fn silent(mount: &Mount) -> Error {
    Error::invalid(format!(
        "the daemon of {} does not answer; it stays mounted",
        shown(&mount.point)
    ))
    .with_hint(
        "a daemon that is not told to keep the changes would commit them: if it is stopped, \
             continue it (`kill -CONT`) or end it (`kill -KILL`), then run this again; \
             if the mount point's own disk has stalled, `kill -TERM` ends it and keeps them",
    )
}
