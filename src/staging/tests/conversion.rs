//! Conversions in place, with a power cut at every call.

use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::folder_in_place::{load, model, old};
use super::simulated_disk::SimulatedDisk;
use super::{Tensors, scratch};
use crate::check::Allow;
use crate::edit::{Edit, Renaming};
use crate::error::Result;
use crate::output::disk::{Disk, RealDisk};
use crate::output::{Conversion, LocalConversion, Opened, SaveOptions};
use crate::source::OpenSettings;
use crate::storage;

/// Converts in place as the command does, with an edit that would be visible if applied twice.
pub(super) fn convert(out: &Path, max_shard_size: Option<u64>, disk: Arc<dyn Disk>) -> Result<()> {
    // Renaming within one shard leaves its index stale.
    let allow = Allow { mismatch: out.is_file(), ..Allow::default() };
    let options = SaveOptions { max_shard_size, allow, ..SaveOptions::default() };
    let mut conversion = LocalConversion::new(out, &options)?;
    conversion.target.disk = disk;
    let edits = [Edit::Rename(Renaming::new("^", "x")?)];
    let done = match conversion.open(&[out], &OpenSettings::default(), &edits, false, &|_| {})? {
        Opened::AlreadyDone(done) => *done,
        Opened::Ready { checkpoint, .. } => conversion.run(&checkpoint, &mut |_, _| Ok(()))?,
    };
    assert_eq!(done.conclude(), None);
    Ok(())
}

pub(super) fn prefixed(tensors: Tensors) -> Tensors {
    tensors.into_iter().map(|(name, bytes)| (format!("x{name}"), bytes)).collect()
}

#[test]
fn after_power_cuts_the_same_command_makes_the_edit_once() {
    let seeds = std::env::var("SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    // Keep the shards, reshard into 2, 6 and 3, then merge into one file.
    let folders = [None, Some(600), Some(200), Some(400), Some(9000)].map(|size| ("", size));
    let cases = folders.into_iter().chain([("model-00001-of-00004.safetensors", None)]);
    for (seed, (name, size)) in (0..seeds).flat_map(|seed| cases.clone().map(move |c| (seed, c))) {
        let tensors_in = |folder: &Path| match name {
            "" => load(folder),
            _ => super::load(&folder.join(name)).unwrap(),
        };
        let folder = model(true);
        let before = tensors_in(folder.path());
        let path = folder.path().canonicalize().unwrap();
        assert!(!name.is_empty() || before == old());
        let disk = Arc::new(SimulatedDisk::new(&path, Rng::with_seed(seed)));
        convert(&path.join(name), size, disk.clone()).unwrap();
        let after = prefixed(before.clone());
        let files = storage::list(&path).unwrap().len();
        assert!(tensors_in(&path) == after && disk.state().cuts.len() > 10);

        for remains in &disk.state().cuts {
            let folder = scratch();
            remains.restore(folder.path());
            let found = tensors_in(folder.path());
            assert!(found == before || found == after, "neither old nor new");
            // With its record gone it was complete, and running it again would be a second edit.
            let spools = [".safetfs.spool".to_owned(), format!(".{name}.spool")];
            let records = spools.map(|spool| {
                ["journal", "journal.next"].map(|name| folder.path().join(&spool).join(name))
            });
            if found == before || records.iter().flatten().any(|record| record.exists()) {
                convert(&folder.path().join(name), size, Arc::new(RealDisk)).unwrap();
            }
            assert!(tensors_in(folder.path()) == after, "not made exactly once");
            let left = storage::list(folder.path()).unwrap();
            let left = left.iter().filter(|path| !path.to_string_lossy().ends_with(".spool"));
            assert_eq!(left.count(), files);
        }
    }
}
