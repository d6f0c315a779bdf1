//! The tree: what is where, and what it reads as. It needs no kernel: `ls` and `cat` walk it too.

mod access;
mod documents;
mod folder;
mod gguf;
mod model;
mod node;
mod slices;
mod staged;
mod subtree;
mod tensors;
mod view;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Component, Path};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use self::documents::Document;
use self::folder::Folder;
pub(super) use self::node::{MAX_TREES, Node};
use self::staged::WritableFolder;
pub(super) use self::subtree::{Attributes, Writable};
use self::subtree::{DirEntry, Subtree};
use self::view::View;
use crate::check::Allow;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::format::{DAEMON_FILE_NAME, PREVIEW, PROBLEMS, tree_index};
use crate::staging::{COMPANIONS, Staging};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};
use crate::text::shown;

type MakeSubtree = fn(Arc<View>) -> Box<dyn Subtree>;

/// What the root of every view holds.
const IN_EVERY_VIEW: &[(&str, MakeSubtree)] = &[
    (tree_index::FILE_NAME, Document::index),
    ("metadata.json", Document::metadata),
    ("tensors", tensors::Tensors::of),
    ("slices", slices::Slices::of),
    ("model", model::Model::of),
];

/// The folders of `as/`, each with the dtype that it casts to.
const CASTS: [(&str, Dtype); 3] = [("f32", Dtype::F32), ("f16", Dtype::F16), ("bf16", Dtype::BF16)];

/// Numbers the subtrees of a tree as they are made. The root is made last, and is number 0.
#[derive(Default)]
struct Builder {
    /// The subtrees, starting at number 1.
    subtrees: Vec<Box<dyn Subtree>>,
    /// Each subtree's parent folder, unless that is the root.
    parents: HashMap<u8, u8>,
}

impl Builder {
    fn add(&mut self, subtree: Box<dyn Subtree>) -> u8 {
        self.subtrees.push(subtree);
        u8::try_from(self.subtrees.len()).expect("a tree has at most 255 subtrees")
    }

    fn add_folder(&mut self, folder: Folder) -> u8 {
        let children = folder.children.clone();
        let number = self.add(Box::new(folder));
        self.parents.extend(children.into_iter().map(|(_, child)| (child, number)));
        number
    }

    fn root_of(&mut self, view: &Arc<View>) -> Folder {
        let usual = IN_EVERY_VIEW.iter().map(|(name, make)| (*name, self.add(make(view.clone()))));
        Folder { view: view.clone(), is_root: true, children: usual.collect() }
    }

    fn finish(self, root: Folder, view: Arc<View>) -> Tree {
        let Self { mut subtrees, parents } = self;
        subtrees.insert(0, Box::new(root));
        let (staging, preview, daemon_info) = Default::default();
        let source =
            view.checkpoint().expect("a tree's own view is made of its checkpoint").clone();
        Tree { number: 0, subtrees, parents, view, source, staging, preview, daemon_info }
    }
}

pub(crate) struct Tree {
    /// The tree's number, which its nodes have as [`Node::tree`].
    pub(super) number: u32,
    subtrees: Vec<Box<dyn Subtree>>,
    parents: HashMap<u8, u8>,
    view: Arc<View>,
    source: Arc<Checkpoint>,
    pub(super) staging: Option<Arc<Staging>>,
    /// An empty folder, in whose place a mount shows the root of the latest preview.
    pub(super) preview: Option<Node>,
    daemon_info: Arc<OnceLock<Result<ContentRef>>>,
}

impl Tree {
    pub fn new(source: &Arc<Checkpoint>, staging: Option<Arc<Staging>>, allow: Allow) -> Self {
        let view = Arc::new(View::of_source(source, allow));
        let daemon_info = Arc::<OnceLock<_>>::default();
        let mut builder = Builder::default();
        let mut root = builder.root_of(&view);
        let edited = CASTS.into_iter().zip(1..).map(|((name, dtype), number)| {
            // F16 and BF16 files have equal sizes. With equal times, rsync would mix them up.
            let edited = builder.root_of(&view.cast(dtype, Duration::from_secs(2 * number)).into());
            (name, builder.add_folder(edited))
        });
        let edited = Folder { view: view.clone(), is_root: false, children: edited.collect() };
        root.children.push(("as", builder.add_folder(edited)));
        root.children.push(("gguf", builder.add(gguf::GgufFiles::of(view.clone()))));
        let document = Document::given(view.clone(), daemon_info.clone());
        root.children.push((DAEMON_FILE_NAME, builder.add(document)));
        let preview = staging.as_ref().map(|staging| {
            root.children.push(("staging", builder.add(WritableFolder::of(staging, "", &view))));
            if staging.target.is_folder() {
                let companions = WritableFolder::of(staging, COMPANIONS, &view);
                root.children.push(("companions", builder.add(companions)));
            }
            let preview = builder.add_folder(Folder::empty(&view));
            root.children.push((PREVIEW, preview));
            Node::top_of(preview)
        });
        Self { staging, preview, daemon_info, ..builder.finish(root, view) }
    }

