//! Giving a GGUF the names and layouts of a model of transformers.

use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::edit::builder::Builder;
use crate::edit::findings::Findings;
use crate::edit::operand::OpenOperand;
use crate::error::{Error, Result};
use crate::gguf::backward::{self, Restored};
use crate::gguf::{self, EMBEDDING};
use crate::model::Model;

/// `base` under the names of `operand`, if only `base` is a GGUF. Otherwise it stays as it is.
pub(in crate::edit) fn for_operand(
    base: &Arc<Checkpoint>,
    operand: &OpenOperand<'_>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let has_gguf_names = |it: &Checkpoint| it.tensors.contains_key(EMBEDDING);
    if !base.is_gguf() || !has_gguf_names(base) || has_gguf_names(operand.checkpoint) {
        return Ok(base.clone());
    }
    let blocks = base.block_tensors();
    if !blocks.is_empty() {
        return Err(Error::invalid(format!("the GGUF has quantized tensors: {blocks}"))
            .with_hint("give --dequantize bf16 first"));
    }
    let model = Model::of(operand.checkpoint)?;
    let config = model.parts.first().map_or(&serde_json::Value::Null, |part| &part.config);
    let description = gguf::describe(config, base)
        .map_err(|it| it.during(format!("cannot pair with {}", operand.name)))?;
    let restored = backward::tensors(base, &description)?;
    // Those that are left over are reported as such, but for the ones that come from the config.
    let is_used = |name: &str| {
        name.starts_with("rope_") || restored.iter().any(|it| it.inputs.iter().any(|it| it == name))
    };
    let others = base.tensors().filter(|(name, _)| !is_used(name));
    let others = others.map(|(name, tensor)| Restored {
        inputs: vec![name.into()],
        name: name.into(),
        tensor: tensor.clone(),
    });
    let others: Vec<_> = others.collect();
    Ok(plain(base, restored.iter().chain(&others), findings).into())
}

/// `base` with only these tensors, and without GGUF's keys.
pub(super) fn plain<'a>(
    base: &Arc<Checkpoint>,
    restored: impl Iterator<Item = &'a Restored>,
    findings: &mut Findings,
) -> Checkpoint {
    let mut builder = Builder::new(base);
    builder.replace_all(
        restored.map(|it| (it.inputs.first().cloned(), vec![(it.name.clone(), it.tensor.clone())])),
    );
    let mut plain = builder.finish(findings);
    plain.unsupported = base.unsupported.clone();
    (plain.metadata, plain.origin.value_types) = Default::default();
    plain.history.is_gguf = Some(false);
    plain
}
