//! Whether each quantized weight has its scales, and the config says that the model is quantized.

use super::mismatch::Mismatch;
use super::newly_quantized::NewlyQuantized;
use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::model::Part;
use crate::quantized::{CONFIG_KEYS, Scales, method_of, module_of_weight};
use crate::text::{NameList, quoted};

/// The schemes whose models always store codes. Others may quantize as they load, or only a cache.
const WITH_CODES: [&str; 7] = ["awq", "bitsandbytes", "fbgemm_fp8", "fp8", "gptq", "mlx", "mxfp4"];

/// The weights that edits have parted from their scales.
pub(super) fn parted(checkpoint: &Checkpoint) -> Option<Error> {
    let new = NewlyQuantized::of(checkpoint);
    let mut parted = new.parted();
    find_parted_as_opened(checkpoint, &new, &mut parted);
    (!parted.is_empty()).then(|| {
        Error::invalid(format!("quantized weights are parted from their scales: {parted}"))
            .with_hint("give --dequantize first, or treat all the tensors of each module alike")
    })
}

fn find_parted_as_opened(checkpoint: &Checkpoint, new: &NewlyQuantized<'_>, parted: &mut NameList) {
    let opened = checkpoint.opened();
    let before = Scales::of(opened);
    let groups = before.groups(opened);
    if groups.is_empty() {
        return;
    }
    let scales = Scales::of(checkpoint);
    let successors = checkpoint.successors();
    for names in groups.values() {
        let now = |name: &&str| successors.get(name).map(|(new, _)| *new);
        let (own_scales, codes): (Vec<&str>, Vec<_>) =
            names.iter().partition(|it| before.is_scale(it));
        let Some(weight) = codes.iter().find_map(now).filter(|it| !new.contains(it)) else {
            continue;
        };
        let is_beside = |name: &str| module_of_weight(name) == module_of_weight(weight);
        let is_whole = if scales.include(weight) {
            codes.iter().all(|it| now(it).is_some_and(is_beside))
                && own_scales
                    .iter()
                    .all(|it| now(it).is_some_and(|new| is_beside(new) && scales.is_scale(new)))
        } else {
            !own_scales.iter().filter_map(now).any(is_beside)
        };
        if !is_whole {
            parted.push(weight);
        }
    }
}

fn has_codes(part: &Part<'_>) -> bool {
    let groups = Scales::of(part.checkpoint).groups(part.checkpoint);
    groups.values().any(|names| names[0].starts_with(&part.prefix))
}

pub(super) fn mismatch(part: &Part<'_>, before: &Part<'_>) -> Option<Mismatch> {
    let scales = Scales::of(part.checkpoint);
    let is_quantized =
        part.checkpoint.names().any(|it| it.starts_with(&part.prefix) && scales.include(it));
    let stated = CONFIG_KEYS.into_iter().find(|key| part.setting(key).is_some());
    let is_stated = stated.is_some();
    let key = stated.unwrap_or("quantization_config");
    // ModelOpt names no algorithm where it has quantized only the cache.
    let has_algorithm = part.setting(&format!("{key}.quant_algo")).is_some();
    (is_quantized || is_stated).then_some(())?;
    match method_of(part.checkpoint, part.component).ok()? {
        Some(method)
            if !is_quantized
                && (WITH_CODES.contains(&&*method) || has_algorithm || has_codes(before)) =>
        {
            let message = format!(
                "says that the model is quantized by {}, but no tensor is",
                quoted(&method)
            );
            Some(Mismatch::new(
                part,
                "plain",
                &message,
                format!("remove that with --unset-config {key}"),
            ))
        }
        None if part.architecture.class.is_some()
            && !is_stated
            && has_codes(part)
            && is_weight_coded(part, &scales) =>
        {
            let message = "does not say that the model is quantized, but its tensors are";
            Some(Mismatch::new(
                part,
                "coded",
                message,
                "give --dequantize first, or set its quantization_config",
            ))
        }
        _ => None,
    }
}

/// Whether a matrix of weights holds codes. A plain model can have integers beside a scale.
fn is_weight_coded(part: &Part<'_>, scales: &Scales<'_>) -> bool {
    let is_weight = |name: &str| {
        name.rsplit('.')
            .next()
            .is_some_and(|leaf| leaf.contains("weight") || leaf.ends_with("blocks"))
    };
    let mut tensors = part
        .checkpoint
        .tensors()
        .filter(|(name, _)| name.starts_with(&part.prefix) && is_weight(name));
    tensors.any(|(name, it)| {
        it.shape().len() > 1 && !it.dtype().is_castable() && !scales.is_scale(name)
    })
}