    /// Builds a preview tree: of the staged checkpoint, or of a file that lists its problems.
    pub(super) fn previewing(&self, number: u32, staged: Result<Checkpoint, String>) -> Self {
        let mut builder = Builder::default();
        let (view, root) = match staged {
            Ok(checkpoint) => {
                let view = Arc::new(self.view.previewing(checkpoint));
                (view.clone(), builder.root_of(&view))
            }
            Err(text) => {
                let view = Arc::new(self.view.previewing(Checkpoint::empty()));
                let text = Arc::new(Ok(content::bytes(text)).into());
                let children = vec![(PROBLEMS, builder.add(Document::given(view.clone(), text)))];
                (view.clone(), Folder { children, ..Folder::empty(&view) })
            }
        };
        Self { number, ..builder.finish(root, view) }
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.source
    }

    /// Why `model/` holds only its list of problems, if it does.
    pub fn model_problem(&self) -> Option<Error> {
        model::problem_of(&self.view)
    }

    /// Whether `allow_other` lets everyone read it.
    pub fn is_public(&self) -> bool {
        self.view.access.mode & 0o004 != 0
    }

    /// Gives the tree its [`DAEMON_FILE_NAME`] file.
    pub fn set_daemon_info(&self, content: ContentRef) {
        self.daemon_info.get_or_init(|| Ok(content));
    }

    /// Whether `content` is the daemon's info file, whose bytes change unseen by the kernel.
    pub(super) fn is_daemon_info(&self, content: &ContentRef) -> bool {
        matches!(self.daemon_info.get(), Some(Ok(info)) if Arc::ptr_eq(info, content))
    }

    pub(super) fn own(&self, node: Node) -> Node {
        Node { tree: self.number, ..node }
    }

    fn subtree(&self, node: &Node) -> &dyn Subtree {
        &*self.subtrees[usize::from(node.subtree)]
    }

    pub(super) fn is_in_model(&self, node: &Node) -> bool {
        self.subtree(node).is_for_loaders()
    }

    pub(super) fn waits_to_list(&self, folder: &Node) -> bool {
        self.subtree(folder).waits_to_list()
    }

    pub fn attributes(&self, node: &Node) -> Result<Attributes> {
        self.subtree(node).attributes(node)
    }

    /// A file's bytes. Getting them, and their length, reads no tensor data.
    pub fn content(&self, node: &Node) -> Result<ContentRef> {
        self.subtree(node).content(node)
    }

    /// Looks up `name` in a folder. `None` if it is absent, and an error for an invalid slice.
    pub fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        Ok(self.subtree(folder).lookup(folder, name)?.map(|node| self.own(node)))
    }

    /// The first entry of a folder from `position` on.
    pub fn entry(&self, folder: &Node, position: usize) -> Result<Option<DirEntry<'_>>> {
        let entry = self.subtree(folder).entry(folder, position)?;
        Ok(entry.map(|entry| DirEntry { node: self.own(entry.node), ..entry }))
    }

    pub fn parent(&self, folder: &Node) -> Result<Node> {
        match folder.number {
            0 => Ok(self.own(Node::top_of(self.parents.get(&folder.subtree).map_or(0, |&n| n)))),
            _ => self.subtree(folder).parent(folder),
        }
    }

    pub(super) fn writable(&self, node: &Node) -> Option<Writable<'_>> {
        self.subtree(node).writable(node)
    }

    /// The node at `path`, which is relative to the root even if it starts with a slash.
    pub fn resolve(&self, path: &Path) -> Result<Node> {
        let mut node = Node::ROOT;
        for part in path.components() {
            node = match part {
                Component::Normal(_) | Component::ParentDir
                    if !self.attributes(&node)?.is_folder =>
                {
                    return Err(Error::not_found(format!("{} goes through a file", shown(path))));
                }
                Component::Normal(name) => self.lookup(&node, name)?.ok_or_else(|| {
                    let error = Error::not_found(format!("the tree has no {}", shown(path)));
                    self.subtree(&node).problem().unwrap_or_else(|| {
                        error.with_hint("`safetfs ls SOURCE tensors` lists the tensors' file names")
                    })
                })?,
                Component::ParentDir => self.parent(&node)?,
                _ => node,
            };
        }
        Ok(node)
    }

    /// The tensors that a path stands for, with their names: all of a tree or its `tensors/`, one
    /// tensor or slice, or any other file as bytes.
    pub fn tensors_at(&self, path: &Path) -> Result<Vec<(String, Tensor)>> {
        let node = self.resolve(path)?;
        if let Some(checkpoint) = self.subtree(&node).checkpoint(&node) {
            return Ok(checkpoint?.tensors.clone().into_iter().collect());
        }
        let content = self.file_at(path)?;
        let spec = Spec::new(Dtype::U8, [content.len()]);
        Ok(vec![(path.to_string_lossy().into_owned(), Tensor { spec, content })])
    }

    pub fn file_at(&self, path: &Path) -> Result<ContentRef> {
        let node = self.resolve(path)?;
        if self.attributes(&node)?.is_folder {
            let error = Error::invalid(format!("{} is a folder", shown(path)));
            return Err(error.with_hint("`safetfs ls` lists it"));
        }
        self.content(&node)
    }
}
