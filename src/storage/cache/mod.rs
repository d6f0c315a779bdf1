//! The cache of remote files, on a local disk.
//!
//! Any number of processes use it at once, and any may be killed. Nothing is ever synced: each
//! page has a checksum, so whatever goes wrong with the cache only causes a fetch.

mod claim;
mod folder;
mod pause;
mod reclaim;
mod room;
mod segment;

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use rangemap::RangeSet;
use sha2::{Digest, Sha256};

pub(super) use self::claim::Claim;
pub(crate) use self::folder::Folder;
#[cfg(feature = "remote")]
pub(crate) use self::pause::Pause;
pub(crate) use self::reclaim::{reclaim, reclaimable};
use self::room::Room;
use self::segment::{SEGMENT, Segment};
use super::options::RemoteOptions;
use super::traffic;
use crate::error::{Context, Error, Result};

/// The unit of fetching and caching. Only a file's last block may be shorter.
pub(super) const BLOCK: u64 = 128 << 10;
/// How long to wait for a process that has claimed a range and stores none of it.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(5);

/// Hashes `parts` into a cache key that is usable as a file name and reveals none of them.
pub(super) fn key_of(parts: &[&str]) -> String {
    let digest = Sha256::digest(serde_json::json!(parts).to_string());
    format!("{:032x}", digest[..16].iter().fold(0, |key, &byte| key << 8 | u128::from(byte)))
}

/// One version of a remote file.
#[derive(Clone, Debug)]
pub(super) struct CacheItem {
    pub key: String,
    pub size: u64,
}

pub(super) struct Cache {
    folder: Folder,
    pub limit: u64,
    /// Whether the user gave its limit, or named it for this command.
    is_asked_for: bool,
    has_warned: AtomicBool,
}

impl Cache {
    /// Opens the cache, or returns `None` if its size limit is zero.
    pub fn open(options: &RemoteOptions) -> Result<Option<Self>> {
        let limit = options.cache_limit()?;
        // Register even a disabled cache: it may hold reclaimable data from an earlier run.
        let chosen = options.cache_folder().inspect(|chosen| reclaim::register(chosen));
        if limit == 0 {
            return Ok(None);
        }
        let folder = Folder::under(&chosen?);
        let is_asked_for = options.cache.is_some() || options.given_cache_limit()?.is_some();
        Ok(Some(Self { folder, limit, is_asked_for, has_warned: AtomicBool::new(false) }))
    }

    /// Whether anything may be added to it now.
    pub fn is_storing(&self) -> bool {
        self.is_asked_for || !pause::is_paused()
    }

    /// Fills `buffer` from the cache. Returns false on a miss for any part of it.
    pub fn read(&self, item: &CacheItem, offset: u64, mut buffer: &mut [u8]) -> bool {
        segments_of(offset..offset + buffer.len() as u64).all(|(number, range)| {
            let part = buffer.split_off_mut(..(range.end - range.start) as usize);
            let segment = Segment::open(&self.folder, item, number);
            segment.zip(part).is_some_and(|(segment, part)| segment.read(range.start, part))
        })
    }

    /// The blocks of `range` that are not stored.
    pub fn missing(&self, item: &CacheItem, range: Range<u64>) -> RangeSet<u64> {
        let of_segment = |(number, range)| match Segment::open(&self.folder, item, number) {
            Some(segment) => segment.missing(range),
            None => vec![range],
        };
        segments_of(range).flat_map(of_segment).collect()
    }

    /// Locks `range` so that other processes do not fetch it too. If one is already fetching it,
    /// this waits for as long as that process makes progress.
    pub fn claim(&self, item: &CacheItem, range: &Range<u64>) -> Option<Claim> {
        let mut missing = RangeSet::new();
        let mut since = Instant::now();
        while since.elapsed() < CLAIM_TIMEOUT {
            let now = self.missing(item, range.clone());
            if now.is_empty() {
                break;
            }
            if now != missing {
                (missing, since) = (now, Instant::now());
            }
            self.folder.prepare().ok()?;
            if let Some(claim) = Claim::of_range(&self.folder, &item.key, range).ok()? {
                return Some(claim);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        None
    }

    pub fn writer<'a>(&'a self, item: &'a CacheItem) -> Writer<'a> {
        Writer { cache: self, item, open: None }
    }

    /// Reads the small text record stored under `key`, and its modification time.
    pub fn recall(&self, key: &str) -> Option<(String, SystemTime)> {
        let (file, status) = folder::open_own(&self.folder.record(key))?;
        let text = std::io::read_to_string(file).ok()?;
        let (checksum, text) = text.split_once('\n')?;
        (checksum == key_of(&[key, text])).then(|| text.to_owned()).zip(status.modified().ok())
    }

    pub fn remember(&self, key: &str, text: &str) {
        let path = self.folder.record(key);
        let write = || {
            self.folder.prepare()?;
            if !Room::open(&self.folder, self.limit)?.take(text.len() as u64)? {
                return Ok(());
            }
            let mut file =
                tempfile::NamedTempFile::new_in(&self.folder.path).context("write", &path)?;
            let whole = format!("{}\n{text}", key_of(&[key, text]));
            file.write_all(whole.as_bytes()).context("write", &path)?;
            file.persist(&path).map(drop).context("write", &path)
        };
        if self.is_storing() && self.recall(key).is_none_or(|(known, _)| known != text) {
            write().unwrap_or_else(|error| self.warn(&error));
        }
    }

    fn warn(&self, error: &Error) {
        if !self.has_warned.swap(true, Relaxed) {
            traffic::notice(&format!(
                "what is fetched is not being cached: {error}\n\
                 hint: choose another folder with --cache or SAFETFS_CACHE"
            ));
        }
    }
}

/// Stores blocks of one item.
pub(super) struct Writer<'a> {
    cache: &'a Cache,
    item: &'a CacheItem,
    open: Option<(u64, Segment<'a>, Room<'a>)>,
}

impl Writer<'_> {
    /// Writes a block to the cache, and returns whether it was stored.
    pub fn store(&mut self, offset: u64, block: &[u8]) -> bool {
        self.try_store(offset, block).inspect_err(|error| self.cache.warn(error)).unwrap_or(false)
    }

