//! The options of every command that has an output.

use crate::check::Allow;
use crate::format::size::parse_size;
use crate::output::SaveOptions;

/// How an output is written.
#[derive(clap::Args)]
pub(super) struct Writing {
    /// Split a folder or a GGUF into shards of at most this size, such as 5GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_shard_size: Option<u64>,
    /// Replace an output file that already exists
    #[arg(long)]
    pub force: bool,
}

impl Writing {
    pub fn options(&self, allow: Allow) -> SaveOptions {
        SaveOptions { max_shard_size: self.max_shard_size, force: self.force, allow }
    }
}
