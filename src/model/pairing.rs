//! Saying which tensor of one checkpoint is which of another.
//!
//! It sees through prefixes, ties, the names that a loader changes, and the tensors that a loader
//! joins or splits, such as a mixture's experts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::roots::{self, ambiguous};
use super::side::{Meaning, Side};
use super::{Model, Ties, head};
use crate::error::{Error, Result};
use crate::format::dtype::Spec;
use crate::tensor::{Tensor, content};
use crate::text::quoted;

pub(crate) struct Pairing<'a> {
    ours: Rc<Side<'a>>,
    theirs: Rc<Side<'a>>,
    /// For each whole that has been asked for, the partners of our pieces of it.
    cut: RefCell<HashMap<String, HashMap<String, Tensor>>>,
}

/// What the other checkpoint has for a tensor.
pub(crate) struct Partner {
    /// Its name there, which can be an alias. `None` if it is cut from or joined of others.
    pub name: Option<String>,
    pub tensor: Tensor,
    /// What it is a piece of, if it has no name.
    pub whole: Option<String>,
}

impl<'a> Pairing<'a> {
    /// Fails if either has the model twice.
    pub fn of(ours: &'a Model<'a>, theirs: &'a Model<'a>) -> Result<Self> {
        let [ours, theirs] = roots::choose(Side::new(ours, theirs), Side::new(theirs, ours))?;
        Ok(Self { ours: ours.into(), theirs: theirs.into(), cut: RefCell::default() })
    }

    /// The same pairing, from their side.
    pub fn flipped(&self) -> Self {
        Self { ours: self.theirs.clone(), theirs: self.ours.clone(), cut: RefCell::default() }
    }

