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
                let blob = self.beside_weights(relative)?.map(|at| at.open()).transpose()?;
                blob.map(|blob| content::stored(&blob))
            }
            None => None,
        };
        let config = content.map(|content| content.read_json(Config::parse));
        config.transpose().map_err(|unusable| unusable.about(shown(relative)))
    }

    /// A file in the folder of the weights, if it is there.
    pub(crate) fn beside_weights(&self, relative: &Path) -> Result<Option<Location>> {
        let Some(folder) = self.folder_of_weights() else { return Ok(None) };
        let at = folder.join(relative);
        Ok(at.exists()?.then_some(at))
    }

    /// Even if the source was a lone file.
    pub(crate) fn folder_of_weights(&self) -> Option<Location> {
        self.folder.clone().or_else(|| Some(self.origin.files().first()?.location().folder()))
    }
}
