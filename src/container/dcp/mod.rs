//! A folder that `torch.distributed.checkpoint` wrote: `.metadata`, and the ranks' `.distcp` files.

mod metadata;

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use once_cell::race::OnceBox;

use self::metadata::{Chunk, SavedItem, StorageInfo};
use super::collection::Collection;
use super::zip::Archive;
use super::{safetensors, torch};
use crate::checkpoint::{Checkpoint, StoredIn};
use crate::error::{Defect, Error, Kind, Result, Unusable};
use crate::format::cursor::FINISH_THE_COPY;
use crate::format::dtype::Spec;
use crate::storage::{BlobRef, Location, map_overlapping};
use crate::tensor::Tensor;
use crate::tensor::assembled::{Fragment, assemble};
use crate::tensor::content::{self, ContentRef};
use crate::tensor::deferred::deferred;
use crate::text::{NameList, quoted};

const DATA: &str = ".distcp";
const METADATA_FILE: &str = ".metadata";

/// Whether a file name is that of a distributed checkpoint's part, which cannot be opened alone.
pub(super) fn is_part(name: &str) -> bool {
    name.ends_with(DATA) || is_metadata_file(name)
}

/// Whether a file name is that of a metadata file. Ranks that save without coordinating write one
/// each, such as `__0.metadata`.
fn is_metadata_file(name: &str) -> bool {
    name == METADATA_FILE || (name.starts_with("__") && name.ends_with(METADATA_FILE))
}

/// Whether a folder has the data files of a distributed checkpoint.
pub(crate) fn is_one(folder: &Location) -> bool {
    folder.list().is_ok_and(|files| files.iter().any(|file| file.name().ends_with(DATA)))
}

/// Opens `folder` as a distributed checkpoint, or returns `None` if it is not one.
pub(crate) fn open(folder: &Location) -> Result<Option<Checkpoint>> {
    let mut plans = folder.list()?;
    let has_data = plans.iter().any(|file| file.name().ends_with(DATA));
    plans.retain(|file| is_metadata_file(&file.name()) && !file.is_folder());
    if plans.iter().any(|file| file.name() == METADATA_FILE) {
        plans.retain(|file| file.name() == METADATA_FILE);
    }
    match (plans.is_empty(), has_data) {
        (true, false) => Ok(None),
        (true, true) => {
            Err(Error::invalid(format!("{folder} has {DATA} files, but no {METADATA_FILE}"))
                .with_hint(
                    "a save writes that hidden file last: let it finish, or copy that file too",
                ))
        }
        _ => read(folder, &plans).map(Some),
    }
}

fn read(folder: &Location, plans: &[Location]) -> Result<Checkpoint> {
    let mut items = IndexMap::new();
    let mut blobs = folder.store.open_all(plans)?;
    for (blob, at) in blobs.iter().zip(plans) {
        metadata::read(&content::stored(blob), &mut items)
            .map_err(|unusable| unusable.about(at))?;
    }
    let files = open_files(folder, &items)?;
    blobs.extend(files.values().map(|file| file.blob.clone()));
    let mut found = Collection::of_torch(blobs.iter().map(|blob| blob.version().size).sum());
    let values = items
        .values()
        .filter_map(|item| if let SavedItem::Value(at) = item { Some(at) } else { None });
    let open = |place: &&StorageInfo| files[&*place.file].archive(place);
    let mut archives =
        map_overlapping(&values.collect::<Vec<_>>(), folder.is_remote(), open)?.into_iter();
    let mut differing = NameList::default();
    for (name, item) in &items {
        let copies_differ = copies_differ(item, &files)?;
        let about = |defect: Defect| defect.about(format_args!("{} in {folder}", quoted(name)));
        match item {
            SavedItem::Tensor { .. } if copies_differ => {
                let reason = "saved by several ranks, and not known to be the same in each";
                found.add(name, Err(reason.into())).map_err(about)?;
            }
            SavedItem::Tensor { spec, chunks } => {
                let piece = |chunk: &Chunk| files[&*chunk.place.file].piece(name, spec, chunk);
                let pieces = chunks.iter().map(piece).collect::<Result<Vec<_>>>()?;
                let whole = assemble(spec.clone(), &pieces).map_err(|defect| {
                    about(defect.with_hint(
                        "the save was incomplete: copy every rank's files, or save again",
                    ))
                });
                found.add(name, Ok(whole?)).map_err(about)?;
            }
            SavedItem::Value(place) => {
                if copies_differ {
                    differing.push(name);
                }
                let read =
                    archives.next().map(|it| torch::read_archive(&it, (&mut found, name), name));
                read.transpose()
                    .map_err(|unusable| unusable.about(files[&*place.file].label(name)))?;
            }
            SavedItem::Unsupported(reason) => {
                found.add(name, Err(reason.clone())).map_err(about)?;
            }
        }
    }
    let warning = format!("has values that differ by rank, of which the first counts: {differing}");
    found.warnings.extend((!differing.is_empty()).then_some(warning));
    let mut checkpoint = found.into_checkpoint(&folder.to_string());
    checkpoint.origin.stored_in = StoredIn::Shards { files: blobs, index: None };
    checkpoint.origin.is_joined = true;
    Ok(checkpoint)
}

