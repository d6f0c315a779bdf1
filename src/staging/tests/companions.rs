//! Editing companions, with a power cut before every call to the disk.

use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::simulated_disk::SimulatedDisk;
use super::{SOURCE, save, scratch};
use crate::checkpoint::Checkpoint;
use crate::output::target::Target;
use crate::staging::{LeftChanges, Staging};

fn start(folder: &Path, random: &mut Rng) -> (Staging, Arc<SimulatedDisk>) {
    let disk = Arc::new(SimulatedDisk::new(folder, random.fork()));
    let source = Checkpoint::open(folder.join("in")).unwrap().with_companions(&[]).unwrap();
    let mut target = Target::new(&folder.join("out"), None, false).unwrap();
    target.disk = disk.clone();
    (Staging::start(&source.into(), &[], target, LeftChanges::default(), &|_| {}).unwrap(), disk)
}

/// Commits, and returns the two companions under any of their names. `None` if the commit is
/// refused.
fn committed(staging: &Staging) -> Option<[Option<Vec<u8>>; 3]> {
    let problems = staging.pending().unwrap().problems;
    assert!(problems.iter().all(|problem| problem.file == "companions/config.json"));
    staging.finish(&mut |_, _| Ok(())).ok()?;
    let read = |name| std::fs::read(staging.target.path.join(name)).ok();
    Some(["config.json", "notes", "new/notes"].map(read))
}

#[test]
fn an_edit_is_whole_absent_or_a_problem_and_lasts_once_synced() {
    let old = Some(vec![1; 2000]);
    let notes = Some(vec![3; 2000]);
    let new = Some([vec![1; 1000], vec![2; 1500]].concat());
    let steps = [
        [old.clone(), notes.clone(), None],
        [old.clone(), None, notes.clone()],
        [new, None, notes.clone()],
    ];
    for seed in 0..6 {
        let mut random = Rng::with_seed(seed);
        let folder = scratch();
        let source = folder.path().join("in");
        std::fs::create_dir(&source).unwrap();
        save(&source.join(SOURCE), &[("a".to_owned(), vec![0])].into());
        std::fs::write(source.join("config.json"), old.as_ref().unwrap()).unwrap();
        std::fs::write(source.join("notes"), notes.as_ref().unwrap()).unwrap();

        let (staging, disk) = start(folder.path(), &mut random);
        staging.create_folder("/new").unwrap();
        staging.rename("/notes", "/new/notes", false).unwrap();
        let config = staging.find("/config.json").unwrap();
        staging.open(config, true).unwrap();
        staging.write(config, 1000, &[2; 1500], true).unwrap();
        staging.release(config, true).unwrap();
        staging.sync().unwrap();
        let before_commit = disk.state().cuts.len();
        staging.commit(&mut |_, _| Ok(())).unwrap();

        let cuts = std::mem::take(&mut disk.state().cuts);
        assert!(before_commit > 10 && cuts.len() > before_commit + 10);
        for (number, remains) in cuts.iter().enumerate() {
            let folder = scratch();
            remains.restore(folder.path());
            let (staging, disk) = start(folder.path(), &mut random);
            disk.state().makes_cuts = false;
            let found = committed(&staging);
            if number >= before_commit {
                assert!(found.as_ref() == steps.last(), "a synced edit was lost");
            }
            assert!(found.is_none_or(|found| steps.contains(&found)), "a wrong companion");
        }
    }
}
