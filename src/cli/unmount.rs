use std::path::PathBuf;

use super::{Exit, outcome};
use crate::control::{Client, Ending, Request};
use crate::error::{Error, Result, shown};
use crate::mount::point;
use crate::mount::table::{self, Mount};
use crate::staging::{Outcome, Pending, RESUME, Watcher};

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
    #[command(flatten)]
    format: outcome::Format,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        self.format.show(&self.unmount()?)
    }

    fn unmount(&self) -> Result<Outcome> {
        let mount = table::ours_at(&self.mount_point)?;
        // Standing in the mount ourselves would make it busy.
        let _ = std::env::set_current_dir("/");
        // With nothing to commit there is no need to ask the daemon, which may be stuck.
        if mount.is_read_only {
            let unmounted = point::unmount(&mount.point, false);
            return unmounted
                .map(|()| Outcome::default())
                .or_else(|error| if mount.is_dead() { self.clear(&mount) } else { Err(error) });
        }
        if mount.is_dead() {
            return self.clear(&mount);
        }
        let client = Client::connect(&mount.point)?;
        let ending = match (self.discard, self.keep) {
            (true, _) => Ending::Discard,
            (_, true) => Ending::Keep,
            _ => Ending::Commit,
        };
        if ending == Ending::Commit {
            let pending: Pending = client.ask(&Request::Status)?;
            pending.check().map_err(|error| {
                error.with_hint("it stays mounted: cure them and unmount again, or give --discard")
            })?;
        }
        client.ask::<()>(&Request::Intend(ending))?;
        let watcher = Watcher::of(&client.output)?;
        point::unmount(&mount.point, false)?;
        let _ = client.ask::<()>(&Request::Confirm);
        let Some(watcher) = watcher else { return Ok(Outcome::nothing_written(&client.output)) };
        let outcome = outcome::of_daemon(&watcher, &client.output)?;
        if self.keep { Ok(outcome) } else { outcome.unless_kept() }
    }

    fn clear(&self, mount: &Mount) -> Result<Outcome> {
        point::unmount(&mount.point, true)?;
        let cleared = format!("cleared a dead mount at {}", shown(&mount.point));
        if mount.is_read_only || self.keep {
            let kept = !mount.is_read_only;
            return Ok(Outcome { kept, warnings: vec![cleared], ..Outcome::default() });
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
