//! Fingerprints by which an output is recognised later.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::format::shard_index::extension_of;
use crate::format::weights_name::WeightsName;
use crate::storage::{self, Version, local};

/// The fingerprint of a file or a folder tree: each entry's version, by relative path. Folders have
/// `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprints(BTreeMap<String, Option<Version>>);

impl Fingerprints {
    pub fn of_file(version: Version) -> Self {
        Self([(String::new(), Some(version))].into())
    }

    pub fn of(path: &Path) -> Result<Self> {
        let mut fingerprints = Self::default();
        fingerprints.add(path, "")?;
        Ok(fingerprints)
    }

    /// Adds `path` and all that is below it. Any failure but absence is an error, since a guess
    /// could mistake a missing output for a commit.
    fn add(&mut self, path: &Path, relative: &str) -> Result<()> {
        let Some(own) = unless_absent(path.symlink_metadata()).context("inspect", path)? else {
            return Ok(());
        };
        let followed = unless_absent(path.metadata()).context("inspect", path)?;
        let is_file = followed.is_some_and(|status| status.is_file());
        let version = is_file.then(|| local::at(path).open()?.lasting_version());
        self.0.insert(relative.to_owned(), version.transpose()?);
        if own.is_dir() {
            for child in storage::list(path)? {
                self.add(&child, &format!("{relative}/{}", storage::name_of(&child)))?;
            }
        }
        Ok(())
    }

    /// Whether nothing was at the path.
    pub fn is_absent(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `path` is as it was when this was taken.
    pub fn matches(&self, path: &Path) -> Result<bool> {
        Ok(*self == Self::of(path)?)
    }

    /// Like [`Fingerprints::matches`], but compares only the weights files and indexes.
    pub fn has_same_weights(&self, path: &Path) -> Result<bool> {
        let now = Self::of(path)?;
        let is_weights = |relative: &str| {
            relative.is_empty()
                || extension_of(relative).is_some()
                || WeightsName::of_index(relative).is_some()
        };
        let mut weights = self.0.iter().filter(|(relative, _)| is_weights(relative));
        Ok(!now.is_absent() && weights.all(|(relative, then)| now.0.get(relative) == Some(then)))
    }
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
