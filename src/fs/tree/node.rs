//! What a path of the tree leads to, and its inode number.

use std::hash::{DefaultHasher, Hash, Hasher};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    /// Which tree it belongs to: 0 for the mount's own, and more for each preview in turn.
    pub tree: u32,
    /// The number of the subtree that it belongs to.
    pub subtree: u8,
    /// The node's number, which its subtree assigns. The subtree's top is 0.
    pub number: usize,
    /// The name in folder `number` of an unlisted file that cannot be numbered, such as a slice.
    pub name: Option<Box<str>>,
}

/// Marks the inode numbers that are hashes, and so cannot be decoded.
const HASHED: u64 = 1 << 62;
/// The bit at which an unhashed inode number has its tree. The lowest byte is the subtree, and the
/// node's number lies between.
const TREE_SHIFT: u32 = 38;
/// How many trees fit in an inode number.
pub(crate) const MAX_TREES: u32 = (HASHED >> TREE_SHIFT) as u32 - 1;

impl Node {
    pub const ROOT: Self = Self::top_of(0);

    pub const fn top_of(subtree: u8) -> Self {
        Self { tree: 0, subtree, number: 0, name: None }
    }

    /// Another node of the same subtree.
    pub fn to(&self, number: usize) -> Self {
        Self { tree: self.tree, subtree: self.subtree, number, name: None }
    }

    /// The node's inode number. It is computed for listed nodes and hashed for named ones, so
    /// listings cost no memory.
    pub fn inode(&self) -> u64 {
        if self.name.is_some() {
            let mut hasher = DefaultHasher::new();
            self.hash(&mut hasher);
            return HASHED | hasher.finish() >> 3;
        }
        let tree = u64::from(self.tree) << TREE_SHIFT;
        1 + (tree | (self.number as u64) << 8 | u64::from(self.subtree))
    }

    pub fn from_inode(inode: u64) -> Option<Self> {
        let bits = inode.checked_sub(1).filter(|_| inode & HASHED == 0)?;
        let tree = bits >> TREE_SHIFT;
        let number = (bits % (1 << TREE_SHIFT)) >> 8;
        Some(Self { tree: tree as u32, subtree: bits as u8, number: number as usize, name: None })
    }
}
