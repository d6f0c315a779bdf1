//! Distinguishing quantization scales from float tensors that are weights themselves.
//!
//! Every scheme names its scales after the weight, or puts them in the same module.

use std::collections::HashSet;

use indexmap::IndexMap;

use crate::checkpoint::Checkpoint;
use crate::format::dtype::Dtype;

/// In the last part of a name, these mark a scale, a zero point or the like.
const MARKS: [&str; 6] = ["scale", "zero", "shift", "biases", "offset", "SCB"];
/// The names of the scales of a quantized KV cache, which belong to no weight.
pub(super) const KV_CACHE_SCALES: [&str; 4] = ["k_scale", "v_scale", "q_scale", "kv_scale"];

/// The name suffixes of the tensors that quantize a layer's activations.
pub(super) const OF_ACTIVATIONS: [&str; 9] = [
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "activation_scale",
    "scale_input",
    "input_scale_ub",
    "qscale_act",
];

pub(crate) struct Scales<'a> {
    /// The names of the quantized tensors.
    weights: HashSet<&'a str>,
    /// The modules that contain a quantized tensor.
    modules: HashSet<&'a str>,
}

pub(super) fn module_and_leaf(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// The module of a weight or of one of its parts, which can be kept under the weight's own name.
pub(crate) fn module_of_weight(name: &str) -> &str {
    name.split_once(".weight.").map_or(module_and_leaf(name).0, |(module, _)| module)
}

impl<'a> Scales<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Self {
        let mut weights = HashSet::new();
        for (name, tensor) in checkpoint.tensors() {
            let dtype = tensor.dtype();
            // GGUF block types are left out, since they hold their own scales.
            if !dtype.is_castable()
                && !dtype.is_block()
                && dtype != Dtype::Bool
                && dtype.bits() <= 32
                && !(dtype.is_integer() && tensor.shape().is_empty())
            {
                weights.insert(name);
            }
            // bitsandbytes can keep its packed codes in a tensor that claims to be of floats.
            weights.extend(name.split_once(".quant_state.").map(|(weight, _)| weight));
        }
        // quanto keeps the parts of a weight under its name, as in `weight._data`.
        // A norm in FP8 can have just one weight, and call it `scale`.
        let modules =
            weights.iter().filter(|name| module_and_leaf(name).1 != "scale").flat_map(|&name| {
                let outer = name.split_once(".weight.").map(|(module, _)| module);
                outer.into_iter().chain([module_and_leaf(name).0])
            });
        Self { modules: modules.collect(), weights }
    }

    pub fn has_weights(&self) -> bool {
        !self.weights.is_empty()
    }

    /// Whether a tensor is a quantized weight or a scale, which rounding would corrupt.
    pub fn include(&self, name: &str) -> bool {
        let is_of_cache =
            || !self.weights.is_empty() && KV_CACHE_SCALES.contains(&module_and_leaf(name).1);
        self.weights.contains(name) || self.is_scale(name) || is_of_cache()
    }

    /// Whether a tensor holds codes or scales rather than weights, or is too coarse to hold a sum.
    pub fn is_quantized(&self, name: &str, dtype: Dtype) -> bool {
        dtype.is_block()
            || dtype.is_small_float()
            || (dtype.is_castable() && self.weights.contains(name))
            || self.is_scale(name)
    }

    /// Whether a tensor is a scale, zero point or other parameter of a quantized weight.
    pub fn is_scale(&self, name: &str) -> bool {
        if self.weights.is_empty() {
            return false;
        }
        let (module, leaf) = module_and_leaf(name);
        let is_marked =
            MARKS.iter().any(|mark| leaf.contains(mark)) && !leaf.contains("scale_shift");
        let outer = module.strip_suffix(".weight").unwrap_or(module);
        let is_beside_weight = [module, outer].iter().any(|m| self.modules.contains(m));
        let is_named_after_weight =
            || name.match_indices('_').any(|(end, _)| self.weights.contains(&name[..end]));
        // Whatever is called `X.weight_sf`, or the like, is of no use without the weight.
        let is_of_weight = is_marked || leaf.starts_with("weight_");
        self.weights.contains(module)
            || (is_marked && is_beside_weight)
            || (is_of_weight && is_named_after_weight())
    }

    /// The tensors that make up each quantized weight that has scales, by module. The scales of
    /// activations are not among them.
    pub fn groups(&self, checkpoint: &'a Checkpoint) -> IndexMap<&'a str, Vec<&'a str>> {
        let mut groups = IndexMap::<_, Vec<_>>::new();
        let is_of_weight = |name: &&str| {
            let (_, leaf) = module_and_leaf(name);
            self.include(name)
                && !KV_CACHE_SCALES.contains(&leaf)
                && !OF_ACTIVATIONS.iter().any(|it| leaf.ends_with(it))
        };
        for name in checkpoint.names().filter(is_of_weight) {
            groups.entry(module_of_weight(name)).or_default().push(name);
        }
        groups.retain(|_, names| {
            names.iter().any(|it| self.is_scale(it)) && !names.iter().all(|it| self.is_scale(it))
        });
        groups
    }

    /// The modules that have a scale.
    pub fn scaled_modules(&self, checkpoint: &'a Checkpoint) -> HashSet<&'a str> {
        let scales = checkpoint.names().filter(|name| self.is_scale(name));
        scales.map(|name| module_and_leaf(name).0).collect()
    }
}
