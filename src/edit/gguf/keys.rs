//! Giving a checkpoint keys of GGUF.

use std::path::Path;
use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::json;
use crate::format::tokenizer_files::MORE_TEMPLATES;
use crate::gguf::Keys;
use crate::gguf::tokenizer::Files;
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

/// The keys that `make` finds in the checkpoint's companions.
pub(super) fn from_files(
    checkpoint: &Checkpoint,
    make: impl FnOnce(&Files<'_>) -> Result<Keys>,
) -> Result<Keys> {
    let read = |name: &str| {
        let Some(file) = checkpoint.companion(Path::new(name))? else { return Ok(None) };
        json::check_length(file.len()).map_err(|it| it.about(name))?;
        let mut bytes = vec![0; file.len() as usize];
        file.read_long(0, &mut bytes).map(|()| Some(bytes))
    };
    let paths = checkpoint.companions.entries.iter().map(|it| &it.relative);
    let templates = paths.filter(|it| {
        it.starts_with(MORE_TEMPLATES) && it.extension().is_some_and(|it| it == "jinja")
    });
    make(&Files {
        read: &read,
        templates: templates.map(|it| it.to_string_lossy().into_owned()).collect(),
    })
}
