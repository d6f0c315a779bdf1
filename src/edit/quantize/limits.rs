//! Results whose tensors are right, and that transformers would not load as their config's model.

use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::model::Part;
use crate::quantized::Loader;
use crate::text::quoted;

/// `part` is the model before it was quantized.
pub(super) fn why_unloadable(
    part: &Part<'_>,
    quantized: &Checkpoint,
    loader: Loader,
) -> Option<Error> {
    let with_leaf = |leaf| quantized.names().filter_map(move |name| name.strip_suffix(leaf));
    let architecture = &part.architecture;
    let is_converted = |module: &&str| {
        let name = format!("{module}.weight");
        let loaded = architecture.loaded_name(&name);
        (architecture.piece(&loaded).is_some() || architecture.converted_name(&loaded).is_some())
            && !architecture.ignores(&name)
    };
    let for_vllm = |message| {
        let hint = "choose fp8-dynamic or nf4, unless the result is only for vLLM";
        Some(Error::invalid(message).with_hint(hint))
    };
    match loader {
        Loader::Comfy if part.has_loader() => {
            let message = "only ComfyUI reads fp8-comfy, and the config is for another loader";
            let hint = "write a new .safetensors file, or choose another scheme";
            return Some(Error::invalid(message).with_hint(hint));
        }
        Loader::Comfy | Loader::Bitsandbytes => return None,
        _ if architecture.takes_no_scales() => {
            let message = "transformers cannot load this architecture in that scheme";
            return Some(
                Error::invalid(message).with_hint("choose nf4, unless the result is only for vLLM"),
            );
        }
        // Inkling 2 is spared that rename.
        Loader::Fp8 if !part.config["model_type"].as_str()?.starts_with("inkling2") => {
            let name = quoted(&format!("{}.scale", with_leaf(".scale").next()?));
            let message =
                format!("in fp8, transformers would take {name} for the scale of a weight");
            return Some(
                Error::invalid(message)
                    .with_hint("choose fp8-dynamic, unless the result is only for vLLM"),
            );
        }
        _ => {}
    }
    if let Some(module) = with_leaf(".weight_packed")
        .find(|it| architecture.cannot_be_packed(&format!("{it}.weight")))
    {
        return for_vllm(format!(
            "transformers fails to load {} with its weight packed",
            quoted(module)
        ));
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
