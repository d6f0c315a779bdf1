//! The table of architectures, which `scripts/architectures` makes by asking transformers.
//!
//! It is one JSON object with a member on each line, sorted, so only the entries that a model needs
//! are parsed. Tensor names in it are those of the loaded model.

use std::any::Any;
use std::collections::HashMap;

use indexmap::IndexMap;
use once_cell::race::OnceBox;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::pattern::Pattern;

const TEXT: &str = include_str!("architectures.json");

/// What a config's `model_type` stands for.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ModelType {
    /// The class that is assumed when a config names none.
    pub class: String,
    /// The classes that it has as a part of another model: with no head, and as a decoder.
    pub base_class: String,
    pub causal_class: String,
    /// The defaults of the keys that count layers, tokens and experts.
    pub defaults: HashMap<String, u64>,
    /// The default `model_type` of each config inside this one.
    pub inner_types: HashMap<String, String>,
    /// Those of them that have that type whatever their file says.
    pub fixed_inner: Vec<String>,
    /// The keys that may pick layers of the inner models.
    pub layer_keys: Vec<String>,
    /// The keys that may be null, and whose default is something else.
    pub nullable: Vec<String>,
    /// The default of `tie_word_embeddings`.
    pub is_tied: bool,
    /// Whether a weight that is not stored is tied whatever the config says.
    pub is_always_tied: bool,
    /// The settings that keep its arithmetic as it was when it is untied.
    pub when_untied: IndexMap<String, Value>,
    /// The keys for rotary embeddings that do nothing in a config that has no others.
    pub ignored_rope: Vec<String>,
    /// The paths within the `rope_parameters` that it takes then, whatever `rope_theta` says.
    pub class_rope: Vec<String>,
    /// Whether each kind of layer has its own rotary settings once it is loaded.
    pub is_rope_by_layer: bool,
    /// Whether it stretches positions unless its config has an object that says otherwise.
    pub is_rope_scaled: bool,
}

/// A model class, apart from the models inside it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Class {
    pub model_type: String,
    /// The module of its base model. A file may have that prefix or lack it.
    pub prefix: String,
    pub parts: Vec<InnerModel>,
    /// Pairs of a module and the name of its [`Conversions`].
    pub conversions: Vec<(String, String)>,
    /// For a classifier, the weights that a language model of its type may lack.
    pub head: Vec<String>,
    /// Each tied name, and the name that it takes its values from.
    pub ties: IndexMap<String, String>,
    /// The names under which those are saved, where they differ.
    pub stored_names: HashMap<String, String>,
    /// Whether it computes something else when its config says that nothing is tied.
    pub needs_ties: bool,
    /// The tensors that stay F32 in a model of 16 bits, and those that do so only in F16.
    pub f32: Vec<Pattern>,
    pub not_f16: Vec<Pattern>,
    /// The matrices that no quantized layer can stand in for, besides those named as embeddings.
    pub not_linear: Vec<Pattern>,
    /// The weights that transformers looks for by name after loading, and that packed layers lack.
    pub not_packed: Vec<Pattern>,
    /// Whether transformers fails to load it if scales are tensors of their own.
    pub takes_no_scales: bool,
    /// The stored tensors that a loader passes over.
    pub unused: Vec<Pattern>,
    pub stacks: Vec<StackFacts>,
    pub sizes: Vec<SizeFacts>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct InnerModel {
    pub module: String,
    /// The key of its config, or nothing if it shares the outer one.
    pub config: String,
    pub class: String,
}

/// How stored names and tensors become loaded ones.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Conversions {
    /// Each is some patterns, and what replaces the first that matches. They apply in turn.
    pub renames: Vec<(Vec<Pattern>, String)>,
    /// The same, from loaded names to those that transformers saves. Only mixtures have them.
    pub renames_back: Vec<(Vec<Pattern>, String)>,
    /// Whether it also renames in ways that no pattern can say.
    pub has_unknown_renames: bool,
    pub joins: Vec<Join>,
    /// The stored tensors that are changed in any other way, each with about what it is then called.
    pub converted: Vec<(Pattern, String)>,
}

/// Stored tensors that have, end to end, the bytes of the loaded ones. If the patterns have a group,
/// it is an expert's number, and each expert's tensors follow those of the one before.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Join {
    pub stored: Vec<Pattern>,
    pub loaded: Vec<String>,
    /// For experts, how the stored names end, with `*` for the expert's number.
    #[serde(default)]
    pub by_expert: Vec<String>,
}

