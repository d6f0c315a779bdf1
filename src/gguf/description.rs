//! What a model of some config is in GGUF. One description serves both directions.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::layout::{Entry, Halves, Step};
use super::settings::Settings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
pub(crate) use crate::format::gguf::EMBEDDING;
use crate::format::gguf_values::Value;

pub(super) const OUTPUT: &str = "output.weight";
pub(super) const ARCHITECTURE: &str = "general.architecture";

/// The keys that are a size in the config, each with its usual name there.
pub(super) const SIZES: &[(&str, &str)] = &[
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.sliding_window", "sliding_window"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];

pub(crate) type Keys = IndexMap<String, Value>;

/// An architecture of llama.cpp.
pub(super) struct Family {
    /// Its `general.architecture`.
    pub name: &'static str,
    /// The `model_type`s that it runs. A GGUF is taken to be of the first.
    pub model_types: &'static [&'static str],
    /// The settings that a config of that type may leave out.
    pub defaults: fn(&str) -> Json,
    /// Pairs of a setting's usual name and this family's.
    pub spellings: &'static [(&'static str, &'static str)],
    pub describe: fn(&mut Description) -> Result<()>,
    /// Adds to the config that a GGUF's keys give what else llama.cpp takes to be so.
    pub complete: fn(&Checkpoint, &mut Json),
}

/// Whether llama.cpp reads a head of its own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Head {
    /// Without one, it uses the embedding.
    Optional,
    Required,
    Never,
}

pub(crate) struct Description {
    pub(super) family: &'static Family,
    pub(super) settings: Settings,
    /// What the loaded names begin with, but for the head's.
    pub(super) root: &'static str,
    pub(super) head: Head,
    /// How the names of the modules begin that are no part of the language model.
    pub(super) outside: &'static [&'static str],
    /// Whether the model adds one to its norms' weights as it runs, which llama.cpp does not.
    pub(super) has_shifted_norms: bool,
    /// Whether llama.cpp can run it with no layer that has a sliding window.
    pub(super) may_lack_window: bool,
    /// Whether llama.cpp follows `truncate: false` in its settings of `YaRN`.
    pub(super) has_exact_yarn: bool,
    /// The most layers that the checkpoint can have.
    pub(super) most_layers: u64,
    pub keys: Keys,
    pub entries: Vec<Entry>,
    /// The tensors that come from the config.
    pub(super) tables: Vec<(&'static str, Vec<f32>)>,
    pub(super) differences: Vec<Difference>,
    pub warnings: Vec<String>,
}

/// A way in which llama.cpp would compute something else.
pub(super) struct Difference {
    pub text: String,
    /// The key and the value by which llama.cpp's converter records the setting, if it does.
    pub recorded_as: Option<(String, f64)>,
}

