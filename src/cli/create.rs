use std::path::PathBuf;

use super::mount::Serving;
use super::{Exit, SUCCESS, output};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::mount::options::Options;

/// Mount an empty staging, which becomes OUT on unmount
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A .safetensors file, or a folder
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// An empty folder; created if missing
    #[arg(value_name = "MNT")]
    mount_point: PathBuf,
    #[command(flatten)]
    serving: Serving,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let Self { output, mount_point, serving } = self;
        let options =
            serving.options(Options { output: Some(output), mount_point, ..Options::default() })?;
        crate::mount::start(Checkpoint::empty(), &options, &output::warn)?;
        Ok(SUCCESS)
    }
}
