//! Reading the configs and other companions that go with a checkpoint's weights.

use std::path::Path;

use crate::checkpoint::{Checkpoint, Companion};
use crate::error::Result;
use crate::format::config::Config;
use crate::storage::Location;
use crate::tensor::content::{self, ContentRef};
use crate::text::shown;

impl Checkpoint {
    /// Parses the companion at `relative`, with any edits applied. It is found even if companions
    /// have not been listed, or the source is a lone file.
    pub(crate) fn config(&self, relative: &Path) -> Result<Option<Config>> {
        if let Some(edited) = self.companions.unwritten.get(relative) {
            return Ok(Some(edited.clone()));
        }
        let entries = &self.companions.entries;
        let content = match entries.iter().find(|each| each.relative == relative) {
            Some(companion) => self.companion_content(companion)?,
            None if !self.companions.is_left_out(relative) => {
                let blob = self.beside_weights(relative)?.map(|at| at.open()).transpose()?;
                if blob.is_some() {
                    self.check_current()?;
                }
                blob.map(|blob| content::stored(&blob))
            }
            None => None,
        };
        let config = content.map(|content| content.read_json(Config::parse));
        config.transpose().map_err(|unusable| unusable.about(shown(relative)))
    }

    /// A companion's bytes as they are now; `None` for a folder. If the weights have been replaced
    /// too, the folder holds another model, so it gives the bytes that were listed.
    pub(crate) fn companion_content(&self, companion: &Companion) -> Result<Option<ContentRef>> {
        let now = companion.reopen();
        let is_as_listed = companion.location.as_ref().is_none_or(|at| {
            at.is_remote()
                || at.status().is_ok_and(|it| it.version.modified() == companion.modified)
        });
        if is_as_listed || self.check_current().is_ok() {
            return now;
        }
        companion.content.clone().transpose()
    }

    /// A file in the folder of the weights, if it is there.
    pub(crate) fn beside_weights(&self, relative: &Path) -> Result<Option<Location>> {
        let Some(folder) = self.folder_of_weights() else { return Ok(None) };
        let at = folder.join(relative);
        Ok(at.exists()?.then_some(at))
    }

    /// The folder that holds the weights, even if the source was a lone file.
    pub(crate) fn folder_of_weights(&self) -> Option<Location> {
        self.origin
            .folder
            .clone()
            .or_else(|| Some(self.origin.files().first()?.location().folder()))
    }
}
