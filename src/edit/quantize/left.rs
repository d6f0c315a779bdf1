//! Telling loaders which modules were not quantized. They take every other linear layer to be.

use std::collections::HashSet;

use indexmap::IndexSet;

use super::choice::Choice;
use super::fused::experts_of;
use crate::error::{Error, Result};
use crate::model::{Part, Ties, head};
use crate::quantized::Loader;
use crate::text::quoted;

/// The list for the config. vLLM goes by stored names and transformers by loaded ones, so it has both.
pub(super) fn modules(
    part: &Part<'_>,
    ties: &Ties<'_>,
    choice: &Choice<'_>,
    loader: Loader,
) -> Result<Vec<String>> {
    let architecture = &part.architecture;
    let quantized: HashSet<_> = choice.sets.iter().flatten().copied().collect();
    let stored = part.checkpoint.tensors().filter(|(_, it)| it.shape().len() > 1);
    let keys: HashSet<_> =
        quantized.iter().map(|it| architecture.key(&format!("{it}.weight"))).collect();
    let tied = architecture.ties.iter().map(|it| &it.tied);
    let tied = tied.filter(|it| !keys.contains(architecture.without_prefix(&it.loaded)));
    let tied = tied.flat_map(|it| [&*it.stored, &*it.loaded]);
    // The weights may be loaded with a head that the file lacks, as QLoRA does for a classifier.
    let heads = ["lm_head.weight", "score.weight"]
        .into_iter()
        .take(1 + usize::from(loader == Loader::Bitsandbytes));
    let unseen = heads.filter(|it| !keys.contains(*it));
    let weights = stored.map(|(name, _)| name).chain(ties.aliases()).chain(tied).chain(unseen);
    let mut spellings = Spellings::of(part);
    let mut left = IndexSet::new();
    let mut whole = IndexSet::new();
    for name in weights {
        let module = name.strip_suffix(".weight");
        if module.is_some_and(|it| quantized.contains(it)) {
            continue;
        }
        if let Some(experts) = experts_of(name) {
            whole.insert(experts.to_owned());
            continue;
        }
        left.extend(module.map(str::to_owned));
        if let Some(loaded) = architecture.loaded_name(name).strip_suffix(".weight") {
            left.extend(spellings.of_module(loaded));
        }
    }
    whole.extend(choice.left_whole.iter().flat_map(|it| spellings.of_module(it)));
    if loader == Loader::CompressedTensors {
        left.extend(whole.iter().map(|it| format!(r"re:{}(\..*)?$", fancy_regex::escape(it))));
    } else {
        left.extend(whole);
        for module in choice.sets.iter().flatten() {
            let loaded = architecture.loaded_name(&format!("{module}.weight")).into_owned();
            remove_matches(&loaded, &mut left, &spellings.optional)?;
        }
    }
    Ok(left.into_iter().collect())
}

/// How the base model's prefix may differ between a file and the class that loads it.
struct Spellings<'a> {
    prefix: &'a str,
    file_has_prefix: bool,
    /// The spellings given so far that only a class with no head needs.
    optional: HashSet<String>,
}

impl<'a> Spellings<'a> {
    fn of(part: &'a Part<'_>) -> Self {
        let architecture = &part.architecture;
        let has_prefix = |name| architecture.is_in_base_model(&architecture.loaded_name(name));
        Self {
            prefix: &architecture.prefix,
            file_has_prefix: part.checkpoint.names().any(has_prefix),
            optional: HashSet::new(),
        }
    }

    fn of_module(&mut self, loaded: &str) -> Vec<String> {
        let other = match loaded.strip_prefix(self.prefix) {
            Some(rest) => (!head::is_embedding(&format!("{rest}.weight"))).then(|| rest.to_owned()),
            None => (!self.file_has_prefix).then(|| format!("{}{loaded}", self.prefix)),
        };
        self.optional.extend(other.clone().filter(|it| it.len() < loaded.len()));
        [loaded.to_owned()].into_iter().chain(other).collect()
    }
}

/// transformers also leaves each module that is inside a listed one, or whose name ends with one.
/// This takes out the entries that would make it leave `weight`, and fails if one is needed.
fn remove_matches(
    weight: &str,
    left: &mut IndexSet<String>,
    optional: &HashSet<String>,
) -> Result<()> {
    let module = weight.strip_suffix(".weight").unwrap_or(weight);
    let starts = module.match_indices('.').map(|(end, _)| &module[..end]);
    let ends = module.char_indices().map(|(start, _)| &module[start..]);
    for other in starts.chain(ends) {
        if left.shift_remove(other) && !optional.contains(other) {
            let [module, other] = [module, other].map(quoted);
            let message =
                format!("no config can say that {module} is quantized and {other} is not");
            return Err(Error::invalid(message).with_hint(
                "leave both out with --except, or choose a scheme of compressed-tensors",
            ));
        }
    }
    Ok(())
}
