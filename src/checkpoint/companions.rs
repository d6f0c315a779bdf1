//! The files that come with a model: its config, its tokenizer, and so on.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::Result;
use crate::format::config::Config;
use crate::format::weights_name::ADAPTER_CONFIG;
use crate::storage::Location;
use crate::tensor::content::{self, ContentRef};
use crate::text::{NameList, some_of};

#[derive(Clone, Debug, Default)]
pub(crate) struct Companions {
    /// False until the folder has been walked, which only edits, outputs and mounts need.
    pub are_listed: bool,
    /// The files and folders, each folder before its contents.
    pub entries: Vec<Companion>,
    /// Weights other than the checkpoint's own, which are not companions.
    pub other_weights: Vec<String>,
    /// What else in the folder is no part of the model: a trainer's logs and checkpoints, and links
    /// to folders outside.
    pub unrelated: Vec<String>,
    /// The companions that the user has removed. A change in place removes no others.
    pub removed: HashSet<PathBuf>,
    /// The companions that an edit has left out because they would mislead a loader.
    pub superseded: Vec<PathBuf>,
    /// Files beside the weights that edits have made outdated, and could not update.
    pub outdated: Vec<PathBuf>,
    /// Files beside the weights that have to change or go, or a loader would get a wrong model.
    pub must_change: Vec<PathBuf>,
    /// What edits have made of the configs that they could not change. Later edits read these.
    pub unwritten: HashMap<PathBuf, Config>,
    /// Warnings about files that could not be listed.
    pub warnings: Vec<String>,
}

impl Companions {
    /// Whether the user or an edit has taken this file out of the model.
    pub fn is_left_out(&self, relative: &Path) -> bool {
        self.removed.contains(relative) || self.superseded.iter().any(|path| path == relative)
    }

    /// Warnings about the source folder's files that an output folder will lack.
    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let names = Some(&self.other_weights).filter(|names| !names.is_empty()).map(|n| some_of(n));
        let weights = names
            .map(|names| format!("other weights in the source's folder are left out: {names}"));
        let unrelated = (!self.unrelated.is_empty()).then(|| {
            let names = some_of(&self.unrelated);
            format!("training logs, checkpoints and links to folders outside are left out: {names}")
        });
        self.warnings.iter().cloned().chain(weights).chain(unrelated)
    }

    /// A warning about companions that no longer describe the output's weights. A single-file
    /// output cannot hold edited companions, so those count too.
    pub fn outdated_warning(&self, is_one_file: bool) -> Option<String> {
        let changed = self.entries.iter().filter(|it| it.location.is_none()).map(|it| &it.relative);
        let paths = self.outdated.iter().chain(changed.filter(|_| is_one_file));
        let names: NameList = paths.map(|path| path.to_string_lossy()).collect();
        (!names.is_empty()).then(|| {
            format!("{names} beside the weights was left as it is, and no longer describes them")
        })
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
    pub fn is_adapter_config(&self) -> bool {
        self.relative.ends_with(ADAPTER_CONFIG)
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
