//! Telling loaders which modules were not quantized. They take every other linear layer to be.

use std::collections::HashSet;

use indexmap::IndexSet;

use super::choice::Choice;
use super::fused::experts_of;
use crate::error::{Error, Result};
use crate::model::{Part, Ties};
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
    // Code that comes with a model may tie its head, and say so nowhere.
    let unseen = architecture.class.is_none().then_some("lm_head.weight");
    let weights = stored.map(|(name, _)| name).chain(ties.aliases()).chain(tied).chain(unseen);
    let spellings = Spellings::of(part);
    let mut left = IndexSet::new();
    let mut whole = IndexSet::new();
    for name in weights {
        let Some(module) = name.strip_suffix(".weight").filter(|it| !quantized.contains(it)) else {
            continue;
        };
        if let Some(experts) = experts_of(module) {
            whole.insert(experts.to_owned());
            continue;
        }
        let loaded = architecture.loaded_name(name);
        left.insert(module.to_owned());
        left.extend(spellings.of_module(loaded.strip_suffix(".weight").unwrap_or(&loaded)));
    }
    whole.extend(choice.left_whole.iter().flat_map(|it| spellings.of_module(it)));
    if loader == Loader::CompressedTensors {
        left.extend(whole.iter().map(|it| format!(r"re:{}(\..*)?$", fancy_regex::escape(it))));
    } else {
        left.extend(whole);
        for module in choice.sets.iter().flatten() {
            check_not_matched(&architecture.loaded_name(&format!("{module}.weight")), &left)?;
        }
    }
    Ok(left.into_iter().collect())
}

/// How the base model's prefix may differ between a file and the class that loads it.
struct Spellings<'a> {
    prefix: &'a str,
    file_has_prefix: bool,
    may_be_headless: bool,
}

impl<'a> Spellings<'a> {
    fn of(part: &'a Part<'_>) -> Self {
        let architecture = &part.architecture;
        let has_prefix = |name| architecture.is_in_base_model(&architecture.loaded_name(name));
        Self {
            prefix: &architecture.prefix,
            file_has_prefix: part.checkpoint.names().any(has_prefix),
            may_be_headless: architecture.class.as_ref().is_some_and(|it| it.ends_with("Model")),
        }
    }

    fn of_module(&self, loaded: &str) -> Vec<String> {
        let other = match loaded.strip_prefix(self.prefix) {
            Some(rest) => self.may_be_headless.then(|| rest.to_owned()),
            None => (!self.file_has_prefix).then(|| format!("{}{loaded}", self.prefix)),
        };
        [loaded.to_owned()].into_iter().chain(other).collect()
    }
}

/// transformers also leaves each module that is inside a listed one, or whose name ends with one.
fn check_not_matched(weight: &str, left: &IndexSet<String>) -> Result<()> {
    let module = weight.strip_suffix(".weight").unwrap_or(weight);
    let starts = module.match_indices('.').map(|(end, _)| &module[..end]);
    let ends = module.char_indices().map(|(start, _)| &module[start..]);
    let Some(other) = starts.chain(ends).find(|it| left.contains(*it)) else { return Ok(()) };
    let [module, other] = [module, other].map(quoted);
    Err(Error::invalid(format!("no config can say that {module} is quantized and {other} is not"))
        .with_hint("leave both out with --except, or choose a scheme of compressed-tensors"))
}
