use std::cell::Cell;
use std::path::PathBuf;

use super::{Exit, SUCCESS, output};
use crate::error::{Context, Error, Result};
use crate::output::spool::recovery;
use crate::output::target::Target;
use crate::storage;
use crate::text::shown;

/// Finish a commit or a conversion in place that was interrupted, or abandon it
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The folder or file that was being changed
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Put the old files back instead
    #[arg(long)]
    abandon: bool,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let mut target = Target::new(&self.output, None, false)?;
        if target.path.is_dir() {
            target.path = target.path.canonicalize().context("find", &self.output)?;
        }
        let has_told = Cell::new(false);
        recovery::recover(&target, self.abandon, &|line| {
            has_told.set(true);
            output::note(line);
        })?;
        if !has_told.get() {
            target.path.symlink_metadata().context("find", &self.output)?;
            let inside = storage::list(&target.path).unwrap_or_default();
            if let Some(part) = inside.iter().find(|path| recovery::was_interrupted(path)) {
                let part = shown(part);
                return Err(Error::invalid(format!("the interrupted commit was to {part}"))
                    .with_hint(format!("run `safetfs recover {part}`")));
            }
            output::note(&format!("nothing to recover in {}", shown(&target.path)));
        }
        Ok(SUCCESS)
    }
}
