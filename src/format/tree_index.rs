//! A mount's `index.json`: every tensor, and where its bytes are.

use std::collections::HashMap;
use std::io::{self, Write};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::dtype::Dtype;

pub(crate) const FILE_NAME: &str = "index.json";

#[derive(Deserialize)]
pub(crate) struct TreeIndex {
    pub files: HashMap<String, ListedFile>,
    pub tensors: IndexMap<String, ListedTensor>,
}

/// A source file's fingerprint, by which a reader checks that it is still the file that was
/// mounted.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct ListedFile {
    pub size: u64,
    /// Whole seconds, which any JSON reader keeps exact; `mtime_nsec` has the rest.
    pub mtime: i64,
    pub mtime_nsec: i64,
    pub inode: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ListedTensor {
    pub path: String,
    pub dtype: Dtype,
    pub shape: Box<[u64]>,
    pub nbytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
}

/// The text up to the first tensor.
pub(crate) fn head<'a>(files: impl Iterator<Item = (&'a str, ListedFile)>) -> String {
    let line = |(number, (path, file))| member(number, path, &serde_json::json!(file).to_string());
    let files: String = files.enumerate().map(line).collect();
    format!("{{\n\"version\": 1,\n\"files\": {{{files}\n}},\n\"tensors\": {{")
}

/// The JSON member for one tensor. `number` is its position in the list.
pub(crate) fn tensor(number: usize, name: &str, listed: &ListedTensor) -> String {
    let mut text = Vec::new();
    let _ = listed.serialize(&mut serde_json::Serializer::with_formatter(&mut text, Spaced));
    member(number, name, &String::from_utf8_lossy(&text))
}

/// The text after the last tensor.
pub(crate) const TAIL: &str = "\n}\n}\n";

fn member(number: usize, key: &str, value: &str) -> String {
    format!("{}\n  {}: {value}", if number == 0 { "" } else { "," }, super::json::string(key))
}

/// A JSON formatter that writes one line, with a space after each comma and colon.
struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        out.write_all(if is_first { b"" } else { b", " })
    }

    fn begin_object_key<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, is_first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
