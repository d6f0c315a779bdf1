//! Safetensors files that the ranks of a job saved, each with its own pieces of the tensors.
//!
//! `torch.distributed.checkpoint` notes in each file's metadata where its pieces start. Nothing
//! says how large the whole tensors are, so each is taken to end where its last piece does.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::joined::{self, file_of};
use crate::checkpoint::{Checkpoint, StoredIn, UncountedRanks};
use crate::error::{Defect, Error, Result};
use crate::format::dtype::Spec;
use crate::format::json;
use crate::format::metadata::{BY_TENSOR, Metadata};
use crate::tensor::Tensor;
use crate::tensor::assembled::{Fragment, assemble};
use crate::text::{NameList, quoted};

const ALL_RANKS: &str = "give the files of all the ranks";

#[derive(Deserialize)]
struct Sharding {
    saved_offsets: Vec<u64>,
}

/// The rank in a name such as `shard-00002-model-00001-of-00003.safetensors`. They count from 1.
pub(in crate::source) fn rank_in(file_name: &str) -> Option<u32> {
    file_name.strip_prefix("shard-")?.split_once("-model-")?.0.parse().ok()
}

/// For each file, the index of the first element of each of its pieces.
pub(in crate::source) struct SavedOffsets(Vec<HashMap<String, Sharding>>);

impl SavedOffsets {
    /// Reads the offsets from each file's metadata. `None` unless every tensor has them.
    pub fn of(parts: &[Checkpoint]) -> Option<Self> {
        let of_part = |part: &Checkpoint| {
            let all: HashMap<_, _> = json::parse(part.metadata.as_ref()?.find(BY_TENSOR)?).ok()?;
            part.names().all(|name| all.contains_key(name)).then_some(all)
        };
        parts.iter().map(of_part).collect::<Option<_>>().map(Self)
    }

    fn are_all_zero(&self) -> bool {
        self.0.iter().flat_map(HashMap::values).flat_map(|it| &it.saved_offsets).all(|&at| at == 0)
    }

    /// Joins the pieces into one checkpoint of whole tensors.
    pub fn assemble(self, parts: &[Checkpoint]) -> Result<Checkpoint> {
        let mut pieces = IndexMap::<_, Vec<_>>::new();
        for (part, corners) in parts.iter().zip(&self.0) {
            for (name, tensor) in part.tensors() {
                let corner = corners[name].saved_offsets.clone();
                pieces.entry(name).or_default().push(Fragment { corner, tensor: tensor.clone() });
            }
        }
        let tensors = pieces.iter().map(|(&name, pieces)| {
            let whole = whole_of(pieces).map_err(|defect| {
                let hint = "give the files of all the ranks of one save, each once";
                defect.with_hint(hint).about(format_args!("the tensor {}", quoted(name)))
            });
            Ok((name.to_owned(), whole?))
        });
        let tensors = tensors.collect::<Result<_>>()?;
        let mut metadata = Metadata::default();
        for (key, value) in parts.iter().rev().flat_map(Checkpoint::metadata) {
            if !key.starts_with("DCP_") {
                metadata.insert(key, value);
            }
        }
        let metadata = (!metadata.is_empty()).then(|| Arc::new(metadata));
        let mut checkpoint = joined::checkpoint(parts, tensors, metadata);
        checkpoint.warnings.extend(parts.iter().flat_map(|part| part.warnings.clone()));
        let ranks = parts.iter().filter_map(|part| rank_in(&file_of(part)?.name()));
        let ranks: BTreeSet<_> = ranks.collect();
        let last = ranks.last().copied().unwrap_or(parts.len() as u32);
        if let Some(rank) = (1..last).find(|rank| !ranks.is_empty() && !ranks.contains(rank)) {
            let message = format!("no file begins with shard-{rank:05}, so tensors may be missing");
            checkpoint.note_incomplete(Error::invalid(message).with_hint(ALL_RANKS));
        }
        checkpoint.origin.uncounted = uncounted(&pieces, last).map(Arc::new);
        Ok(checkpoint)
    }
}

