//! What the staged companions mean for the output's folder.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::interpret::{InputFile, Interpretation};
use crate::checkpoint::{Checkpoint, Companion, Companions};
use crate::container::raw_folder::FileRole;
use crate::error::Defect;
use crate::format::shard_index::extension_of;
use crate::format::weights_name::{ADAPTER_STEM, WeightsName};
use crate::storage::name_of;

/// How the companions differ from the source's.
pub(super) struct CompanionEdits {
    /// The new or edited companions, by relative path.
    pub staged: Vec<(PathBuf, Edited)>,
    pub removed: Vec<PathBuf>,
    /// The source's companions that were modified externally after a change to them was staged.
    pub overtaken: Vec<Companion>,
}

pub(super) struct Edited {
    /// The staged file, or `None` for a folder.
    pub file: Option<InputFile>,
    pub modified: SystemTime,
    pub mode: Option<u16>,
}

impl Interpretation {
    pub fn add_companions(&mut self, checkpoint: &Checkpoint, edits: CompanionEdits) {
        let CompanionEdits { staged, removed, overtaken } = edits;
        if staged.is_empty() && removed.is_empty() {
            return;
        }
        for Companion { relative, location, .. } in overtaken {
            if let Some(at) = location.filter(|at| !at.is_missing()) {
                let problem = "was changed by something else after your change to it was staged";
                let cure = format!("move {at} away, and copy it back later if you want it");
                self.note(&label(&relative), Defect::new(problem).with_hint(cure));
            }
        }
        let source = &*checkpoint.companions;
        let known: HashMap<_, _> =
            source.entries.iter().map(|each| (&*each.relative, each)).collect();
        let mut entries = Vec::new();
        let mut replaced = HashSet::new();
        for (relative, Edited { file, modified, mode }) in staged {
            if let Some(item) = &file {
                self.check_doubt(item, false);
                if item.history.doubt.is_none() && was_emptied(&relative, item, &known) {
                    let cure = "write it again, or remove it; `COMMAND > FILE` empties FILE first, \
                                so COMMAND can read neither FILE nor preview/";
                    self.note(&label(&relative), Defect::new("is empty").with_hint(cure));
                }
            }
            if !known.contains_key(&*relative) && would_be_taken_for_weights(&relative, checkpoint)
            {
                let problem = Defect::new("would be taken for the model's weights");
                let cure = "move it to staging/ to add its tensors, or into a new subfolder";
                self.note(&label(&relative), problem.with_hint(cure));
            }
            let content = file.map(|item| Ok(item.content));
            replaced.insert(relative.clone());
            entries.push(Companion { relative, location: None, content, modified, mode });
        }
        let removed: HashSet<_> = removed.into_iter().collect();
        let kept = source.entries.iter().filter(|each| {
            !replaced.contains(&each.relative)
                && !each.relative.ancestors().any(|path| removed.contains(path))
        });
        entries.extend(kept.cloned());
        entries.sort_by(|left, right| left.relative.cmp(&right.relative));
        self.companions = Some(Companions { entries, removed, ..source.clone() }.into());
    }

    /// Adds a hint about `companions/` to problems with files that look like companions, not
    /// tensors.
    pub fn point_to_companions(&mut self, items: &[InputFile], has_companions: bool) {
        if self.problems.is_empty() {
            return;
        }
        let names: HashSet<_> = items.iter().map(|item| &*item.name).collect();
        let is_stray = |name: &str| match FileRole::of(name) {
            FileRole::Sidecar { stem } => {
                !names.contains(stem) && !names.contains(&*format!("{stem}.npy"))
            }
            FileRole::Raw => TEXT.iter().any(|extension| name.ends_with(extension)),
            FileRole::Ignored
            | FileRole::Metadata
            | FileRole::Npy { .. }
            | FileRole::Safetensors => false,
        };
        for problem in self.problems.iter_mut().filter(|each| is_stray(&each.file)) {
            problem.cure += if has_companions {
                "; a file of the model's folder belongs in companions/, beside staging/"
            } else {
                "; a file of the model's folder belongs in companions/, which a mount has when its \
                 output is a folder"
            };
        }
    }
}

/// The usual extensions of companions, besides `.json`.
const TEXT: &[&str] = &[".jinja", ".md", ".model", ".py", ".txt", ".yaml"];

/// Whether a JSON file has no text, which no loader can parse, and did not come so.
fn was_emptied(relative: &Path, item: &InputFile, known: &HashMap<&Path, &Companion>) -> bool {
    let old = known.get(relative).and_then(|old| old.content.as_ref()?.as_ref().ok());
    item.content.len() == 0
        && relative.extension().is_some_and(|extension| extension == "json")
        && old.is_none_or(|old| old.len() > 0)
}

fn would_be_taken_for_weights(relative: &Path, checkpoint: &Checkpoint) -> bool {
    let name = name_of(relative);
    let folder = relative.parent().unwrap_or(relative);
    let mut components = checkpoint.origin.layout.components.iter();
    (extension_of(&name).is_some() || WeightsName::of_index(&name).is_some())
        && components.any(|each| {
            let is_adapter_beside_base =
                name.starts_with(ADAPTER_STEM) && each.naming().stem != ADAPTER_STEM;
            [Path::new(""), Path::new(&each.name)].contains(&folder) && !is_adapter_beside_base
        })
}

fn label(relative: &Path) -> String {
    format!("companions/{}", relative.to_string_lossy())
}
