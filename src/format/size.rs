//! Sizes as people write them. `5GB` is decimal and `5GiB` binary, as in transformers.

use crate::error::{Error, Result};
use crate::text::quoted;

fn parse(text: &str, least: u64, examples: &str) -> Result<u64> {
    let size = text.parse::<bytesize::ByteSize>().ok().map(|size| size.0);
    size.filter(|&size| size >= least)
        .ok_or_else(|| Error::usage(format!("{} is not a size such as {examples}", quoted(text))))
}

pub(crate) fn parse_size(text: &str) -> Result<u64> {
    parse(text, 1, "5GB or 500MiB")
}

pub(crate) fn parse_cache_size(text: &str) -> Result<u64> {
    parse(text, 0, "20GB, or 0 for no cache")
}
