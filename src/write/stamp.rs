//! Recognising a source or an output later, without relying on inode numbers: those change when
//! a folder is moved to another disk, and on some file systems at every mount.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::format::names;
use crate::format::shard_index::{EXTENSION, INDEX_EXTENSION};
use crate::storage::{self, StoredFile};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    size: u64,
    mtime: (i64, i64),
    /// Tells apart two fine-tunes of one model where all times are equal, as in a container image.
    sample: String,
}

impl Fingerprint {
    pub fn of(file: &Arc<StoredFile>) -> Result<Self> {
        const SAMPLES: u64 = 16;
        let (content, identity) = (file.content(), file.identity());
        let length = identity.size.min(256);
        let mut bytes = Vec::new();
        for number in 0..SAMPLES {
            bytes.extend(
                content.read_vec((identity.size - length) / (SAMPLES - 1) * number, length)?,
            );
        }
        let mtime = (identity.mtime, identity.mtime_nsec);
        Ok(Self { size: identity.size, mtime, sample: names::digest(&bytes) })
    }
}

/// All that is at a path, by relative path. A folder has no fingerprint of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp(BTreeMap<String, Option<Fingerprint>>);

impl Stamp {
    pub fn of_file(fingerprint: Fingerprint) -> Self {
        Self([(String::new(), Some(fingerprint))].into())
    }

    pub fn of(path: &Path) -> Result<Self> {
        let mut stamp = Self::default();
        stamp.add(path, "")?;
        Ok(stamp)
    }

    fn add(&mut self, path: &Path, relative: &str) -> Result<()> {
        let fingerprint = path.is_file().then(|| Fingerprint::of(&StoredFile::open(path)?));
        self.0.insert(relative.to_owned(), fingerprint.transpose()?);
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