/// A stack of layers, and what a layer's behaviour depends on besides its weights.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct StackFacts {
    pub(super) modules: Vec<String>,
    /// The prefix of its config keys.
    pub(super) config: String,
    /// The key that counts the layers, and its other spellings.
    pub(super) keys: Vec<String>,
    pub rules: IndexMap<String, LayerKey>,
    /// The length of a pattern that the layers follow with no key to say so.
    pub period: Option<u64>,
    pub depends_on_number: bool,
    pub depends_on_count: bool,
    pub first_differs: bool,
    pub last_differs: bool,
}

/// A config key that treats some layers differently from others.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LayerKey {
    pub rule: Rule,
    #[serde(default)]
    pub default: Value,
    /// Whether the model never reads it, and only its config makes lists from it.
    #[serde(default)]
    pub only_derives_lists: bool,
    /// Whether it is a list that the config makes if its file has none.
    #[serde(default)]
    pub is_derived: bool,
    pub derived: Option<DerivedList>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Rule {
    /// An entry for each layer.
    List,
    /// For each layer, the number of the one whose cache it reads: its own, or an earlier one.
    Sources,
    /// The numbers of some layers.
    Numbers,
    /// How many layers at the start differ from the rest.
    First,
    /// The number of the last layer of some kind, or -1 for the last of all.
    LastNumber,
    /// The length of a repeating pattern, or the pattern itself.
    Period,
    /// Patterns, each with how often it repeats.
    Runs,
    Unknown,
}

/// The list that a config makes: `start`, and then `cycle` over and over.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DerivedList {
    pub start: Vec<Value>,
    pub cycle: Vec<Value>,
    /// It holds while these keys are absent, or have one of these values.
    pub given: IndexMap<String, Vec<Value>>,
}

/// A config value that sizes an axis of some tensors.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SizeFacts {
    pub what: Counted,
    /// The key, then others that may stand in for it.
    pub keys: Vec<String>,
    /// The axis of each tensor. In a name, `*` is any number.
    pub axes: HashMap<String, usize>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Counted {
    Vocabulary,
    Labels,
    Experts,
}

struct Line {
    name: &'static str,
    json: &'static str,
    parsed: OnceBox<Box<dyn Any + Send + Sync>>,
}

/// These cells take no lock, which a forked Python process could find held.
fn lines() -> &'static [Line] {
    static LINES: OnceBox<Vec<Line>> = OnceBox::new();
    let parse = |line: &'static str| {
        let (name, json) = line.strip_prefix('"')?.split_once("\":")?;
        Some(Line { name, json: json.trim_end_matches(','), parsed: OnceBox::new() })
    };
    LINES.get_or_init(|| Box::new(TEXT.lines().filter_map(parse).collect()))
}

/// The entry of this name. `None` if there is none, or it is of another kind.
pub(super) fn entry<T: DeserializeOwned + Send + Sync + 'static>(name: &str) -> Option<&'static T> {
    let line = &lines()[lines().binary_search_by_key(&name, |line| line.name).ok()?];
    let parse = || serde_json::from_str::<T>(line.json).map(|it| Box::new(Box::new(it) as _));
    line.parsed.get_or_try_init(parse).ok()?.downcast_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_is_found_and_parses() {
        assert!(lines().len() > 2000);
        for Line { name, json, .. } in &lines()[1..] {
            let patterns: Vec<&Pattern> = if name.starts_with('@') {
                let found = entry::<Conversions>(name).expect(name);
                let renames = found
                    .renames
                    .iter()
                    .chain(&found.renames_back)
                    .flat_map(|(patterns, _)| patterns);
                let joins = found.joins.iter().flat_map(|join| &join.stored);
                let converted = found.converted.iter().map(|(pattern, _)| pattern);
                renames.chain(joins).chain(converted).collect()
            } else if json.starts_with(r#"{"model_type""#) {
                let class = entry::<Class>(name).expect(name);
                [&class.f32, &class.not_f16, &class.not_linear, &class.not_packed, &class.unused]
                    .into_iter()
                    .flatten()
                    .collect()
            } else {
                entry::<ModelType>(name).expect(name);
                Vec::new()
            };
            assert!(patterns.iter().all(|pattern| pattern.regex().is_some()), "{name}");
        }
    }
}
