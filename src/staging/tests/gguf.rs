//! Writing a GGUF over an older one, with a power cut at every call.

use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::simulated_disk::SimulatedDisk;
use super::{Tensors, scratch};
use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Renaming};
use crate::format::dtype::{Dtype, Spec};
use crate::output::disk::{Disk, RealDisk};
use crate::output::format::{Format, gguf::Gguf};
use crate::output::{Conversion, LocalConversion, Opened, SaveOptions};
use crate::source::OpenSettings;
use crate::storage;
use crate::tensor::{Tensor, content};

const FIRST: &str = "m-00001-of-00003.gguf";

/// Writes three tensors of that byte, and gives them.
fn save(path: &Path, byte: u8) -> Tensors {
    let mut checkpoint = Checkpoint::open("examples/tiny.safetensors").unwrap();
    let content = content::bytes(vec![byte; 1000]);
    let tensor = Tensor { spec: Spec::new(Dtype::I8, [1000]), content };
    checkpoint.tensors = ["a", "b", "c"].map(|name| (name.to_owned(), tensor.clone())).into();
    let file = Gguf.file(&checkpoint).unwrap();
    std::fs::write(path, file.read_vec(0, file.len()).unwrap()).unwrap();
    load(path).unwrap()
}

fn load(path: &Path) -> Option<Tensors> {
    let checkpoint = Checkpoint::open(path).ok()?;
    let bytes = |tensor: &Tensor| tensor.content.read_vec(0, tensor.nbytes()).unwrap();
    Some(checkpoint.tensors().map(|(name, tensor)| (name.into(), bytes(tensor))).collect())
}

fn convert(source: &Path, out: &Path, edits: &[Edit], disk: Arc<dyn Disk>) {
    let max_shard_size = (source != out).then_some(1500);
    let options = SaveOptions { max_shard_size, force: true, ..SaveOptions::default() };
    let mut conversion = LocalConversion::new(out, &options).unwrap();
    conversion.target.disk = disk;
    let opened = conversion.open(&[source], &OpenSettings::default(), edits, false, &|_| {});
    let done = match opened.unwrap() {
        Opened::AlreadyDone(done) => *done,
        Opened::Ready { checkpoint, .. } => {
            conversion.run(&checkpoint, &mut |_, _| Ok(())).unwrap()
        }
    };
    assert_eq!(done.conclude(), None);
}

#[test]
fn after_power_cuts_a_gguf_changed_in_place_is_old_or_new() {
    for seed in 0..4 {
        let folder = scratch();
        let path = folder.path().canonicalize().unwrap();
        let out = path.join("m.gguf");
        let before = save(&out, 1);
        let after = super::conversion::prefixed(before.clone());
        let disk = Arc::new(SimulatedDisk::new(&path, Rng::with_seed(seed)));
        let edits = [Edit::Rename(Renaming::new("^", "x").unwrap())];
        convert(&out, &out, &edits, disk.clone());
        assert!(load(&out).unwrap() == after && disk.state().cuts.len() > 5);
        for remains in &disk.state().cuts {
            let folder = scratch();
            remains.restore(folder.path());
            let out = folder.path().join("m.gguf");
            if load(&out).unwrap() == before {
                convert(&out, &out, &edits, Arc::new(RealDisk));
            }
            assert!(load(&out).unwrap() == after);
        }
    }
}

#[test]
fn after_power_cuts_no_set_of_shards_mixes_old_and_new() {
    for seed in 0..4 {
        let (sources, folder) = (scratch(), scratch());
        let [old, new] = ["old.gguf", "new.gguf"].map(|name| sources.path().join(name));
        let [before, after] = [save(&old, 1), save(&new, 2)].map(Some);
        let path = folder.path().canonicalize().unwrap();
        convert(&old, &path.join("m.gguf"), &[], Arc::new(RealDisk));
        let disk = Arc::new(SimulatedDisk::new(&path, Rng::with_seed(seed)));
        convert(&new, &path.join("m.gguf"), &[], disk.clone());
        assert!(load(&path.join(FIRST)) == after && disk.state().cuts.len() > 10);
        for remains in &disk.state().cuts {
            let folder = scratch();
            remains.restore(folder.path());
            let first = folder.path().join(FIRST);
            assert!(!first.exists() || [&before, &after].contains(&&load(&first)));
            convert(&new, &folder.path().join("m.gguf"), &[], Arc::new(RealDisk));
            assert!(load(&first) == after);
            assert_eq!(storage::list(folder.path()).unwrap().len(), 3);
        }
    }
}
