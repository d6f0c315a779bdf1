//! Laying out a changed checkpoint as its source was laid out.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::serialize;
use super::weights::{Member, Shard, by_component, by_file, members, metadata_change, named};
use crate::checkpoint::{Checkpoint, Component, WeightsFile};
use crate::error::{Error, Result};
use crate::format::layout::Padding;
use crate::format::metadata::{Metadata, MetadataChange};
use crate::tensor::Tensor;
use crate::tensor::content::ContentRef;

/// A checkpoint to write, and how it follows from its source.
pub(crate) struct Revision<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The source checkpoint, before any edits.
    pub source: &'a Checkpoint,
    /// Whether a file that departs from the format counts as changed.
    pub repairs: bool,
}

/// The files of one component, so far without names.
pub(crate) enum Division<'a> {
    Whole(Shard<'a>),
    Shards(Vec<Shard<'a>>),
}

/// What becomes of one of the source's files.
pub(crate) struct RevisedFile<'a> {
    pub old: &'a WeightsFile,
    /// The tensors that the file now holds, which may be none.
    pub members: Vec<Member<'a>>,
    pub content: ContentRef,
    /// Whether the file has to be rewritten.
    pub is_changed: bool,
}

impl<'r> Revision<'r> {
    pub fn of(checkpoint: &'r Checkpoint) -> Self {
        Self { checkpoint, source: checkpoint.opened(), repairs: false }
    }

    pub fn single_file(&self) -> Result<ContentRef> {
        let members: Vec<_> = members(self.checkpoint).collect();
        let places = (self.source.origin.files().len() == 1).then(|| 0..self.source.tensors.len());
        self.file(&members, self.checkpoint.metadata.as_deref(), places)
    }

    /// The checkpoint files of a folder, with an index for any that are shards.
    pub fn weights(
        &self,
        max_shard_size: Option<u64>,
        digits: usize,
    ) -> Result<Vec<(PathBuf, ContentRef)>> {
        let divided = self.divide(max_shard_size)?.into_iter();
        let files = divided.flat_map(|(component, division)| match division {
            Division::Whole((file, members)) => component.as_one_file(file, &members, digits),
            Division::Shards(shards) => component.as_shards(&shards, digits),
        });
        Ok(files.collect())
    }

    /// Divides each component into files. Without a size limit, it keeps the shards that it had.
    pub(crate) fn divide(
        &self,
        max_shard_size: Option<u64>,
    ) -> Result<Vec<(&Component, Division<'_>)>> {
        let change = metadata_change(self.checkpoint);
        let mut divided = Vec::new();
        for (component, members, first) in self.components()? {
            let metadata = change.apply(component.metadata.as_ref());
            let mut shards = Vec::new();
            match max_shard_size.map(|limit| by_size(&members, limit)) {
                Some(runs) if runs.len() > 1 => {
                    for run in runs {
                        let file = serialize::canonical(metadata.as_deref(), named(run))?;
                        shards.push((file, run.to_vec()));
                    }
                }
                None if component.is_sharded() => {
                    let revised = self.revise(component, &members, first, &change)?.into_iter();
                    let (dropped, mut used): (Vec<_>, Vec<_>) =
                        revised.partition(|file| file.members.is_empty());
                    self.keep_metadata(&mut used, &dropped)?;
                    shards.extend(used.into_iter().map(|file| (file.content, file.members)));
                }
                _ => {}
            }
            let division = if shards.is_empty() {
                let places = (component.files.len() == 1).then(|| first..first + component.len());
                Division::Whole((self.file(&members, metadata.as_deref(), places)?, members))
            } else {
                Division::Shards(shards)
            };
            divided.push((component, division));
        }
        Ok(divided)
    }

    /// The new content of each file of each component. [`Component::index_of`] gives the index.
    pub fn source_files(&self) -> Result<Vec<(&Component, Vec<RevisedFile<'_>>)>> {
        let change = metadata_change(self.checkpoint);
        let revised = self.components()?.into_iter().map(|(component, members, first)| {
            if component.files.is_empty() && !members.is_empty() {
                return Err(Error::invalid("the source has no file to hold the new tensors")
                    .with_hint("write to a new folder"));
            }
            Ok((component, self.revise(component, &members, first, &change)?))
        });
        revised.collect()
    }

