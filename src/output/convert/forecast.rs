//! What a conversion would write and change.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::split::Split;
use super::{Conversion, revision_of};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::output::changes::Changes;
use crate::output::disk::room::Room;
use crate::output::files::Output;
use crate::output::in_place::FolderEdit;
use crate::storage::folder_of;
use crate::tensor::content::ContentRef;

pub(crate) struct Forecast {
    pub files: Vec<WrittenFile>,
    /// The paths that it would remove from a folder in place.
    pub removed: Vec<String>,
    pub room: Room,
}

#[derive(Serialize)]
pub(crate) struct WrittenFile {
    pub path: String,
    pub nbytes: u64,
}

impl Conversion {
    /// Works out which files would be written or removed, and the space needed. It changes nothing.
    pub(super) fn forecast(&self, checkpoint: &Checkpoint) -> Result<Forecast> {
        let target = &self.target;
        let absolute = |relative: &Path| {
            let path: PathBuf = target.path.iter().chain(relative).collect();
            path.to_string_lossy().into_owned()
        };
        let describe = |files: Vec<(&Path, &ContentRef)>, folder: &Path| {
            let contents: Vec<_> = files.iter().map(|(_, content)| *content).collect();
            let files = files.iter().map(|(relative, content)| WrittenFile {
                path: absolute(relative),
                nbytes: content.len(),
            });
            Forecast { files: files.collect(), removed: vec![], room: Room::of(&contents, folder) }
        };
        if let Some(split) = Split::of(checkpoint, target)? {
            split.check(checkpoint, target)?;
            let files = split.0.iter().map(|(shard, content)| (&*shard.path, content));
            return Ok(describe(files.collect(), folder_of(&target.path)));
        }
        if !target.is_folder_of(checkpoint) {
            return Ok(describe(Output::of(checkpoint, target)?.files(), folder_of(&target.path)));
        }
        let revision = revision_of(checkpoint);
        let edit = FolderEdit::of(&revision, target).map_err(|it| self.if_overtaken(it))?;
        let removed = edit.removals().map(absolute).collect();
        Ok(Forecast { removed, ..describe(edit.files(), &target.path) })
    }

    /// The changes that the conversion makes. In place, a companion that an edit only leaves out
    /// stays in the folder, so it is not listed.
    pub fn changes(&self, checkpoint: &Checkpoint) -> Changes {
        let mut changes = Changes::of(checkpoint);
        if self.target.is_folder_of(checkpoint) {
            let companions = &checkpoint.companions;
            let kept = companions.entries.iter().map(|each| &each.relative);
            let affected: HashSet<_> = kept.chain(&companions.superseded).collect();
            changes.companions.retain(|path| affected.contains(&PathBuf::from(path)));
        }
        changes
    }
}
