//! Whether the rows of two embeddings stand for the same tokens.

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::edit::tokens::Tokens;
use crate::format::tokenizer_files::VOCABULARY;

/// A token that both have, under different ids. Fine-tunes often rename spare tokens, which moves
/// none. Without a `tokenizer.json` on each side, there is no telling.
pub(super) fn moved_token(ours: &Checkpoint, theirs: &Checkpoint) -> Option<String> {
    let file = |it: &Checkpoint| it.companion(Path::new(VOCABULARY)).ok().flatten();
    let [ours, theirs] = [file(ours)?, file(theirs)?];
    if ours.len() == theirs.len() && ours.has_same_bytes(&*theirs).ok()? {
        return None;
    }
    let [ours, theirs] = [Tokens::read(&ours).ok()?, Tokens::read(&theirs).ok()?];
    let [ours, theirs] = [ours.ids(), theirs.ids()];
    let moved = ours.into_iter().filter(|(token, id)| theirs.get(token).is_some_and(|it| it != id));
    moved.min_by_key(|(_, id)| *id).map(|(token, _)| token.to_owned())
}
