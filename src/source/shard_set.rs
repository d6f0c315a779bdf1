//! The `-0000N-of-0000M` files of a folder that has no index.
//!
//! The work done is proportional to the files that exist, whatever total their names claim.

use std::collections::BTreeMap;
use std::ops::Range;

use super::shards;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::shard_name::ShardName;
use crate::storage::Location;

pub(super) struct ShardSet {
    /// The shards that exist, by number.
    present: BTreeMap<u32, Location>,
    /// The shards that are dangling symlinks, by number.
    broken: BTreeMap<u32, Location>,
    /// The shard numbers that a complete set has.
    numbers: Range<u32>,
    /// The shard whose name is the template for the others.
    model: Location,
}

impl ShardSet {
    /// Makes a set of the `listed` shards. Most sets count from 1; of those that count from 0, some
    /// give the count as their total and some the last number.
    pub fn new(listed: BTreeMap<u32, Location>, total: u32) -> Option<Self> {
        let numbers = 1..total + u32::from(!listed.contains_key(&0));
        let model = listed.values().next()?.clone();
        let (broken, present) = listed.into_iter().partition(|(_, path)| path.is_missing());
        Some(Self { present, broken, numbers, model })
    }

    pub fn is_complete(&self) -> bool {
        self.present.len() == self.len()
    }

    /// Opens every shard, or says which `folder` lacks.
    pub fn open(&self, folder: &Location) -> Result<Checkpoint> {
        let broken = self.broken.iter().filter(|(number, _)| !self.numbers.contains(number));
        let absent = self.numbers.clone().filter(|number| !self.present.contains_key(number));
        let missing =
            broken.map(|(_, path)| path.clone()).chain(absent.map(|number| self.path(number)));
        shards::check_complete(folder, missing, self.len() - self.present.len(), self.len())?;
        let files: Vec<Location> = self.present.values().cloned().collect();
        shards::merge(shards::open_all(&files)?)
    }

    pub fn describe(&self) -> String {
        let first = if self.has_listed(0) { self.model.clone() } else { self.path(1) };
        format!("{first} ({} of {} shards)", self.present.len(), self.len())
    }

    fn has_listed(&self, number: u32) -> bool {
        self.present.contains_key(&number) || self.broken.contains_key(&number)
    }

    /// How many shards it should have.
    fn len(&self) -> usize {
        let listed = self.present.keys().chain(self.broken.keys());
        self.numbers.len() + listed.filter(|number| !self.numbers.contains(number)).count()
    }

    fn path(&self, number: u32) -> Location {
        let name = ShardName::parse_any(&self.model.name()).map(|shard| shard.sibling(number));
        self.model.beside(name.unwrap_or_default())
    }
}