    /// Moves the metadata keys that only `dropped` shards have into the first remaining shard.
    pub(crate) fn keep_metadata(
        &self,
        files: &mut [RevisedFile<'_>],
        dropped: &[RevisedFile<'_>],
    ) -> Result<()> {
        if dropped.is_empty() {
            return Ok(());
        }
        let change = metadata_change(self.checkpoint);
        let of = |file: &RevisedFile<'_>| change.apply(file.old.metadata.as_ref());
        let kept: Vec<_> = files.iter().filter_map(of).collect();
        let dropped: Vec<_> = dropped.iter().filter_map(of).collect();
        let lost = dropped.iter().flat_map(|metadata| metadata.iter());
        let mut lost =
            lost.filter(|(key, _)| kept.iter().all(|each| each.get(key).is_none())).peekable();
        if let (Some(_), Some(heir)) = (lost.peek(), files.first_mut()) {
            let mut metadata = Arc::unwrap_or_clone(of(heir).unwrap_or_default());
            for (key, value) in lost {
                if metadata.get(key).is_none() {
                    metadata.insert(key, value);
                }
            }
            heir.content = serialize::canonical(Some(&metadata), named(&heir.members))?;
            heir.is_changed = true;
        }
        Ok(())
    }

    /// Each component, with its current tensors and the source position of its first tensor.
    fn components(&self) -> Result<Vec<(&Component, Vec<Member<'_>>, usize)>> {
        let mut next = 0;
        let pairs =
            self.checkpoint.origin.layout.components.iter().zip(by_component(self.checkpoint)?);
        let placed = pairs.map(|(component, members)| {
            next += component.len();
            (component, members, next - component.len())
        });
        Ok(placed.collect())
    }

    /// Rebuilds each of a component's files, keeping every tensor in the file that it came from.
    fn revise<'a>(
        &self,
        component: &'a Component,
        members: &[Member<'a>],
        first: usize,
        change: &MetadataChange<'_>,
    ) -> Result<Vec<RevisedFile<'a>>> {
        let groups = by_file(self.checkpoint, component, members, first);
        let mut files = Vec::new();
        let mut end = first;
        for (old, members) in component.files.iter().zip(groups) {
            end += old.tensors;
            let places = end - old.tensors..end;
            let metadata = change.apply(old.metadata.as_ref());
            let is_faulty = !old.conforms || old.has_unused_copies;
            let is_same = !(self.repairs && is_faulty)
                && metadata == old.metadata
                && members.len() == places.len()
                && members
                    .iter()
                    .zip(places.clone())
                    .all(|(each, place)| self.is_same(each, place));
            let places = Some(places).filter(|_| !old.has_unused_copies);
            let content = self.file(&members, metadata.as_deref(), places)?;
            files.push(RevisedFile { old, members, content, is_changed: !is_same });
        }
        // Also rewrite the files with duplicates that the index ignores. A duplicate would reappear
        // once the indexed tensor was removed or renamed.
        if files.iter().any(|file| file.is_changed) {
            for file in &mut files {
                file.is_changed |= file.old.has_unused_copies;
            }
        }
        Ok(files)
    }

    /// Whether `member` is the source's tensor at `place`, with the same name and content.
    fn is_same(&self, member: &Member<'_>, place: usize) -> bool {
        let new = self.checkpoint.tensors.get_index(member.number);
        let old = self.source.tensors.get_index(place);
        new.zip(old).is_some_and(|((name, new), (was, old))| name == was && new.is_same_as(old))
    }

    /// Serializes one file. It keeps the source's order and alignment if it can, so that a file
    /// system can share the blocks. `places` are the source positions of the old file's tensors.
    fn file(
        &self,
        members: &[Member<'_>],
        metadata: Option<&Metadata>,
        places: Option<Range<usize>>,
    ) -> Result<ContentRef> {
        let fits = |(each, place): (&Member<'_>, usize)| {
            let [new, old]: [&Tensor; 2] = [each.tensor, &self.source.tensors[place]];
            self.checkpoint.home_of(each.number) == Some(place)
                && (new.dtype(), new.nbytes()) == (old.dtype(), old.nbytes())
        };
        let same_layout = places.filter(|places| {
            !self.source.origin.layout.is_foreign
                && members.len() == places.len()
                && members.iter().zip(places.clone()).all(fits)
        });
        let first = same_layout.and_then(|mut places| places.next());
        match first.and_then(|place| self.source.tensors[place].content.extent(0)) {
            Some(data) => {
                serialize::in_order(metadata, &named(members), Padding::Like(data.offset))
            }
            None => serialize::canonical(metadata, named(members)),
        }
    }
}

/// Splits tensors, in order, into shards of at most `limit` bytes. A larger tensor gets its own.
fn by_size<'a, 'b>(members: &'a [Member<'b>], limit: u64) -> Vec<&'a [Member<'b>]> {
    let mut shards = Vec::new();
    let mut first = 0;
    let mut size = 0;
    for (number, each) in members.iter().enumerate() {
        if number > first && size + each.tensor.nbytes() > limit {
            shards.push(&members[first..number]);
            (first, size) = (number, 0);
        }
        size += each.tensor.nbytes();
    }
    shards.push(&members[first..]);
    shards
}
