//! Reading the configs and other companions that go with a checkpoint's weights.

use std::path::Path;

use crate::checkpoint::{Checkpoint, Companion};
use crate::error::{Error, Result};
use crate::format::config::Config;
use crate::format::weights_name::ADAPTER_CONFIG;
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
        let listed = self.companions.get(relative);
        match listed {
            Some(edited) if edited.location.is_none() => return self.read_config(relative, listed),
            None if self.companions.is_left_out(relative) => return Ok(None),
            _ => {}
        }
        let known = &self.origin.known_configs;
        if let Some(config) = known.get(relative) {
            return config;
        }
        let config = self.read_config(relative, listed)?;
        if self.folder_of_weights().is_some_and(|folder| folder.is_remote()) {
            known.set(relative, Ok(config.clone()));
        }
        Ok(config)
    }

    /// Reads a config, and keeps it until this is called again, so that getting it waits for no disk.
    pub(crate) fn pin_config(&self, relative: &Path) {
        let opened = self.opened();
        let config = opened.read_config(relative, opened.companions.get(relative));
        self.origin.known_configs.set(relative, config);
    }

    fn read_config(&self, relative: &Path, listed: Option<&Companion>) -> Result<Option<Config>> {
        let content =
            listed.map_or_else(|| self.unlisted(relative), |it| self.companion_content(it))?;
        let config = content.map(|content| content.read_json(Config::parse));
        config.transpose().map_err(|unusable| unusable.about(shown(relative)))
    }

    /// The bytes of the file at `relative`, with any edits applied. It is found as a config is.
    pub(crate) fn companion(&self, relative: &Path) -> Result<Option<ContentRef>> {
        let companions = &self.companions;
        if let Some(edited) = companions.unwritten.get(relative) {
            return Ok(Some(content::bytes(edited.text())));
        }
        match companions.get(relative) {
            Some(listed) => self.companion_content(listed),
            None if companions.is_left_out(relative) || companions.replaced.is_some() => Ok(None),
            None => self.unlisted(relative),
        }
    }

    fn unlisted(&self, relative: &Path) -> Result<Option<ContentRef>> {
        let blob = self.beside_weights(relative)?.map(|at| at.open()).transpose()?;
        if blob.is_some() {
            self.check_current()?;
        }
        Ok(blob.map(|blob| content::stored(&blob)))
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

    /// Whether its folder has an adapter that a loader would add to these weights.
    pub(crate) fn has_adapter_beside(&self) -> Result<bool> {
        let path = Path::new(ADAPTER_CONFIG);
        let is_adapter = self.origin.layout.is_adapter();
        if is_adapter || self.origin.folder.is_none() || self.companions.is_left_out(path) {
            return Ok(false);
        }
        if self.companions.are_listed {
            return Ok(self.companions.get(path).is_some());
        }
        Ok(self.beside_weights(path)?.is_some())
    }

    /// Fails if it has, for work that takes these weights for the whole model, called `name`.
    pub(crate) fn check_no_adapter_beside(&self, name: &str) -> Result<()> {
        if !self.has_adapter_beside()? {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{name} has an adapter that loaders add to its weights, and that would be lost"
        ))
        .with_hint("merge it first with --lora; for the weights alone, give their file or index"))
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
