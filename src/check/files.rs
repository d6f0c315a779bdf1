//! Tensors and files that a result would lack, or leave stale.

use std::path::Path;

use super::form::Form;
use super::ranks::incompleteness;
use crate::checkpoint::{CONFIG, Checkpoint, Companion, Companions};
use crate::error::{Error, Result};
use crate::format::family::safetensors_name;
use crate::format::gguf::EMBEDDING;
use crate::format::metadata::BY_TENSOR;
use crate::format::weights_name::{ADAPTER_STEM, MODEL_STEMS, WeightsName};
use crate::model::{Model, Ties, is_generated};
use crate::storage::name_of;
use crate::tensor::{Tensor, content};
use crate::text::{NameList, shown, some_of};

pub(super) fn problems(checkpoint: &Checkpoint, form: Form) -> Result<Vec<Error>> {
    let mut found = Vec::from_iter(unreadable(checkpoint)?);
    // safetensors loads any one file, and torch reads each rank's that way.
    let origin = &checkpoint.origin;
    let is_one_file = form == Form::Loaded && !origin.is_sharded() && !origin.layout.is_foreign;
    found.extend(incompleteness(checkpoint)?.filter(|_| !is_one_file));
    if form == Form::Folder {
        let cure = "repair that file or remove it";
        let unlisted = checkpoint.companions.unlisted.iter().cloned();
        found.extend(
            unlisted.map(|error| error.during("the output would lack a companion").and_hint(cure)),
        );
    }
    found.extend(
        checkpoint
            .history
            .unloadable
            .clone()
            .filter(|_| !matches!(form, Form::File | Form::Loaded)),
    );
    if form == Form::Folder {
        found.extend(gguf_beside_config(checkpoint));
    }
    if matches!(form, Form::File | Form::Gguf | Form::Loaded) {
        found.extend(checkpoint.check_no_adapter_beside("the source").err());
    }
    if form != Form::Loaded {
        found.extend(applied_twice(checkpoint)?);
        found.extend(stale_companion(checkpoint, form));
        let unlisted = checkpoint.names_missing_from_list();
        found.extend((!unlisted.is_empty()).then(|| {
            Error::invalid(format!(
                "the metadata {BY_TENSOR} does not list {unlisted}, so torch cannot read them"
            ))
            .with_hint("remove that key")
        }));
    }
    Ok(found)
}

/// A loader would take such a folder for its own model, and find none of the weights.
fn gguf_beside_config(checkpoint: &Checkpoint) -> Option<Error> {
    checkpoint.companions.get(Path::new(CONFIG))?;
    (checkpoint.is_gguf() && checkpoint.tensors.contains_key(EMBEDDING)).then(|| {
        Error::invalid(
            "the tensors have GGUF's names, and the folder's config.json is for transformers",
        )
        .with_hint("give them a model's names with --like MODEL, or write one file")
    })
}

/// The tensors that cannot be read, unless a loader has no need of them.
fn unreadable(checkpoint: &Checkpoint) -> Result<Option<Error>> {
    if checkpoint.unsupported.is_empty() {
        return Ok(None);
    }
    let model = Model::of(checkpoint)?;
    let ties = Ties::of(&model);
    let is_needed = |name: &str| ties.resolve(name).is_none() && !is_generated(checkpoint, name);
    let needed = checkpoint.unsupported.iter().filter(|(name, _)| is_needed(name));
    let Some((_, reason)) = needed.clone().next() else { return Ok(None) };
    let names: NameList = needed.map(|(name, _)| name).collect();
    let message = format!(
        "the result would lack tensors that cannot be read, the first being {reason}: {names}"
    );
    Ok(Some(
        Error::invalid(message)
            .with_hint("leave them out with --drop, or save them again as plain tensors"),
    ))
}

/// A file that an edit has to change, and that this form leaves as it is.
fn stale_companion(checkpoint: &Checkpoint, form: Form) -> Option<Error> {
    let companions = &checkpoint.companions;
    let (message, cure) = match form {
        Form::File if !companions.unused_settings.is_empty() => {
            ("one file has no config to change".to_owned(), "give a folder as the output")
        }
        Form::Gguf if !companions.unused_settings.is_empty() => (
            "a GGUF has keys, and no config to change".to_owned(),
            "change the config before --quantize, or change a key with --set-metadata",
        ),
        Form::FileInPlace => (
            format!(
                "{} would stay as it is, and no longer describe the weights",
                shown(companions.must_change.first()?)
            ),
            "give the file's folder as the source, and that or a new folder as the output",
        ),
        Form::FolderInPlace => (
            format!(
                "the new config would not describe the other weights beside it: {}",
                left_behind(checkpoint)?
            ),
            "give a new folder as the output, or move those away",
        ),
        Form::Folder if !companions.borrowed_weights.is_empty() => (
            format!(
                "the source has none of its own for the model's other weights: {}",
                some_of(&companions.borrowed_weights)
            ),
            "put the ones that were trained in the source's folder, under those paths",
        ),
        _ => return None,
    };
    Some(Error::invalid(message).with_hint(cure))
}

/// The other copies of the model that share a config which has changed along with its tensors.
fn left_behind(checkpoint: &Checkpoint) -> Option<NameList> {
    let Companions { other_weights, must_change, .. } = &*checkpoint.companions;
    let shares_config = |name: &&String| {
        let path = Path::new(name);
        let stem = WeightsName::of_file(&safetensors_name(&name_of(path))).stem;
        MODEL_STEMS.iter().any(|it| stem.starts_with(it))
            && must_change.contains(&path.with_file_name(CONFIG))
    };
    let names: NameList = other_weights.iter().filter(shares_config).collect();
    let opened = checkpoint.opened();
    let is_as_it_was = |(name, new): (&str, &Tensor)| {
        checkpoint.name_when_opened(name) == name
            && opened.tensors.get(name).is_some_and(|old| old.shape() == new.shape())
    };
    let fits = || {
        opened.tensors.len() == checkpoint.tensors.len() && checkpoint.tensors().all(is_as_it_was)
    };
    (!names.is_empty() && !fits()).then_some(names)
}

/// An adapter that has been put among the companions, though it is merged already.
fn applied_twice(checkpoint: &Checkpoint) -> Result<Option<Error>> {
    let is_added = |each: &&Companion| {
        each.location.is_none() && each.relative.to_string_lossy().starts_with(ADAPTER_STEM)
    };
    for each in checkpoint.companions.entries.iter().filter(is_added) {
        let Some(content) = each.reopen()? else { continue };
        for file in checkpoint.history.operand_files.iter() {
            if content.has_same_bytes(&*content::stored(file))? {
                let message = format!(
                    "{} is merged already, and a loader would add it again",
                    shown(&each.relative)
                );
                return Ok(Some(Error::invalid(message).with_hint("remove it and its config")));
            }
        }
    }
    Ok(None)
}
