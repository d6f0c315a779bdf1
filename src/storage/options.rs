//! What a user can choose about remote sources.

use std::path::PathBuf;

use crate::error::{Context, Error, Result};
use crate::format::size::parse_cache_size;

const DEFAULT_CACHE_SIZE: u64 = 20_000_000_000;

/// Options for remote sources. Any that is unset is taken from the environment.
#[derive(Clone, Debug, Default)]
pub(crate) struct RemoteOptions {
    pub anonymous: bool,
    pub cache: Option<PathBuf>,
    pub cache_size: Option<u64>,
}

impl RemoteOptions {
    /// Whether to send no credentials, and look for none.
    pub fn is_anonymous(&self) -> bool {
        self.anonymous || is_switched_on("SAFETFS_ANONYMOUS")
    }

    /// The cache folder. The path is absolute, since a daemon changes its working directory.
    pub fn cache_folder(&self) -> Result<PathBuf> {
        let chosen = self.cache.clone().or_else(|| path_variable("SAFETFS_CACHE"));
        let folder = chosen.or_else(|| Some(cache_home()?.join("safetfs"))).ok_or_else(|| {
            Error::invalid("there is no home folder for the cache")
                .with_hint("give --cache DIR, or set SAFETFS_CACHE")
        })?;
        std::path::absolute(&folder).context("find", &folder)
    }

    pub fn cache_limit(&self) -> Result<u64> {
        Ok(self.given_cache_limit()?.unwrap_or(DEFAULT_CACHE_SIZE))
    }

    pub fn given_cache_limit(&self) -> Result<Option<u64>> {
        match (self.cache_size, variable("SAFETFS_CACHE_SIZE")) {
            (None, Some(text)) => parse_cache_size(&text)
                .map(Some)
                .map_err(|error| error.during("SAFETFS_CACHE_SIZE")),
            (given, _) => Ok(given),
        }
    }
}

/// Reads an environment variable, treating an empty one as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Reads a path from an environment variable. A leading `~` is expanded, since service files and
/// `.env` files leave it as it is.
pub(super) fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => std::path::absolute(path).ok(),
    }
}

pub(super) fn is_switched_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase()))
}

pub(super) fn cache_home() -> Option<PathBuf> {
    path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))
}
