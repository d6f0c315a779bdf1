//! The reasons for refusing an OUT that hold wherever it is.

use std::path::Path;

use crate::error::Error;
use crate::text::shown;

pub(super) fn already_exists(out: &Path) -> Error {
    Error::invalid(format!("the output {} already exists", shown(out)))
        .with_hint("give --force to replace it")
}

pub(super) fn holds_operand(out: &Path, operand: &Path) -> Error {
    let [out, operand] = [out, operand].map(shown);
    Error::invalid(format!("the output {out} is or holds {operand}, which an edit mixes in"))
        .with_hint("give a new output")
}

pub(super) fn is_source_shard(out: &Path) -> Error {
    Error::invalid(format!("{} is one of the source's shards", shown(out)))
        .with_hint("give its folder or a new one as the output")
}

/// For a file whose name a set of shards takes.
pub(super) fn stays_beside_shards(out: &Path) -> Error {
    Error::invalid(format!("{} would stay as it is, beside its new shards", shown(out)))
        .with_hint("give another name as the output")
}
