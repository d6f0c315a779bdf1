//! Whether an edited GGUF still has its model's tensors.

use super::architectures::is_known;
use super::description::key_of;
use super::names::layer_of;
use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::text::NameList;

/// The tensors that edits have removed. llama.cpp does without some, such as a head, and says nothing.
pub(crate) fn lost_tensors(gguf: &Checkpoint) -> Option<Error> {
    let layers = key_of(gguf, "block_count").filter(|_| is_known(gguf))?.as_u64()?;
    let stored = gguf.names().filter_map(layer_of).max().map_or(0, |last| last.saturating_add(1));
    if stored != layers && gguf.history.keys_set.iter().any(|key| key.ends_with(".block_count")) {
        let message = format!("block_count is {layers}, and the tensors are of {stored} layers");
        return Some(Error::invalid(message).with_hint("to remove layers, give --layers"));
    }
    let before: Vec<_> = match &gguf.history.whole_gguf {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => gguf.opened().names().collect(),
    };
    let is_used = |name: &str| layer_of(name).is_none_or(|layer| layer < layers);
    let lost: NameList = before
        .into_iter()
        .filter(|name| is_used(name) && !gguf.tensors.contains_key(*name))
        .collect();
    (!lost.is_empty()).then(|| {
        Error::invalid(format!("the model needs tensors that the GGUF would lack: {lost}"))
            .with_hint("keep them; to remove layers, give --layers")
    })
}
