use std::path::PathBuf;

use serde_json::json;

use super::{Exit, FAILURE, SUCCESS, output};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, counted};

/// Check that a checkpoint conforms to the format; exit 1 if it does not
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let opened = Checkpoint::open_all(&self.sources);
        let warnings = opened.as_ref().map_or(&[][..], Checkpoint::warnings);
        let ok = opened.is_ok() && warnings.is_empty();
        if self.json {
            let error = opened.as_ref().err();
            let error =
                error.map(|error| json!({"message": error.to_string(), "hint": error.hint()}));
            output::print_json(&json!({"ok": ok, "warnings": warnings, "error": error}))?;
        } else {
            for warning in warnings {
                output::warn(warning);
            }
            let verdict = if ok { "ok" } else { "readable, but other loaders may refuse it" };
            let checkpoint = opened?;
            let tensors = counted(checkpoint.tensors.len(), "tensor");
            output::print(|out| {
                writeln!(out, "{verdict}: {tensors}, {}", output::size(checkpoint.nbytes()))
            })?;
        }
        Ok(if ok { SUCCESS } else { FAILURE })
    }
}
