use std::path::PathBuf;

use super::Exit;
use super::edits::EditOptions;
use super::mount::Serving;
use crate::error::Result;
use crate::source::OpenSettings;

/// Mount an empty staging, which becomes OUT on unmount
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A .safetensors or .sft file, or a folder
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// An empty folder; created if missing
    #[arg(value_name = "MNT")]
    mount_point: PathBuf,
    #[command(flatten)]
    serving: Serving,
    /// Commit despite a `mismatch` that would load wrongly
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    allow: Vec<String>,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        self.serving.mount(
            Vec::new(),
            OpenSettings::default(),
            &EditOptions::allowing(self.allow),
            self.mount_point,
            Some(self.output),
        )
    }
}
