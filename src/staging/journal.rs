//! The journal: a head, then one line of JSON for each change to the directory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::file::{Staged, Time};
use super::fingerprint::{Fingerprint, Stamp};
use crate::error::{Context, Error, Result, shown};

const VERSION: u32 = 1;
/// Blank space kept after the last record, so that a full disk still lets files be removed.
const RESERVE: u64 = 64 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Head {
    pub version: u32,
    pub created: Time,
    /// The files that the records are changes to.
    pub sources: Vec<Fingerprint>,
    /// What this staging last made of OUT.
    pub committed: Option<Stamp>,
    /// What else went into that commit, if it was a folder.
    pub recipe: Option<String>,
}

impl Head {
    pub fn new(created: Time, sources: Vec<Fingerprint>) -> Self {
        Self { version: VERSION, created, sources, committed: None, recipe: None }
    }

    /// What OUT may be, for this staging to replace it.
    pub fn our_output(&self, is_in_place: bool) -> Option<Stamp> {
        let source = self.sources.first().filter(|_| is_in_place).cloned();
        source.map(Stamp::of_file).or_else(|| self.committed.clone())
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    /// A daemon took the spool, during this boot of the machine.
    Start {
        boot: String,
    },
    /// A file is new, or is now in this state. Its edits add to those that it had.
    Put {
        name: Arc<str>,
        file: Box<Staged>,
    },
    Rename {
        from: Arc<str>,
        to: Arc<str>,
    },
    Remove {
        name: Arc<str>,
    },
    /// OUT has everything up to here.
    Committed,
}

impl Record {
    pub fn is_change(&self) -> bool {
        !matches!(self, Self::Start { .. })
    }
}

pub(super) struct Journal {
    pub head: Head,
    pub path: PathBuf,
    file: Arc<File>,
    /// Of the whole records.
    length: u64,
    /// With the blank space.
    capacity: u64,
    pub unsynced: bool,
}

fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    line
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    serde_json::from_slice(line.strip_suffix(b"\n")?).ok()
}

impl Journal {
    /// Writes a whole journal durably. Its folder is the caller's to sync.
    pub fn create(path: &Path, head: Head, records: &[Record]) -> Result<Self> {
        let mut bytes = line(&head);
        bytes.extend(records.iter().flat_map(line));
        let length = bytes.len() as u64;
        bytes.resize((length + RESERVE) as usize, b' ');
        let file = File::create(path).context("create", path)?;
        file.write_all_at(&bytes, 0).and_then(|()| file.sync_all()).context("write", path)?;
        let (path, capacity) = (path.to_owned(), length + RESERVE);
        Ok(Self { head, path, file: file.into(), length, capacity, unsynced: false })
    }

    /// Reads a journal and changes nothing. `None` if there is none, or not even a whole head.
    pub fn open(path: &Path) -> Result<Option<(Self, Vec<Record>)>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = match std::fs::read(path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            result => result.context("read", path)?,
        };
        let damaged = |number: usize| {
            Error::invalid(format!("{} is damaged at line {number}", shown(path))).with_hint(
                "a power cut can tear its last lines: delete that one and those after it to resume \
                 from just before, or give --discard to drop the staged changes",
            )
        };
        let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let Some(first) = lines.next().filter(|line| line.ends_with(b"\n")) else {
            return Ok(None);
        };
        if let Some(Versioned { version }) =
            parse(first).filter(|v: &Versioned| v.version > VERSION)
        {
            return Err(Error::invalid(format!("{} has spool format {version}", shown(path)))
                .with_hint("a newer safetfs wrote it: resume it with that one"));
        }
        let head = parse(first).ok_or_else(|| damaged(1))?;
        let (mut records, mut length) = (Vec::new(), first.len() as u64);
        // A crash can leave the last line unfinished, which then has no newline.
        for line in lines.filter(|line| line.ends_with(b"\n")) {
            records.push(parse(line).ok_or_else(|| damaged(records.len() + 2))?);
            length += line.len() as u64;
        }
        let file = File::options().write(true).open(path).context("open", path)?.into();
        let (path, capacity) = (path.to_owned(), bytes.len() as u64);
        Ok(Some((Self { head, path, file, length, capacity, unsynced: false }, records)))
    }

    /// After a failure the next record overwrites whatever part of this one was written.
    pub fn append(&mut self, record: &Record) -> Result<()> {
        let line = line(record);
        let end = self.length + line.len() as u64;
        self.file.write_all_at(&line, self.length).context("write", &self.path)?;
        (self.length, self.capacity, self.unsynced) = (end, self.capacity.max(end), true);
        if self.capacity < end + RESERVE / 2
            && self.file.write_all_at(&vec![b' '; RESERVE as usize], self.capacity).is_ok()
        {
            self.capacity += RESERVE;
        }
        Ok(())
    }

    /// Gives the call that makes all records so far durable, to be made with no lock held.
    pub fn sync(&mut self) -> impl FnOnce() -> Result<()> + use<> {
        self.unsynced = false;
        let (file, path) = (self.file.clone(), self.path.clone());
        move || file.sync_data().context("sync", &path)
    }
}
