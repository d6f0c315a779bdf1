//! Going from a tensor's stored name to the one that it has in the loaded model.

use std::borrow::Cow;

use super::architecture::{Architecture, Size};
use super::name_parts::with_any_number;
use super::pattern::Pattern;
use super::table::Conversions;
use crate::Dtype;
use crate::checkpoint::Checkpoint;

/// A tensor's place among those that a loader joins or splits, which keeps their bytes in order.
#[derive(Clone)]
pub(crate) struct Piece {
    /// The key of the first of the loaded tensors.
    pub whole: String,
    /// The expert that it is of, if each has tensors of its own.
    pub expert: Option<u64>,
    /// Its position among the tensors of that expert, or else among all.
    pub position: usize,
    /// How many positions there are.
    pub of: usize,
    /// How many loaded tensors the whole is.
    pub loaded: usize,
}

/// Whether a tensor is a buffer that older libraries saved, and that models make themselves.
pub(crate) fn is_generated(checkpoint: &Checkpoint, name: &str) -> bool {
    const ENDINGS: [&str; 3] = ["inv_freq", "position_ids", ".masked_bias"];
    const MASKS: [&str; 2] = [".attn.bias", ".attention.bias"];
    let is_mask = || checkpoint.tensors.get(name).is_some_and(|it| it.shape().len() == 4);
    ENDINGS.iter().any(|it| name.ends_with(it))
        || (MASKS.iter().any(|it| name.ends_with(it)) && is_mask())
}

impl Architecture {
    /// The part of `name` that conversions with this `scope` apply to, after the part before it.
    fn split_at_scope<'a>(&self, name: &'a str, scope: Option<&str>) -> Option<(&'a str, &'a str)> {
        let Some(scope) = scope else { return Some(("", name)) };
        let rest = self.without_prefix(name).strip_prefix(scope).or(name.strip_prefix(scope))?;
        Some(name.split_at(name.len() - rest.len()))
    }

    fn conversions_of<'a>(
        &self,
        name: &'a str,
    ) -> impl Iterator<Item = (&'static Conversions, &'a str, &'a str)> {
        self.conversions.iter().filter_map(move |(scope, conversions)| {
            let (before, rest) = self.split_at_scope(name, scope.as_deref())?;
            Some((*conversions, before, rest))
        })
    }

    /// The name after the renames of a loader. Pieces that it joins still have their own.
    pub fn loaded_name<'a>(&self, stored: &'a str) -> Cow<'a, str> {
        let all = self.conversions.iter();
        self.renamed(stored, all.map(|(scope, it)| (scope.as_deref(), &*it.renames)))
    }

    fn renamed<'a, 'r>(
        &self,
        name: &'a str,
        steps: impl Iterator<Item = (Option<&'r str>, &'r [(Vec<Pattern>, String)])>,
    ) -> Cow<'a, str> {
        let mut name = Cow::Borrowed(name);
        for (scope, renames) in steps {
            for (patterns, new) in renames {
                if let Some((before, rest)) = self.split_at_scope(&name, scope)
                    && let Some((rest, _)) = patterns.iter().find_map(|it| it.replace(rest, new))
                {
                    name = format!("{before}{rest}").into();
                }
            }
        }
        name
    }

    /// The name that transformers saves a mixture's tensor under, if that loads as `loaded`.
    pub fn saved_name(&self, loaded: &str) -> Option<String> {
        let all = self.conversions.iter().rev();
        let saved =
            self.renamed(loaded, all.map(|(scope, it)| (scope.as_deref(), &*it.renames_back)));
        (self.loaded_name(&saved) == loaded).then(|| saved.into_owned())
    }

    pub fn key(&self, stored: &str) -> String {
        self.without_prefix(&self.loaded_name(stored)).to_owned()
    }

    /// The axis of a stored tensor that `size` gives the length of.
    pub fn axis_of(&self, size: &Size, stored: &str) -> Option<usize> {
        let axis = |key: &str| size.axes.get(&with_any_number(key)).copied();
        axis(&self.key(stored)).or_else(|| axis(self.without_prefix(stored)))
    }

    /// What a tensor is a piece of, in its stored or its loaded form. `name` is a loaded name.
    pub fn piece(&self, name: &str) -> Option<Piece> {
        self.conversions_of(name).find_map(|(conversions, before, rest)| {
            conversions.joins.iter().find_map(|join| {
                let piece = |whole: String, expert: &str, position, of| Piece {
                    whole: self.without_prefix(&format!("{before}{whole}")).to_owned(),
                    expert: expert.parse().ok(),
                    position,
                    of,
                    loaded: join.loaded.len(),
                };
                let first = &join.loaded[0];
                let stored = join.stored.iter().enumerate().find_map(|(position, pattern)| {
                    let (whole, expert) = pattern.replace(rest, first)?;
                    Some(piece(whole, expert, position, join.stored.len()))
                });
                stored.or_else(|| {
                    join.loaded.iter().enumerate().find_map(|(position, own)| {
                        let (start, end) = rest.split_once(own)?;
                        let is_whole_word =
                            end.is_empty() || end.starts_with('.') || own.ends_with('.');
                        is_whole_word.then(|| {
                            piece(format!("{start}{first}{end}"), "", position, join.loaded.len())
                        })
                    })
                })
            })
        })
    }

    /// What a tensor is called once a loader has rearranged it in a way that the table does not
    /// describe, if it does. `name` is a loaded name.
    pub fn converted_name(&self, name: &str) -> Option<String> {
        self.conversions_of(name).find_map(|(conversions, before, rest)| {
            let (rest, _) =
                conversions.converted.iter().find_map(|(it, new)| it.replace(rest, new))?;
            Some(format!("{before}{rest}"))
        })
    }

    /// Whether a loader keeps this tensor in F32 when the rest of the model is `dtype`.
    pub fn keeps_f32(&self, name: &str, dtype: Dtype) -> bool {
        let always = self.classes.iter().flat_map(|class| &class.f32);
        let in_f16 = self.classes.iter().flat_map(|class| &class.not_f16);
        dtype.bits() < 32
            && self.matches(name, always.chain(in_f16.filter(|_| dtype == Dtype::F16)))
    }

    /// Whether this matrix belongs to something else than a linear layer, or the model's code uses it
    /// without calling that layer.
    pub fn is_not_linear(&self, name: &str) -> bool {
        self.matches(name, self.classes.iter().flat_map(|class| &class.not_linear))
    }

    pub fn cannot_be_packed(&self, name: &str) -> bool {
        self.matches(name, self.classes.iter().flat_map(|class| &class.not_packed))
    }

    pub fn takes_no_scales(&self) -> bool {
        self.classes.iter().any(|class| class.takes_no_scales)
    }

    /// Whether a loader passes over this tensor.
    pub fn ignores(&self, name: &str) -> bool {
        self.matches(name, self.classes.iter().flat_map(|class| &class.unused))
    }

    fn matches<'a>(&self, name: &str, patterns: impl Iterator<Item = &'a Pattern>) -> bool {
        let mut patterns = patterns.peekable();
        let loaded = patterns.peek().map(|_| self.loaded_name(name));
        let loaded = loaded.map(|name| self.converted_name(&name).map_or(name, Cow::Owned));
        loaded.is_some_and(|name| patterns.any(|pattern| pattern.matches(&name)))
    }
}
