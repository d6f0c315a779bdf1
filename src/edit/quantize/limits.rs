//! Results whose tensors are right, and that transformers would not load as their config's model.

use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::model::Part;
use crate::text::quoted;

/// `part` is the model before it was quantized.
pub(super) fn why_unloadable(part: &Part<'_>, quantized: &Checkpoint) -> Option<Error> {
    let with_leaf = |leaf| quantized.names().filter_map(move |name| name.strip_suffix(leaf));
    let architecture = &part.architecture;
    let is_converted = |module: &&str| {
        let name = format!("{module}.weight");
        let loaded = architecture.loaded_name(&name);
        (architecture.piece(&loaded).is_some() || architecture.converted_name(&loaded).is_some())
            && !architecture.ignores(&name)
    };
    let for_vllm = |message| {
        let hint = "choose fp8 or fp8-dynamic, unless the result is only for vLLM";
        Some(Error::invalid(message).with_hint(hint))
    };
    if part.has_loader() && with_leaf(".comfy_quant").next().is_some() {
        let message = "only ComfyUI reads fp8-comfy, and the config is for another loader";
        let hint = "write a new .safetensors file, or choose another scheme";
        return Some(Error::invalid(message).with_hint(hint));
    }
    if with_leaf(".weight_global_scale").any(|it| is_converted(&it)) {
        let message = "transformers ignores the global scales of experts in NVFP4, and would compute nonsense";
        return for_vllm(message.to_owned());
    }
    with_leaf(".weight_packed").next()?;
    let left = quoted(with_leaf(".weight").find(is_converted)?);
    for_vllm(format!(
        "transformers rearranges {left} as it loads, and in this scheme fails if that is not quantized"
    ))
}
