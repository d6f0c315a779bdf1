use std::path::PathBuf;

use super::{Exit, outcome};
use crate::error::{Error, Result};
use crate::output::outcome::Outcome;
use crate::output::spool::Watcher;
use crate::storage;
use crate::text::shown;

/// After a plain `umount`, wait for the commit and exit with its result
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    format: outcome::Format,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let out = storage::absolute(&self.output)?;
        let outcome = match Watcher::of(&out)? {
            Some(watcher) => outcome::of_daemon(&watcher, &out)?.unless_kept()?,
            // Only a staging that ended well has no spool.
            None => match crate::mount::last_outcome(&out) {
                Some(outcome) => outcome,
                None if out.exists() => Outcome::nothing_written(&out),
                None => {
                    return Err(Error::invalid(format!(
                        "{} does not exist, and nothing is staged for it",
                        shown(&out)
                    ))
                    .with_hint("give the output that the mount was given"));
                }
            },
        };
        self.format.show(&outcome)
    }
}
