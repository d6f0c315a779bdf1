use std::path::PathBuf;

use super::{Exit, SUCCESS, output};
use crate::error::Result;
use crate::mount::options::Options;

/// Mount a checkpoint, and return once the mount answers
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A .safetensors file, a shard index, a model's folder, or several files
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// An empty folder; created if missing
    #[arg(value_name = "MNT")]
    mount_point: PathBuf,
    #[command(flatten)]
    serving: Serving,
}

/// How a mount is served.
#[derive(clap::Args)]
pub(super) struct Serving {
    /// Stay in the foreground, and log to the terminal
    #[arg(short, long)]
    foreground: bool,
    /// Mount options, separated by commas, such as `allow_other`
    #[arg(short, value_name = "OPTIONS", value_delimiter = ',')]
    options: Vec<String>,
    /// Bypass the mount's page cache: faster for large reads, slower for small ones
    #[arg(long)]
    direct_io: bool,
    /// Log to this file [default: the one that `safetfs status` names]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
}

impl Serving {
    pub fn options(self, given: Options) -> Result<Options> {
        let Self { foreground, direct_io, log, options: words } = self;
        let mut options = Options { foreground, direct_io, log, ..given };
        words.iter().try_for_each(|word| options.set(word))?;
        Ok(options)
    }
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let Self { sources, mount_point, serving } = self;
        let options = serving.options(Options { sources, mount_point, ..Options::default() })?;
        crate::mount::start(super::open(&options.sources)?, &options, &output::warn)?;
        Ok(SUCCESS)
    }
}
