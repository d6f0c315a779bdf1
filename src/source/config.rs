//! The configs that come with a checkpoint.

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::error::{Result, shown};
use crate::format::config::Config;
use crate::storage::Location;
use crate::tensor::content;

impl Checkpoint {
    /// The companion at `relative`, as edits have left it. It is found even if companions have not
    /// been listed, and beside a source that is a lone file.
    pub(crate) fn config(&self, relative: &Path) -> Result<Option<Config>> {
        let entries = &self.companions.entries;
        let content = match entries.iter().find(|each| each.relative == relative) {
            Some(companion) => companion.reopen()?,
            None if entries.is_empty() => {
                let blob = self.beside_weights(relative).map(|at| at.open()).transpose()?;
                blob.map(|blob| content::stored(&blob))
            }
            None => None,
        };
        let config = content.map(|content| content.read_json(Config::parse));
        config.transpose().map_err(|unusable| unusable.about(shown(relative)))
    }

    /// A file in the folder of the weights, if it is there.
    pub(super) fn beside_weights(&self, relative: &Path) -> Option<Location> {
        let beside = || Some(self.origin.files().first()?.location().folder());
        let at = self.folder.clone().or_else(beside)?.join(relative);
        // A server that keeps its listing private refuses a missing file as it does any other.
        let is_there = if at.is_remote() { at.status().is_ok() } else { !at.is_missing() };
        is_there.then_some(at)
    }
}
