//! Giving a checkpoint keys of GGUF.

use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::gguf::Keys;
use crate::tensor::content;
use crate::text::quoted;

pub(super) fn set(checkpoint: &mut Checkpoint, keys: Keys) -> Result<()> {
    Arc::make_mut(&mut checkpoint.history.keys_set).retain(|key| !keys.contains_key(key));
    let metadata = Arc::make_mut(checkpoint.metadata.get_or_insert_default());
    let types = Arc::make_mut(&mut checkpoint.origin.value_types);
    for (key, value) in keys {
        let (text, kind) = value.read().map_err(|it| it.about(quoted(&key)))?;
        metadata.insert(&key, text);
        types.insert(key, (kind, content::bytes(value.into_bytes())));
    }
    Ok(())
}
