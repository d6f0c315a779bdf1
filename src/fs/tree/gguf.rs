//! `gguf/`: the model as a GGUF of each type, computed as it is read.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::node::Node;
use super::subtree::{Attributes, DirEntry, Subtree};
use super::view::View;
use crate::check::{self, Form};
use crate::checkpoint::CONFIG;
use crate::edit::Findings;
use crate::edit::gguf::{quantize, ready_to_write, translate};
use crate::error::{Error, Result};
use crate::format::{PROBLEMS, tokenizer_files};
use crate::fs::computed_ahead::computed_ahead;
use crate::gguf::Mix;
use crate::output::format::Format;
use crate::output::format::gguf::Gguf;
use crate::tensor::content::{self, ContentRef};
use crate::tensor::overflow::Permit;

pub(super) struct GgufFiles {
    view: Arc<View>,
    /// File `n` is node `n + 1`.
    files: OnceLock<Listing>,
}

struct Listing {
    files: Vec<(String, ContentRef)>,
    /// Why some types are missing, or all.
    problem: Option<Error>,
    _permits: Vec<Permit>,
}

impl GgufFiles {
    pub fn of(view: Arc<View>) -> Box<dyn Subtree> {
        Box::new(Self { view, files: OnceLock::new() })
    }

    fn listing(&self) -> &Listing {
        self.files.get_or_init(|| {
            let mut listing = Listing::of(&self.view).unwrap_or_else(|error| Listing {
                files: Vec::new(),
                problem: Some(error),
                _permits: Vec::new(),
            });
            let problem = listing.problem.as_ref().map(|it| content::bytes(it.report() + "\n"));
            listing.files.extend(problem.map(|text| (PROBLEMS.to_owned(), text)));
            listing
        })
    }

    fn file(&self, node: &Node) -> Result<&ContentRef> {
        let file = self.listing().files.get(node.number.wrapping_sub(1));
        file.map(|(_, content)| content).ok_or_else(|| Error::errno(libc::ESTALE))
    }
}

impl Listing {
    fn of(view: &View) -> Result<Self> {
        let mut findings = Findings::default();
        let gguf = translate(view.checkpoint()?, &mut findings)?;
        Error::all(check::problems(&gguf, Form::Gguf, view.allow))?;
        let (mut files, mut permits, mut problem) = (Vec::new(), Vec::new(), None);
        for mix in Mix::ALL {
            let made = quantize(&gguf, mix, &mut findings)
                .and_then(|it| ready_to_write(&it, &mut findings));
            match made.and_then(|it| Ok((Gguf.file(&it)?, it))) {
                Ok((file, checkpoint)) => {
                    files.push((format!("{}.gguf", mix.name), computed_ahead(file)));
                    permits.extend(view.allow.permit(&checkpoint));
                }
                Err(error) => drop(problem.get_or_insert(error)),
            }
        }
        findings.into_result()?.iter().for_each(|warning| log::warn!("gguf/: {warning}"));
        Ok(Self { files, problem, _permits: permits })
    }
}

impl Subtree for GgufFiles {
    fn attributes(&self, node: &Node) -> Result<Attributes> {
        // Listing the mount's root must not read the tokenizer.
        if node.number == 0 {
            return Ok(self.view.folder());
        }
        // A file has the config and the tokenizer in it, so it is closed to whoever they are.
        let View { companion_access, file_access, modified, .. } = &*self.view;
        let inside = companion_access
            .iter()
            .filter(|(path, _)| *path == Path::new(CONFIG) || tokenizer_files::include(path));
        let access = inside.fold(file_access.read_only(), |all, (_, it)| all.and(it.read_only()));
        let access = access.showing(file_access.mode & 0o200);
        Ok(Attributes::file(self.file(node)?.len(), access, *modified))
    }

    fn content(&self, file: &Node) -> Result<ContentRef> {
        self.file(file).cloned()
    }

    fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        let found = self.listing().files.iter().position(|(own, _)| name.eq_ignore_ascii_case(own));
        Ok(found.map(|position| folder.to(position + 1)))
    }

    fn entry(&self, folder: &Node, position: usize) -> Result<Option<DirEntry<'_>>> {
        let found = self.listing().files.get(position);
        Ok(found.map(|(name, _)| DirEntry::at(position, name, folder.to(position + 1))))
    }

    fn problem(&self) -> Option<Error> {
        self.listing().problem.clone()
    }

    fn is_for_loaders(&self) -> bool {
        true
    }

    fn waits_to_list(&self) -> bool {
        self.files.get().is_none()
    }
}
