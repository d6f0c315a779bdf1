//! Tests of a staging with no mount.

mod between_runs;
mod companions;
mod concurrency;
mod conversion;
mod folder_in_place;
mod gguf;
mod model;
mod power_cuts;
mod simulated_disk;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use super::{LeftChanges, NewAttributes, Staging};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::output::disk::Disk;
use crate::output::target::Target;
use crate::storage;

/// Bytes by name.
type Tensors = BTreeMap<String, Vec<u8>>;

const SOURCE: &str = "m.safetensors";

/// A temporary folder, in `/dev/shm` if possible, which is several times faster.
fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

fn save(path: &Path, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, bytes)| {
        (name, TensorView::new(safetensors::Dtype::U8, vec![bytes.len()], bytes).unwrap())
    });
    std::fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// The tensors of a file or of a folder's shards, as the safetensors crate reads them.
fn load(path: &Path) -> Option<Tensors> {
    let files = if path.is_dir() { storage::list(path).unwrap() } else { vec![path.to_owned()] };
    let mut tensors = Tensors::new();
    for file in files.iter().filter(|file| !file.ends_with("m.safetensors.index.json")) {
        let bytes = std::fs::read(file).ok()?;
        let views = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.extend(views.into_iter().map(|(name, view)| (name, view.data().to_vec())));
    }
    Some(tensors)
}

/// Starts or resumes a staging of the source in `folder`.
fn start(folder: &Path, out: &str, disk: Arc<dyn Disk>) -> Result<Staging> {
    let source = Arc::new(Checkpoint::open(folder.join(SOURCE))?);
    let shard_size = (!out.ends_with(".safetensors")).then_some(2000);
    let mut target = Target::new(&folder.join(out), shard_size, false)?;
    target.disk = disk;
    Staging::start(&source, &[], target, LeftChanges::default(), &|_| {})
}

fn read(staging: &Staging, number: u64) -> Vec<u8> {
    let content = staging.content(number).unwrap();
    content.read_vec(0, content.len()).unwrap()
}

fn truncation(size: usize) -> NewAttributes {
    NewAttributes { size: Some(size as u64), ..NewAttributes::default() }
}
