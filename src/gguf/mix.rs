//! Which type each tensor gets in a file of some type, as `llama-quantize` chooses.

use super::architectures::family_of;
use super::description::{EMBEDDING, OUTPUT, key_of};
use super::names::{in_file_order, layer_of};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::dtype::Dtype::{
    self, BF16, F16, F32, IQ4NL, IQ4XS, MXFP4, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K,
    Q8_0,
};

/// A type of file.
#[derive(Clone, Copy)]
pub(crate) struct Mix {
    pub name: &'static str,
    /// Its `general.file_type`.
    pub number: u32,
    /// The type of most of its weights.
    pub dtype: Dtype,
}

const fn mix(name: &'static str, number: u32, dtype: Dtype) -> Mix {
    Mix { name, number, dtype }
}

/// What the choice depends on, besides the tensor.
struct Model {
    layers: u64,
    experts: u64,
    /// How many heads share their keys and values.
    sharing: u64,
    is_70b: bool,
    is_tied: bool,
    has_imatrix: bool,
    /// How many tensors make values for attention.
    values: u64,
}

impl Mix {
    pub const ALL: [Self; 18] = [
        mix("F32", 0, F32),
        mix("F16", 1, F16),
        mix("BF16", 32, BF16),
        mix("Q8_0", 7, Q8_0),
        mix("Q6_K", 18, Q6K),
        mix("Q5_K_M", 17, Q5K),
        mix("Q5_K_S", 16, Q5K),
        mix("Q5_0", 8, Q5_0),
        mix("Q4_K_M", 15, Q4K),
        mix("Q4_K_S", 14, Q4K),
        mix("Q4_0", 2, Q4_0),
        mix("IQ4_XS", 30, IQ4XS),
        mix("IQ4_NL", 25, IQ4NL),
        mix("Q3_K_L", 13, Q3K),
        mix("Q3_K_M", 12, Q3K),
        mix("Q3_K_S", 11, Q3K),
        mix("Q2_K", 10, Q2K),
        mix("MXFP4_MOE", 38, MXFP4),
    ];

    /// The type of each tensor that can be quantized.
    pub fn types(self, gguf: &Checkpoint, has_imatrix: bool) -> Result<Vec<(&str, Dtype)>> {
        let family = family_of(gguf)?.name;
        let size = |key| key_of(gguf, key).and_then(|it| it.as_u64());
        let layers = size("block_count").unwrap_or(0).min(u32::MAX.into());
        let sharing = size("attention.head_count").zip(size("attention.head_count_kv"));
        let sharing = sharing.and_then(|(heads, shared)| heads.checked_div(shared)).unwrap_or(1);
        let model = Model {
            layers,
            experts: size("expert_count").unwrap_or(0),
            sharing,
            is_70b: layers == 80 && (family == "qwen2" || (family == "llama" && sharing > 1)),
            is_tied: !gguf.tensors.contains_key(OUTPUT),
            has_imatrix,
            values: gguf.names().filter(|name| makes_values(name)).count() as u64,
        };
        let mut values = 0;
        let mut types = Vec::new();
        for name in in_file_order(gguf) {
            let shape = gguf.tensors[name].shape();
            if !must_be_f32(name, shape) {
                let dtype = self.choose(name, shape, values, &model);
                types.push((name, fitting(dtype, shape[shape.len() - 1])));
                values += u64::from(makes_values(name));
            }
        }
        Ok(types)
    }

    /// `values` is how many tensors before this one make values.
    fn choose(self, name: &str, shape: &[u64], values: u64, model: &Model) -> Dtype {
        let is_head = name == OUTPUT || (name == EMBEDDING && model.is_tied);
        let has_eight_experts = model.experts == 8;
        match self.dtype {
            F32 | F16 | BF16 | Q8_0 => self.dtype,
            MXFP4 if shape.len() > 2 && shape[0] > 1 => MXFP4,
            MXFP4 => Q8_0,
            dtype if is_head && dtype.bytes_of(shape[shape.len() - 1]).is_none() => Q8_0,
            _ if is_head => Q6K,
            _ if has_eight_experts && (makes_values(name) || name.contains("attn_k.weight")) => {
                Q8_0
            }
            _ if makes_values(name) => match self.for_values(values, model) {
                Q3K | Q4K if model.is_70b => Q5K,
                dtype => dtype,
            },
            _ if name.contains("ffn_down") => self.for_down(layer_of(name).unwrap_or(0), model),
            dtype if name.contains("attn_output.weight") => match (self.name, has_eight_experts) {
                (
                    "Q2_K" | "Q3_K_S" | "Q3_K_M" | "Q4_K_S" | "Q4_K_M" | "IQ4_NL" | "IQ4_XS",
                    true,
                )
                | ("Q3_K_L", false) => Q5K,
                ("Q2_K", false) => Q3K,
                ("Q3_K_M", false) => Q4K,
                _ => dtype,
            },
            dtype => dtype,
        }
    }

    fn for_values(self, number: u64, model: &Model) -> Dtype {
        match self.name {
            "Q2_K" if model.sharing >= 4 => Q4K,
            "Q2_K" => Q3K,
            "Q3_K_M" if number >= 2 => Q4K,
            "Q3_K_M" | "Q3_K_L" => Q5K,
            "IQ4_NL" | "IQ4_XS" if model.sharing >= 4 => Q5K,
            "Q4_K_S" if number < 4 => Q5K,
            "Q4_K_M" | "Q5_K_M" if is_favoured(number, model.values) => Q6K,
            _ => self.dtype,
        }
    }

    fn for_down(self, layer: u64, model: &Model) -> Dtype {
        let is_early = layer < model.layers / 8;
        match self.name {
            "Q2_K" => Q3K,
            "Q3_K_M" if layer >= model.layers / 16 => Q4K,
            "Q3_K_M" | "Q3_K_L" => Q5K,
            "Q4_K_M" | "Q5_K_M" if is_favoured(layer, model.layers) => Q6K,
            "Q4_K_S" if is_early => Q5K,
            "IQ4_NL" | "IQ4_XS" if is_early && !model.has_imatrix => Q5K,
            "Q4_0" if is_early && model.has_imatrix => Q4_1,
            "Q5_0" if is_early && model.has_imatrix => Q5_1,
            _ => self.dtype,
        }
    }
}

fn makes_values(name: &str) -> bool {
    name.contains("attn_v.weight") || name.contains("attn_qkv.weight")
}

/// The first and the last eighth of the layers get more bits, and every third between.
fn is_favoured(layer: u64, count: u64) -> bool {
    layer < count / 8 || layer >= 7 * count / 8 || (layer - count / 8) % 3 == 2
}

/// `dtype`, or what stands in for it if rows of this length are not whole blocks.
fn fitting(dtype: Dtype, columns: u64) -> Dtype {
    let shorter = match dtype {
        Q2K | Q3K => Q4_0,
        Q4K => Q5_0,
        Q5K => Q5_1,
        Q6K => Q8_0,
        IQ4XS => IQ4NL,
        other => other,
    };
    [dtype, shorter].into_iter().find(|it| it.bytes_of(columns).is_some()).unwrap_or(F16)
}

/// Whether llama.cpp computes with this tensor's own values, which it needs as F32.
pub(crate) fn must_be_f32(name: &str, shape: &[u64]) -> bool {
    const PARTS: [&str; 4] = ["_norm.weight", "ffn_gate_inp", "position_embd", "ssm_conv1d"];
    shape.iter().rev().skip(1).all(|&size| size == 1)
        || !name.ends_with("weight")
        || PARTS.iter().any(|part| name.contains(part))
}
