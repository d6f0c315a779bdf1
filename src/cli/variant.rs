//! The option that every command with a SOURCE has.

use std::path::Path;

use super::output;
use crate::checkpoint::Checkpoint;
use crate::error::Result;

#[derive(clap::Args)]
pub(super) struct Variant {
    /// Of a folder's weights, take this variant, such as fp16
    #[arg(id = "variant", long, value_name = "NAME")]
    pub name: Option<String>,
}

impl Variant {
    /// Opens a SOURCE and shows its warnings.
    pub fn open(&self, sources: &[impl AsRef<Path>]) -> Result<Checkpoint> {
        let checkpoint = Checkpoint::open_variant(sources, self.name.as_deref())?;
        checkpoint.warnings.iter().for_each(|warning| output::warn(warning));
        Ok(checkpoint)
    }
}
