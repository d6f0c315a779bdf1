//! What a model's config and tensors show of an architecture that the table lacks.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use serde_json::Value;

use super::architecture::{Architecture, Size, Spellings, Stack, TIE_SETTING, TiedWeight};
use super::conv1d::INNER_CONFIGS;
use super::head;
use super::name_parts::first_number;
use super::table::Counted;
use crate::tensor::Tensor;

fn may_count_layers(key: &str) -> bool {
    let ending = key.rsplit('_').next().unwrap_or_default();
    ["layer", "layers", "blocks", "depth"].contains(&ending)
}

/// Takes each config value that agrees with `tensors` to describe them.
pub(super) fn architecture(config: &Value, tensors: &[(&str, &Tensor)]) -> Architecture {
    let mut numbers = IndexMap::<_, BTreeSet<_>>::new();
    for (module, number) in tensors.iter().filter_map(|(name, _)| first_number(name)) {
        numbers.entry(module).or_default().insert(number);
    }
    let inner = config.as_object().into_iter().flatten().filter(|(_, it)| it.is_object());
    let inner = inner.map(|(key, inner)| (format!("{key}."), inner));
    let configs: Vec<_> = [(String::new(), config)].into_iter().chain(inner).collect();
    let mut found = Architecture::default();
    for (module, numbers) in numbers {
        let counts = configs.iter().flat_map(|(path, config)| {
            let members = config.as_object().into_iter().flatten();
            let counts = members.filter(|(key, it)| may_count_layers(key) && **it == numbers.len());
            counts.map(move |(key, _)| (path, key))
        });
        let counts: Vec<_> = counts.collect();
        let config = counts.first().map(|(path, _)| (*path).clone()).unwrap_or_default();
        let keys = counts.iter().map(|(path, key)| format!("{path}{key}")).collect();
        found.stacks.push(Stack { modules: vec![module.to_owned()], config, keys, facts: None });
    }
    let names: Vec<_> = tensors.iter().map(|(name, _)| *name).collect();
    let Some(embedding) = head::embedding_among(&names) else { return found };
    let is_of_text =
        |path: &str| path.is_empty() || INNER_CONFIGS.contains(&path.trim_end_matches('.'));
    for (path, config) in configs.iter().filter(|(path, _)| is_of_text(path)) {
        let has_rows = |tensor: &Tensor| {
            tensor.shape().first().is_some_and(|&rows| config["vocab_size"] == rows)
        };
        let sized = tensors
            .iter()
            .filter(|(name, it)| has_rows(it) && (*name == embedding || head::is_head(name)));
        let axes: HashMap<_, _> = sized.map(|(name, _)| ((*name).to_owned(), 0)).collect();
        found.sizes.push(Size {
            what: Counted::Vocabulary,
            keys: vec![format!("{path}vocab_size")],
            axes,
        });
        if config[TIE_SETTING] == true && found.ties.is_empty() {
            let spellings = |name: &str| Spellings { loaded: name.into(), stored: name.into() };
            let head = names.iter().find(|name| head::is_head(name));
            found.ties.push(TiedWeight {
                tied: spellings(head.unwrap_or(&"lm_head.weight")),
                origin: spellings(embedding),
                config: path.clone(),
                can_untie: head.is_some(),
            });
        }
    }
    found
}
