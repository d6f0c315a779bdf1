//! Tensors and files that a result would lack, or leave stale.

use super::form::Form;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::metadata::BY_TENSOR;
use crate::model::{Model, Ties, is_generated};
use crate::text::{NameList, shown};

pub(super) fn problems(checkpoint: &Checkpoint, form: Form) -> Result<Vec<Error>> {
    let mut found = Vec::from_iter(unreadable(checkpoint)?);
    // safetensors loads any one file, and torch reads each rank's that way.
    let is_one_file = form == Form::Loaded && !checkpoint.origin.is_sharded();
    found.extend(checkpoint.origin.incomplete.clone().filter(|_| !is_one_file));
    if form == Form::Folder {
        let cure = "repair that file or remove it";
        let unlisted = checkpoint.companions.unlisted.iter().cloned();
        found.extend(
            unlisted.map(|error| error.during("the output would lack a companion").and_hint(cure)),
        );
    }
    if matches!(form, Form::File | Form::Loaded) {
        found.extend(checkpoint.check_no_adapter_beside("the source").err());
    }
    if form != Form::Loaded {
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

/// The tensors that cannot be read, unless a loader has no need of them.
fn unreadable(checkpoint: &Checkpoint) -> Result<Option<Error>> {
    if checkpoint.unsupported.is_empty() {
        return Ok(None);
    }
    let model = Model::of(checkpoint)?;
    let ties = Ties::of(&model);
    let is_needed = |name: &str| ties.resolve(name).is_none() && !is_generated(name);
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
    let is_folder = checkpoint.origin.folder.is_some();
    let (path, cure) = match form {
        Form::File if companions.is_config_the_last_edit => {
            return Some(
                Error::invalid("one file has no config to change")
                    .with_hint("give a folder as the output"),
            );
        }
        Form::FileInPlace => (
            companions.must_change.first()?,
            "give the file's folder as the source, and that or a new folder as the output",
        ),
        Form::Folder | Form::FolderInPlace if is_folder => (
            companions.must_change.iter().find(|path| {
                companions.unwritten.contains_key(*path) && companions.get(path).is_some()
            })?,
            "other variants share it: copy this one and the config to a folder of their own",
        ),
        _ => return None,
    };
    let message =
        format!("{} would stay as it is, and no longer describe the weights", shown(path));
    Some(Error::invalid(message).with_hint(cure))
}
