//! Each sink, as a function from a file's content to the bytes that it stores.

use std::path::PathBuf;

use crate::output::disk::modes::ModeLimit;
use crate::output::sink::{LocalSink, OutputEntry, Sink};
use crate::output::target::Target;
use crate::tensor::content::ContentRef;

fn local(content: &ContentRef) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.safetensors");
    let mut sink = LocalSink::beside(Target::new(&out, None, false).unwrap());
    let limit = ModeLimit::of_content(content);
    let entry = OutputEntry { relative: PathBuf::new(), content: Some(content.clone()), limit };
    sink.put(&[entry], &mut |_, _| Ok(())).unwrap();
    // It is not committed, since that would only wait for the disk again.
    std::fs::read(sink.new_path()).unwrap()
}

/// Every remote sink reads its files in this way. tests/uploads/ covers their protocols.
#[cfg(feature = "remote")]
fn in_parts(content: &ContentRef) -> Vec<u8> {
    crate::output::sink::remote::sent_in_parts(content, content.len() / 5 + 1)
}

pub(super) const SINKS: &[fn(&ContentRef) -> Vec<u8>] = &[
    local,
    #[cfg(feature = "remote")]
    in_parts,
];
