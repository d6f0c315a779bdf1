//! The companion files of a staging, by name and by folder.
//!
//! They are files of the same directory as the tensors, and so share its journal. Their names begin
//! with a slash, which no other name has: `/config.json`, `/tokenizer`, `/tokenizer/vocab.txt`.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::checkpoint::{Companion, Companions};
use crate::error::Result;
use crate::output::spool::record::{Base, StagedFile, Time, to_time};
use crate::tensor::content::ContentRef;

/// The prefix of every companion's name.
pub(crate) const TOP: &str = "/";

pub(super) fn is_companion(name: &str) -> bool {
    name.starts_with(TOP)
}

/// A companion's name in the staging. `None` if its path is not UTF-8: such a file cannot be
/// edited, and goes to the output unchanged.
fn name_of(companion: &Companion) -> Option<Arc<str>> {
    Some(format!("{TOP}{}", companion.relative.to_str()?).into())
}

/// The folder part of `name`, up to and including its last slash.
fn prefix_of(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

fn untouched(companion: &Companion) -> StagedFile {
    let (base, size) = match &companion.content {
        Some(content) => (Base::Companion, content.as_ref().map_or(0, |content| content.len())),
        None => (Base::Folder, 0),
    };
    let mtime = to_time(companion.modified);
    StagedFile { size, base: Some(base), base_length: size, mtime, ..StagedFile::default() }
}

pub(super) fn pristine(companions: &Companions) -> impl Iterator<Item = (Arc<str>, StagedFile)> {
    companions.entries.iter().filter_map(|each| Some((name_of(each)?, untouched(each))))
}

/// A file's size and modification time.
pub(super) type Seen = (u64, Time);

/// What a directory knows of its companions, besides their entries.
pub(super) struct CompanionIndex {
    /// The source's companions, by name. One that has no directory entry was removed.
    pub originals: HashMap<Arc<str>, Companion>,
    /// For each name that was changed since the last commit in place, what the source had there.
    pub seen: HashMap<Arc<str>, Option<Seen>>,
    /// Each companion's folder prefix and entry number, so that a listing scans only one folder.
    pub by_folder: BTreeSet<(Box<str>, u64)>,
}

impl CompanionIndex {
    pub fn of(companions: &Companions) -> Self {
        let all = companions.entries.iter();
        let originals = all.filter_map(|each| Some((name_of(each)?, each.clone())));
        Self { originals: originals.collect(), seen: HashMap::new(), by_folder: BTreeSet::new() }
    }

    pub fn is_original(&self, name: &str) -> bool {
        self.originals.contains_key(name)
    }

    pub fn original(&self, name: &str) -> Result<Option<ContentRef>> {
        self.originals.get(name).and_then(|each| each.content.clone()).transpose()
    }

    /// The size and mtime of the source's companion `name`. `None` if it is absent or a folder.
    pub fn look_at(&self, name: &str) -> Option<Seen> {
        let file = untouched(self.originals.get(name)?);
        (!file.is_folder()).then_some((file.size, file.mtime))
    }

    pub fn list(&mut self, name: &str, number: u64) {
        if is_companion(name) {
            self.by_folder.insert((prefix_of(name).into(), number));
        }
    }

    pub fn unlist(&mut self, name: &str, number: u64) {
        self.by_folder.remove(&(prefix_of(name).into(), number));
    }

    /// The first file with this prefix whose number is at least `number`.
    pub fn next_from(&self, prefix: &str, number: u64) -> Option<u64> {
        let next = self.by_folder.range((prefix.into(), number)..).next();
        next.filter(|(own, _)| **own == *prefix).map(|&(_, number)| number)
    }
}
