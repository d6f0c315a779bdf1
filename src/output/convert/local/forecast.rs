//! What a conversion would write and remove on a local disk.

use std::path::{Path, PathBuf};

use super::split::Split;
use super::{LocalConversion, revision_of};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::output::convert::conversion::{Forecast, WrittenFile};
use crate::output::disk::room::Room;
use crate::output::files::Output;
use crate::output::in_place::FolderEdit;
use crate::storage::folder_of;
use crate::tensor::content::ContentRef;

impl LocalConversion {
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
                nbytes_to_send: None,
            });
            Forecast {
                files: files.collect(),
                removed: vec![],
                room: Some(Room::of(&contents, folder)),
            }
        };
        if let Some(split) = Split::of(checkpoint, target)? {
            split.check(checkpoint, target)?;
            let files = split.0.iter().map(|(shard, content)| (&*shard.path, content));
            return Ok(describe(files.collect(), folder_of(&target.path)));
        }
        if !target.is_folder_of(checkpoint) {
            return Ok(describe(
                Output::of(checkpoint, &target.packaging)?.files(),
                folder_of(&target.path),
            ));
        }
        let revision = revision_of(checkpoint);
        let edit = FolderEdit::of(&revision, target).map_err(|it| self.if_overtaken(it))?;
        let removed = edit.removals().map(absolute).collect();
        Ok(Forecast { removed, ..describe(edit.files(), &target.path) })
    }
}
