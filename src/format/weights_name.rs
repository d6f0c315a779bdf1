//! How transformers, diffusers and PEFT name the files of one set of weights.

use super::shard_index::{EXTENSION, INDEX_EXTENSION, extension_of};
use super::shard_name::ShardName;

/// The stems that loaders look for, the preferred one first.
pub(crate) const MODEL_STEMS: [&str; 2] = ["model", "diffusion_pytorch_model"];
pub(crate) const ADAPTER_STEM: &str = "adapter_model";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The files that list a pipeline's components.
pub(crate) const PIPELINES: [&str; 2] = ["model_index.json", "modular_model_index.json"];
/// How many digits the numbers in a shard's name usually have.
pub(crate) const SHARD_DIGITS: usize = 5;
/// The variants that are recognised after any stem. Other text after a dot is usually part of a
/// version, as in `sd_xl_base_1.0`.
const COMMON_VARIANTS: &[&str] = &["bf16", "ema", "fp16", "fp32", "fp8", "non_ema"];

/// The stem and variant that name a set of weights: one file, or shards and their index.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WeightsName {
    pub stem: String,
    pub variant: Option<String>,
    /// The extension of the unsharded file. Shards always end in `.safetensors`.
    pub extension: &'static str,
}

impl WeightsName {
    pub fn plain(stem: &str) -> Self {
        Self { stem: stem.to_owned(), variant: None, extension: EXTENSION }
    }

    /// Parses `model.safetensors` or `model.fp16.safetensors`. A name with no recognised variant is
    /// all stem.
    pub fn of_file(file_name: &str) -> Self {
        let extension = extension_of(file_name).unwrap_or(EXTENSION);
        let base = file_name.strip_suffix(extension).unwrap_or(file_name);
        let is_known = |stem: &str| MODEL_STEMS.contains(&stem) || stem == ADAPTER_STEM;
        let parts = base
            .split_once('.')
            .filter(|(stem, variant)| is_known(stem) && !variant.is_empty())
            .or(base.rsplit_once('.').filter(|(_, variant)| COMMON_VARIANTS.contains(variant)));
        let (stem, variant) = parts.map_or((base, None), |(stem, variant)| (stem, Some(variant)));
        Self { stem: stem.to_owned(), variant: variant.map(str::to_owned), extension }
    }

    /// Parses `model.fp16-00001-of-00002.safetensors`, or the older
    /// `model-00001-of-00002.fp16.safetensors`.
    pub fn of_shard(shard: &ShardName<'_>) -> Self {
        // Some published shards are called `model.safetensors-00001-of-00002.safetensors`.
        let stem = shard.stem.strip_suffix(EXTENSION).unwrap_or(shard.stem);
        let name = Self::of_file(&format!("{stem}{}", shard.ending));
        match shard.ending.strip_suffix(name.extension).and_then(|rest| rest.strip_prefix('.')) {
            Some(variant) => Self { stem: stem.to_owned(), variant: Some(variant.into()), ..name },
            None => name,
        }
    }

    /// Parses `model.safetensors.index.fp16.json`, or the older `model.safetensors.fp16.index.json`
    /// and `model.fp16.safetensors.index.json`.
    pub fn of_index(file_name: &str) -> Option<Self> {
        if let Some(base) = file_name.strip_suffix(INDEX_EXTENSION) {
            return Some(Self::of_file(&format!("{base}{EXTENSION}")));
        }
        let (stem, rest) = file_name.strip_suffix(".json")?.split_once(".safetensors.")?;
        let variant = rest.strip_prefix("index.").or(rest.strip_suffix(".index"))?;
        Some(Self { variant: Some(variant.to_owned()), ..Self::plain(stem) })
    }

    /// The stem with the variant.
    pub fn base(&self) -> String {
        format!("{}{}", self.stem, self.dotted_variant())
    }

    pub fn file(&self) -> String {
        self.base() + self.extension
    }

    /// The file name of shard `number`, counted from 1.
    pub fn shard(&self, number: usize, total: usize, digits: usize) -> String {
        format!("{}-{number:0digits$}-of-{total:0digits$}{EXTENSION}", self.base())
    }

    pub fn index(&self) -> String {
        format!("{}{EXTENSION}.index{}.json", self.stem, self.dotted_variant())
    }

    fn dotted_variant(&self) -> String {
        self.variant.as_ref().map_or_else(String::new, |variant| format!(".{variant}"))
    }
}
