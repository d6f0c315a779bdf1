//! The forms in which a checkpoint is stored: one file or one folder each.

mod collection;
pub(crate) mod dcp;
mod gguf;
mod listed;
#[cfg(feature = "python")]
pub(crate) mod mounted_file;
mod mounted_tree;
pub(crate) mod npy;
pub(crate) mod raw_folder;
pub(crate) mod safetensors;
pub(crate) mod stored_runs;
mod torch;
mod zip;
mod zipped;

pub(crate) use self::listed::{listed_file, listed_path};
pub(crate) use self::mounted_tree::{is_mounted_tree, preview_of};
use crate::checkpoint::Checkpoint;
use crate::error::{Defect, Result};
use crate::format::sniff;
use crate::storage::{BlobRef, Location};
use crate::tensor::content;

/// The container formats, in the order in which they are tried. Safetensors has no signature, so it
/// comes last and takes any file. Distributed checkpoints are not listed, since any other weights
/// in their folder take priority.
const CONTAINERS: &[&dyn Container] = &[
    &mounted_tree::MountedTree,
    &raw_folder::RawFolder,
    &zipped::Zipped,
    &torch::Legacy,
    &gguf::Gguf,
    &npy::Npy,
    &safetensors::Safetensors,
];

/// A file whose format is being detected.
struct Probe<'a> {
    file: &'a BlobRef,
    /// Its first bytes.
    start: &'a [u8],
    /// What messages call it.
    label: &'a str,
}

/// A checkpoint format. Both methods return `None` for input in another format, and read no tensor
/// data.
trait Container {
    fn open_file(&self, _probe: &Probe<'_>) -> Option<Result<Checkpoint>> {
        None
    }

    fn open_folder(&self, _folder: &Location) -> Option<Result<Checkpoint>> {
        None
    }
}

pub(crate) fn open_file(file: &BlobRef, label: &str) -> Result<Checkpoint> {
    let start = &content::stored(file).read_start(sniff::LENGTH)?;
    if dcp::is_part(&file.location().name()) && !sniff::is_safetensors(start) {
        return Err(Defect::new("is only a part of a distributed checkpoint")
            .with_hint("give its folder")
            .about(label));
    }
    let probe = Probe { file, start, label };
    let opened = CONTAINERS.iter().find_map(|container| container.open_file(&probe));
    opened.unwrap_or_else(|| Err(Defect::new("is not a checkpoint").about(label)))
}

/// Reads any bytes as each kind of file that has a parser of ours, for the fuzzer.
#[cfg(any(test, fuzzing))]
pub(crate) fn read_as_any(whole: &content::ContentRef) -> Vec<Checkpoint> {
    let all = [gguf::read(whole), torch::read_legacy(whole, "", ""), zipped::read(whole, "", "")];
    all.into_iter().flatten().map(|found| found.into_checkpoint("")).collect()
}

/// Opens a folder that is itself a container. `None` for any other, even if it holds some.
pub(crate) fn open_folder(folder: &Location) -> Option<Result<Checkpoint>> {
    CONTAINERS.iter().find_map(|container| container.open_folder(folder))
}
