//! Resuming a spool of version 2, whose edits meant something else.

use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::edit::Edit;
use crate::error::{Error, Result};
use crate::model::head;
use crate::output::spool::head::Head;
use crate::output::spool::record::{Base, Record};
use crate::tensor::Tensor;

/// `source`, with each tensor in the dtype that its staged bytes are in. Those can differ in a spool
/// of version 2, whose casts passed over FP8 and rounded what an architecture keeps in F32.
pub(super) fn with_staged_dtypes(source: &Arc<Checkpoint>, records: &[Record]) -> Arc<Checkpoint> {
    let mut staged = source.clone();
    for record in records {
        let Record::Put { file, .. } = record else { continue };
        let Some((name, spec)) = &file.history.was else { continue };
        let is_recast = |now: &&Tensor| now.shape() == &*spec.shape && now.dtype() != spec.dtype;
        let Some(now) =
            staged.tensors.get(&**name).filter(is_recast).filter(|_| source.is_edited())
        else {
            continue;
        };
        let opened = source.opened().tensors.get(source.name_when_opened(name));
        let old = match opened.filter(|it| it.spec == *spec) {
            Some(opened) => opened.clone(),
            None => now.cast(spec.dtype, None),
        };
        Arc::make_mut(&mut staged).tensors[&**name] = old;
    }
    staged
}

/// Fails if a spool of version 2 has changed only a part of a tied weight that a merge now unties.
/// The rest of that tensor was computed while it was tied.
pub(super) fn check_no_patch_over_a_tie(
    source: &Checkpoint,
    edits: &[Edit],
    records: &[Record],
) -> Result<()> {
    let is_untied = source.names().any(|name| {
        head::is_head(name) && source.opened().tensors.get(source.name_when_opened(name)).is_none()
    });
    let is_patch = |record: &Record| {
        let Record::Put { file, .. } = record else { return false };
        let is_tied = matches!(&file.base, Some(Base::Tensor(name)) if head::is_embedding(name));
        is_tied && file.data.is_some() && file.base_length > 0
    };
    if !(is_untied
        && edits.iter().any(|it| matches!(it, Edit::Lora(_)))
        && records.iter().any(is_patch))
    {
        return Ok(());
    }
    Err(Error::invalid("an older safetfs staged changes to a part of a tied embedding, which --lora now computes differently")
        .with_hint("commit them with that safetfs, or give --discard to drop them"))
}

/// Whether a spool was staged over these edits. Version 2 had no `--alpha`, so an adapter that needs
/// one now was merged without.
pub(super) fn has_edits(head: &Head, edits: &[Edit]) -> bool {
    let mut edits = edits.to_vec();
    for edit in edits.iter_mut().filter(|_| head.version < 3) {
        if let Edit::Lora(adapter) = edit {
            adapter.alpha = None;
        }
    }
    head.edits == edits
}
