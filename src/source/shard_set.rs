//! The `-0000N-of-0000M` files of a folder that has no index.
//!
//! The work here follows the files that there are, whatever total their names claim.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::shards;
use crate::checkpoint::Checkpoint;
use crate::error::{Result, shown};
use crate::format::shard_index::ShardName;
use crate::storage::name_of;

pub(crate) struct ShardSet {
    /// By number, those that can be found: a symlink whose target is missing is not among them.
    present: BTreeMap<u32, PathBuf>,
    /// Those symlinks.
    broken: BTreeMap<u32, PathBuf>,
    /// The numbers that it must have.
    numbers: Range<u32>,
    /// The shard whose name the others are taken to follow.
    model: PathBuf,
}

impl ShardSet {
    /// Most sets count from 1. Of those that count from 0, some give the count as their total and
    /// some the last number.
    pub fn new(listed: BTreeMap<u32, PathBuf>, total: u32) -> Self {
        let numbers = 1..total + u32::from(!listed.contains_key(&0));
        let model = listed.values().next().cloned().unwrap_or_default();
        let (broken, present) = listed.into_iter().partition(|(_, path)| shards::is_missing(path));
        Self { present, broken, numbers, model }
    }

    pub fn is_complete(&self) -> bool {
        self.present.len() == self.len()
    }

    /// Opens every shard, or says which `folder` lacks.
    pub fn open(&self, folder: &Path) -> Result<Checkpoint> {
        let broken = self.broken.iter().filter(|(number, _)| !self.numbers.contains(number));
        let absent = self.numbers.clone().filter(|number| !self.present.contains_key(number));
        let missing =
            broken.map(|(_, path)| path.clone()).chain(absent.map(|number| self.path(number)));
        shards::check_complete(folder, missing, self.len() - self.present.len(), self.len())?;
        shards::merge(shards::open_all(self.present.values().cloned())?)
    }

    pub fn describe(&self) -> String {
        let first = if self.has_listed(0) { self.model.clone() } else { self.path(1) };
        format!("{} ({} of {} shards)", shown(&first), self.present.len(), self.len())
    }

    fn has_listed(&self, number: u32) -> bool {
        self.present.contains_key(&number) || self.broken.contains_key(&number)
    }

    /// How many shards it should have.
    fn len(&self) -> usize {
        let listed = self.present.keys().chain(self.broken.keys());
        self.numbers.len() + listed.filter(|number| !self.numbers.contains(number)).count()
    }

    fn path(&self, number: u32) -> PathBuf {
        let name = ShardName::parse(&name_of(&self.model)).map(|shard| shard.sibling(number));
        self.model.with_file_name(name.unwrap_or_default())
    }
}
