//! A list of layers, such as `0-7,12-29`.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::text::quoted;

const MOST_LAYERS: u64 = 10_000;

/// The numbers of some layers, in the order in which they are wanted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LayerList {
    text: String,
    pub(super) numbers: Vec<u64>,
}

impl LayerList {
    /// Parses numbers and ranges with commas between them. A range includes both its ends.
    ///
    /// # Errors
    /// If it is malformed, or has more than 10,000 layers.
    pub fn new(text: &str) -> Result<Self> {
        let mut numbers = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let ends = first.trim().parse::<u64>().ok().zip(last.trim().parse::<u64>().ok());
            let Some((first, last)) = ends.filter(|(first, last)| first <= last) else {
                return Err(Error::usage(format!(
                    "{} is not a layer, or a rising range of them",
                    quoted(item)
                ))
                .with_hint("write the layers to keep as in 0-7,12-29"));
            };
            if (last - first).saturating_add(numbers.len() as u64) >= MOST_LAYERS {
                return Err(Error::usage(format!(
                    "{} has over {MOST_LAYERS} layers",
                    quoted(text)
                )));
            }
            numbers.extend(first..=last);
        }
        Ok(Self { text: text.to_owned(), numbers })
    }
}

impl TryFrom<String> for LayerList {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::new(&text).map_err(|error| error.report())
    }
}

impl From<LayerList> for String {
    fn from(list: LayerList) -> Self {
        list.text
    }
}
