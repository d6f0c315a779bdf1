//! The entries of a zip archive, as content.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indexmap::IndexMap;
use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

use crate::error::{Defect, Error, Result, Unusable};
use crate::format::cursor::FINISH_THE_COPY;
use crate::storage::map_overlapping;
use crate::tensor::checked::checked;
use crate::tensor::checksum::Checksum;
use crate::tensor::content::{self, ContentRef};
use crate::tensor::deferred::deferred;
use crate::tensor::inflated::Inflater;
use crate::text::quoted;

const MAX_ENTRIES: usize = 1_000_000;
/// How far from the end to search for the end-of-directory record. A comment of 64 KiB can follow
/// it.
const TAIL: u64 = 66 << 10;
const AGAIN: &str = "download or copy it again";

/// Whether a file begins as an archive does. A safetensors header would have text at byte 9.
pub(super) fn is_zip(start: &[u8]) -> bool {
    matches!(start, [b'P', b'K', 3, 4, _, _, _, _, _, 0, ..] | [b'P', b'K', 5, 6, ..])
}

pub(super) struct Archive {
    reader: Arc<ZipArchive<Reader>>,
    /// The entries by name, in the order of their data.
    entries: IndexMap<String, ZipEntry>,
    inflater: Arc<Inflater>,
    /// What messages call it.
    label: Arc<str>,
}

struct ZipEntry {
    way: ZipArchiveEntryWayfinder,
    method: CompressionMethod,
    is_encrypted: bool,
    checksum: u32,
    /// The entry's byte range, from its local header up to the next entry's.
    span: (u64, u64),
    was_asked_for: AtomicBool,
}

struct Reader(ContentRef);

