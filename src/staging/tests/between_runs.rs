//! A power cut at every call of a conversion in place, after which the user tidies the folder or
//! restores it, and only then runs safetfs again.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use safetensors::SafeTensors;
use tempfile::TempDir;

use super::conversion::{convert, prefixed};
use super::folder_in_place::{load, model, old};
use super::simulated_disk::{CrashImage, SimulatedDisk};
use super::{Tensors, save, scratch};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::output::disk::{Disk, RealDisk};
use crate::output::spool::recovery::{self, was_interrupted};
use crate::output::target::Target;
use crate::storage::{self, name_of};

#[derive(Clone, Copy, Debug, PartialEq)]
enum UserAction {
    Nothing,
    /// Removes the files of new names, and with `true` the hidden shards too.
    Tidy(bool),
    /// Removes every file that differs from the backup's.
    RemoveChanged,
    RemoveStore,
    /// Copies the backup over it, as `cp -a` does with `true` and `cp` with `false`.
    Restore(bool),
    RestoreSome(bool),
    /// Gives every file another time, as copying the whole folder does.
    Touch,
    /// `rm *`, and then another model.
    Replace,
}

const ACTIONS: [UserAction; 11] = [
    UserAction::Nothing,
    UserAction::Tidy(false),
    UserAction::Tidy(true),
    UserAction::RemoveChanged,
    UserAction::RemoveStore,
    UserAction::Restore(true),
    UserAction::Restore(false),
    UserAction::RestoreSome(true),
    UserAction::RestoreSome(false),
    UserAction::Touch,
    UserAction::Replace,
];

fn other_model() -> Tensors {
    Tensors::from([("other".into(), vec![7; 200])])
}

fn copy(from: &Path, to: &Path, keeps_time: bool) {
    std::fs::copy(from, to).unwrap();
    let then = from.metadata().unwrap().modified().unwrap();
    let time = if keeps_time { then } else { then + std::time::Duration::from_hours(1) };
    File::options().write(true).open(to).unwrap().set_modified(time).unwrap();
}

