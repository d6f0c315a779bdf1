//! The configs that are not read again, by their paths: remote ones, and those that a mount has
//! pinned.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use crate::error::Result;
use crate::format::config::Config;
use crate::storage::per_process::PerProcess;

pub(crate) struct KnownConfigs(PerProcess<RwLock<HashMap<PathBuf, Result<Option<Config>>>>>);

impl Default for KnownConfigs {
    fn default() -> Self {
        Self(PerProcess::new())
    }
}

impl KnownConfigs {
    pub fn get(&self, path: &Path) -> Option<Result<Option<Config>>> {
        self.0.get().read().unwrap_or_else(PoisonError::into_inner).get(path).cloned()
    }

    pub fn set(&self, path: &Path, config: Result<Option<Config>>) {
        self.0.get().write().unwrap_or_else(PoisonError::into_inner).insert(path.into(), config);
    }
}

impl fmt::Debug for KnownConfigs {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("KnownConfigs").finish_non_exhaustive()
    }
}
