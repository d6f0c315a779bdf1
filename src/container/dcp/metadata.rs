//! The pickle `.metadata`, which says where each piece of each tensor is.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

use crate::container::torch::dtype_named;
use crate::error::{Defect, Unusable};
use crate::format::cursor::Cursor;
use crate::format::dtype::Spec;
use crate::format::pickle::{self, Id, Pickle};
use crate::format::shard_index::inside_folder;
use crate::tensor::content::ContentRef;
use crate::text::quoted;

/// The limit on the total bytes of names processed, since a pickle can reuse one name many times.
const MAX_WORK: usize = 400_000_000;
/// The fixed cost of each name, added to its length.
const WORK_OF_NAME: usize = 100;

pub(super) enum SavedItem {
    Tensor {
        spec: Spec,
        chunks: Vec<Chunk>,
    },
    /// A value that is not a tensor, serialized by `torch.save`.
    Value(StorageInfo),
    /// An item that cannot be read, with the reason.
    Unsupported(String),
}

pub(super) struct Chunk {
    pub corner: Vec<u64>,
    pub shape: Vec<u64>,
    pub place: StorageInfo,
}

#[derive(Clone)]
pub(super) struct StorageInfo {
    /// The data file's path, relative to the checkpoint's folder.
    pub file: Arc<str>,
    pub offset: u64,
    /// The length in bytes, or zero for a piece in a safetensors file that starts at `offset`. Such
    /// pieces are recognised because torch records the length of their bare values.
    pub length: u64,
    pub is_transformed: bool,
    /// Other ranks' copies of the same piece, if the ranks saved without coordinating.
    pub copies: Vec<Self>,
}

impl SavedItem {
    pub fn places(&self) -> Vec<&StorageInfo> {
        match self {
            Self::Tensor { chunks, .. } => chunks.iter().map(|chunk| &chunk.place).collect(),
            Self::Value(place) => vec![place],
            Self::Unsupported(_) => Vec::new(),
        }
    }
}

fn malformed() -> Defect {
    Defect::new("does not describe a distributed checkpoint as torch does")
        .with_hint("copy it again, or give the checkpoint's own folder")
}

/// Parses one `.metadata` file, and merges its entries into `items`.
pub(super) fn read(
    file: &ContentRef,
    items: &mut IndexMap<String, SavedItem>,
) -> Result<(), Unusable> {
    let fetch = |offset, buffer: &mut [u8]| file.read_at(offset, buffer);
    let pickle = &pickle::parse(&mut Cursor::new(&fetch, file.len(), "pickle"))?;
    let table = |name| {
        pickle.attribute(pickle.root, name).map(|it| pickle.entries(it)).ok_or_else(malformed)
    };
    let mut plan = MetadataReader { pickle, places: HashMap::new(), work: 0 };
    for &[index, place] in table("storage_data")? {
        plan.add_place(index, place).ok_or_else(malformed)?;
    }
    for &[name, described] in table("state_dict_metadata")? {
        let name = pickle.text(name).filter(|name| plan.spend(name)).ok_or_else(malformed)?;
        match (items.get_mut(name), plan.item(name, described)?) {
            (None, item) => drop(items.insert(name.to_owned(), item)),
            (
                Some(SavedItem::Tensor { spec, chunks }),
                SavedItem::Tensor { spec: same, chunks: more },
            ) if *spec == same => {
                for chunk in more {
                    let is_same =
                        |it: &&mut Chunk| (&it.corner, &it.shape) == (&chunk.corner, &chunk.shape);
                    match chunks.iter_mut().find(is_same) {
                        Some(first) => first.place.copies.push(chunk.place),
                        None => chunks.push(chunk),
                    }
                }
            }
            (Some(SavedItem::Value(first)), SavedItem::Value(copy)) => first.copies.push(copy),
            (Some(SavedItem::Unsupported(_)), SavedItem::Unsupported(_)) => {}
            _ => {
                return Err(Defect::new(format!(
                    "disagrees with another rank's on {}",
                    quoted(name)
                ))
                .into());
            }
        }
    }
    Ok(())
}

