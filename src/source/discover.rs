//! Deciding what a SOURCE is, and which checkpoint a folder means.

use std::collections::BTreeMap;
use std::fmt::Write as _;

use super::shard_set::ShardSet;
use super::shards;
use crate::checkpoint::Checkpoint;
use crate::container;
use crate::error::{Error, Result};
use crate::format::shard_index::{EXTENSION, INDEX_EXTENSION, ShardName};
use crate::format::sniff;
use crate::storage::Location;
use crate::tensor::content;

pub(super) fn open(source: &Location) -> Result<Checkpoint> {
    if !source.is_folder() {
        return open_file(source);
    }
    if let Some(checkpoint) = container::open_folder(source) {
        return checkpoint;
    }
    let checkpoint = open_folder(source)?;
    Ok(Checkpoint { folder: Some(source.resolved()?), ..checkpoint })
}

/// A checkpoint or an index, under any name.
fn open_file(at: &Location) -> Result<Checkpoint> {
    let file = at.open()?;
    let whole = content::stored(&file);
    if sniff::is_json(&whole.read_vec(0, sniff::LENGTH.min(whole.len()))?) {
        shards::Listing::read(file, at)?.open()
    } else {
        container::open_file(&file, &at.to_string())
    }
}

fn open_folder(folder: &Location) -> Result<Checkpoint> {
    let found = Candidates::of(folder)?;
    let named = |paths: &[Location], extension: &str| {
        paths.iter().find(|path| path.name().strip_suffix(extension) == Some("model")).cloned()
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
    indexes: Vec<Location>,
    singles: Vec<Location>,
    sets: Vec<ShardSet>,
    folders: Vec<Location>,
}

impl Candidates {
    fn of(folder: &Location) -> Result<Self> {
        let mut found = Self::default();
        let mut sets = BTreeMap::<_, BTreeMap<u32, Location>>::new();
        for path in folder.list()? {
            let name = path.name().into_owned();
            if name.starts_with("._") {
                // The resource fork that macOS leaves beside each file on a foreign disk.
            } else if path.is_folder() {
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
        found.sets = sets
            .into_iter()
            .filter_map(|((_, total), listed)| ShardSet::new(listed, total))
            .collect();
        Ok(found)
    }

    /// One line for each, with those in subfolders down to `depth`.
    fn describe(&self, depth: u32, lines: &mut String) {
        for path in self.indexes.iter().chain(&self.singles) {
            let _ = write!(lines, "\n  {path}");
        }
        for set in &self.sets {
            let _ = write!(lines, "\n  {}", set.describe());
        }
        for folder in self.folders.iter().filter(|_| depth > 0) {
            Self::of(folder).unwrap_or_default().describe(depth - 1, lines);
        }
    }
}

fn ambiguous(folder: &Location, found: &Candidates) -> Error {
    let mut lines = String::new();
    found.describe(3, &mut lines);
    if lines.is_empty() {
        return Error::invalid(format!("{folder} has no .safetensors file")).with_hint(
            "give the file itself if it has another name; weights in .bin, .pt or .gguf files \
             must be converted first",
        );
    }
    Error::invalid(format!("{folder} is ambiguous; its checkpoints are:{lines}"))
        .with_hint("give the file, index or subfolder that you mean, or all the shards of one set")
}