/// `None` if the pieces show that there were no more than `found` ranks.
fn uncounted(tensors: &IndexMap<&str, Vec<Fragment>>, found: u32) -> Option<UncountedRanks> {
    let mut split_axes = Vec::new();
    for (name, pieces) in tensors {
        for axis in 0..pieces[0].corner.len() {
            let lengths = pieces
                .iter()
                .filter_map(|it| Some((*it.corner.get(axis)?, *it.tensor.shape().get(axis)?)));
            let lengths: BTreeMap<_, _> = lengths.filter(|&(_, length)| length > 0).collect();
            if found < 2 || lengths.len() != found as usize {
                continue;
            }
            let first = lengths.values().next()?;
            let size: u64 = lengths.values().sum();
            // Only the last piece is ever short, and one more rank would have made them all shorter.
            if size < first * u64::from(found) && size.div_ceil(u64::from(found) + 1) < *first {
                return None;
            }
            split_axes.push(((*name).to_owned(), axis));
        }
    }
    Some(UncountedRanks { found, split_axes })
}

/// Takes the user's word for how many ranks there were, where the files do not say.
pub(in crate::source) fn with_count(mut checkpoint: Checkpoint, count: u32) -> Result<Checkpoint> {
    match checkpoint.origin.uncounted.take() {
        Some(ranks) if ranks.found != count => Err(Error::invalid(format!(
            "--ranks is {count}, but the last file is of rank {}",
            ranks.found
        ))
        .with_hint(ALL_RANKS)),
        _ => Ok(checkpoint),
    }
}

fn whole_of(pieces: &[Fragment]) -> Result<Tensor, Defect> {
    let first = &pieces[0].tensor;
    let mut shape = vec![0; pieces[0].tensor.shape().len()];
    for Fragment { corner, tensor } in pieces {
        for ((size, start), length) in shape.iter_mut().zip(corner).zip(tensor.shape()) {
            *size = start.saturating_add(*length).max(*size);
        }
    }
    assemble(Spec::new(first.dtype(), shape), pieces)
}

impl Checkpoint {
    /// The new names that the metadata's list for `torch.distributed.checkpoint` lacks.
    pub(crate) fn names_missing_from_list(&self) -> NameList {
        let list = self.metadata.as_ref().and_then(|metadata| metadata.find(BY_TENSOR));
        let Some(Ok(listed)) = list.map(json::parse::<IndexMap<String, IgnoredAny>>) else {
            return NameList::default();
        };
        let is_new = |name: &&str| !self.opened().tensors.contains_key(*name);
        self.names().filter(is_new).filter(|name| !listed.contains_key(*name)).collect()
    }
}

/// Whether any tensor name occurs in more than one of `parts`.
pub(super) fn share_names(parts: &[Checkpoint]) -> bool {
    let mut seen = HashSet::new();
    !parts.iter().flat_map(Checkpoint::names).all(|name| seen.insert(name))
}

/// Notes it if the checkpoint is a single file that holds only one rank's pieces.
pub(super) fn note_if_one_piece(mut checkpoint: Checkpoint) -> Checkpoint {
    let corners = SavedOffsets::of(std::slice::from_ref(&checkpoint));
    let (StoredIn::File(file), Some(corners)) = (&checkpoint.origin.stored_in, corners) else {
        return checkpoint;
    };
    let rank = rank_in(&file.location().name());
    if !corners.are_all_zero() || rank.is_some_and(|rank| rank > 1) {
        let message = format!("{} has only one rank's pieces", file.location());
        checkpoint.note_incomplete(Error::invalid(message).with_hint("give its folder"));
    } else if rank.is_some() {
        // The first rank's pieces all start at zero, whether or not there were others.
        checkpoint.origin.uncounted =
            Some(Arc::new(UncountedRanks { found: 1, split_axes: Vec::new() }));
    }
    checkpoint
}
