//! What a remote folder holds before it is written.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::marker::Marker;
use crate::error::{Error, Result};
use crate::format::shard_index;
use crate::model::files::{Weights, is_index, split};
use crate::storage::map_overlapping;
use crate::storage::remote::{
    BucketWriter, Destination, StoredFiles, UPLOAD_MARKER, Writable, prefix_of,
};
use crate::tensor::content::ContentRef;

#[derive(Default)]
pub(crate) struct Occupant {
    pub(super) files: StoredFiles,
    /// The marker of a run that was interrupted.
    pub(super) marker: Option<Marker>,
    /// The keys that such a run has written.
    pub(super) leftovers: BTreeSet<String>,
    /// The keys of the shards that each index names, once [`Occupant::read_indexes`] has run.
    pub(super) shards: BTreeMap<String, Vec<String>>,
}

impl Occupant {
    pub fn of_folder(destination: &Destination) -> Result<Self> {
        let key = &destination.key;
        let prefix = prefix_of(key);
        let mut this = Self { files: destination.list(&prefix)?, ..Self::default() };
        if !key.is_empty() && destination.find(key, false)?.is_some_and(|file| file.size > 0) {
            return Err(Error::invalid("it is a file, but an output of such a name is a folder")
                .with_hint("choose a new folder, or a name that ends in .safetensors"));
        }
        if let Writable::Bucket(bucket) = &destination.store {
            this.await_marker(bucket, &prefix)?;
        }
        Ok(this)
    }

    /// Waits a while for a marker to go. One that stays is taken to be of a run that has died.
    fn await_marker(&mut self, bucket: &BucketWriter, prefix: &str) -> Result<()> {
        let key = format!("{prefix}{UPLOAD_MARKER}");
        let deadline = Instant::now() + bucket.retries().stall();
        while self.files.contains_key(&key) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(250));
            self.files = bucket.list(prefix)?;
        }
        if !self.files.contains_key(&key) {
            return Ok(());
        }
        let marker = Marker::parse(&bucket.read(&key)?)?;
        let keys: Vec<_> = self.files.keys().filter(|other| **other != key).collect();
        let writers =
            map_overlapping(&keys, true, |key| Ok(bucket.head(key)?.and_then(|it| it.writer)))?;
        for (key, writer) in keys.into_iter().zip(writers) {
            // A config that the run put back is the old model's.
            if writer.is_some_and(|it| marker.writers.contains(&it))
                && !marker.configs.contains_key(key)
            {
                self.leftovers.insert(key.clone());
            }
        }
        self.marker = Some(marker);
        Ok(())
    }

    /// Whether it holds nothing of the user's. The Hub gives each new repository `.gitattributes`.
    pub fn is_vacant(&self) -> bool {
        let is_nobodys = |key: &String| {
            self.leftovers.contains(key)
                || [UPLOAD_MARKER, ".gitattributes"].contains(&split(key).1)
        };
        self.files.keys().all(is_nobodys) && self.marker.iter().all(|it| !it.is_replacing)
    }

    /// Reads the indexes in the folders that `files` go to. A damaged one names no shards.
    pub fn read_indexes(
        &mut self,
        destination: &Destination,
        files: &[(String, ContentRef)],
    ) -> Result<()> {
        let folders: BTreeSet<_> = files.iter().map(|(key, _)| split(key).0).collect();
        for key in self.files.keys().filter(|key| is_index(key) && folders.contains(split(key).0)) {
            let index = shard_index::parse(&destination.read(key)?).unwrap_or_default();
            let prefix = prefix_of(split(key).0);
            let shards = index.shards.iter().map(|path| format!("{prefix}{}", path.display()));
            self.shards.insert(key.clone(), shards.collect());
        }
        Ok(())
    }

    /// How badly the names of new shards clash with what is there: whether an index names one, and
    /// whether anything of the user's has one.
    pub fn clash(&self, files: &[(String, ContentRef)]) -> (bool, bool) {
        let keys = files.iter().map(|(key, _)| key).filter(|key| !self.leftovers.contains(*key));
        let taken: BTreeSet<_> = keys
            .filter(|key| {
                self.files.contains_key(*key) && Weights::of(key).is_some_and(|it| it.is_shard)
            })
            .collect();
        (self.shards.values().flatten().any(|key| taken.contains(key)), !taken.is_empty())
    }
}
