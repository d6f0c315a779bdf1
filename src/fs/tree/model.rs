//! `model/`: the folder that stock loaders open, with the weights and their companions.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::node::Node;
use super::subtree::{Attributes, Entry, Subtree};
use super::view::View;
use crate::error::{Error, Result};
use crate::tensor::content::ContentRef;

pub(super) struct Model {
    view: Arc<View>,
    /// By the numbers of their nodes.
    members: OnceLock<Result<Vec<Member>>>,
}

struct Member {
    name: OsString,
    parent: usize,
    /// Sorted by name.
    children: Vec<usize>,
    /// `None` for a folder. A file that cannot be made is still listed; opening it says why.
    content: Option<Result<ContentRef>>,
    attributes: Attributes,
}

impl Model {
    pub fn of(view: Arc<View>) -> Box<dyn Subtree> {
        Box::new(Self { view, members: OnceLock::new() })
    }

    fn members(&self) -> Result<&[Member]> {
        self.members.get_or_init(|| members(&self.view)).as_deref().map_err(Error::clone)
    }
}

fn members(view: &View) -> Result<Vec<Member>> {
    let checkpoint = view.checkpoint()?;
    let weights = checkpoint.merged_weights();
    let listed: HashSet<_> = checkpoint.companions.entries.iter().map(|c| &*c.relative).collect();
    // A component's folder is among the companions, unless it was removed from them.
    let above = weights.iter().flat_map(|(path, _)| path.ancestors().skip(1));
    let above: BTreeSet<_> =
        above.filter(|path| path.parent().is_some() && !listed.contains(path)).collect();
    let above = above.into_iter().map(|path| (path, None, view.modified));
    let weights = weights.iter().map(|(path, file)| (&**path, Some(file.clone()), view.modified));
    let weights = above.chain(weights);
    let companions = checkpoint.companions.entries.iter().map(|companion| {
        (&*companion.relative, companion.content.clone(), companion.modified - view.age)
    });

    let (name, children) = Default::default();
    let mut members =
        vec![Member { name, parent: 0, children, content: None, attributes: view.folder() }];
    let mut folders = HashMap::from([(Path::new(""), 0)]);
    for ((path, content, modified), number) in companions.chain(weights).zip(1..) {
        let parent = path.parent().and_then(|parent| folders.get(parent)).copied().unwrap_or(0);
        let access = view.companion_access.get(path).copied().unwrap_or(view.access);
        let attributes = if let Some(content) = &content {
            Attributes::file(content.as_ref().map_or(0, |content| content.len()), access, modified)
        } else {
            folders.insert(path, number);
            Attributes::folder(access, modified)
        };
        let name = path.file_name().unwrap_or_default().to_owned();
        members[parent].children.push(number);
        members.push(Member { name, parent, children: Vec::new(), content, attributes });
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
        // Listing the root must not make a header.
        Ok(if node.number == 0 {
            self.view.folder()
        } else {
            self.members()?[node.number].attributes
        })
    }

    fn content(&self, file: &Node) -> Result<ContentRef> {
        self.members()?[file.number].content.clone().ok_or_else(|| Error::errno(libc::EISDIR))?
    }

    fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        let members = self.members()?;
        let children = &members[folder.number].children;
        let found = children.binary_search_by(|&child| (*members[child].name).cmp(name));
        Ok(found.ok().map(|place| folder.to(children[place])))
    }

    fn entry(&self, folder: &Node, position: usize) -> Result<Option<Entry<'_>>> {
        let members = self.members()?;
        Ok(members[folder.number].children.get(position).map(|&child| Entry {
            name: (&members[child].name).into(),
            node: folder.to(child),
            next: position + 1,
        }))
    }

    fn parent(&self, folder: &Node) -> Result<Node> {
        Ok(folder.to(self.members()?[folder.number].parent))
    }
}
