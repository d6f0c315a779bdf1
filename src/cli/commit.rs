use std::path::PathBuf;

use super::{Exit, outcome};
use crate::control::{Client, DaemonInfo, Request};
use crate::error::Result;
use crate::output::spool::Watcher;
use crate::storage::mount_table;

/// Write the staged checkpoint to its output, and stay mounted
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(value_name = "MNT")]
    mount_point: PathBuf,
    #[command(flatten)]
    format: outcome::Format,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let point = mount_table::ours_at(&self.mount_point)?.point;
        let mut client = Client::connect(&point, &DaemonInfo::read(&point)?, None)?;
        let watcher = Watcher::of(&client.output)?;
        let asking = std::thread::spawn(move || client.ask(&Request::Commit));
        if let Some(watcher) = watcher {
            outcome::follow(&watcher, || asking.is_finished());
        }
        self.format.show(&asking.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }
}
