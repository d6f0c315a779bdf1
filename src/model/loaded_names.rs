//! Finding a checkpoint's tensors by the names that they have once it is loaded, as an adapter must.

use std::collections::HashMap;

use super::place::Place;
use super::{Architecture, Model, Piece, Ties};
use crate::checkpoint::Checkpoint;
use crate::format::wrappers::without_wrappers;

pub(crate) struct LoadedNames<'a> {
    pub checkpoint: &'a Checkpoint,
    /// `None` for a pipeline.
    pub architecture: Option<&'a Architecture>,
    by_key: HashMap<String, &'a str>,
    /// The stored pieces of each tensor that a loader joins or splits, in the order of their bytes.
    wholes: HashMap<String, Place<'a>>,
}

impl<'a> LoadedNames<'a> {
    pub fn of(model: &'a Model<'_>, ties: &'a Ties<'_>) -> Self {
        let checkpoint = model.checkpoint;
        let part = model.parts.iter().find(|it| it.prefix.is_empty());
        let architecture = part.map(|it| &it.architecture);
        let mut by_key = HashMap::new();
        let mut pieces = HashMap::<_, Vec<_>>::new();
        for name in ties.aliases().chain(checkpoint.names()) {
            let Some(architecture) = architecture else { break };
            let plain = without_wrappers(name);
            let loaded = architecture.loaded_name(&plain);
            by_key.insert(architecture.without_prefix(&loaded).to_owned(), name);
            if let Some(Piece { whole, expert, position, of, .. }) = architecture.piece(&loaded) {
                pieces.entry(whole).or_default().push(((expert, position), of, name));
            }
        }
        // A loader passes over a rename that leads to none of its names, so one may stay as it is.
        for (name, architecture) in checkpoint.names().zip(architecture.into_iter().cycle()) {
            by_key.entry(architecture.without_prefix(name).to_owned()).or_insert(name);
        }
        let wholes = pieces.into_iter().filter_map(|(whole, mut pieces)| {
            pieces.sort_unstable();
            let is_next = |(number, ((expert, position), of, _)): (
                usize,
                &((Option<u64>, usize), usize, _),
            )| {
                expert.unwrap_or(0) == (number / of) as u64 && *position == number % of
            };
            let is_whole =
                pieces.iter().enumerate().all(is_next) && pieces.len() % pieces[0].1 == 0;
            let names = pieces.into_iter().map(|(.., name)| name).filter(|_| is_whole);
            Some((whole, Place::of(checkpoint, names)?))
        });
        Self { checkpoint, architecture, by_key, wholes: wholes.collect() }
    }

    /// The stored name or the alias of a tensor. `name` is a loaded one, or else as an older
    /// library had it.
    pub fn find(&self, name: &str) -> Option<&'a str> {
        let architecture = self.architecture?;
        let found = self.by_key.get(architecture.without_prefix(name));
        found.or_else(|| self.by_key.get(&architecture.key(name))).copied()
    }

    /// Whether the checkpoint has this tensor, whole or in other pieces.
    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some() || self.whole_of(name).is_some()
    }

    fn whole_of(&self, name: &str) -> Option<(Piece, &Place<'a>)> {
        let architecture = self.architecture?;
        let piece = architecture
            .piece(name)
            .or_else(|| architecture.piece(&architecture.loaded_name(name)))?;
        let whole = self.wholes.get(&piece.whole)?;
        Some((piece, whole))
    }

    /// The stored pieces of a loaded tensor, if it is all that those make.
    pub fn pieces_of(&self, name: &str) -> Option<&Place<'a>> {
        self.whole_of(name)
            .filter(|(piece, _)| piece.of == 1 && piece.expert.is_none())
            .map(|it| it.1)
    }

    /// Where a tensor of `count` elements is, if the checkpoint has it in other pieces.
    pub fn locate(&self, name: &str, count: u64) -> Option<Place<'a>> {
        let (Piece { expert, position, of, .. }, whole) = self.whole_of(name)?;
        let [position, of] = [position, of].map(|it| it as u64);
        let all = count.checked_mul(of)?;
        match expert {
            Some(expert) if whole.count().is_multiple_of(all) => {
                whole.part(expert.checked_mul(all)?.checked_add(position * count)?, count)
            }
            None if all == whole.count() => whole.part(position * count, count),
            // Of pieces that are not all of one size, only the outer ones can be placed.
            None if of > 1 && position == 0 => whole.part(0, count),
            None if of > 1 && position + 1 == of => whole.end(count),
            _ => None,
        }
    }

    /// Whether a loader changes this stored tensor in a way that the table does not describe.
    pub fn is_rearranged(&self, stored: &str) -> bool {
        self.architecture.is_some_and(|it| it.converted_name(&it.loaded_name(stored)).is_some())
    }
}
