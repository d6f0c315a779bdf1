use std::path::PathBuf;

use super::writing::Writing;
use super::{Exit, outcome};
use crate::error::Result;
use crate::output::target::Target;
use crate::progress::Bar;
use crate::staging;

/// Make a checkpoint of an ordinary folder laid out like staging/
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Raw files with sidecars, .npy files, .safetensors files and `__metadata__.json`
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// A .safetensors or .sft file, or a folder
    #[arg(value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    writing: Writing,
    #[command(flatten)]
    format: outcome::Format,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let target =
            Target::of_tensors(&self.output, self.writing.max_shard_size, self.writing.force)?;
        let mut bar = Bar::new("packing").catching_signals();
        let outcome =
            staging::pack(&self.folder, &target, &mut |done, total| bar.update(done, total))?;
        drop(bar);
        self.format.show(&outcome)
    }
}
