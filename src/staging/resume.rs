//! Taking a spool: a new one, or what an earlier daemon left.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::{Condvar, Mutex, RwLock};

use super::directory::Directory;
use super::disk::{remove, sync_folder};
use super::file::Staged;
use super::fingerprint::Fingerprint;
use super::journal::{Head, Journal, Record};
use super::operations::to_time;
use super::spool::{Report, Spool};
use super::{Staging, State, Target};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::companions::Companions;
use crate::checkpoint::storage::folder_of;
use crate::error::{Context, Error, Result, shown};

impl Staging {
    /// With `discard`, a left-over spool is dropped instead of resumed.
    pub fn start(
        source: &Arc<Checkpoint>,
        companions: Arc<Companions>,
        target: Target,
        discard: bool,
        warn: &dyn Fn(&str),
    ) -> Result<Self> {
        if source.origin.is_unpacked {
            return Err(Error::invalid(
                "a mount or a folder of raw files cannot be the source of a staging",
            )
            .with_hint("give the checkpoint itself, or the mount's model/ folder"));
        }
        let is_in_place = target.is_in_place(source)?;
        let sources =
            source.origin.files.iter().map(Fingerprint::of).collect::<Result<Vec<_>>>()?;
        let spool = Spool::lock(&target.path)?;
        let fresh = Head::new(to_time(SystemTime::now()), sources);
        let taken = (|| {
            let mut left = match recover(&spool, &target) {
                Ok(left) => left.filter(|(_, records)| records.iter().any(Record::is_change)),
                Err(error) if !discard => return Err(error),
                Err(_) => None,
            };
            let is_dropping = left.take_if(|_| discard).is_some();
            let head = left.as_ref().map_or(&fresh, |(journal, _)| &journal.head);
            if let Some((_, records)) = left.as_ref().filter(|_| head.sources != fresh.sources) {
                return Err(other_source(&spool, records));
            }
            target.check(head.our_output(is_in_place).as_ref())?;
            if is_dropping {
                warn(&format!("discarded the changes staged in {}", shown(&spool.path)));
            }
            left.map_or_else(|| Ok((begin(&spool, fresh)?, Vec::new())), Ok)
        })();
        let (journal, records) = taken.inspect_err(|_| {
            if [spool.journal(), spool.next_journal()]
                .iter()
                .all(|p| matches!(p.try_exists(), Ok(false)))
            {
                let _ = spool.remove();
            }
        })?;

        let mut directory = Directory::new(source, journal.head.created);
        records.into_iter().try_for_each(|record| directory.apply(record)).map_err(|_| {
            Error::invalid(format!("{} names a file that it does not have", shown(&journal.path)))
                .with_hint("give --discard to drop the staged changes")
        })?;
        let mut state = State { directory, journal };
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        state.record(Record::Start { boot: boot.trim().to_owned() })?;
        spool.report(&Report::Mounted);
        let (gate, state, released) = (RwLock::new(()), Mutex::new(state), Condvar::new());
        let staging = Self { target, is_in_place, companions, spool, gate, state, released };
        staging.settle()?;
        if staging.has_changes() {
            warn(&format!("resumed the changes staged in {}", shown(&staging.spool.path)));
        }
        Ok(staging)
    }
}

fn begin(spool: &Spool, head: Head) -> Result<Journal> {
    spool.clear()?;
    std::fs::create_dir(spool.data_folder()).context("create", &spool.data_folder())?;
    let journal = Journal::create(&spool.journal(), head, &[])?;
    sync_folder(&spool.path)?;
    sync_folder(folder_of(&spool.path))?;
    Ok(journal)
}

/// The journal that counts. If a commit was cut short, that depends on whether it replaced OUT.
fn recover(spool: &Spool, target: &Target) -> Result<Option<(Journal, Vec<Record>)>> {
    let next = match Journal::open(&spool.next_journal()) {
        // It is synced before OUT is touched, so a damaged one never came into force.
        Err(error) if error.raw_os_error().is_none() => None,
        result => result?,
    };
    if let Some(stamp) = next.as_ref().and_then(|(journal, _)| journal.head.committed.as_ref())
        && stamp.matches(&target.path)?
        && !stamp.matches(&spool.output())?
    {
        return Ok(next);
    }
    Journal::open(&spool.journal())
}

/// Links the staged data under its names, so that it can be used without the source.
fn other_source(spool: &Spool, records: &[Record]) -> Error {
    let mut files = std::collections::BTreeMap::<_, Staged>::new();
    for record in records {
        match record {
            Record::Put { name, file } => {
                files.entry(name).or_default().advance(*file.clone());
            }
            Record::Remove { name } => drop(files.remove(name)),
            Record::Rename { from, to } => match files.remove(from) {
                Some(file) => drop(files.insert(to, file)),
                None => drop(files.remove(to)),
            },
            Record::Start { .. } | Record::Committed => {}
        }
    }
    let folder = spool.path.join("files");
    let _ = remove(&folder).map(|()| std::fs::create_dir(&folder));
    let mut partial = "";
    for (name, file) in files.into_iter().filter(|(name, _)| !name.contains('/')) {
        let Some(data) = file.data else { continue };
        let is_whole = file.edits.gaps(&(0..file.size)).next().is_none();
        let name = if is_whole { name.to_string() } else { format!("{name}.partial") };
        let _ = std::os::unix::fs::symlink(format!("../data/{data}"), folder.join(name));
        if !is_whole {
            partial = "; a .partial file has only the edited bytes, with holes between";
        }
    }
    Error::invalid(format!(
        "the changes staged in {} belong to another source, or to this one before it was changed",
        shown(&spool.path)
    ))
    .with_hint(format!(
        "mount the source as it was, time included, to resume, or give --discard to drop them. The staged files \
         are in {}{partial}; the journal beside that lists renames and removals",
        shown(&folder)
    ))
}
