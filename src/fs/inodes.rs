//! The inodes of slices that the kernel has looked up. Their number is unbounded, so each is kept
//! only until the kernel forgets it.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::tree::Node;
use crate::error::{Error, Result};

/// Nodes with their look-up counts. Unlike a hash map, a B-tree gives memory back as it empties.
#[derive(Default)]
pub(super) struct Inodes(Mutex<BTreeMap<u64, (Node, u64)>>);

impl Inodes {
    /// Counts one look-up of `node`, and gives its number.
    pub fn remember(&self, node: &Node) -> u64 {
        let mut inode = node.inode();
        if node.name.is_none() {
            return inode;
        }
        let mut known = self.0.lock();
        while known.get(&inode).is_some_and(|(other, _)| other != node) {
            inode += 1;
        }
        known.entry(inode).or_insert_with(|| (node.clone(), 0)).1 += 1;
        inode
    }

    pub fn forget(&self, inode: u64, lookups: u64) {
        let mut known = self.0.lock();
        if let Some((_, count)) = known.get_mut(&inode) {
            *count = count.saturating_sub(lookups);
            if *count == 0 {
                known.remove(&inode);
            }
        }
    }

    /// Whether to ask the kernel to forget slices, which it otherwise does only when short of
    /// memory.
    pub fn is_crowded(&self) -> bool {
        self.0.lock().len() > 50_000
    }

    pub fn numbers(&self) -> Vec<u64> {
        self.0.lock().keys().copied().collect()
    }

    /// Each slice's folder and name.
    pub fn names(&self) -> Vec<(u64, Box<str>)> {
        let name =
            |(node, _): &(Node, u64)| Some((node.to(node.number).inode(), node.name.clone()?));
        self.0.lock().values().filter_map(name).collect()
    }

    pub fn get(&self, inode: u64) -> Result<Node> {
        Node::from_inode(inode)
            .or_else(|| self.0.lock().get(&inode).map(|(node, _)| node.clone()))
            .ok_or_else(|| Error::errno(libc::ESTALE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_lives_until_every_look_up_is_forgotten() {
        let inodes = Inodes::default();
        let slice = Node { name: Some("0:4".into()), ..Node::ROOT };
        let inode = inodes.remember(&slice);
        assert_eq!(inodes.remember(&slice), inode);
        inodes.forget(inode, 1);
        assert_eq!(inodes.get(inode).unwrap(), slice);
        inodes.forget(inode, 1);
        assert!(inodes.get(inode).is_err() && inodes.0.lock().is_empty());
    }

    #[test]
    fn slices_whose_hashes_collide_stay_apart() {
        let inodes = Inodes::default();
        let [first, second] = ["0", "1"].map(|name| Node { name: Some(name.into()), ..Node::ROOT });
        inodes.0.lock().insert(second.inode(), (first.clone(), 1));
        assert_eq!(inodes.get(inodes.remember(&second)).unwrap(), second);
        assert_eq!(inodes.get(second.inode()).unwrap(), first);
    }
}