/// Whether the ranks' copies of an item may differ. Comparing the archives' ends is enough, since
/// the zip directory there has every entry's checksum.
fn copies_differ(item: &SavedItem, files: &BTreeMap<&str, Arc<DataFile>>) -> Result<bool> {
    let end_of = |place: &StorageInfo| {
        let length = place.length.min(2048);
        files[&*place.file].span(place).read_vec(place.length - length, length)
    };
    for place in item.places() {
        for copy in &place.copies {
            if place.length == 0 || end_of(place)? != end_of(copy)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Opens the data files that `items` refer to, keyed by name. Fails if one is missing or truncated.
fn open_files<'a>(
    folder: &Location,
    items: &'a IndexMap<String, SavedItem>,
) -> Result<BTreeMap<&'a str, Arc<DataFile>>> {
    let mut needed = BTreeMap::<&str, (u64, &str)>::new();
    for (name, item) in items {
        for place in item.places().into_iter().flat_map(|it| it.copies.iter().chain([it])) {
            let (end, _) = needed.entry(&place.file).or_insert((0, name));
            *end = place.offset.saturating_add(place.length).max(*end);
        }
    }
    let open = |(file, (end, name)): (&'a str, (u64, &str))| {
        let at = folder.join(file);
        if at.is_missing() {
            let message = format!(
                "{folder} is missing {}, which has a piece of {}",
                quoted(file),
                quoted(name)
            );
            return Err(Error::new(Kind::Os(libc::ENOENT), message).with_hint(
                "each rank may have saved to its own disk: copy all their files into one folder",
            ));
        }
        let blob = at.open()?;
        match end.checked_sub(blob.version().size) {
            Some(missing @ 1..) => {
                Err(Defect::new(format!("is truncated: {missing} bytes missing"))
                    .with_hint(FINISH_THE_COPY)
                    .about(at))
            }
            _ => Ok((file, Arc::new(DataFile { blob, as_safetensors: OnceBox::new() }))),
        }
    };
    needed.into_iter().map(open).collect()
}

/// One rank's `.distcp` file. It holds a `torch.save` archive for each piece and value, or else
/// archives for the values followed by one safetensors file with all the pieces.
struct DataFile {
    blob: BlobRef,
    as_safetensors: OnceBox<Result<Checkpoint>>,
}

impl DataFile {
    fn label(&self, name: &str) -> String {
        format!("the piece of {} in {}", quoted(name), self.blob.location())
    }

    fn span(&self, place: &StorageInfo) -> ContentRef {
        content::range(&content::stored(&self.blob), place.offset, place.length)
    }

    fn archive(&self, place: &StorageInfo) -> Result<Archive> {
        let label = format!("{} at byte {}", self.blob.location(), place.offset);
        Archive::open(&self.span(place), &label).map_err(|unusable| unusable.about(label))
    }

    fn piece(self: &Arc<Self>, name: &str, whole: &Spec, chunk: &Chunk) -> Result<Fragment> {
        let spec = Spec::new(whole.dtype, &*chunk.shape);
        let this = self.clone();
        let name = name.to_owned();
        let place = chunk.place.clone();
        let expected = spec.clone();
        let find = move || match this.tensor(&name, &place)? {
            Some(tensor) if tensor.spec == expected => Ok(tensor.content),
            _ => Err(Defect::new(format!("is not the {expected} that {METADATA_FILE} describes"))
                .with_hint("the files may be from different saves: copy the folder again")
                .about(this.label(&name))),
        };
        let content = match spec.nbytes().unwrap_or(0) {
            0 => content::bytes([]),
            _ if chunk.place.length == 0 => find()?,
            length => deferred(self.span(&chunk.place), length, find)?,
        };
        Ok(Fragment { corner: chunk.corner.clone(), tensor: Tensor { spec, content } })
    }

    fn tensor(&self, name: &str, place: &StorageInfo) -> Result<Option<Tensor>> {
        if place.length > 0 {
            let mut found = Collection::new(place.length);
            let read = torch::read_archive(&self.archive(place)?, (&mut found, ""), name);
            read.map_err(|unusable: Unusable| unusable.about(self.label(name)))?;
            return Ok(found.into_checkpoint(name).tensors.swap_remove(name));
        }
        let read = || {
            let rest =
                StorageInfo { length: self.blob.version().size - place.offset, ..place.clone() };
            Box::new(safetensors::read(&self.span(&rest), &self.blob.location().to_string()))
        };
        let file = self.as_safetensors.get_or_init(read).as_ref().map_err(Error::clone)?;
        Ok(file.tensors.get(name).cloned())
    }
}
