//! A folder of raw files with sidecars, such as a copy of a mount's `tensors/`.

use super::Container;
use crate::checkpoint::{Checkpoint, Origin, StoredIn};
use crate::error::{Defect, Result};
use crate::format::dtype::Spec;
use crate::format::shard_index::EXTENSION;
use crate::format::sidecar::{self, Sidecar};
use crate::format::{metadata, names};
use crate::storage::{Location, map_overlapping};
use crate::tensor::{Tensor, content};

/// What a file of such a folder is, by its name. A stem is the escaped name of a tensor.
pub(crate) enum FileRole<'a> {
    /// A hidden file, such as an editor's backup.
    Ignored,
    Metadata,
    Raw,
    Sidecar {
        stem: &'a str,
    },
    Npy {
        stem: &'a str,
    },
    Safetensors,
}

impl<'a> FileRole<'a> {
    pub fn of(file_name: &'a str) -> Self {
        if names::is_hidden(file_name) {
            Self::Ignored
        } else if file_name == metadata::FILE_NAME {
            Self::Metadata
        } else if file_name.ends_with(EXTENSION) {
            Self::Safetensors
        } else if let Some(stem) = file_name.strip_suffix(".json") {
            Self::Sidecar { stem }
        } else if let Some(stem) = file_name.strip_suffix(".npy") {
            Self::Npy { stem }
        } else {
            Self::Raw
        }
    }
}

pub(super) struct RawFolder;

impl Container for RawFolder {
    fn open_folder(&self, folder: &Location) -> Option<Result<Checkpoint>> {
        find(folder).map(|tensors| open(&tensors.resolved()?))
    }
}

/// `folder` or its `tensors/`, whichever has the metadata file.
pub(super) fn find(folder: &Location) -> Option<Location> {
    let has_metadata = |folder: &Location| folder.join(metadata::FILE_NAME).status().is_ok();
    [folder.clone(), folder.join("tensors")].into_iter().find(has_metadata)
}

/// Reads the folder's metadata file into a checkpoint with no tensors yet.
pub(super) fn metadata(folder: &Location) -> Result<Checkpoint> {
    let metadata = parse_file(&folder.join(metadata::FILE_NAME), metadata::from_file)?;
    Ok(Checkpoint {
        metadata: (!metadata.is_empty()).then(|| metadata.into()),
        origin: Origin {
            stored_in: StoredIn::RawFiles { other_files: Vec::new() },
            ..Origin::nowhere()
        },
        ..Checkpoint::empty()
    })
}

fn open(folder: &Location) -> Result<Checkpoint> {
    let mut checkpoint = metadata(folder)?;
    let mut files = folder.list()?;
    files.retain(|file| {
        matches!(
            FileRole::of(&file.name()),
            FileRole::Raw | FileRole::Npy { .. } | FileRole::Safetensors
        )
    });
    let named = |file: &Location| {
        let (tensor, name) = raw_file(file)?;
        let name = names::decode(&file.name(), [name.as_deref()]);
        Ok((name.map_err(|defect| defect.about(file))?, tensor))
    };
    checkpoint.tensors.extend(map_overlapping(&files, folder.is_remote(), named)?);
    Ok(checkpoint)
}

fn parse_file<T>(file: &Location, parse: fn(&[u8]) -> Result<T, Defect>) -> Result<T> {
    let content = content::stored(&file.open_without_holding()?);
    content.read_json(parse).map_err(|unusable| unusable.about(file))
}

/// The tensor in a raw file with a sidecar, and the name that the sidecar gives it.
pub(crate) fn raw_file(file: &Location) -> Result<(Tensor, Option<String>)> {
    let content = content::stored(&file.open_without_holding()?);
    let beside = file.at(file.path.with_added_extension("json"));
    let sidecar = beside.status().is_ok().then(|| parse_file(&beside, sidecar::parse));
    let Some(Sidecar { dtype, shape: Some(shape), name }) = sidecar.transpose()? else {
        return Err(Defect::new("has no sidecar with its dtype and shape")
            .with_hint(
                "give a raw tensor or slice; `safetfs pack` makes a checkpoint of other files",
            )
            .about(file));
    };
    let spec = Spec::new(dtype, shape);
    spec.check_length(content.len()).map_err(|defect| defect.about(file))?;
    Ok((Tensor { spec, content }, name))
}
