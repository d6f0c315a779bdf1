//! Parsing and writing of file formats and names, with no I/O.

pub(crate) mod block_values;
pub(crate) mod config;
pub(crate) mod cursor;
pub(crate) mod dtype;
pub(crate) mod family;
pub(crate) mod gguf;
pub(crate) mod gguf_values;
pub(crate) mod header;
pub(crate) mod imatrix;
pub(crate) mod json;
pub(crate) mod layout;
pub(crate) mod members;
pub(crate) mod metadata;
pub(crate) mod names;
pub(crate) mod npy;
pub(crate) mod pickle;
pub(crate) mod shard_index;
pub(crate) mod shard_name;
pub(crate) mod sidecar;
pub(crate) mod size;
pub(crate) mod small_floats;
pub(crate) mod sniff;
pub(crate) mod string_map;
pub(crate) mod tokenizer_files;
pub(crate) mod tree_index;
pub(crate) mod weights_name;
pub(crate) mod wrappers;

/// The most bytes that a header, an index or any other JSON input may have.
pub(crate) const MAX_JSON_BYTES: u64 = 100_000_000;
/// The most dimensions that a tensor may have; NumPy's limit too.
pub(crate) const MAX_DIMENSIONS: usize = 64;
/// The header's key for metadata, which no tensor can have as its name.
pub(crate) const METADATA_KEY: &str = "__metadata__";
/// The unlisted file at the root of a mount in which its daemon describes itself.
pub(crate) const DAEMON_FILE_NAME: &str = ".safetfs";
/// The folder of a mount that shows what a commit would write.
pub(crate) const PREVIEW: &str = "preview";
/// The only file in the preview folder while a commit would be refused.
pub(crate) const PROBLEMS: &str = "problems.txt";