impl Description {
    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.insert(format!("{}.{key}", self.family.name), value.into());
    }

    pub(super) fn set_size(&mut self, key: &str, size: u64) -> Result<()> {
        let size =
            u32::try_from(size).map_err(|_| Error::invalid(format!("{key} would be {size}")));
        self.set(key, size?);
        Ok(())
    }

    /// Sets the key that one of the `SIZES` has, and gives that size.
    pub(super) fn copy(&mut self, setting: &str) -> Result<u64> {
        let size = self.settings.size(setting)?;
        let mut keys = SIZES.iter().filter(|(_, name)| *name == setting);
        keys.try_for_each(|(key, _)| self.set_size(key, size)).map(|()| size)
    }

    pub(super) fn note_difference(&mut self, text: impl Into<String>) {
        self.differences.push(Difference { text: text.into(), recorded_as: None });
    }

    /// Notes a difference unless a setting is missing, or has one of these values.
    pub(super) fn require(&mut self, setting: &str, values: &[Json]) {
        let given = self.settings.get(setting);
        let is_given = |it: &Json| it == given || (it.is_number() && it.as_f64() == given.as_f64());
        if !given.is_null() && !values.iter().any(is_given) {
            let taken = values.first().unwrap_or(&Json::Null);
            self.note_difference(format!("it takes {setting} to be {taken}, and not {given}"));
        }
    }

    /// Why llama.cpp would run the model wrongly, if it would.
    pub fn difference(&self) -> Option<Error> {
        let texts: Vec<_> = self.differences.iter().map(|it| it.text.as_str()).collect();
        let all = Some(texts.join("; ")).filter(|it| !it.is_empty())?;
        let error = Error::invalid(format!("llama.cpp would compute something else: {all}"));
        Some(error.with_hint("run this model with transformers, or choose edits that avoid that"))
    }

    pub fn is_tied(&self) -> bool {
        self.settings.is_on("tie_word_embeddings")
    }

    /// The tensors outside the layers.
    pub(super) fn top(&mut self) -> Module<'_> {
        Module { from: self.root.to_owned(), to: String::new(), description: self }
    }

    /// The tensors of a layer. `stack` is what transformers calls the list of those.
    pub(super) fn layer(&mut self, stack: &str, number: u64) -> Module<'_> {
        let from = format!("{}{stack}.{number}.", self.root);
        Module { from, to: format!("blk.{number}."), description: self }
    }

    pub(super) fn add_head(&mut self, shape: &[u64]) {
        Module { from: String::new(), to: String::new(), description: self }.add(
            "lm_head.weight",
            OUTPUT,
            shape,
        );
    }
}

/// Adds entries under a prefix on each side.
pub(super) struct Module<'a> {
    description: &'a mut Description,
    from: String,
    to: String,
}

impl Module<'_> {
    pub fn add(&mut self, name: &str, gguf: &str, shape: &[u64]) -> &mut Entry {
        self.description.entries.push_mut(Entry {
            name: format!("{}{name}", self.from),
            shape: shape.to_vec(),
            names: vec![format!("{}{gguf}", self.to)],
            halves: None,
            steps: Vec::new(),
        })
    }

    pub fn weight(&mut self, module: &str, gguf: &str, shape: &[u64]) -> &mut Entry {
        self.add(&format!("{module}.weight"), &format!("{gguf}.weight"), shape)
    }

    pub fn bias(&mut self, module: &str, gguf: &str, length: u64) -> &mut Entry {
        self.add(&format!("{module}.bias"), &format!("{gguf}.bias"), &[length])
    }

    pub fn linear(
        &mut self,
        module: &str,
        gguf: &str,
        shape: [u64; 2],
        has_bias: bool,
        step: Option<Step>,
    ) {
        self.weight(module, gguf, &shape).steps.extend(step);
        if has_bias {
            self.bias(module, gguf, shape[0]).steps.extend(step);
        }
    }

    pub fn norm(&mut self, module: &str, gguf: &str, width: u64) {
        let step = self.description.has_shifted_norms.then_some(Step::PlusOne);
        self.weight(module, gguf, &[width]).steps.extend(step);
    }

    /// The experts' gate and up projections, or their biases, which transformers has in one tensor.
    pub fn gate_and_up(
        &mut self,
        name: &str,
        leaf: &str,
        shape: &[u64],
        halves: Halves,
    ) -> &mut Entry {
        let up = format!("{}ffn_up_exps.{leaf}", self.to);
        let entry = self.add(name, &format!("ffn_gate_exps.{leaf}"), shape);
        entry.names.push(up);
        entry.halves = Some(halves);
        entry
    }
}

/// The value of one of a GGUF's keys that begin with its architecture.
pub(super) fn key_of(gguf: &Checkpoint, key: &str) -> Option<Json> {
    let metadata = gguf.metadata.as_ref()?;
    serde_json::from_str(metadata.get(&format!("{}.{key}", metadata.get(ARCHITECTURE)?))?).ok()
}

/// A key's value, as the metadata of a GGUF shows it.
pub(crate) fn text_of(keys: &Keys, key: &str) -> Option<String> {
    Some(keys.get(key)?.read().ok()?.0)
}
