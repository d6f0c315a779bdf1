//! The files that a plan becomes: one checkpoint, or a model's folder.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::target::Target;
use super::{copy, room, serialize};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result, some_of};
use crate::format::layout::Padding;
use crate::format::metadata::Metadata;
use crate::format::shard_index::{self, EXTENSION, INDEX_EXTENSION, ShardName};
use crate::source::companions::Companions;
use crate::staging::Outcome;
use crate::staging::interpret::Plan;
use crate::storage::{StoredFile, folder_of};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef, Progress};

/// A tensor to write, with the place in the source of the one that it continues.
struct Placed<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    place: Option<usize>,
}

pub(crate) enum Output {
    File(ContentRef),
    /// By relative path, each folder (`None`) before its files.
    Folder(Vec<(PathBuf, Option<ContentRef>)>),
}

impl Output {
    pub fn of(
        plan: &Plan,
        source: &Checkpoint,
        companions: &Companions,
        target: &Target,
    ) -> Result<(Self, Outcome)> {
        let placed = plan.lineage(source).map(|(name, old_name, planned)| {
            let place = old_name.and_then(|old_name| source.tensors.get_index_of(old_name));
            Placed { name, tensor: &planned.tensor, place }
        });
        let mut placed: Vec<_> = placed.collect();
        placed.sort_by_key(|each| each.place.unwrap_or(usize::MAX));
        // `{}` stands both for no metadata and for empty metadata, so the source decides.
        let has_metadata =
            !plan.metadata.is_empty() || source.metadata.as_ref() == Some(&plan.metadata);
        let metadata = Some(&plan.metadata).filter(|_| has_metadata);

        let has_imports = plan.tensors.values().any(|planned| planned.is_import);
        let kept =
            plan.tensors.values().filter(|each| !each.is_import && each.was.is_some()).count();
        let mut outcome = Outcome {
            written: true,
            tensors: placed.len(),
            nbytes: placed.iter().map(|each| each.tensor.nbytes()).sum(),
            kept_beside_imports: (has_imports && !source.tensors.is_empty()).then_some(kept),
            warnings: plan.warnings.clone(),
            ..Outcome::nothing_written(&target.path)
        };
        if !target.is_folder() {
            return Ok((Self::File(single_file(metadata, &placed, source)?), outcome));
        }
        let mut files = weights(metadata, &placed, source, target.max_shard_size)?;
        for companion in &companions.entries {
            let file = companion.status.is_file().then(|| StoredFile::open(&companion.path));
            files.push((companion.relative.clone(), file.transpose()?.map(|file| file.content())));
        }
        outcome.warnings.extend(companions.warnings.iter().cloned());
        if !companions.other_weights.is_empty() {
            let names = some_of(&companions.other_weights);
            outcome
                .warnings
                .push(format!("other weights in the source's folder are left out: {names}"));
        }
        Ok((Self::Folder(files), outcome))
    }

    /// A whole commit, where there is no staging to keep.
    pub fn commit(&self, target: &Target, progress: Progress<'_>) -> Result<()> {
        target.check(None)?;
        let folder = folder_of(&target.path);
        // Not inside a folder of its own, which a staging could not hold.
        let new = folder
            .join(format!(".safetfs-{:016x}", RandomState::new().hash_one(std::process::id())));
        let written = self
            .write(&new, target, progress)
            .and_then(|()| target.replace(&new, target.check(None)?));
        written.inspect_err(|_| drop(target.disk.remove(&new)))?;
        target.disk.sync_folder(folder)
    }

    /// Writes it durably at `path`, which is new, with the permissions that `target` should get.
    pub fn write(&self, path: &Path, target: &Target, progress: Progress<'_>) -> Result<()> {
        let files = match self {
            Self::File(content) => vec![(path.to_owned(), Some(content))],
            Self::Folder(files) => {
                let inside =
                    files.iter().map(|(relative, content)| (path.join(relative), content.as_ref()));
                [(path.to_owned(), None)].into_iter().chain(inside).collect()
            }
        };
        let contents: Vec<_> = files.iter().filter_map(|(_, content)| *content).collect();
        target.check_writable()?;
        room::check(&contents, &target.path)?;
        let (disk, total) = (&*target.disk, contents.iter().map(|content| content.len()).sum());
        let mut before = 0;
        for (each, content) in &files {
            let Some(content) = content else {
                disk.create_folder(each, 0o777).context("create", each)?;
                continue;
            };
            let file = disk.create_new(each).context("write", &target.path)?;
            copy::copy(disk, content, &file, &target.path, &mut |done, _| {
                progress(before + done, total)
            })?;
            before += content.len();
            if each == path {
                target.pass_on_permissions(path)?;
            }
            disk.sync_all(&file).context("write", &target.path)?;
        }
        if let Self::Folder(_) = self {
            target.pass_on_permissions(path)?;
        }
        let mut folders = files.iter().rev().filter(|(_, content)| content.is_none());
        folders.try_for_each(|(folder, _)| disk.sync_folder(folder))
    }
}

fn named<'a>(placed: &[Placed<'a>]) -> Vec<(&'a str, &'a Tensor)> {
    placed.iter().map(|each| (each.name, each.tensor)).collect()
}

/// Leaves the data where it was if it can, so that a file system can share it with the source.
fn single_file(
    metadata: Option<&Metadata>,
    placed: &[Placed<'_>],
    source: &Checkpoint,
) -> Result<ContentRef> {
    let fits = |(each, (place, old)): (&Placed<'_>, (usize, &Tensor))| {
        let new = each.tensor;
        each.place == Some(place) && (new.dtype(), new.nbytes()) == (old.dtype(), old.nbytes())
    };
    let is_same_layout = source.origin.files.len() == 1
        && placed.len() == source.tensors.len()
        && placed.iter().zip(source.tensors.values().enumerate()).all(fits);
    match source.tensors.first().and_then(|(_, first)| first.content.extent(0)) {
        Some(data) if is_same_layout => {
            serialize::in_order(metadata, &named(placed), Padding::Like(data.offset))
        }
        _ => serialize::canonical(metadata, named(placed)),
    }
}

/// The checkpoint files of a folder, with an index if they are shards.
fn weights(
    metadata: Option<&Metadata>,
    placed: &[Placed<'_>],
    source: &Checkpoint,
    max_shard_size: Option<u64>,
) -> Result<Vec<(PathBuf, Option<ContentRef>)>> {
    let stem = source.stem();
    let shards = match max_shard_size {
        Some(limit) => Some(by_size(placed, limit)).filter(|shards| shards.len() > 1),
        None => {
            Some(as_before(placed, source)).filter(|s| source.origin.is_sharded() && !s.is_empty())
        }
    };
    let Some(shards) = shards else {
        let file = single_file(metadata, placed, source)?;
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
    let index = shard_index::to_file(homes, placed.iter().map(|each| each.tensor.nbytes()).sum());
    files.push((format!("{stem}{INDEX_EXTENSION}").into(), Some(content::bytes(index))));
    Ok(files)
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
    let file = |each: &Placed<'_>| Some(source.tensors[each.place?].content.extent(0)?.file);
    let together = |left: &Placed<'_>, right: &Placed<'_>| {
        file(left).zip(file(right)).is_none_or(|(left, right)| Arc::ptr_eq(&left, &right))
    };
    placed.chunk_by(together).collect()
}
