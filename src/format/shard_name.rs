//! The names of shards.

use super::shard_index::extension_of;
use crate::text::is_digits;

/// A file name such as `model-00001-of-00003.safetensors`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ShardName<'a> {
    pub stem: &'a str,
    pub number: u32,
    pub total: u32,
    pub digits: usize,
    /// The extension, with the variant before it if there is one, as in `.fp16.safetensors`.
    pub ending: &'a str,
}

impl<'a> ShardName<'a> {
    pub fn parse(file_name: &'a str) -> Option<Self> {
        extension_of(file_name).and_then(|_| Self::parse_any(file_name))
    }

    /// Parses a shard name with any extension.
    pub fn parse_any(file_name: &'a str) -> Option<Self> {
        let (rest, end) = file_name.rsplit_once("-of-")?;
        let (total, ending) = end.split_at(end.find('.')?);
        let (stem, number) = rest.rsplit_once('-')?;
        let value = |text: &str| text.parse().ok().filter(|_| text.len() <= 6 && is_digits(text));
        Some(Self {
            stem,
            number: value(number)?,
            total: value(total)?,
            digits: number.len(),
            ending,
        })
    }

    /// The name of another shard of the same set.
    pub fn sibling(&self, number: u32) -> String {
        let Self { stem, total, digits, ending, .. } = *self;
        format!("{stem}-{number:0digits$}-of-{total:0digits$}{ending}")
    }
}
