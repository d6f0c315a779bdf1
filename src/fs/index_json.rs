//! `index.json`: every tensor, and where its bytes are.

use std::fmt::Write as _;
use std::ops::Range;
use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::content::{self, Shared};
use crate::format::{json, names, sidecar};

/// How many entries are rendered at a time. The whole text can be larger than the daemon may be.
const PAGE: usize = 256;

pub(super) fn content(checkpoint: &Arc<Checkpoint>) -> Shared {
    let mut head = String::from("{\n\"version\": 1,\n\"files\": {");
    for (number, file) in checkpoint.origin.files.iter().enumerate() {
        let (path, identity) = (json::string(&file.path.to_string_lossy()), file.identity());
        let _ = write!(head, "{}\n  {path}: {}", comma(number), serde_json::json!(identity));
    }
    head.push_str("\n},\n\"tensors\": {");
    let count = checkpoint.tensors.len();
    let pages = (0..count).step_by(PAGE).map(|first| {
        let checkpoint = checkpoint.clone();
        content::rendered(move || page(&checkpoint, first..count.min(first + PAGE)))
    });
    content::concat(
        [content::bytes(head)].into_iter().chain(pages).chain([content::bytes("\n}\n}\n")]),
    )
}

fn comma(number: usize) -> &'static str {
    if number == 0 { "" } else { "," }
}

fn page(checkpoint: &Checkpoint, numbers: Range<usize>) -> String {
    let mut text = String::new();
    for (number, (name, tensor)) in numbers.clone().zip(&checkpoint.tensors[numbers]) {
        let path = json::string(&format!("tensors/{}", names::escape(name)));
        let (name, members) = (json::string(name), sidecar::members(&tensor.spec));
        let _ = write!(text, "{}\n  {name}: {{\"path\": {path}, {members}", comma(number));
        if let Some(extent) = tensor.content.plain() {
            let file = json::string(&extent.file.path.to_string_lossy());
            let _ = write!(text, ", \"file\": {file}, \"offset\": {}", extent.offset);
        }
        text.push('}');
    }
    text
}