    pub fn our_ties(&self) -> &Ties<'a> {
        &self.ours.ties
    }

    pub fn their_ties(&self) -> &Ties<'a> {
        &self.theirs.ties
    }

    /// Whether one of our names is under the prefix of the model.
    pub fn is_in_model(&self, name: &str) -> bool {
        name.starts_with(self.ours.root)
    }

    /// One of our names, without the prefix under which we have the model.
    pub fn name_in_model<'n>(&self, name: &'n str) -> &'n str {
        name.strip_prefix(self.ours.root).unwrap_or(name)
    }

    /// Their tensor for one of our names or aliases.
    pub fn partner(&self, name: &str) -> Result<Option<Partner>> {
        if let Some(found) = self.direct_partner(name)? {
            return Ok(Some(found));
        }
        // A file with no config does not say that it is tied, but a copy of ours shows it.
        let ties = &self.ours.ties;
        let has_config =
            self.theirs.model.parts.iter().any(|part| part.architecture.class.is_some());
        // Only a whole model shows by lacking its embedding that its head stands for that.
        let [own, other] =
            [&self.ours, &self.theirs].map(|side| side.model.checkpoint.tensors.len());
        let may_stand_in =
            |other_name: &&str| !has_config && (other > own / 2 || !head::is_head(other_name));
        for other in ties.names_with(name).filter(may_stand_in) {
            if let Some(found) = self.direct_partner(other)?
                && ties.are_tied(name, other)?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn direct_partner(&self, name: &str) -> Result<Option<Partner>> {
        let Self { ours, theirs, .. } = self;
        let named = |name: &str| {
            let (_, tensor) = theirs.ties.resolve(name)?;
            Some(Partner { name: Some(name.to_owned()), tensor: tensor.clone(), whole: None })
        };
        let is_read_alike = ours.root == theirs.root && ours.renames == theirs.renames;
        if let Some(found) = named(name).filter(|_| is_read_alike) {
            return Ok(Some(found));
        }
        let Some(meaning) = ours.meaning(name) else {
            return Ok(self.beside_roots(name).and_then(|name| named(&name)));
        };
        let found = match theirs.index().names.get(&meaning.key).map(Vec::as_slice) {
            Some([only]) => named(only),
            Some([first, second, ..]) => return Err(ambiguous(name, first, second)),
            _ => None,
        };
        self.check_same_form(name, &meaning)?;
        Ok(found.or_else(|| named(&self.beside_roots(name)?)).or_else(|| {
            let whole = meaning.piece?.whole;
            let mut cut = self.cut.borrow_mut();
            let pieces = cut
                .entry(whole.clone())
                .or_insert_with_key(|whole| self.cut_up(whole).unwrap_or_default());
            Some(Partner { name: None, tensor: pieces.get(name)?.clone(), whole: Some(whole) })
        }))
    }

    /// Their name for one of ours, where either is beside its root and not under it. A head often is.
    fn beside_roots(&self, name: &str) -> Option<String> {
        let Self { ours, theirs, .. } = self;
        let rest = ours.root_and_above().find_map(|prefix| name.strip_prefix(prefix))?;
        let is_ours_under = name.starts_with(ours.root);
        let is_taken = |side: &Side<'_>| {
            let meaning = side.meaning(&format!("{}{rest}", side.root));
            meaning.is_some_and(|it| {
                side.index()
                    .names
                    .get(&it.key)
                    .is_some_and(|names| side.model.checkpoint.tensors.contains_key(&names[0]))
            })
        };
        if !is_ours_under && is_taken(ours) {
            return None;
        }
        let mut names = theirs
            .root_and_above()
            .skip(usize::from(is_ours_under))
            .map(|prefix| format!("{prefix}{rest}"));
        names.find(|name| {
            theirs.ties.resolve(name).is_some() && !(is_ours_under && name.starts_with(theirs.root))
        })
    }

    /// Fails if a loader rearranges this tensor, and one side may have it as a loaded model does.
    fn check_same_form(&self, name: &str, meaning: &Meaning) -> Result<()> {
        let form = |side: &Side<'_>| (side.index().is_stored_form, side.root.is_empty());
        if !meaning.is_converted || form(&self.ours) == form(&self.theirs) {
            return Ok(());
        }
        let name = quoted(name);
        Err(Error::invalid(format!(
            "transformers rearranges {name} as it loads, and safetfs cannot"
        ))
        .with_hint("load the weights into the model, and save it with save_pretrained"))
    }

    /// Joins their pieces of a whole, and cuts that as ours is cut. `None` unless the two fit.
    fn cut_up(&self, whole: &str) -> Option<HashMap<String, Tensor>> {
        let [ours, theirs] = [&self.ours, &self.theirs].map(|side| {
            let pieces = side.index().pieces.get(whole)?.iter();
            Some(
                pieces
                    .map(|(_, name)| (name, &side.model.checkpoint.tensors[name]))
                    .collect::<Vec<_>>(),
            )
        });
        let (ours, theirs) = ours.zip(theirs)?;
        let dtype = theirs[0].1.dtype();
        // The lengths of the rows, and how many values have each, from first to last.
        let rows = |side: &[(_, &Tensor)]| {
            let row = |(_, it): &(_, &Tensor)| {
                it.shape().last().copied().filter(|_| it.shape().len() > 1)
            };
            let runs = side.chunk_by(|one, next| row(one) == row(next));
            let count = |run: &[(_, &Tensor)]| Tensor::count_values(run.iter().map(|(_, it)| *it));
            runs.map(|run| (row(&run[0]), count(run))).collect::<Vec<_>>()
        };
        let fits = rows(&ours) == rows(&theirs) && theirs.iter().all(|(_, it)| it.dtype() == dtype);
        let joined =
            fits.then(|| content::concat(theirs.iter().map(|(_, it)| it.content.clone())))?;
        let steps = theirs.iter().map(|(_, it)| it.steps()).max().unwrap_or(0);
        let mut end = 0;
        let cut = ours.into_iter().map(|(name, own)| {
            let spec = Spec::new(dtype, own.shape());
            let length = spec.nbytes()?;
            end += length;
            let tensor = Tensor { spec, content: content::range(&joined, end - length, length) };
            Some((name.clone(), if steps > 0 { tensor.edited_after(steps) } else { tensor }))
        });
        cut.collect()
    }

    /// The name that one of their tensors would have among ours.
    pub fn our_name_for(&self, name: &str) -> String {
        let Self { ours, theirs, .. } = self;
        let Some(rest) = name.strip_prefix(theirs.root) else { return name.to_owned() };
        let plain = format!("{}{rest}", ours.root);
        let (Some(meaning), Some((architecture, component))) =
            (theirs.meaning(name), theirs.architecture(rest))
        else {
            return plain;
        };
        let [own, other] = [ours.index(), theirs.index()];
        let key = &meaning.key[component.len()..];
        let rest = if own.is_stored_form {
            architecture.without_prefix(&rest[component.len()..])
        } else {
            key
        };
        // A base model's own file has no prefix. Nor has a file of heads, but that shares nothing.
        let is_base_model =
            other.in_base.is_empty() && other.names.keys().any(|key| own.in_base.contains(key));
        let is_in_base = meaning.has_base_prefix || is_base_model;
        let is_as_theirs = own.is_stored_form && own.in_base.is_empty() == other.in_base.is_empty();
        let base = if !own.in_base.is_empty() && is_in_base { &*architecture.prefix } else { "" };
        let adapted = format!("{}{component}{base}{rest}", ours.root);
        let means_the_same = ours.meaning(&adapted).is_some_and(|it| it.key == meaning.key);
        if means_the_same && !is_as_theirs { adapted } else { plain }
    }
}
