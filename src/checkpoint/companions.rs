//! The files that come with a model: its config, its tokenizer, and so on.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Error, Result};
use crate::format::config::Config;
use crate::format::weights_name::{ADAPTER_CONFIG, ADAPTER_STEM};
use crate::storage::{Location, name_of};
use crate::tensor::content::{self, ContentRef};
use crate::text::some_of;

/// The file name of a model's config.
pub(crate) const CONFIG: &str = "config.json";

#[derive(Clone, Debug, Default)]
pub(crate) struct Companions {
    /// False until the folder has been walked, which only edits, outputs and mounts need.
    pub are_listed: bool,
    /// The files and folders, each folder before its contents.
    pub entries: Vec<Companion>,
    /// Other copies of the model and a trainer's state, which are not companions.
    pub other_weights: Vec<String>,
    /// What else in the folder is no part of the model: a trainer's logs and checkpoints, and links
    /// to folders outside.
    pub unrelated: Vec<String>,
    /// The files that have checksums of the weights as the source stores them.
    pub checksums: Vec<String>,
    /// The source's companions, if `--like` has put those of another model in their place.
    pub replaced: Option<Vec<String>>,
    /// Those of the other model's that hold weights, which the source lacks.
    pub borrowed_weights: Vec<String>,
    /// The companions that the user has removed. A change in place removes no others.
    pub removed: HashSet<PathBuf>,
    /// The companions that an edit has left out because they would mislead a loader.
    pub superseded: Vec<PathBuf>,
    /// Files beside the weights that have to change or go, or a loader would get a wrong model.
    pub must_change: Vec<PathBuf>,
    /// What edits have made of the configs that they could not change. Later edits read these.
    pub unwritten: HashMap<PathBuf, Config>,
    /// The keys that the user has changed in a config, and that no later edit has read.
    pub unused_settings: Vec<String>,
    /// Why some files could not be listed.
    pub unlisted: Vec<Error>,
    /// The warning for a store that has no listing of the folder to give.
    pub unoffered: Option<String>,
}

impl Companions {
    /// Whether the user or an edit has taken this file out of the model.
    pub fn is_left_out(&self, relative: &Path) -> bool {
        self.removed.contains(relative) || self.superseded.iter().any(|path| path == relative)
    }

    /// Warnings about the source folder's files that an output folder will lack, or leave stale.
    pub fn warnings(&self, is_in_place: bool) -> Vec<String> {
        if !is_in_place {
            return self.omissions().collect();
        }
        let stale = Some(&self.checksums).filter(|names| !names.is_empty());
        Vec::from_iter(stale.map(|names| {
            format!("the checksums in {} are of the files as they were", some_of(names))
        }))
    }

    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let all = [
            ("other weights in the source's folder are", &self.other_weights[..]),
            ("training logs, checkpoints and links to folders outside are", &self.unrelated),
            ("checksums of the source's weights are", &self.checksums),
            ("the source's own companions are", self.replaced.as_deref().unwrap_or_default()),
        ];
        let found = all.into_iter().filter(|(_, names)| !names.is_empty());
        let found = found.map(|(what, names)| format!("{what} left out: {}", some_of(names)));
        self.unoffered.clone().into_iter().chain(found)
    }

    pub fn get(&self, relative: &Path) -> Option<&Companion> {
        self.entries.iter().find(|each| each.relative == relative)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Companion {
    /// The path, relative to the model's folder.
    pub relative: PathBuf,
    /// Where it is stored. `None` if an edit has made it.
    pub location: Option<Location>,
    /// Its bytes as listed; `None` for a folder. A file that cannot be opened fails when used.
    pub content: Option<Result<ContentRef>>,
    pub modified: SystemTime,
    /// The mode to create it with, if an edit has made it.
    pub mode: Option<u16>,
}

impl Companion {
    /// A file that an edit has made.
    pub fn made(relative: PathBuf, content: ContentRef) -> Self {
        let modified = SystemTime::now();
        Self { relative, location: None, content: Some(Ok(content)), modified, mode: None }
    }

    /// This file of another folder, as one that an edit has made. It keeps its mode.
    pub fn borrowed(&self) -> Self {
        let status = self.location.as_ref().and_then(|at| at.local_path()?.metadata().ok());
        let mode = status.map(|status| status.mode() as u16 & 0o777).or(self.mode);
        Self { location: None, mode, ..self.clone() }
    }

    pub fn is_adapter_config(&self) -> bool {
        self.relative.ends_with(ADAPTER_CONFIG)
    }

    /// Whether it is an adapter's config or weights.
    pub fn is_of_adapter(&self) -> bool {
        self.is_adapter_config() || name_of(&self.relative).starts_with(ADAPTER_STEM)
    }

    /// Its bytes as they are now; `None` for a folder.
    pub fn reopen(&self) -> Result<Option<ContentRef>> {
        match (&self.content, &self.location) {
            (Some(_), Some(location)) => {
                Ok(Some(content::stored(&location.open_without_holding()?)))
            }
            (content, _) => content.clone().transpose(),
        }
    }
}
