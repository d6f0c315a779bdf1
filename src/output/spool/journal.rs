//! The journal: a head, then one line of JSON for each change to the directory.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::head::{Head, VERSION};
use super::record::Record;
use crate::error::{Context, Error, Result};
use crate::output::disk::Disk;
use crate::text::shown;

/// Zeros kept after the last record, so that a full disk still lets files be removed. JSON never
/// holds a zero byte, so they also show which parts of a record did not reach the disk.
const RESERVE: u64 = 64 << 10;

fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    line
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    serde_json::from_slice(line).ok()
}

/// A journal as an earlier daemon left it.
pub(crate) struct LeftJournal {
    pub path: PathBuf,
    pub head: Head,
    pub records: Vec<Record>,
    /// The whole file, with zeros in place of all that follows those records.
    bytes: Vec<u8>,
    length: usize,
}

impl LeftJournal {
    /// Reads a journal. `None` if the file is missing or its head is incomplete.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let mut bytes = match std::fs::read(path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            result => result.context("read", path)?,
        };
        let damaged = |number: usize| {
            Error::invalid(format!("{} is damaged at line {number}", shown(path))).with_hint(
                "delete that one and those after it to resume from just before, or give --discard \
                 to drop the staged changes",
            )
        };
        // A crash can lose any part of what was not synced, so the first gap ends the journal.
        let is_whole = |line: &&[u8]| line.ends_with(b"\n") && !line.contains(&0);
        let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let Some(first) = lines.next().filter(is_whole) else {
            // Nothing is appended until the head has been synced.
            return if lines.any(|line| is_whole(&line)) { Err(damaged(1)) } else { Ok(None) };
        };
        if let Some(Versioned { version }) =
            parse(first).filter(|v: &Versioned| v.version > VERSION)
        {
            return Err(Error::invalid(format!("{} has spool format {version}", shown(path)))
                .with_hint("a newer safetfs wrote it: resume it with that one"));
        }
        let head = Head::parse(first).ok_or_else(|| damaged(1))?;
        let mut records = Vec::new();
        let mut length = first.len();
        for line in lines.take_while(is_whole) {
            records.push(parse(line).ok_or_else(|| damaged(records.len() + 2))?);
            length += line.len();
        }
        bytes[length..].fill(0);
        Ok(Some(Self { path: path.to_owned(), head, records, bytes, length }))
    }

    /// Reads `journal.next`, treating a damaged one as absent. It is synced before OUT is touched,
    /// so a damaged one never took effect.
    pub fn read_next(path: &Path) -> Result<Option<Self>> {
        match Self::read(path) {
            Err(error) if error.raw_os_error().is_none() => Ok(None),
            result => result,
        }
    }

    /// Reopens the journal for appending. It syncs the valid records and zeroes the rest, which
    /// would otherwise follow new records.
    pub fn take_over(self, disk: &Arc<dyn Disk>) -> Result<(Journal, Vec<Record>)> {
        let Self { path, mut head, records, mut bytes, length } = self;
        // Upgrade the version in place, since an earlier release would misread the records that may
        // follow. Only one digit changes.
        let [old, new] = [head.version, VERSION].map(|version| format!("{{\"version\":{version},"));
        if bytes.starts_with(old.as_bytes()) && old.len() == new.len() {
            bytes[..new.len()].copy_from_slice(new.as_bytes());
            head.version = VERSION;
        }
        let file = disk.open(&path, File::options().write(true)).context("open", &path)?;
        Ok((Journal::write(disk, file, path, head, &bytes, length)?, records))
    }
}

pub(crate) struct Journal {
    pub head: Head,
    pub path: PathBuf,
    disk: Arc<dyn Disk>,
    /// The open journal file, or `None` once it is closed.
    file: Option<File>,
    /// The length in bytes of the head and the complete records.
    length: u64,
    /// The file's length, including the reserve of zeros.
    capacity: u64,
    /// The records since the last sync that succeeded.
    unsynced: Vec<u8>,
    has_failed_sync: bool,
}

impl Journal {
    /// Writes a whole journal durably. Its folder is the caller's to sync.
    pub fn create(
        disk: &Arc<dyn Disk>,
        path: PathBuf,
        head: Head,
        records: &[Record],
    ) -> Result<Self> {
        let head = Head { version: VERSION, ..head };
        let mut bytes = line(&head);
        bytes.extend(records.iter().flat_map(line));
        let length = bytes.len();
        bytes.resize(length + RESERVE as usize, 0);
        let file = disk.create_new(&path).context("create", &path)?;
        Self::write(disk, file, path, head, &bytes, length)
    }

    fn write(
        disk: &Arc<dyn Disk>,
        file: File,
        path: PathBuf,
        head: Head,
        bytes: &[u8],
        length: usize,
    ) -> Result<Self> {
        disk.write(&file, 0, bytes).and_then(|()| disk.sync_all(&file)).context("write", &path)?;
        Ok(Self {
            head,
            path,
            disk: disk.clone(),
            file: Some(file),
            length: length as u64,
            capacity: bytes.len() as u64,
            unsynced: Vec::new(),
            has_failed_sync: false,
        })
    }

    fn file(&self) -> Result<&File> {
        self.file.as_ref().ok_or_else(|| Error::errno(libc::ENOTCONN))
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.disk.write(self.file()?, offset, bytes).context("write", &self.path)
    }

    /// Appends a record without syncing it. After a failure the next record overwrites whatever
    /// part of this one was written.
    pub fn append(&mut self, record: &Record) -> Result<()> {
        let line = line(record);
        self.write_at(self.length, &line)?;
        self.length += line.len() as u64;
        self.capacity = self.capacity.max(self.length);
        self.unsynced.extend(line);
        if self.capacity < self.length + RESERVE / 2
            && self.write_at(self.capacity, &vec![0; RESERVE as usize]).is_ok()
        {
            self.capacity += RESERVE;
        }
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        if self.unsynced.is_empty() {
            return Ok(());
        }
        // After a failed sync the kernel does not retry those pages, so write them again.
        if self.has_failed_sync {
            self.write_at(self.length - self.unsynced.len() as u64, &self.unsynced)?;
        }
        let synced = self.disk.sync_data(self.file()?).context("sync", &self.path);
        self.has_failed_sync = synced.is_err();
        synced.map(|()| self.unsynced = Vec::new())
    }

    pub fn close(&mut self) {
        self.file = None;
    }
}
