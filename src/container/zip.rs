//! The entries of a zip archive, as content.

use std::io;
use std::sync::Arc;

use indexmap::IndexMap;
use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

use crate::error::{Defect, Error, Result, Unusable, quoted};
use crate::format::cursor::FINISH_THE_COPY;
use crate::tensor::content::{self, ContentRef};
use crate::tensor::deferred::deferred;
use crate::tensor::inflated::Inflater;

const MAX_ENTRIES: usize = 1_000_000;
/// The directory's last record can be followed by a comment of 64 KiB.
const TAIL: u64 = 66 << 10;
const AGAIN: &str = "download or copy it again";

/// Whether a file begins as an archive does. A safetensors header would have text at byte 9.
pub(super) fn is_zip(start: &[u8]) -> bool {
    matches!(start, [b'P', b'K', 3, 4, _, _, _, _, _, 0, ..] | [b'P', b'K', 5, 6, ..])
}

pub(super) struct Archive {
    reader: Arc<ZipArchive<Reader>>,
    /// In the order of their data.
    entries: IndexMap<String, Entry>,
    inflater: Arc<Inflater>,
    /// What messages call it.
    label: String,
}

struct Entry {
    way: ZipArchiveEntryWayfinder,
    method: CompressionMethod,
    is_encrypted: bool,
    checksum: u32,
    /// From its own header up to the next entry's.
    span: (u64, u64),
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

/// A failure to read is passed on as it is. Anything else is the archive's `defect`.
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
    /// Reads only its directory.
    pub fn open(whole: &ContentRef, label: &str) -> Result<Self, Unusable> {
        let mut buffer = vec![0; (whole.len() as usize).clamp(1 << 10, 4 * TAIL as usize)];
        let (locator, tail) = (ZipLocator::new().max_search_space(TAIL), buffer.len().min(4096));
        let located =
            locator.locate_in_reader(Reader(whole.clone()), &mut buffer[..tail], whole.len());
        let reader = located.map_err(|(_, error)| {
            let message = "is a truncated zip archive: the directory at its end is missing";
            explain(error, Defect::new(message).with_hint(FINISH_THE_COPY))
        })?;
        let (mut entries, mut records) = (IndexMap::new(), reader.entries(&mut buffer));
        let unreadable = |error| explain(error, damaged("its directory cannot be read"));
        while let Some(record) = records.next_entry().map_err(unreadable)? {
            let name = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
            let entry = Entry {
                way: record.wayfinder(),
                method: record.compression_method(),
                is_encrypted: record.flags().is_encrypted(),
                checksum: record.crc32(),
                span: (record.local_header_offset(), 0),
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
        Ok(Self { reader: reader.into(), entries, inflater, label: label.to_owned() })
    }

    /// Without folders, or what macOS adds to the archives that it makes.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.entries.keys().map(String::as_str);
        names.filter(|name| !name.ends_with('/') && !name.starts_with("__MACOSX/"))
    }

    /// The CRC-32 that the directory gives for an entry.
    pub fn checksum(&self, name: &str) -> Option<u32> {
        self.entries.get(name).map(|entry| entry.checksum)
    }

    /// `None` if it has no such entry.
    pub fn entry(&self, name: &str) -> Result<Option<ContentRef>, Unusable> {
        let Some(entry) = self.entries.get(name) else { return Ok(None) };
        let (way, name) = (entry.way, quoted(name));
        let (stored_size, size) = (way.compressed_size_hint(), way.uncompressed_size_hint());
        let is_stored = entry.method == CompressionMethod::STORE;
        if entry.is_encrypted || !(is_stored || entry.method == CompressionMethod::DEFLATE) {
            let how =
                if entry.is_encrypted { "encryption".into() } else { entry.method.to_string() };
            return Err(Defect::new(format!("is a zip archive that stores {name} with {how}"))
                .with_hint("unpack it, and pack it again with `zip -0 -r`")
                .into());
        }
        let (whole, (start, end)) = (&self.reader.get_ref().0, entry.span);
        let damage = damaged(format_args!("{name} is not as its directory says"));
        // Deflate shrinks nothing to less than a thousandth or so.
        let is_plausible = if is_stored { size == stored_size } else { size / 1100 <= stored_size };
        if !is_plausible || stored_size > end - start {
            return Err(damage.into());
        }
        let (reader, label, error) = (self.reader.clone(), self.label.clone(), damage.clone());
        let find = move || {
            let found =
                reader.get_entry(way).map_err(|it| explain(it, error.clone()).about(&label));
            match found?.compressed_data_range() {
                (first, last) if last <= end => {
                    Ok(content::range(&reader.get_ref().0, first, last - first))
                }
                _ => Err(error.clone().about(&label)),
            }
        };
        let stored = deferred(content::range(whole, start, end - start), stored_size, find)?;
        let inflated =
            |it| self.inflater.content(it, size, entry.checksum, damage.about(&self.label));
        Ok(Some(if is_stored { stored } else { inflated(stored) }))
    }
}

/// `end` is where the directory starts.
fn set_spans(entries: &mut IndexMap<String, Entry>, mut end: u64) -> Result<(), Defect> {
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
