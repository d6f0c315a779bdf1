//! Describing the staged files without the old source, which a commit in place is about to replace.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use super::Staging;
use super::interpret::{InputFile, Interpretation};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result};
use crate::format::{metadata, names};
use crate::output::disk::copy;
use crate::output::spool::record::{Base, StagedFile};
use crate::tensor::content::ContentRef;

/// Text up to this size is kept in the journal. Each rename leaves a sidecar behind, and a data
/// file for each would cost a sync.
const MAX_TEXT: u64 = 4096;

impl Staging {
    /// Describes the staged files relative to the new `source`. Data that it lacks is copied into
    /// the spool.
    pub(super) fn rebase(
        &self,
        items: &[InputFile],
        plan: &Interpretation,
        source: &Checkpoint,
    ) -> Result<HashMap<Arc<str>, StagedFile>> {
        let raw = plan.tensors.iter().filter(|(_, planned)| !planned.is_import);
        let tensors: HashMap<_, _> = raw.map(|(name, planned)| (&planned.file, name)).collect();
        let mut files = self.directory.lock().rebased_companions(&source.companions);
        let mut copies = Vec::new();
        for item in items {
            let mut file = self.directory.lock().named(&item.name)?.file.clone();
            // `partner` names a tensor of the old source, and that name may now be another
            // tensor's.
            file.history.partner = None;
            let needs_old_source = file.base_length > 0;
            file.base = match tensors.get(&item.name) {
                Some(&tensor) => {
                    let name = Arc::<str>::from(tensor.as_str());
                    file.history.was = Some((name.clone(), source.tensor(tensor)?.spec.clone()));
                    Some(Base::Tensor(name))
                }
                None => match generated_base(item, source) {
                    None if needs_old_source => text_base(&item.content)?,
                    base => base,
                },
            };
            if file.base.is_some() {
                (file.base_length, file.data, file.edits) = (file.size, None, Arc::default());
                file.unsynced = false;
            } else if needs_old_source {
                let data = self.directory.lock().tick();
                let path = copies.push_mut(self.spool.data(data));
                let copied = self.spool.open_data(data)?;
                copy::copy(self.disk(), &item.content, &copied, path, &mut |_, _| Ok(()))?;
                file.edits = Arc::new(std::iter::once(0..file.size).collect());
                (file.base_length, file.data, file.unsynced) = (0, Some(data), false);
            }
            files.insert(item.name.clone(), file);
        }
        // Sync only after all are written, so that the file system can batch the work.
        for path in &copies {
            File::open(path)
                .and_then(|file| self.disk().sync_data(&file))
                .context("write", path)?;
        }
        self.disk().sync_folder(&self.spool.data_folder())?;
        Ok(files)
    }
}

/// The generated sidecar or metadata file of `source` that has the same bytes as `item`, if any.
fn generated_base(item: &InputFile, source: &Checkpoint) -> Option<Base> {
    let base = match &*item.name {
        metadata::FILE_NAME => Base::Metadata,
        name => Base::Sidecar(names::unescape(name.strip_suffix(".json")?)?.into()),
    };
    let new = base.content(source).ok().filter(|new| new.len() == item.content.len())?;
    let [new, old] = [&new, &item.content].map(|content| content.read_vec(0, content.len()).ok());
    (new? == old?).then_some(base)
}

fn text_base(content: &ContentRef) -> Result<Option<Base>> {
    if content.len() > MAX_TEXT {
        return Ok(None);
    }
    let text = String::from_utf8(content.read_vec(0, content.len())?);
    Ok(text.ok().map(|text| Base::Text(text.into())))
}