    fn try_store(&mut self, offset: u64, block: &[u8]) -> Result<bool> {
        let folder = &self.cache.folder;
        let number = offset / SEGMENT;
        let (_, segment, room) = match &mut self.open {
            Some(open) if open.0 == number => open,
            other => {
                folder.prepare()?;
                let room = Room::open(folder, self.cache.limit)?;
                other.insert((number, Segment::create(folder, self.item, number)?, room))
            }
        };
        if !room.take(block.len() as u64)? {
            return Ok(false);
        }
        segment.write(offset, block).map(|()| true)
    }
}

/// The numbers of the segments that a range touches, each with its part of the range.
fn segments_of(range: Range<u64>) -> impl Iterator<Item = (u64, Range<u64>)> {
    (range.start / SEGMENT..range.end.div_ceil(SEGMENT)).map(move |number| {
        (number, range.start.max(number * SEGMENT)..range.end.min((number + 1) * SEGMENT))
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    fn cache_of(limit: u64) -> (tempfile::TempDir, Cache) {
        let scratch = tempfile::tempdir().unwrap();
        let cache = Some(scratch.path().join("cache"));
        let cache_size = Some(limit);
        let options = RemoteOptions { cache, cache_size, ..RemoteOptions::default() };
        (scratch, Cache::open(&options).unwrap().unwrap())
    }

    fn filled(cache: &Cache, name: &str, size: u64) -> (CacheItem, Vec<u8>) {
        let item = CacheItem { key: key_of(&[name]), size };
        let mut bytes = vec![0; size as usize];
        fastrand::Rng::with_seed(size).fill(&mut bytes);
        let mut writer = cache.writer(&item);
        for (number, block) in bytes.chunks(BLOCK as usize).enumerate() {
            assert!(writer.store(number as u64 * BLOCK, block));
        }
        (item.clone(), bytes)
    }

    #[test]
    fn any_range_reads_back() {
        let (_scratch, cache) = cache_of(1 << 30);
        let mut random = fastrand::Rng::with_seed(1);
        let (item, bytes) = filled(&cache, "a", SEGMENT + 3 * BLOCK + 5);
        let edges = [0, 1, 16383, 16384, SEGMENT - 1, SEGMENT, item.size - 6, item.size - 1];
        for start in edges.into_iter().map(|edge| edge as usize).cycle().take(200) {
            let most = (1 << random.u32(0..22)).min(bytes.len() - start);
            let mut buffer = vec![0; random.usize(1..=most)];
            assert!(cache.read(&item, start as u64, &mut buffer));
            assert!(bytes[start..].starts_with(&buffer));
        }
        assert!(cache.missing(&item, 0..item.size).is_empty());
    }

    #[test]
    fn damage_is_a_miss_and_never_a_wrong_byte() {
        let (_scratch, cache) = cache_of(1 << 30);
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..100 {
            let (item, bytes) = filled(&cache, &round.to_string(), BLOCK + 100);
            let path = cache.folder.segment(&item.key, 0);
            let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
            let at = 4096 + random.u64(..item.size);
            let mut byte = [0];
            let at = if round % 3 == 0 { random.u64(..9 * 8) } else { at };
            if round % 2 == 0 {
                file.read_exact_at(&mut byte, at).unwrap();
                file.write_all_at(&[byte[0] ^ 1 << random.u8(..8)], at).unwrap();
            } else {
                file.set_len(at).unwrap();
            }
            assert!(!cache.read(&item, 0, &mut vec![0; bytes.len()]));
            assert!(!cache.missing(&item, 0..item.size).is_empty());
        }
    }

    #[test]
    fn a_segment_under_another_name_is_not_believed() {
        let (_scratch, cache) = cache_of(1 << 30);
        let [(one, _), (other, _)] = ["one", "other"].map(|name| filled(&cache, name, BLOCK));
        let [from, to] = [&one, &other].map(|item| cache.folder.segment(&item.key, 0));
        std::fs::rename(from, to).unwrap();
        assert!(!cache.read(&other, 0, &mut [0]));
    }

    #[test]
    fn the_oldest_blocks_make_room_and_records_stay() {
        let (_scratch, cache) = cache_of(40 * BLOCK);
        cache.remember("note", "text");
        let items: Vec<_> = (0..30).map(|n| filled(&cache, &n.to_string(), 4 * BLOCK).0).collect();
        assert!(cache.folder.usage(|_| true).unwrap() <= 40 * BLOCK);
        assert!(!cache.read(&items[0], 0, &mut [0]) && cache.read(&items[29], 0, &mut [0]));
        assert_eq!(cache.recall("note").unwrap().0, "text");
    }
}
