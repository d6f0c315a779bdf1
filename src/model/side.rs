//! One checkpoint's names as a pairing reads them.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::{Architecture, Model, Piece, Ties};
use crate::format::wrappers::without_wrappers;

/// A model, and the one that it is paired with. That lends its architecture if this has none.
pub(super) struct Side<'a> {
    pub model: &'a Model<'a>,
    other: &'a Model<'a>,
    pub ties: Rc<Ties<'a>>,
    /// The prefix under which the checkpoint has the model, such as `state_dict.`.
    pub root: &'a str,
    /// Whether its names are taken as stored ones, which a loader renames.
    pub renames: bool,
    index: OnceCell<Index>,
}

/// What a name means in the loaded model.
pub(super) struct Meaning {
    pub key: String,
    pub piece: Option<Piece>,
    pub is_renamed: bool,
    /// Whether a loader rearranges the values in a way that the table does not describe.
    pub is_converted: bool,
    pub has_base_prefix: bool,
}

#[derive(Default)]
pub(super) struct Index {
    /// The names and aliases that have each key.
    pub names: HashMap<String, Vec<String>>,
    /// The pieces of each whole, in the order of their bytes.
    pub pieces: HashMap<String, Vec<(Piece, String)>>,
    /// Whether any name is one that a loader changes.
    pub is_stored_form: bool,
    /// The keys whose names have the prefix of the base model.
    pub in_base: HashSet<String>,
}

impl<'a> Side<'a> {
    pub fn new(model: &'a Model<'a>, other: &'a Model<'a>) -> Self {
        let ties = Rc::new(Ties::of(model));
        Self { model, other, ties, root: "", renames: true, index: OnceCell::new() }
    }

    pub fn read_as(&self, root: &'a str, renames: bool) -> Self {
        Self { ties: self.ties.clone(), root, renames, index: OnceCell::new(), ..*self }
    }

    /// The root, and then each shorter prefix of it.
    pub fn root_and_above(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let root = self.root;
        root.rmatch_indices('.').map(move |(dot, _)| &root[..=dot]).chain([""])
    }

    /// The known architecture for a name under the root, and the prefix of its component.
    pub fn architecture(&self, name: &str) -> Option<(&'a Architecture, &'a str)> {
        [self.model, self.other].into_iter().find_map(|model| {
            let (part, _) = model.part_of(name)?;
            part.architecture.class.as_ref().map(|_| (&part.architecture, &*part.prefix))
        })
    }

    /// `None` for a name outside the root.
    pub fn meaning(&self, name: &str) -> Option<Meaning> {
        let name = without_wrappers(name.strip_prefix(self.root)?);
        let Some((architecture, prefix)) = self.architecture(&name) else {
            let key = name.into_owned();
            let (piece, is_renamed, is_converted, has_base_prefix) = Default::default();
            return Some(Meaning { key, piece, is_renamed, is_converted, has_base_prefix });
        };
        let own = &name[prefix.len()..];
        let loaded = if self.renames { architecture.loaded_name(own) } else { own.into() };
        let key = architecture.without_prefix(&loaded);
        let piece = architecture.piece(&loaded);
        Some(Meaning {
            key: format!("{prefix}{key}"),
            piece: piece.map(|it| Piece { whole: format!("{prefix}{}", it.whole), ..it }),
            is_renamed: loaded != own,
            is_converted: architecture.converted_name(&loaded).is_some(),
            has_base_prefix: key.len() < loaded.len(),
        })
    }

    pub fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            for name in self.model.checkpoint.names() {
                let Some(meaning) = self.meaning(name) else { continue };
                index.is_stored_form |= meaning.is_renamed;
                index.in_base.extend(meaning.has_base_prefix.then(|| meaning.key.clone()));
                if let Some(piece) = meaning.piece {
                    index.pieces.entry(piece.whole.clone()).or_default().push((piece, name.into()));
                }
                index.names.entry(meaning.key).or_default().push(name.into());
            }
            for alias in self.ties.aliases() {
                if let Some(meaning) = self.meaning(alias) {
                    index.names.entry(meaning.key).or_insert_with(|| vec![alias.into()]);
                }
            }
            for pieces in index.pieces.values_mut() {
                pieces.sort_by_key(|(piece, _)| (piece.expert, piece.position));
            }
            index
        })
    }
}
