//! Recognising an output later.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::format::shard_index::{EXTENSION, INDEX_EXTENSION};
use crate::storage::{self, Version, local};

/// All that is at a path, by relative path. A folder has no version of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp(BTreeMap<String, Option<Version>>);

impl Stamp {
    pub fn of_file(version: Version) -> Self {
        Self([(String::new(), Some(version))].into())
    }

    pub fn of(path: &Path) -> Result<Self> {
        let mut stamp = Self::default();
        stamp.add(path, "")?;
        Ok(stamp)
    }

    fn add(&mut self, path: &Path, relative: &str) -> Result<()> {
        let version = path.is_file().then(|| local::at(path).open()?.lasting_version());
        self.0.insert(relative.to_owned(), version.transpose()?);
        if path.is_dir() && !path.is_symlink() {
            for child in storage::list(path)? {
                self.add(&child, &format!("{relative}/{}", storage::name_of(&child)))?;
            }
        }
        Ok(())
    }

    /// Whether `path` is as it was when this was taken.
    pub fn matches(&self, path: &Path) -> Result<bool> {
        Ok(*self == Self::of(path)?)
    }

    /// As [`Stamp::matches`], whatever has become of the other files of a folder.
    pub fn has_same_weights(&self, path: &Path) -> Result<bool> {
        let now = Self::of(path)?;
        let is_weights = |relative: &str| {
            relative.is_empty()
                || relative.ends_with(EXTENSION)
                || relative.ends_with(INDEX_EXTENSION)
        };
        let mut weights = self.0.iter().filter(|(relative, _)| is_weights(relative));
        Ok(weights.all(|(relative, then)| now.0.get(relative) == Some(then)))
    }
}
