//! Operations on one staged file at the same time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::sync::{Arc, Barrier};
use std::thread::scope;

use tempfile::TempDir;

use super::{SOURCE, load, read, save, scratch, start, truncation};
use crate::output::disk::RealDisk;
use crate::staging::Staging;
use crate::staging::commit::CommitKind;
use crate::staging::writing::NewAttributes;

const BLOCK: usize = 64;
const BLOCKS: usize = 400;

fn staging_in_place(folder: &TempDir) -> Staging {
    save(&folder.path().join(SOURCE), &[("a".to_owned(), vec![0; BLOCK * BLOCKS])].into());
    start(folder.path(), SOURCE, Arc::new(RealDisk)).unwrap()
}

#[test]
fn no_other_call_costs_a_writer_its_bytes() {
    let folder = scratch();
    let staging = &staging_in_place(&folder);
    let number = staging.find("a").unwrap();
    let is_done = &AtomicBool::new(false);
    let is_whole = |bytes: &[u8]| bytes == vec![bytes[0]; BLOCK * BLOCKS];
    let others: [&(dyn Fn() + Sync); 5] = [
        &|| {
            let size = staging.status(number).unwrap().size;
            staging.extend(number, (size + 1).min((BLOCK * BLOCKS) as u64)).unwrap();
        },
        &|| {
            let touch =
                NewAttributes { mode: Some(0o600), is_touch: true, ..NewAttributes::default() };
            staging.edit(number, touch).unwrap();
        },
        &|| staging.rename("a", "b", true).and_then(|()| staging.rename("b", "a", true)).unwrap(),
        &|| staging.sync_file(number).unwrap(),
        &|| match staging.bring_up_to_date(CommitKind::Midway, &mut |_, _| Ok(())) {
            Ok(_) => assert!(load(&staging.target.path).unwrap().values().all(|b| is_whole(b))),
            Err(error) => assert!(error.to_string().contains("open for writing"), "{error}"),
        },
    ];
    let rewrite = |value: u8| {
        staging.open(number, true).unwrap();
        staging.edit(number, truncation(0)).unwrap();
        for block in 0..BLOCKS {
            staging.write(number, (block * BLOCK) as u64, &[value; BLOCK], true).unwrap();
        }
        staging.flush(number).and_then(|()| staging.release(number, true)).unwrap();
        // A read that a commit in place overtakes would find its data file gone.
        let _commit_lock = staging.commit_lock.read();
        read(staging, number) == vec![value; BLOCK * BLOCKS]
    };
    scope(|scope| {
        for other in others {
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    other();
                }
            });
        }
        let all_kept = scope.spawn(|| (1..=40).all(rewrite)).join();
        is_done.store(true, Relaxed);
        assert!(all_kept.unwrap(), "written bytes were lost");
    });
    staging.finish(&mut |_, _| Ok(())).unwrap();
    assert!(load(&staging.target.path).unwrap()["a"] == vec![40; BLOCK * BLOCKS]);
}

#[test]
fn a_write_comes_wholly_before_or_after_a_truncation() {
    let folder = scratch();
    let staging = staging_in_place(&folder);
    let number = staging.find("a").unwrap();
    let together = Barrier::new(2);
    staging.open(number, true).unwrap();
    for _ in 0..2000 {
        staging.write(number, 0, &[1; 8192], true).unwrap();
        scope(|scope| {
            scope.spawn(|| {
                together.wait();
                staging.write(number, 4096, &[2; 4096], true).unwrap();
            });
            together.wait();
            staging.edit(number, truncation(10)).unwrap();
        });
        let written_after = [&[1; 10][..], &[0; 4086], &[2; 4096]].concat();
        let bytes = read(&staging, number);
        assert!(bytes == [1; 10] || bytes == written_after);
    }
}

#[test]
fn keeping_does_not_wait_for_a_commit_and_stops_it() {
    let folder = scratch();
    let staging = staging_in_place(&folder);
    staging.rename("a", "b", true).unwrap();
    let (stuck, is_stuck) = channel();
    let (go_on, may_go_on) = channel::<()>();
    scope(|scope| {
        let staging = &staging;
        let commit = scope.spawn(move || {
            staging.commit(&mut |_, _| {
                let _ = stuck.send(()).map(|()| may_go_on.recv());
                Ok(())
            })
        });
        is_stuck.recv().unwrap();
        assert_eq!(staging.keep().unwrap().effect, crate::output::outcome::Effect::Kept);
        drop(go_on);
        assert!(commit.join().unwrap().is_err());
    });
    assert!(staging.rename("b", "c", true).is_err());
    assert!(load(&staging.target.path).unwrap().contains_key("a"));
    drop(staging);
    assert!(start(folder.path(), SOURCE, Arc::new(RealDisk)).unwrap().find("b").is_some());
}
