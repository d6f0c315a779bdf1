use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::edits::EditOptions;
use super::opening::OpenArguments;
use super::{Exit, SUCCESS};
use crate::error::{Context, Result};
use crate::progress::Bar;
use crate::tensor::checked::{Slices, verify};

/// Print files of the tree, with no mount
#[derive(clap::Args)]
pub(super) struct Arguments {
    source: PathBuf,
    /// A path in the tree, such as `tensors/NAME` or `slices/NAME/0:4`
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    opening: OpenArguments,
    #[command(flatten)]
    edits: EditOptions,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let tree = self.edits.tree(&self.source, &self.opening)?;
        let contents = self.paths.iter().map(|path| tree.file_at(path));
        // Not `Stdout`, which would search tensor data for newlines.
        let name = Path::new("standard output");
        let mut out =
            File::from(std::io::stdout().as_fd().try_clone_to_owned().context("use", name)?);
        for content in contents.collect::<Result<Vec<_>>>()? {
            if !content.is_ready() {
                let mut bar = Bar::new("reading");
                content.prepare(0, content.len(), &mut |done, total| bar.update(done, total))?;
            }
            // A bar would get mixed up with output to the same terminal.
            let has_bar = content.is_fetched() && !out.is_terminal();
            let mut bar = has_bar.then(|| Bar::new("fetching"));
            let mut done = 0;
            content.stream(|chunk| {
                out.write_all(chunk).context("write to", name)?;
                done += chunk.len() as u64;
                bar.iter_mut().try_for_each(|bar| bar.update(done, content.len()))
            })?;
            verify([&content], Slices::Skipped, &mut |_, _| Ok(()))?;
        }
        Ok(SUCCESS)
    }
}
