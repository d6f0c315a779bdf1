//! Committing an ordinary directory that is laid out like a staging.

use std::path::Path;
use std::sync::Arc;

use super::interpret::{self, InputFile, Interpretation};
use crate::checkpoint::Checkpoint;
use crate::container;
use crate::error::{Defect, Error, Result, Unusable};
use crate::format::names;
use crate::output::files::Output;
use crate::output::outcome::Outcome;
use crate::output::sink::LocalSink;
use crate::output::spool::record::FileHistory;
use crate::output::spool::unsaved;
use crate::output::target::Target;
use crate::storage::{self, local, name_of};
use crate::tensor::content::{self, Progress};
use crate::text::shown;

pub(crate) fn pack(folder: &Path, target: &Target, progress: Progress<'_>) -> Result<Outcome> {
    target.check_name()?;
    let previewed = container::preview_of(&local::at(folder)).transpose()?;
    let folder = &previewed.map_or_else(|| folder.to_owned(), |tree| tree.join("tensors").path);
    let mut items = Vec::new();
    let mut unusable = Vec::new();
    for path in storage::list(folder)? {
        let name = name_of(&path);
        if storage::absolute(&path)? == target.path {
            if path.is_dir() {
                continue;
            }
            let message = format!("the output {} is one of the files to pack", shown(&path));
            return Err(Error::invalid(message).with_hint(
                "write elsewhere to keep its tensors, or remove it first to drop them",
            ));
        }
        let content = if names::is_hidden(&name) {
            Ok(content::bytes([]))
        } else if path.file_name().is_some_and(|name| name.to_str().is_none()) {
            Err(Defect::new("has a name that is not UTF-8").with_hint("rename it").into())
        } else if path.is_dir() {
            Err(Defect::new("is a folder")
                .with_hint("move it out; a slash in a name is %2F")
                .into())
        } else {
            let file = local::at(&path).open_without_holding();
            file.map(|file| content::stored(&file)).map_err(Unusable::from)
        };
        let history = FileHistory { written: 1, ..FileHistory::default() };
        match content {
            Ok(content) => items.push(InputFile { name: name.into(), content, history }),
            Err(error) => unusable.push((name.into_owned(), error)),
        }
    }
    let mut plan = Interpretation::of(&items);
    for (name, error) in unusable {
        plan.note(&name, error);
    }
    interpret::refuse(&plan.problems)?;
    if plan.tensors.is_empty() && plan.metadata.is_empty() {
        return Err(Error::invalid(format!("{} has no tensors", shown(folder)))
            .with_hint("give a folder of raw files with sidecars, .npy or .safetensors files"));
    }
    let source = Arc::new(Checkpoint::empty());
    unsaved::check_no_dependents(&target.path, &source, None)?;
    let packed = plan.checkpoint(&source);
    target.broken_set(&packed).map_or(Ok(()), Err)?;
    let output = Output::of(&packed, &target.packaging)?;
    output.write_to(&mut LocalSink::beside(target.clone()), progress)?;
    Ok(plan.outcome(&source, target))
}
