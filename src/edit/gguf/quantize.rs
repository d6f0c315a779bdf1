//! Giving a GGUF's tensors the types that they are stored in.

use std::sync::Arc;

use super::keys;
use super::translate::translate;
use crate::checkpoint::Checkpoint;
use crate::edit::builder::Builder;
use crate::edit::findings::Findings;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::gguf::{self, Imatrix, Keys, Mix, must_be_f32};
use crate::text::{NameList, quoted};

/// Keeps an importance matrix for the next time that the checkpoint is quantized.
pub(crate) fn with_imatrix(
    base: &Arc<Checkpoint>,
    imatrix: &Arc<Checkpoint>,
    findings: &mut Findings,
) -> Arc<Checkpoint> {
    let mut builder = Builder::new(base);
    builder.mix_in(imatrix, findings);
    let mut edited = builder.finish(findings);
    edited.history.imatrix = Some(imatrix.clone());
    edited.into()
}

pub(crate) fn quantize(
    base: &Arc<Checkpoint>,
    mix: Mix,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let gguf = translate(base, findings)?;
    let imatrix = gguf.history.imatrix.as_ref().map(|file| Imatrix::of(file, &gguf)).transpose()?;
    let types = mix.types(&gguf, imatrix.is_some())?;
    // llama.cpp keeps the experts of gpt-oss as they were trained, in every type of file.
    let is_kept = |name: &str, dtype| [dtype, Dtype::MXFP4].contains(&gguf.tensors[name].dtype());
    let changed = types.iter().filter(|&&(name, dtype)| !is_kept(name, dtype));
    let quantized: NameList = changed
        .map(|(name, _)| name)
        .filter(|name| !gguf.tensors[**name].dtype().is_castable())
        .collect();
    if !quantized.is_empty() {
        return Err(Error::invalid(format!(
            "some tensors are already quantized, to other types than in {}: {quantized}",
            mix.name
        ))
        .with_hint(
            "start from the unquantized model; or give --dequantize f32 first, and lose more",
        ));
    }
    let mut builder = checking_values(&gguf);
    for (name, dtype) in
        types.into_iter().filter(|(name, _)| gguf.tensors[*name].dtype().is_castable())
    {
        let tensor = &gguf.tensors[name];
        let stored = if dtype.is_block() {
            gguf::encoded(name, tensor, dtype, imatrix.as_ref().and_then(|it| it.get(name)))?
        } else {
            tensor.finite(dtype, &builder.overflow(name))
        };
        builder.set(name, stored.edited());
    }
    finish(builder, mix, findings)
}

/// A builder in which every float fails to be read unless it is finite.
fn checking_values(gguf: &Arc<Checkpoint>) -> Builder<'_> {
    let mut builder = Builder::new(gguf);
    for (name, tensor) in gguf.tensors().filter(|(_, it)| it.dtype().is_castable()) {
        let overflow = builder.overflow(name);
        builder.set(name, tensor.finite(tensor.dtype(), &overflow).watched(overflow));
    }
    builder
}

fn finish(builder: Builder<'_>, mix: Mix, findings: &mut Findings) -> Result<Arc<Checkpoint>> {
    let mut stored = builder.finish(findings);
    stored.history.imatrix = None;
    stored.history.is_gguf = Some(true);
    let keys = [("general.quantization_version", 2), ("general.file_type", mix.number)];
    keys::set(&mut stored, Keys::from(keys.map(|(key, number)| (key.to_owned(), number.into()))))?;
    Ok(stored.into())
}

/// A checkpoint as a GGUF that llama.cpp can run. No value is rounded.
pub(crate) fn ready_to_write(
    base: &Arc<Checkpoint>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let mut gguf = translate(base, findings)?;
    if let Some(lost) = gguf::lost_tensors(&gguf) {
        Arc::make_mut(&mut gguf).history.unloadable.get_or_insert(lost);
    }
    let was_f32 = |name| {
        gguf.opened()
            .tensors
            .get(gguf.name_when_opened(name))
            .is_some_and(|it| it.dtype() == Dtype::F32)
    };
    for (name, tensor) in gguf.tensors() {
        let is_narrowed =
            must_be_f32(name, tensor.shape()) && tensor.dtype() != Dtype::F32 && was_f32(name);
        if is_narrowed || (tensor.dtype() == Dtype::F64 && gguf::is_known(&gguf)) {
            return Err(Error::invalid(format!(
                "llama.cpp cannot compute with {} as {}",
                quoted(name),
                tensor.dtype()
            ))
            .with_hint("choose a GGUF's type with --quantize, as in --quantize bf16"));
        }
    }
    // The type of a file is that of most of its values, unless some are in blocks.
    let values = |mix: &Mix| {
        gguf.tensors
            .values()
            .filter(|it| it.dtype() == mix.dtype)
            .map(|it| u128::from(it.elements()))
            .sum::<u128>()
    };
    let floats = Mix::ALL
        .into_iter()
        .filter(|mix| [Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::MXFP4].contains(&mix.dtype));
    let main = floats.max_by_key(values).unwrap_or(Mix::ALL[0]);
    let was_dequantized =
        gguf.block_tensors().is_empty() && !gguf.opened().block_tensors().is_empty();
    if gguf.history.imatrix.is_some() {
        return Err(Error::usage("--imatrix is of no use without --quantize")
            .with_hint("add one, as in --quantize q4_k_m"));
    }
    match (base.is_gguf(), was_dequantized && gguf::is_known(&gguf)) {
        (false, _) => finish(checking_values(&gguf), main, findings),
        (true, true) => finish(Builder::new(&gguf), main, findings),
        (true, false) => Ok(gguf),
    }
}
