//! An insertion-ordered map of strings, stored in one buffer.
//!
//! 100 MB of JSON can have eleven million members. As `String`s they would take 1.5 GB.

use std::fmt;
use std::hash::BuildHasher;

use indexmap::IndexMap;
use indexmap::map::RawEntryApiV1;
use indexmap::map::raw_entry_v1::RawEntryMut;
use once_cell::race::OnceBox;
use serde::{Serialize, Serializer};

/// The string terminator: a byte that never occurs in UTF-8.
const END: u8 = 0xFF;

/// A hash index of the offsets at which pairs start in the text, hashed by their keys.
type Table = IndexMap<usize, ()>;

#[derive(Clone, Default)]
pub(crate) struct StringMap {
    /// Each key and then its value, both followed by [`END`].
    text: Vec<u8>,
    /// The index, built by the first insertion. Until then, `text` has only live pairs, in order.
    table: Option<Table>,
    /// An index that the first lookup builds while `table` is `None`.
    stand_in: OnceBox<Table>,
}

impl StringMap {
    pub fn len(&self) -> usize {
        self.table().len()
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let hash = self.table().hasher().hash_one(key);
        let is_match = |&start: &usize| has_key(&self.text[start..], key);
        let (&start, ()) = self.table().raw_entry_v1().from_hash(hash, is_match)?;
        Some(self.pair(start).1)
    }

    /// As [`Self::get`], by going through the pairs. For a single lookup, that is faster than
    /// building the index, and takes no memory.
    pub fn find(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(other, value)| (other == key).then_some(value))
    }

    /// Inserts a pair, and returns the key's previous value. An existing key keeps its position.
    pub fn insert(&mut self, key: impl AsRef<str>, value: impl AsRef<str>) -> Option<String> {
        let mut table = self.table.take().unwrap_or_else(|| self.new_table());
        self.stand_in = OnceBox::new();
        let key = key.as_ref();
        let start = self.text.len();
        append(&mut self.text, key, value.as_ref());
        let earlier = file(&mut table, &self.text, key, start);
        self.table = Some(table);
        Some(self.pair(earlier?).1.to_owned())
    }

    pub fn iter(&self) -> Box<dyn Iterator<Item = (&str, &str)> + '_> {
        match &self.table {
            Some(table) => Box::new(table.keys().map(|&start| self.pair(start))),
            None => Box::new(self.in_text().map(|(_, pair)| pair)),
        }
    }

    /// Frees replaced values and the index, which can take four times the memory of the text.
    pub fn compacted(self) -> Self {
        self.filtered(|_| true)
    }

    /// A copy with only the pairs whose keys satisfy `keeps`.
    pub fn filtered(&self, keeps: impl Fn(&str) -> bool) -> Self {
        let mut text = Vec::with_capacity(self.text.len());
        self.iter()
            .filter(|(key, _)| keeps(key))
            .for_each(|(key, value)| append(&mut text, key, value));
        text.shrink_to_fit();
        Self { text, ..Self::default() }
    }

    fn table(&self) -> &Table {
        let stand_in = || self.stand_in.get_or_init(|| Box::new(self.new_table()));
        self.table.as_ref().unwrap_or_else(stand_in)
    }

    fn new_table(&self) -> Table {
        let mut table = Table::new();
        for (start, (key, _)) in self.in_text() {
            file(&mut table, &self.text, key, start);
        }
        table
    }

    /// Every pair of the text, with its start.
    fn in_text(&self) -> impl Iterator<Item = (usize, (&str, &str))> {
        let at = |start| (start < self.text.len()).then(|| (start, self.pair(start)));
        std::iter::successors(at(0), move |(start, (key, value))| {
            at(start + key.len() + value.len() + 2)
        })
    }

    fn pair(&self, start: usize) -> (&str, &str) {
        // Each chunk is the valid text before an invalid byte.
        let mut strings = self.text[start..].utf8_chunks().map(|chunk| chunk.valid());
        (strings.next().unwrap_or_default(), strings.next().unwrap_or_default())
    }
}

fn append(text: &mut Vec<u8>, key: &str, value: &str) {
    text.reserve(key.len() + value.len() + 2);
    for string in [key, value] {
        text.extend(string.as_bytes());
        text.push(END);
    }
}

/// Notes that the pair of `key` is at `start`, and returns where it was before.
fn file(table: &mut Table, text: &[u8], key: &str, start: usize) -> Option<usize> {
    let hash = table.hasher().hash_one(key);
    match table.raw_entry_mut_v1().from_hash(hash, |&other| has_key(&text[other..], key)) {
        RawEntryMut::Occupied(mut entry) => Some(entry.insert_key(start)),
        RawEntryMut::Vacant(entry) => {
            entry.insert_hashed_nocheck(hash, start, ());
            None
        }
    }
}

fn has_key(pair: &[u8], key: &str) -> bool {
    pair.strip_prefix(key.as_bytes()).is_some_and(|rest| rest.first() == Some(&END))
}

/// Equality ignores the order of the pairs.
impl PartialEq for StringMap {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().all(|(key, value)| other.get(key) == Some(value))
    }
}

impl fmt::Debug for StringMap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self).finish()
    }
}

impl Serialize for StringMap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl FromIterator<(String, String)> for StringMap {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(pairs: I) -> Self {
        let mut map = Self::default();
        for (key, value) in pairs {
            map.insert(key, value);
        }
        map
    }
}

impl<'a> IntoIterator for &'a StringMap {
    type Item = (&'a str, &'a str);
    type IntoIter = Box<dyn Iterator<Item = Self::Item> + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl IntoIterator for StringMap {
    type Item = (String, String);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        let pairs = self.iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
        pairs.collect::<Vec<_>>().into_iter()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn behaves_as_an_ordered_map(
            pairs in proptest::collection::vec(("[aÿ\\x00]{0,3}", "[b重]{0,2}", any::<bool>()), 0..60),
        ) {
            let mut ours = StringMap::default();
            let mut plain = IndexMap::<String, String>::new();
            for (key, value, is_compacted) in pairs {
                prop_assert_eq!(ours.get(&key), plain.get(&key).map(String::as_str));
                if is_compacted {
                    ours = ours.compacted();
                    prop_assert!(ours.iter().eq(plain.iter().map(|(k, v)| (&**k, &**v))));
                }
                prop_assert_eq!(ours.insert(&key, &value), plain.insert(key, value));
            }
            prop_assert_eq!(&ours, &plain.clone().into_iter().rev().collect());
            prop_assert!(ours.into_iter().eq(plain));
        }
    }
}
