//! Giving a model a GGUF's names, so that the two can be compared.

use std::sync::Arc;

use super::translate::translate;
use crate::checkpoint::Checkpoint;
use crate::edit::findings::Findings;
use crate::gguf;

/// Two checkpoints under one naming. If just one is a GGUF, the other becomes one too, where it can.
pub(crate) fn comparable(
    sides: [&Arc<Checkpoint>; 2],
    warnings: &mut Vec<String>,
) -> [Arc<Checkpoint>; 2] {
    let as_they_are = sides.map(Arc::clone);
    let (own, other) = if sides[0].is_gguf() { (1, 0) } else { (0, 1) };
    let has_its_names = sides[own].is_gguf() || gguf::has_its_names(sides[own]);
    if has_its_names || !gguf::is_known(sides[other]) {
        return as_they_are;
    }
    let mut translated = match translate(sides[own], &mut Findings::default()) {
        Ok(translated) => Arc::unwrap_or_clone(translated),
        Err(error) => {
            warnings.push(format!(
                "only one side has GGUF's names, and the other cannot get them: {error}"
            ));
            return as_they_are;
        }
    };
    // What only describes the file is no difference, and the keys stand for the companions.
    let is_general = |key: &str| key.starts_with("general.") || key.starts_with("split.");
    let mut metadata = translated
        .metadata
        .as_ref()
        .map(|it| it.filtered(|key| !is_general(key)))
        .unwrap_or_default();
    for (key, value) in sides[other].metadata().filter(|(key, _)| is_general(key)) {
        metadata.insert(key, value);
    }
    translated.metadata = Some(metadata.into());
    translated.companions = sides[other].companions.clone();
    translated.origin.folder.clone_from(&sides[other].origin.folder);
    let mut both = as_they_are;
    both[own] = translated.into();
    both
}
