use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::{Exit, SUCCESS, output};
use crate::checkpoint::storage;
use crate::error::{Result, printable};
use crate::fs::Tree;

/// List a folder of the tree, with no mount
#[derive(clap::Args)]
pub(super) struct Arguments {
    source: PathBuf,
    /// A path in the tree, such as `tensors`
    #[arg(default_value = "/")]
    path: PathBuf,
    /// Show sizes in bytes, and mark folders with a slash
    #[arg(short, long)]
    long: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listed<'a> {
    name: &'a str,
    r#type: &'a str,
    size: u64,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let tree = Tree::of(super::open(&[self.source])?);
        let node = tree.resolve(&self.path)?;
        let entries: Vec<_> = if node.is_folder() {
            tree.list(&node, 0)
                .map(|entry| (entry.name.to_string_lossy().into_owned(), entry.node))
                .collect()
        } else {
            vec![(storage::name_of(&self.path).into_owned(), node)]
        };
        let entries = entries.into_iter().map(|(name, node)| Ok((name, tree.attributes(&node)?)));
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        entries.sort_by(|left, right| left.0.cmp(&right.0));
        if self.json {
            let entries = entries.iter().map(|(name, attributes)| {
                let kind = if attributes.is_folder { "folder" } else { "file" };
                Listed { name, r#type: kind, size: attributes.size }
            });
            output::print_json(&BTreeMap::from([("entries", entries.collect::<Vec<_>>())]))?;
            return Ok(SUCCESS);
        }
        output::print(|out| {
            entries.iter().try_for_each(|(name, attributes)| match printable(name) {
                name if !self.long => writeln!(out, "{name}"),
                name if attributes.is_folder => writeln!(out, "{:>12} {name}/", ""),
                name => writeln!(out, "{:>12} {name}", attributes.size),
            })
        })?;
        Ok(SUCCESS)
    }
}
