//! What a path of the tree leads to, and its inode number.

use std::hash::{DefaultHasher, Hash, Hasher};

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Kind { $($(#[$doc])* $kind,)* }
        const KINDS: &[Kind] = &[$(Kind::$kind,)*];
    };
}

kinds! {
    Root,
    DaemonInfo,
    Index,
    Metadata,
    Tensors,
    TensorsMetadata,
    Raw,
    Sidecar,
    Slices,
    SliceFolder,
    /// `all.json`
    WholeSidecar,
    /// `all.npy`
    WholeArray,
    /// Any other file of a slice folder.
    Slice,
    /// `model/`, or a companion folder in it.
    ModelFolder,
    ModelFile,
    Companion,
    /// `as/`
    Casts,
    Staging,
    Staged,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    /// Which rendition of the checkpoint it belongs to; 0 is the source's own.
    pub rendition: u8,
    pub kind: Kind,
    /// Which one of its kind: mostly, the tensor's place in the checkpoint.
    pub number: usize,
    /// The file name of a [`Kind::Slice`].
    pub name: Option<Box<str>>,
}

/// Marks the inode numbers that are hashes, and so cannot be decoded.
const HASHED: u64 = 1 << 62;

impl Node {
    pub const ROOT: Self = Self { rendition: 0, kind: Kind::Root, number: 0, name: None };

    /// Another node of the same rendition.
    pub fn to(&self, kind: Kind, number: usize) -> Self {
        Self { rendition: self.rendition, kind, number, name: None }
    }

    pub fn is_folder(&self) -> bool {
        use Kind::{Casts, ModelFolder, Root, SliceFolder, Slices, Staging, Tensors};
        matches!(self.kind, Root | Tensors | Slices | SliceFolder | ModelFolder | Casts | Staging)
    }

    /// Everything that a folder lists is numbered by arithmetic, and so costs no memory.
    pub fn inode(&self) -> u64 {
        if self.name.is_some() {
            let mut hasher = DefaultHasher::new();
            self.hash(&mut hasher);
            return HASHED | hasher.finish() >> 3;
        }
        1 + ((self.number as u64) << 8 | u64::from(self.rendition) << 5 | self.kind as u64)
    }

    pub fn from_inode(inode: u64) -> Option<Self> {
        let bits = inode.checked_sub(1).filter(|_| inode & HASHED == 0)?;
        let kind = *KINDS.get(bits as usize & 0x1F)?;
        Some(Self { rendition: bits as u8 >> 5, kind, number: (bits >> 8) as usize, name: None })
    }
}
