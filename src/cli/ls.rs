use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::edits::EditOptions;
use super::opening::OpenArguments;
use super::{Exit, SUCCESS, output};
use crate::error::Result;
use crate::storage;
use crate::text::Printable;

/// How many names are sorted in memory at a time. A folder can have millions.
const RUN: usize = 1 << 19;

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
    #[command(flatten)]
    opening: OpenArguments,
    #[command(flatten)]
    edits: EditOptions,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    r#type: &'static str,
    size: u64,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let tree = self.edits.tree(&self.source, &self.opening)?;
        let node = tree.resolve(&self.path)?;
        let own = tree.attributes(&node)?;
        let name_at = |position| match tree.entry(&node, position) {
            Ok(Some(entry)) if own.is_folder => entry.name.to_string_lossy().into_owned(),
            _ => storage::name_of(&self.path).into_owned(),
        };
        // Each entry's position in the listing, and its size unless it is a folder.
        let mut entries = Vec::new();
        let mut position = 0;
        if !own.is_folder {
            entries.push((position, Some(own.size)));
        }
        while own.is_folder
            && let Some(entry) = tree.entry(&node, position)?
        {
            let attributes = tree.attributes(&entry.node)?;
            entries.push((position, (!attributes.is_folder).then_some(attributes.size)));
            position = entry.next;
        }
        for run in entries.chunks_mut(RUN) {
            run.sort_by_cached_key(|&(position, _)| name_at(position));
        }
        if entries.len() > RUN {
            // The stable sort detects the sorted runs, and only merges them.
            entries.sort_by_key(|&(position, _)| name_at(position));
        }
        let mut entries = entries.iter().map(|&(position, size)| (name_at(position), size));
        if self.json {
            let entries = entries.map(|(name, size)| {
                let kind = if size.is_none() { "folder" } else { "file" };
                Listed { name, r#type: kind, size: size.unwrap_or(0) }
            });
            output::print_json(&BTreeMap::from([("entries", output::Array(entries))]))?;
            return Ok(SUCCESS);
        }
        output::print(|out| {
            entries.try_for_each(|(name, size)| match (Printable(&name), size) {
                (name, _) if !self.long => writeln!(out, "{name}"),
                (name, None) => writeln!(out, "{:>12} {name}/", ""),
                (name, Some(size)) => writeln!(out, "{size:>12} {name}"),
            })
        })?;
        Ok(SUCCESS)
    }
}
