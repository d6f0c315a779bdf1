//! Laying out a changed checkpoint as its source was laid out.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::serialize;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::layout::Padding;
use crate::format::shard_index::{self, EXTENSION, INDEX_EXTENSION, ShardName};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// A checkpoint to write, and how it follows from its source.
pub(crate) struct Revision<'a> {
    /// Its tensors are in the order of their places, and those that have none come last.
    pub checkpoint: Checkpoint,
    pub source: &'a Checkpoint,
    /// For each tensor, the place in the source of the one that it continues.
    pub places: Vec<Option<usize>>,
}

struct Placed<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    place: Option<usize>,
}

impl Revision<'_> {
    fn placed(&self) -> Vec<Placed<'_>> {
        let pairs = self.checkpoint.tensors().zip(&self.places);
        pairs.map(|((name, tensor), &place)| Placed { name, tensor, place }).collect()
    }

    /// Leaves the data where it was if it can, so that a file system can share it with the source.
    pub fn single_file(&self) -> Result<ContentRef> {
        let (placed, metadata) = (self.placed(), self.checkpoint.metadata.as_deref());
        let fits = |(each, (place, old)): (&Placed<'_>, (usize, &Tensor))| {
            let new = each.tensor;
            each.place == Some(place) && (new.dtype(), new.nbytes()) == (old.dtype(), old.nbytes())
        };
        let is_same_layout = self.source.origin.files().len() == 1
            && placed.len() == self.source.tensors.len()
            && placed.iter().zip(self.source.tensors.values().enumerate()).all(fits);
        match self.source.tensors.first().and_then(|(_, first)| first.content.extent(0)) {
            Some(data) if is_same_layout => {
                serialize::in_order(metadata, &named(&placed), Padding::Like(data.offset))
            }
            _ => serialize::canonical(metadata, named(&placed)),
        }
    }

    /// The checkpoint files of a folder, with an index if they are shards.
    pub fn weights(
        &self,
        max_shard_size: Option<u64>,
    ) -> Result<Vec<(PathBuf, Option<ContentRef>)>> {
        let (placed, source) = (&self.placed(), self.source);
        let (stem, metadata) = (source.stem(), self.checkpoint.metadata.as_deref());
        let shards = match max_shard_size {
            Some(limit) => Some(by_size(placed, limit)).filter(|shards| shards.len() > 1),
            None => Some(as_before(placed, source))
                .filter(|s| source.origin.is_sharded() && !s.is_empty()),
        };
        let Some(shards) = shards else {
            let file = self.single_file()?;
            return Ok(vec![(format!("{stem}{EXTENSION}").into(), Some(file))]);
        };
        let set = ShardName { stem: &stem, number: 1, total: shards.len() as u32, digits: 5 };
        let (mut files, mut homes) = (Vec::new(), HashMap::new());
        for (shard, number) in shards.into_iter().zip(1..) {
            homes.extend(shard.iter().map(|each| (each.name, set.sibling(number))));
            files.push((
                set.sibling(number).into(),
                Some(serialize::canonical(metadata, named(shard))?),
            ));
        }
        let index =
            shard_index::to_file(homes, placed.iter().map(|each| each.tensor.nbytes()).sum());
        files.push((format!("{stem}{INDEX_EXTENSION}").into(), Some(content::bytes(index))));
        Ok(files)
    }
}

fn named<'a>(placed: &[Placed<'a>]) -> Vec<(&'a str, &'a Tensor)> {
    placed.iter().map(|each| (each.name, each.tensor)).collect()
}

/// A tensor larger than the limit gets a shard to itself.
fn by_size<'a, 'b>(placed: &'a [Placed<'b>], limit: u64) -> Vec<&'a [Placed<'b>]> {
    let (mut shards, mut first, mut size) = (Vec::new(), 0, 0);
    for (number, each) in placed.iter().enumerate() {
        if number > first && size + each.tensor.nbytes() > limit {
            shards.push(&placed[first..number]);
            (first, size) = (number, 0);
        }
        size += each.tensor.nbytes();
    }
    shards.push(&placed[first..]);
    shards
}

/// Each tensor stays with those of its old shard. New ones join the last.
fn as_before<'a, 'b>(placed: &'a [Placed<'b>], source: &Checkpoint) -> Vec<&'a [Placed<'b>]> {
    let file = |each: &Placed<'_>| {
        Some(source.tensors[each.place?].content.inputs().into_iter().next()?.blob)
    };
    let together = |left: &Placed<'_>, right: &Placed<'_>| {
        file(left).zip(file(right)).is_none_or(|(left, right)| Arc::ptr_eq(&left, &right))
    };
    placed.chunk_by(together).collect()
}
