//! The options that every command with a SOURCE has.

use std::path::{Path, PathBuf};

use super::output;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::size::parse_cache_size;
use crate::source::OpenSettings;
use crate::storage::RemoteOptions;

#[derive(clap::Args)]
pub(super) struct OpenArguments {
    /// Of a folder's weights, take this variant, such as fp16
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// How many ranks saved the source, if its files do not say
    #[arg(long, value_name = "N")]
    ranks: Option<u32>,
    /// Send no credentials, and look for none
    #[arg(long, help_heading = "Remote sources")]
    anonymous: bool,
    #[command(flatten)]
    cache: CacheOptions,
}

#[derive(clap::Args)]
pub(super) struct CacheOptions {
    /// Keep what is fetched in this folder [default: ~/.cache/safetfs]
    #[arg(long, value_name = "DIR", help_heading = "Remote sources")]
    cache: Option<PathBuf>,
    /// Keep at most this much there, or 0 for nothing [default: 20GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_cache_size, help_heading = "Remote sources")]
    cache_size: Option<u64>,
}

impl CacheOptions {
    pub fn remote(&self) -> RemoteOptions {
        RemoteOptions { anonymous: false, cache: self.cache.clone(), cache_size: self.cache_size }
    }
}

impl OpenArguments {
    pub fn parse(&self) -> OpenSettings {
        let remote = RemoteOptions { anonymous: self.anonymous, ..self.cache.remote() };
        OpenSettings { variant: self.variant.clone(), ranks: self.ranks, remote }
    }

    /// Opens a SOURCE and shows its warnings.
    pub fn open(&self, sources: &[impl AsRef<Path>]) -> Result<Checkpoint> {
        let checkpoint = Checkpoint::open_with(sources, &self.parse())?;
        checkpoint.warnings.iter().for_each(|warning| output::warn(warning));
        Ok(checkpoint)
    }
}
