//! `model/`: the folder that stock loaders open, with the weights and their companions.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::node::Node;
use super::subtree::{Attributes, DirEntry, Subtree};
use super::view::View;
use crate::check::{self, Form};
use crate::container::stored_runs::{RUNS_PREFIX, list_runs};
use crate::error::{Error, Result};
use crate::format::PROBLEMS;
use crate::output::format::safetensors::merged_weights;
use crate::tensor::content::{self, ContentRef};

pub(super) struct Model {
    view: Arc<View>,
    /// The entries, by node number. Entry `n` has its run list at node `n + len`.
    members: OnceLock<Result<Vec<ModelEntry>>>,
}

struct ModelEntry {
    name: OsString,
    parent: usize,
    /// The numbers of a folder's entries, sorted by name.
    children: Vec<usize>,
    /// A file's bytes; `None` for a folder. A file that cannot be made is listed, and fails to
    /// open.
    content: Option<Result<ContentRef>>,
    attributes: Attributes,
    runs: OnceLock<ContentRef>,
}

impl ModelEntry {
    fn new(
        name: OsString,
        parent: usize,
        content: Option<Result<ContentRef>>,
        attributes: Attributes,
    ) -> Self {
        Self { name, parent, children: Vec::new(), content, attributes, runs: OnceLock::new() }
    }

    /// The list of where its bytes are stored.
    fn runs(&self) -> &ContentRef {
        self.runs.get_or_init(|| {
            let found = self.content.iter().flatten().flat_map(|file| file.stored_runs());
            content::bytes(list_runs(found))
        })
    }
}

impl Model {
    pub fn of(view: Arc<View>) -> Box<dyn Subtree> {
        Box::new(Self { view, members: OnceLock::new() })
    }

    fn members(&self) -> Result<&[ModelEntry]> {
        self.members.get_or_init(|| members(&self.view)).as_deref().map_err(Error::clone)
    }
}

/// Why the view's folder would not be the right model.
pub(super) fn problem_of(view: &View) -> Option<Error> {
    Error::all(check::problems(view.checkpoint().ok()?, Form::Folder, view.allow)).err()
}

fn members(view: &View) -> Result<Vec<ModelEntry>> {
    let checkpoint = view.checkpoint()?;
    let mut members = vec![ModelEntry::new(OsString::new(), 0, None, view.folder())];
    if let Some(error) = problem_of(view) {
        let text = content::bytes(error.report() + "\n");
        members[0].children.push(1);
        members.push(ModelEntry::new(PROBLEMS.into(), 0, Some(Ok(text.clone())), view.file(&text)));
        return Ok(members);
    }
    let weights = merged_weights(checkpoint);
    let above = checkpoint.unlisted_folders().map(|path| (path, None, view.modified));
    let weights = weights.iter().map(|(path, file)| (&**path, Some(file.clone()), view.modified));
    let weights = above.chain(weights);
    let companions = checkpoint.companions.entries.iter().map(|companion| {
        (&*companion.relative, companion.content.clone(), companion.modified - view.age)
    });

    let mut folders = HashMap::from([(Path::new(""), 0)]);
    for ((path, content, modified), number) in companions.chain(weights).zip(1..) {
        let parent = path.parent().and_then(|parent| folders.get(parent)).copied().unwrap_or(0);
        let access = view.companion_access.get(path).copied().unwrap_or(view.file_access);
        let attributes = if let Some(content) = &content {
            Attributes::file(content.as_ref().map_or(0, |content| content.len()), access, modified)
        } else {
            folders.insert(path, number);
            Attributes::folder(access.read_only(), modified)
        };
        let name = path.file_name().unwrap_or_default().to_owned();
        members[parent].children.push(number);
        members.push(ModelEntry::new(name, parent, content, attributes));
    }
    for folder in folders.into_values() {
        let mut children = std::mem::take(&mut members[folder].children);
        children.sort_by_key(|&child| &members[child].name);
        members[folder].children = children;
    }
    Ok(members)
}

impl Subtree for Model {
    fn attributes(&self, node: &Node) -> Result<Attributes> {
        // Listing the mount's root must not trigger building a safetensors header.
        if node.number == 0 {
            return Ok(self.view.folder());
        }
        let members = self.members()?;
        Ok(match node.number.checked_sub(members.len()) {
            Some(of) => Attributes { size: members[of].runs().len(), ..members[of].attributes },
            None => members[node.number].attributes,
        })
    }

    fn content(&self, file: &Node) -> Result<ContentRef> {
        let members = self.members()?;
        match file.number.checked_sub(members.len()) {
            Some(of) => Ok(members[of].runs().clone()),
            None => {
                members[file.number].content.clone().ok_or_else(|| Error::errno(libc::EISDIR))?
            }
        }
    }

    fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        let members = self.members()?;
        let children = &members[folder.number].children;
        if let Some(inode) =
            name.to_str().and_then(|name| name.strip_prefix(RUNS_PREFIX)?.parse::<u64>().ok())
        {
            let of = children.iter().find(|&&child| folder.to(child).inode() == inode);
            let of = of.filter(|&&child| members[child].content.is_some());
            return Ok(of.map(|child| folder.to(members.len() + child)));
        }
        let found = children.binary_search_by(|&child| (*members[child].name).cmp(name)).ok();
        Ok(found.map(|place| folder.to(children[place])))
    }

    fn entry(&self, folder: &Node, position: usize) -> Result<Option<DirEntry<'_>>> {
        let members = self.members()?;
        Ok(members[folder.number].children.get(position).map(|&child| DirEntry {
            name: (&members[child].name).into(),
            node: folder.to(child),
            next: position + 1,
        }))
    }

    fn problem(&self) -> Option<Error> {
        problem_of(&self.view)
    }

    fn is_for_loaders(&self) -> bool {
        true
    }

    fn parent(&self, folder: &Node) -> Result<Node> {
        Ok(folder.to(self.members()?[folder.number].parent))
    }
}
