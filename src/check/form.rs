//! What a result is made into, which decides what has to hold of it.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// A folder, with its companions.
    Folder,
    FolderInPlace,
    File,
    /// A file that stays beside the source's companions.
    FileInPlace,
    /// A GGUF, which has the config and the tokenizer inside.
    Gguf,
    /// Tensors in memory.
    Loaded,
}
