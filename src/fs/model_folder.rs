//! What `model/` holds beside the checkpoint.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::SystemTime;

use super::access::{Access, Paths};
use crate::error::Result;
use crate::source::companions::Companions;
use crate::storage::{LazyFile, StoredFile};
use crate::tensor::content::ContentRef;

/// This many companions are held open, and so outlive being replaced, as the source does. A
/// folder can have more files than a process may open.
const HELD_OPEN: usize = 256;

/// Entry 0 is `model/` itself.
pub(super) struct ModelFolder(pub Vec<Member>);

pub(super) struct Member {
    pub name: OsString,
    pub parent: usize,
    /// Sorted by name.
    pub children: Vec<usize>,
    /// `None` for a folder. A file that cannot be opened fails when it is used.
    pub content: Option<Result<ContentRef>>,
    pub size: u64,
    pub access: Access,
    pub modified: SystemTime,
}

impl ModelFolder {
    pub fn new(companions: &Companions, access: Access, modified: SystemTime) -> Self {
        let (name, children) = Default::default();
        let mut members =
            vec![Member { name, parent: 0, children, content: None, size: 0, access, modified }];
        let mut folders = HashMap::from([(Path::new(""), 0)]);
        let mut paths = Paths::default();
        for (companion, number) in companions.entries.iter().zip(1..) {
            let parent =
                companion.relative.parent().and_then(|p| folders.get(p)).copied().unwrap_or(0);
            let content = companion.status.is_file().then(|| match number {
                ..=HELD_OPEN => StoredFile::open(&companion.path).map(|file| file.content()),
                _ => LazyFile::content(&companion.path),
            });
            if content.is_none() {
                folders.insert(&companion.relative, number);
            }
            members[parent].children.push(number);
            members.push(Member {
                name: companion.relative.file_name().unwrap_or_default().to_owned(),
                parent,
                children: Vec::new(),
                size: content.iter().flatten().map(|content| content.len()).sum(),
                content,
                access: access.and(paths.access(&companion.path)),
                modified: companion.status.modified().unwrap_or(modified),
            });
        }
        Self(members)
    }

    pub fn find(&self, folder: usize, name: &std::ffi::OsStr) -> Option<usize> {
        let children = &self.0[folder].children;
        children
            .binary_search_by(|&child| (*self.0[child].name).cmp(name))
            .ok()
            .map(|at| children[at])
    }
}