struct MetadataReader<'a> {
    pickle: &'a Pickle,
    /// Where each item is stored, keyed by its name and, for a piece of a tensor, its offsets.
    places: HashMap<(&'a str, Option<Vec<u64>>), StorageInfo>,
    work: usize,
}

impl MetadataReader<'_> {
    fn spend(&mut self, text: &str) -> bool {
        self.work += text.len() + WORK_OF_NAME;
        self.work <= MAX_WORK
    }

    fn add_place(&mut self, index: Id, place: Id) -> Option<()> {
        let pickle = self.pickle;
        let name = pickle.text(pickle.attribute(index, "fqn")?).filter(|name| self.spend(name))?;
        let corner = pickle.attribute(index, "offset").and_then(|corner| pickle.sizes(corner));
        let file =
            pickle.text(pickle.attribute(place, "relative_path")?).filter(|it| self.spend(it))?;
        let [offset, length] =
            ["offset", "length"].map(|key| pickle.count(pickle.attribute(place, key)?));
        let transforms = pickle.attribute(place, "transform_descriptors");
        let is_transformed =
            transforms.and_then(|all| pickle.sequence(all)).is_some_and(|all| !all.is_empty());
        let file = inside_folder(file)?.to_str()?.into();
        self.places.insert(
            (name, corner),
            StorageInfo {
                file,
                offset: offset?,
                length: length?,
                is_transformed,
                copies: Vec::new(),
            },
        );
        Some(())
    }

    fn item(&mut self, name: &str, described: Id) -> Result<SavedItem, Defect> {
        let pickle = self.pickle;
        let place = |plan: &Self, corner: Option<Vec<u64>>| {
            plan.places.get(&(name, corner.clone())).cloned().ok_or_else(|| {
                let name = quoted(name);
                let corner = corner.unwrap_or_default();
                Defect::new(format!("has no file for the piece of {name} at {corner:?}"))
                    .with_hint("the save was incomplete: save it again")
            })
        };
        let transformed = || SavedItem::Unsupported("compressed or otherwise transformed".into());
        let Some(properties) = pickle.attribute(described, "properties") else {
            return place(self, None)
                .map(|at| if at.is_transformed { transformed() } else { SavedItem::Value(at) });
        };
        // Older versions of torch pickle the properties as a dict, and newer ones as a tuple.
        let first = pickle.sequence(pickle.state(properties)).and_then(|all| all.first().copied());
        let dtype = first
            .or_else(|| pickle.attribute(properties, "dtype"))
            .and_then(|it| pickle.global(it));
        let dtype = match dtype_named(dtype.ok_or_else(malformed)?) {
            Ok(dtype) => dtype,
            Err(reason) => return Ok(SavedItem::Unsupported(reason)),
        };
        let sizes = |of: Id, key| {
            pickle.attribute(of, key).and_then(|it| pickle.sizes(it)).ok_or_else(malformed)
        };
        let listed = pickle.attribute(described, "chunks").and_then(|all| pickle.sequence(all));
        let mut chunks = Vec::new();
        for &chunk in listed.ok_or_else(malformed)? {
            let corner = sizes(chunk, "offsets")?;
            let shape = sizes(chunk, "sizes")?;
            self.spend(name).then_some(()).ok_or_else(malformed)?;
            if !shape.contains(&0) {
                let mut place = place(self, Some(corner.clone()))?;
                if Spec::new(dtype, &*shape).nbytes() == Some(place.length) {
                    place.length = 0;
                }
                chunks.push(Chunk { corner, shape, place });
            }
        }
        if chunks.iter().any(|chunk| chunk.place.is_transformed) {
            return Ok(transformed());
        }
        Ok(SavedItem::Tensor { spec: Spec::new(dtype, sizes(described, "size")?), chunks })
    }
}
