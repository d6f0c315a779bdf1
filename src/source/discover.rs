//! Deciding what a SOURCE is, and which checkpoint a folder means.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use super::shard_set::ShardSet;
use super::shards;
use crate::checkpoint::Checkpoint;
use crate::container::unpacked;
use crate::error::{Context, Error, Result, shown};
use crate::format::shard_index::{EXTENSION, INDEX_EXTENSION, ShardName};
use crate::format::sniff;
use crate::storage::{self, StoredFile, name_of};

pub(crate) fn open(source: &Path) -> Result<Checkpoint> {
    if let Some((scheme, _)) = source.to_string_lossy().split_once("://")
        && scheme.starts_with(|first: char| first.is_ascii_alphabetic())
        && scheme.chars().all(|each| each.is_ascii_alphanumeric() || "+-.".contains(each))
    {
        return Err(Error::invalid(format!("{} is a remote source", shown(source)))
            .with_hint("only local files are supported: download it first"));
    }
    if !source.is_dir() {
        return open_file(source);
    }
    if let Some(checkpoint) = unpacked::open(source) {
        return checkpoint;
    }
    let mut checkpoint = open_folder(source)?;
    checkpoint.origin.folder = Some(source.canonicalize().context("find", source)?);
    Ok(checkpoint)
}

/// A checkpoint or an index, under any name.
fn open_file(path: &Path) -> Result<Checkpoint> {
    let file = StoredFile::open(path)?;
    let whole = file.content();
    if sniff::is_json(&whole.read_vec(0, sniff::LENGTH.min(whole.len()))?) {
        shards::open_index(file, path)
    } else {
        Checkpoint::from_file(file, path)
    }
}

fn open_folder(folder: &Path) -> Result<Checkpoint> {
    let found = Candidates::of(folder)?;
    let named = |paths: &[PathBuf], extension: &str| {
        paths.iter().find(|path| name_of(path).strip_suffix(extension) == Some("model")).cloned()
    };
    let index = match &found.indexes[..] {
        [only] => Some(only.clone()),
        several => named(several, INDEX_EXTENSION),
    };
    if let Some(path) = index.or_else(|| named(&found.singles, EXTENSION)) {
        return open_file(&path);
    }
    let complete: Vec<_> = found.sets.iter().filter(|set| set.is_complete()).collect();
    match (&found.indexes[..], &found.singles[..], &complete[..], &found.sets[..]) {
        ([], [only], _, []) => open_file(only),
        ([], [], &[set], _) | ([], [], _, [set]) => set.open(folder),
        _ => Err(ambiguous(folder, &found)),
    }
}

/// What could be the checkpoint of a folder.
#[derive(Default)]
struct Candidates {
    indexes: Vec<PathBuf>,
    singles: Vec<PathBuf>,
    sets: Vec<ShardSet>,
    folders: Vec<PathBuf>,
}

impl Candidates {
    fn of(folder: &Path) -> Result<Self> {
        let mut found = Self::default();
        let mut sets = BTreeMap::<_, BTreeMap<u32, PathBuf>>::new();
        for path in storage::list(folder)? {
            let name = name_of(&path).into_owned();
            if name.starts_with("._") {
                // The resource fork that macOS leaves beside each file on a foreign disk.
            } else if path.is_dir() {
                found.folders.extend((!name.starts_with('.')).then_some(path));
            } else if name.ends_with(INDEX_EXTENSION) {
                found.indexes.push(path);
            } else if let Some(shard) = ShardName::parse(&name) {
                let set = sets.entry((shard.stem.to_owned(), shard.total)).or_default();
                set.insert(shard.number, path);
            } else if name.ends_with(EXTENSION) {
                found.singles.push(path);
            }
        }
        found.sets =
            sets.into_iter().map(|((_, total), listed)| ShardSet::new(listed, total)).collect();
        Ok(found)
    }

    /// One line for each, with those in subfolders down to `depth`.
    fn describe(&self, depth: u32, lines: &mut String) {
        for path in self.indexes.iter().chain(&self.singles) {
            let _ = write!(lines, "\n  {}", shown(path));
        }
        for set in &self.sets {
            let _ = write!(lines, "\n  {}", set.describe());
        }
        for folder in self.folders.iter().filter(|_| depth > 0) {
            Self::of(folder).unwrap_or_default().describe(depth - 1, lines);
        }
    }
}

fn ambiguous(folder: &Path, found: &Candidates) -> Error {
    let mut lines = String::new();
    found.describe(3, &mut lines);
    if lines.is_empty() {
        return Error::invalid(format!("{} has no .safetensors file", shown(folder))).with_hint(
            "give the file itself if it has another name; weights in .bin, .pt or .gguf files \
             must be converted first",
        );
    }
    Error::invalid(format!("{} is ambiguous; its checkpoints are:{lines}", shown(folder)))
        .with_hint("give the file, index or subfolder that you mean, or all the shards of one set")
}
