//! The checkpoints that are zip archives: PyTorch's, and NumPy's `.npz`.

use super::collection::{Collection, name_after};
use super::zip::{Archive, is_zip};
use super::{Container, Probe, npy, torch};
use crate::checkpoint::Checkpoint;
use crate::error::{Defect, Result, Unusable};
use crate::tensor::content::{self, ContentRef};
use crate::text::NameList;

pub(super) struct Zipped;

impl Container for Zipped {
    fn open_file(&self, Probe { file, start, label }: &Probe<'_>) -> Option<Result<Checkpoint>> {
        is_zip(start).then(|| {
            let found = read(&content::stored(file), &name_after(file), label);
            Ok(found.map_err(|unusable| unusable.about(label))?.into_file(file, label))
        })
    }
}

/// Collects the tensors of a PyTorch or `.npz` archive. `name` is used for a lone unnamed tensor.
pub(super) fn read(whole: &ContentRef, name: &str, label: &str) -> Result<Collection, Unusable> {
    let archive = Archive::open(whole, label)?;
    if torch::is_in(&archive) {
        let mut found = Collection::of_torch(whole.len());
        return torch::read_archive(&archive, (&mut found, ""), name).map(|()| found);
    }
    if npy::is_npz(&archive) {
        return Ok(npy::read_npz(&archive, whole, label)?);
    }
    archive.check_other_entries()?;
    let names: NameList = archive.names().collect();
    Err(Defect::new(format!("is a zip archive, but not PyTorch's or NumPy's: it has {names}"))
        .with_hint("if a checkpoint is among those, unpack it first")
        .into())
}