impl ReaderAt for Reader {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let count = self.0.len().saturating_sub(offset).min(buffer.len() as u64) as usize;
        if count > 0 {
            self.0.read_at(offset, &mut buffer[..count]).map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

/// Converts a rawzip error. Our own read errors pass through, and any other becomes `defect`.
fn explain(error: rawzip::Error, defect: Defect) -> Unusable {
    match error.into_kind() {
        rawzip::ErrorKind::IO(cause) => cause.downcast::<Error>().map_or(defect.into(), Into::into),
        _ => defect.into(),
    }
}

fn damaged(what: impl std::fmt::Display) -> Defect {
    Defect::new(format!("is a damaged zip archive: {what}")).with_hint(AGAIN)
}

impl Archive {
    /// Opens an archive, reading only its central directory.
    pub fn open(whole: &ContentRef, label: &str) -> Result<Self, Unusable> {
        let mut buffer = vec![0; (whole.len() as usize).clamp(1 << 10, 4 * TAIL as usize)];
        let locator = ZipLocator::new().max_search_space(TAIL);
        let tail = buffer.len().min(4096);
        let located =
            locator.locate_in_reader(Reader(whole.clone()), &mut buffer[..tail], whole.len());
        let reader = located.map_err(|(_, error)| {
            let message = "is a truncated zip archive: the directory at its end is missing";
            explain(error, Defect::new(message).with_hint(FINISH_THE_COPY))
        })?;
        let mut entries = IndexMap::new();
        let mut records = reader.entries(&mut buffer);
        let unreadable = |error| explain(error, damaged("its directory cannot be read"));
        while let Some(record) = records.next_entry().map_err(unreadable)? {
            let name = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
            let entry = ZipEntry {
                way: record.wayfinder(),
                method: record.compression_method(),
                is_encrypted: record.flags().is_encrypted(),
                checksum: record.crc32(),
                span: (record.local_header_offset(), 0),
                was_asked_for: false.into(),
            };
            if let (place, Some(_)) = entries.insert_full(name, entry) {
                let name = entries.get_index(place).map(|(name, _)| quoted(name));
                return Err(
                    damaged(format_args!("it has {} twice", name.unwrap_or_default())).into()
                );
            }
            if entries.len() > MAX_ENTRIES {
                return Err(Defect::new("is a zip archive of more than 1,000,000 files").into());
            }
        }
        if (entries.len() as u64) < reader.entries_hint() {
            return Err(damaged("its directory lacks some files").into());
        }
        set_spans(&mut entries, reader.directory_offset().min(whole.len()))?;
        let sizes = entries.values().map(|entry| entry.way.uncompressed_size_hint());
        let inflater = Inflater::new(sizes.fold(0, u64::saturating_add));
        Ok(Self { reader: reader.into(), entries, inflater, label: label.into() })
    }

    /// The entry names, without folders or macOS's `__MACOSX/` files.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.entries.keys().map(String::as_str);
        names.filter(|name| !name.ends_with('/') && !name.starts_with("__MACOSX/"))
    }

    /// An entry's uncompressed content, or `None` if there is no such entry.
    pub fn entry(&self, name: &str) -> Result<Option<ContentRef>, Unusable> {
        let Some(entry) = self.entries.get(name) else { return Ok(None) };
        entry.was_asked_for.store(true, Relaxed);
        let way = entry.way;
        let (start, end) = entry.span;
        let stored_size = way.compressed_size_hint();
        let size = way.uncompressed_size_hint();
        let is_stored = entry.method == CompressionMethod::STORE;
        if entry.is_encrypted || !(is_stored || entry.method == CompressionMethod::DEFLATE) {
            let name = quoted(name);
            let how =
                if entry.is_encrypted { "encryption".into() } else { entry.method.to_string() };
            return Err(Defect::new(format!("is a zip archive that stores {name} with {how}"))
                .with_hint("unpack it, and pack it again with `zip -0 -r`")
                .into());
        }
        // Deflate shrinks nothing to less than a thousandth or so.
        let is_plausible = if is_stored { size == stored_size } else { size / 1100 <= stored_size };
        if !is_plausible || stored_size > end - start {
            return Err(unlike_directory(name).into());
        }
        let span = content::range(&self.reader.get_ref().0, start, end - start);
        let stored = deferred(span, stored_size, self.finder(name, entry))?;
        // torch can be told to leave checksums out, and then gives zero. NumPy cannot.
        if is_stored && entry.checksum == 0 && name.strip_suffix(".npy").is_none() {
            return Ok(Some(stored));
        }
        let label = self.label.clone();
        let name: Box<str> = name.into();
        let checksum = Checksum::new(size, entry.checksum, move || mismatch(&name).about(&label));
        let checksum = Arc::new(checksum);
        let bytes =
            if is_stored { stored } else { self.inflater.content(stored, size, checksum.clone()) };
        Ok(Some(checked(bytes, checksum)))
    }

    /// Checks the local headers of unrequested entries against the central directory. A damaged
    /// name in the directory would otherwise look like an absent entry.
    pub fn check_other_entries(&self) -> Result<()> {
        let others = self.entries.iter().filter(|(_, entry)| !entry.was_asked_for.load(Relaxed));
        let others: Vec<_> = others.collect();
        let is_fetched = self.reader.get_ref().0.is_fetched();
        map_overlapping(&others, is_fetched, |(name, entry)| self.finder(name, entry)().map(drop))?;
        Ok(())
    }

    /// Returns a closure that checks an entry's local header against the directory, and gives its
    /// data.
    fn finder(&self, name: &str, entry: &ZipEntry) -> impl Fn() -> Result<ContentRef> + use<> {
        let reader = self.reader.clone();
        let label = self.label.clone();
        let name = name.to_owned();
        let ZipEntry { way, span: (start, end), .. } = *entry;
        move || {
            let unreadable = |error| explain(error, unlike_directory(&name)).about(&label);
            let found = reader.get_entry(way).map_err(unreadable)?;
            let (first, last) = found.compressed_data_range();
            let mut buffer = vec![0; (first - start) as usize];
            let header = found.local_header(&mut buffer).map_err(unreadable)?;
            if last > end || String::from_utf8_lossy(header.file_path().as_bytes()) != name {
                return Err(unlike_directory(&name).about(&label));
            }
            Ok(content::range(&reader.get_ref().0, first, last - first))
        }
    }
}

fn unlike_directory(name: &str) -> Defect {
    damaged(format_args!("{} is not as its directory says", quoted(name)))
}

fn mismatch(name: &str) -> Defect {
    damaged(format_args!("{} does not match its checksum", quoted(name))).with_hint(format!(
        "{AGAIN}. If a program changed its values in place, load it there and save it anew"
    ))
}

/// The bytes of a local archive, with checksum verification on each uncompressed entry.
pub(super) fn with_checksums(whole: &ContentRef, label: &str) -> Option<ContentRef> {
    let archive = Archive::open(whole, label).ok()?;
    let mut parts = Vec::new();
    let mut end = 0;
    for name in archive.names() {
        let entry = archive.entry(name).ok()??;
        if let Some(run) = entry.plain() {
            parts.extend([content::range(whole, end, run.offset - end), entry]);
            end = run.offset + run.length;
        }
    }
    parts.push(content::range(whole, end, whole.len() - end));
    Some(content::concat(parts))
}

/// Sorts the entries by offset and sets where each ends, refusing overlaps. `end` is where the
/// central directory starts.
fn set_spans(entries: &mut IndexMap<String, ZipEntry>, mut end: u64) -> Result<(), Defect> {
    entries.sort_by(|_, one, _, other| one.span.cmp(&other.span));
    for (name, entry) in entries.iter_mut().rev() {
        if entry.span.0 >= end {
            return Err(damaged(format_args!("{} overlaps what follows it", quoted(name))));
        }
        entry.span.1 = std::mem::replace(&mut end, entry.span.0);
    }
    if end > 0 && !entries.is_empty() {
        return Err(Defect::new("is several zip archives in a row, or a damaged one")
            .with_hint("if it is a part of a distributed checkpoint, give its folder"));
    }
    Ok(())
}
