//! `slices/`: a folder for each tensor, in which any index is a file.

use std::ffi::OsStr;
use std::sync::Arc;

use super::node::Node;
use super::subtree::{Attributes, DirEntry, Subtree};
use super::view::View;
use crate::error::{Error, Result};
use crate::render;
use crate::tensor::content::ContentRef;
use crate::text::quoted;

/// The files that a tensor's folder lists. The second needs a dtype that has values.
const LISTED: [&str; 2] = ["all.json", "all.npy"];
/// The node numbers for each tensor: one for its folder, then one for each listed file.
const NUMBERS: usize = 1 + LISTED.len();

pub(super) struct Slices(Arc<View>);

/// The tensor that a node below the top belongs to, and its file name unless it is the folder.
fn decode(node: &Node) -> Option<(usize, Option<&str>)> {
    let number = node.number.checked_sub(1)?;
    let listed = (number % NUMBERS).checked_sub(1).map(|place| LISTED[place]);
    Some((number / NUMBERS, node.name.as_deref().or(listed)))
}

impl Slices {
    pub fn of(view: Arc<View>) -> Box<dyn Subtree> {
        Box::new(Self(view))
    }
}

impl Subtree for Slices {
    fn attributes(&self, node: &Node) -> Result<Attributes> {
        Ok(match decode(node) {
            Some((_, Some(_))) => self.0.file(&self.content(node)?),
            _ => self.0.folder(),
        })
    }

    fn content(&self, file: &Node) -> Result<ContentRef> {
        let Some((number, Some(file_name))) = decode(file) else {
            return Err(Error::errno(libc::EISDIR));
        };
        let (name, tensor) = self.0.tensor(number)?;
        render::slice_file(tensor, file_name).map_err(|error| {
            let slice = quoted(file_name);
            let name = quoted(name);
            error.during(format!("no slice {slice} of {name} ({})", tensor.spec))
        })
    }

    fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        let Some(name) = name.to_str() else { return Ok(None) };
        if folder.number == 0 {
            return Ok(self.0.number_of(name)?.map(|tensor| folder.to(1 + tensor * NUMBERS)));
        }
        let file = match LISTED.iter().position(|listed| *listed == name) {
            Some(place) => folder.to(folder.number + 1 + place),
            None => Node { name: Some(name.into()), ..folder.clone() },
        };
        self.content(&file).map(|_| Some(file))
    }

    fn entry(&self, folder: &Node, position: usize) -> Result<Option<DirEntry<'_>>> {
        let Some((tensor, _)) = decode(folder) else {
            let name = self.0.file_name(position)?;
            let node = folder.to(1 + position * NUMBERS);
            return Ok(name.map(|name| DirEntry::at(position, name, node)));
        };
        let listed =
            if self.0.tensor(tensor)?.1.dtype().has_values() { &LISTED } else { &LISTED[..1] };
        let node = folder.to(folder.number + 1 + position);
        Ok(listed.get(position).map(|&name| DirEntry::at(position, name, node)))
    }
}
