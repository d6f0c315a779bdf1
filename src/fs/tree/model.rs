//! `model/`: the folder that stock loaders open, with the weights and their companions.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::node::Node;
use super::subtree::{Attributes, Entry, Subtree};
use super::view::View;
use crate::error::{Error, Result};
use crate::format::shard_index::{EXTENSION, extension_of};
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
    let above = checkpoint.unlisted_folders().map(|path| (path, None, view.modified));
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
        let access = view.companion_access.get(path).copied().unwrap_or(view.file_access);
        let attributes = if let Some(content) = &content {
            Attributes::file(content.as_ref().map_or(0, |content| content.len()), access, modified)
        } else {
            folders.insert(path, number);
            Attributes::folder(access.read_only(), modified)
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
        let find = |name: &OsStr| {
            children.binary_search_by(|&child| (*members[child].name).cmp(name)).ok()
        };
        // `NAME.sft` also opens as `NAME.sft.safetensors`, which scripts may rely on.
        let short = name.to_str().and_then(|name| name.strip_suffix(EXTENSION));
        let short = short.filter(|short| extension_of(short).is_some_and(|end| end != EXTENSION));
        let found = find(name).or_else(|| find(short?.as_ref()));
        Ok(found.map(|place| folder.to(children[place])))
    }

    fn entry(&self, folder: &Node, position: usize) -> Result<Option<Entry<'_>>> {
        let members = self.members()?;
        Ok(members[folder.number].children.get(position).map(|&child| Entry {
            name: (&members[child].name).into(),
            node: folder.to(child),
            next: position + 1,
        }))
    }

    fn is_for_loaders(&self) -> bool {
        true
    }

    fn parent(&self, folder: &Node) -> Result<Node> {
        Ok(folder.to(self.members()?[folder.number].parent))
    }
}
