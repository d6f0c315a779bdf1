use std::path::PathBuf;

use super::{Exit, SUCCESS, output};
use crate::error::Result;
use crate::mount::options::{Options, parse_size};

/// Mount a checkpoint, and return once the mount answers
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A .safetensors file, a shard index, a model's folder, or several files
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// An empty folder; created if missing
    #[arg(value_name = "MNT")]
    mount_point: PathBuf,
    /// Add staging/, which becomes OUT on unmount: a .safetensors file, or a folder
    #[arg(long, value_name = "OUT")]
    output: Option<PathBuf>,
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
    #[command(flatten)]
    writing: Writing,
    /// Drop the changes that an earlier mount left staged, instead of resuming them
    #[arg(long)]
    discard: bool,
}

/// How an output is written.
#[derive(clap::Args)]
pub(super) struct Writing {
    /// Split a folder output into shards of at most this size, such as 5GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_shard_size: Option<u64>,
    /// Replace an output file that already exists
    #[arg(long)]
    pub force: bool,
}

impl Serving {
    pub fn options(self, given: Options) -> Result<Options> {
        let Self { foreground, direct_io, log, options: words, writing, discard } = self;
        let Writing { max_shard_size, force } = writing;
        let mut options =
            Options { foreground, direct_io, log, max_shard_size, force, discard, ..given };
        words.iter().try_for_each(|word| options.set(word))?;
        Ok(options)
    }
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let Self { sources, mount_point, output, serving } = self;
        let options =
            serving.options(Options { sources, mount_point, output, ..Options::default() })?;
        let mount = || crate::mount::start(super::open(&options.sources)?, &options, &output::warn);
        match mount() {
            // The last commit of an earlier mount has just replaced the source.
            Err(error) if error.raw_os_error() == Some(libc::ESTALE) => mount()?,
            result => result?,
        }
        Ok(SUCCESS)
    }
}
