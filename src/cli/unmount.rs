use std::path::PathBuf;

use super::{Exit, outcome, output};
use crate::control::{Client, Ending, Request};
use crate::error::{Result, shown};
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
                .or_else(|error| if mount.is_dead() { clear(&mount) } else { Err(error) });
        }
        if mount.is_dead() {
            return clear(&mount);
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
}

fn clear(mount: &Mount) -> Result<Outcome> {
    point::unmount(&mount.point, true)?;
    output::warn(&format!("cleared a dead mount at {}", shown(&mount.point)));
    if !mount.is_read_only {
        output::note(&format!("hint: its staged changes are kept: {RESUME}"));
    }
    Ok(Outcome { kept: !mount.is_read_only, ..Outcome::default() })
}
