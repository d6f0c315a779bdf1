//! Undoing what a quantizer has done to a model besides quantizing it, so that transformers loads it.

use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Component};
use crate::edit::builder::Builder;
use crate::edit::experts::numbered_expert;
use crate::edit::findings::Findings;
use crate::edit::llama4;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::model::{Part, conv1d};
use crate::tensor::Tensor;
use crate::tensor::arithmetic::Operator;
use crate::tensor::index::Item;
use crate::text::quoted;

/// The model types that come back whole from mlx-lm, as `scripts/sweep-mlx` shows.
const FROM_MLX: &str = include_str!("mlx_types.txt");
/// The norms of Qwen3-Next, to which mlx-lm adds the 1 that transformers adds as it runs.
const SHIFTED_NORMS: [&str; 5] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
];

/// `method` is the scheme that the component was quantized by, and `dtype` what it now has.
pub(super) fn restore(
    plain: Arc<Checkpoint>,
    component: &Component,
    (method, dtype): (Option<&str>, Dtype),
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let part = Part::of(&plain, component)?;
    let Some(class) = part.architecture.class.as_ref().filter(|_| part.prefix.is_empty()) else {
        return Ok(plain);
    };
    let model_type = part.config["model_type"].as_str().unwrap_or_default();
    let mut builder = Builder::new(&plain);
    let mut left = None;
    if method == Some("mlx") {
        from_mlx(&part, model_type, dtype, &mut builder)?;
        let is_known = FROM_MLX.lines().any(|it| it == model_type);
        left = (!is_known).then(|| "has the names and layouts of MLX's own model".to_owned());
    } else if let Some(name) =
        numbered_expert(plain.names()).filter(|it| is_only_stacked(&part, it))
    {
        if llama4::is_llama4(&part) {
            llama4::stack(&plain, &mut builder)?;
        } else {
            left = Some(format!("has a layer for each expert, such as {}", quoted(name)));
        }
    } else {
        return Ok(plain);
    }
    let mut restored = builder.finish(findings);
    let unloadable = left.map(|what| {
        Error::invalid(format!("the dequantized model {what}, which {class} would not load"))
            .with_hint("write one .safetensors file, or rearrange the lazy tensors in Python")
    });
    restored.history.unloadable = unloadable.or(restored.history.unloadable);
    Ok(restored.into())
}

/// Whether the architecture has a stack in place of this tensor of one expert, and cannot fuse them.
fn is_only_stacked(part: &Part<'_>, name: &str) -> bool {
    let architecture = &part.architecture;
    let mut sized = architecture.sizes.iter().flat_map(|size| size.axes.keys());
    sized.any(|key| key.ends_with("experts.down_proj"))
        && architecture.expert_names(&architecture.loaded_name(name)).is_none()
}

fn from_mlx(
    part: &Part<'_>,
    model_type: &str,
    dtype: Dtype,
    builder: &mut Builder<'_>,
) -> Result<()> {
    for (name, tensor) in part.tensors() {
        let module = name.strip_suffix(".weight").unwrap_or_default();
        if let (Some((names, position)), &[count, _, _]) =
            (part.architecture.experts_of_mlx(module), tensor.shape())
        {
            let expert = |number| {
                let matrix = tensor.select(&[Item::At(number as i64)])?.sliced_from(tensor)?;
                Ok((names.split(number, position), matrix))
            };
            builder.replace(&[name], (0..count).map(expert).collect::<Result<_>>()?);
        } else if let (&[channels, kernel, 1], true) = (tensor.shape(), module.contains("conv")) {
            builder.set(name, tensor.reshape(&[channels, 1, kernel])?);
        } else if let Some(attention) = module.strip_suffix(".embed_q") {
            // mlx-lm parts latent attention's keys from its values, and keeps each by head.
            let other = format!("{attention}.unembed_out.weight");
            let values = part.checkpoint.tensor(&other)?;
            let joined = Tensor::concat(&[&tensor.permute(&[0, 2, 1])?, values], 1)?;
            let shape = joined.shape();
            let matrix = joined.reshape(&[shape[0] * shape[1], shape[2]])?;
            builder
                .replace(&[name, &other], vec![(format!("{attention}.kv_b_proj.weight"), matrix)]);
        } else if model_type == "qwen3_next" && SHIFTED_NORMS.iter().any(|it| name.ends_with(it)) {
            let one = Tensor::literal(Dtype::F32, &[], 1_f32.to_le_bytes());
            builder.set(name, Operator::Subtract.apply(tensor, &one, dtype)?);
        } else if let ("gpt2", Some(rest)) = (model_type, name.strip_prefix("model.")) {
            let is_transposed = conv1d::is_named_as_conv1d(module);
            let tensor = if is_transposed { tensor.permute(&[1, 0])? } else { tensor.clone() };
            let rest = rest.strip_prefix("transformer.").unwrap_or(rest);
            builder.replace(&[name], vec![(format!("transformer.{rest}"), tensor)]);
        }
    }
    Ok(())
}
