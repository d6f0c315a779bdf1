//! `index.json`: every tensor, and where its bytes are.

use std::fmt::Write as _;

use super::rendition::Tensors;
use crate::format::{json, names, sidecar};
use crate::tensor::content::{self, ContentRef};

/// How many entries are rendered at a time. The whole text can be larger than the daemon may be.
const PAGE: usize = 256;

pub(super) fn content(tensors: &Tensors) -> ContentRef {
    let checkpoint = &tensors.checkpoint;
    let mut head = String::from("{\n\"version\": 1,\n\"files\": {");
    // JSON cannot hold a path that is not UTF-8, so readers of such a file go through the tree.
    let files = checkpoint.origin.files.iter().filter_map(|file| Some((file.path.to_str()?, file)));
    for (number, (path, file)) in files.enumerate() {
        let (path, identity) = (json::string(path), file.identity());
        let _ = write!(head, "{}\n  {path}: {}", comma(number), serde_json::json!(identity));
    }
    head.push_str("\n},\n\"tensors\": {");

    let pages = (0..checkpoint.tensors.len()).step_by(PAGE).map(|first| {
        let tensors = tensors.clone();
        content::rendered(move || page(&tensors, first))
    });
    content::concat(
        [content::bytes(head)].into_iter().chain(pages).chain([content::bytes("\n}\n}\n")]),
    )
}

fn comma(number: usize) -> &'static str {
    if number == 0 { "" } else { "," }
}

fn page(tensors: &Tensors, first: usize) -> String {
    let mut text = String::new();
    for (number, (name, tensor)) in (first..first + PAGE).zip(tensors.from(first)) {
        let path = json::string(&format!("tensors/{}", names::escape(name)));
        let (name, members) = (json::string(name), sidecar::members(&tensor.spec));
        let _ = write!(text, "{}\n  {name}: {{\"path\": {path}, {members}", comma(number));
        if let Some(extent) = tensor.content.plain()
            && let Some(file) = extent.file.path.to_str().map(json::string)
        {
            let _ = write!(text, ", \"file\": {file}, \"offset\": {}", extent.offset);
        }
        text.push('}');
    }
    text
}