impl UserAction {
    fn apply(self, folder: &Path, backup: &Path, random: &mut Rng) {
        for path in storage::list(folder).unwrap() {
            let name = name_of(&path);
            let original = backup.join(&*name);
            let goes = match self {
                Self::Tidy(true) if name.starts_with(".safetfs-") => true,
                _ if name.starts_with('.') => false,
                Self::Tidy(_) => !original.exists(),
                Self::RemoveChanged => std::fs::read(&path).ok() != std::fs::read(original).ok(),
                _ => self == Self::Replace,
            };
            if goes {
                std::fs::remove_file(path).unwrap();
            }
        }
        for original in storage::list(backup).unwrap() {
            let to = folder.join(original.file_name().unwrap());
            match self {
                Self::Restore(keeps_time) => copy(&original, &to, keeps_time),
                Self::RestoreSome(keeps_time) if random.bool() => copy(&original, &to, keeps_time),
                _ => {}
            }
        }
        match self {
            Self::RemoveStore => {
                drop(std::fs::remove_dir_all(folder.join(".safetfs.spool/output")));
            }
            Self::Touch => {
                for (number, path) in (1..).zip(files_under(folder)) {
                    let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(number);
                    File::open(path).unwrap().set_modified(time).unwrap();
                }
            }
            Self::Replace => save(&folder.join("other.safetensors"), &other_model()),
            _ => {}
        }
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let all = storage::list(folder).unwrap().into_iter();
    all.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// Whether the whole old or new model survives somewhere under `folder`, hidden or not.
fn has_a_whole_copy(folder: &Path) -> bool {
    let mut found = BTreeSet::new();
    for bytes in files_under(folder).iter().map(|path| std::fs::read(path).unwrap()) {
        let tensors = SafeTensors::deserialize(&bytes).map_or(vec![], |file| file.tensors());
        found.extend(tensors.into_iter().map(|(name, view)| (name, view.data().to_vec())));
    }
    [old(), prefixed(old())].into_iter().any(|all| all.into_iter().all(|it| found.contains(&it)))
}

/// Reads the folder's tensors with safetfs itself.
fn read(folder: &Path) -> Result<Tensors> {
    let checkpoint = Checkpoint::open(folder)?;
    let tensors = checkpoint
        .tensors()
        .map(|(name, tensor)| Ok((name.to_owned(), tensor.content.read_vec(0, tensor.nbytes())?)));
    tensors.collect()
}

fn recover(folder: &Path, abandons: bool, disk: Arc<dyn Disk>) -> Result<()> {
    let mut target = Target::new(folder, None, false)?;
    target.disk = disk;
    recovery::recover(&target, abandons, &|_| {})
}

/// A backup, and what each power cut leaves while the folder is marked as changing.
fn interrupted(has_index: bool, size: Option<u64>, random: &mut Rng) -> (TempDir, Vec<CrashImage>) {
    let folder = model(has_index);
    let backup = scratch();
    let path = folder.path().canonicalize().unwrap();
    for file in storage::list(&path).unwrap() {
        copy(&file, &backup.path().join(file.file_name().unwrap()), true);
    }
    let disk = Arc::new(SimulatedDisk::new(&path, random.fork()));
    convert(&path, size, disk.clone()).unwrap();
    let mut cuts = std::mem::take(&mut disk.state().cuts);
    cuts.retain(|remains| remains.has(".safetfs.commit"));
    assert!(cuts.len() > 10);
    (backup, cuts)
}

/// The conversions: keep the shards, reshard into 6, into 3, into one file; then two with no index.
const CASES: [(bool, Option<u64>); 6] = [
    (true, None),
    (true, Some(200)),
    (true, Some(400)),
    (true, Some(9000)),
    (false, None),
    (false, Some(400)),
];

#[test]
fn power_cuts_and_then_tidying_or_restoring() {
    let seeds = std::env::var("SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    let mut refusals = 0;
    for (seed, (has_index, size)) in (0..seeds).flat_map(|seed| CASES.map(|case| (seed, case))) {
        let random = &mut Rng::with_seed(seed);
        let (backup, cuts) = interrupted(has_index, size, random);
        for (remains, action) in cuts.iter().flat_map(|it| ACTIONS.map(|action| (it, action))) {
            let scratch = scratch();
            let folder = &scratch.path().canonicalize().unwrap();
            remains.restore(folder);
            action.apply(folder, backup.path(), random);
            let case = format!("{has_index} {size:?} {action:?} {:?}", files_under(folder));
            let had_a_copy = has_a_whole_copy(folder);
            let before = if action == UserAction::Replace { other_model() } else { old() };
            let after = prefixed(before.clone());
            assert!(was_interrupted(folder), "{case}");
            assert!(
                read(folder).ok().is_none_or(|it| it == before || it == after),
                "mixed: {case}"
            );

            if convert(folder, size, Arc::new(RealDisk)).is_err() {
                refusals += 1;
                assert!(
                    !matches!(
                        action,
                        UserAction::Nothing | UserAction::Restore(true) | UserAction::Replace
                    ),
                    "{case}"
                );
                assert!(!had_a_copy || has_a_whole_copy(folder), "lost: {case}");
                recover(folder, true, Arc::new(RealDisk)).expect(&case);
                assert!(!had_a_copy || has_a_whole_copy(folder), "lost by abandoning: {case}");
                // A model that the user has removed files of may stay broken, but never wrong.
                let Ok(found) = read(folder) else {
                    assert!(
                        matches!(action, UserAction::RemoveChanged | UserAction::RemoveStore),
                        "{case}"
                    );
                    continue;
                };
                assert!(found == before, "not undone: {case}");
                convert(folder, size, Arc::new(RealDisk)).unwrap();
            }
            assert!(read(folder).unwrap() == after, "not made exactly once: {case}");
            assert!(!was_interrupted(folder), "{case}");
        }
    }
    assert!(refusals > 100);
}

#[test]
fn power_cuts_while_a_commit_is_abandoned() {
    let random = &mut Rng::with_seed(0);
    for (_, size) in CASES.into_iter().filter(|&(has_index, _)| has_index) {
        let (backup, cuts) = interrupted(true, size, random);
        for remains in cuts.iter().step_by(3) {
            let folder = scratch();
            remains.restore(folder.path());
            let path = folder.path().canonicalize().unwrap();
            let disk = Arc::new(SimulatedDisk::new(&path, random.fork()));
            recover(&path, true, disk.clone()).unwrap();
            let names = |folder: &Path| -> Vec<_> {
                storage::list(folder).unwrap().iter().map(|it| name_of(it).into_owned()).collect()
            };
            assert_eq!((load(&path), names(&path)), (old(), names(backup.path())));
            for remains in &disk.state().cuts {
                let folder = scratch();
                remains.restore(folder.path());
                assert!([old(), prefixed(old())].contains(&load(folder.path())), "mixed");
                recover(folder.path(), true, Arc::new(RealDisk)).unwrap();
                assert!(load(folder.path()) == old(), "not undone");
            }
        }
    }
}
