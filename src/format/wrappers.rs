//! Tensor names as torch's wrappers leave them.

use std::borrow::Cow;

/// The parts that torch's wrappers put in the middle of names.
const WRAPPERS: [&str; 3] = ["_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."];

pub(crate) fn without_wrappers(name: &str) -> Cow<'_, str> {
    let present = WRAPPERS.iter().filter(|wrapper| name.contains(*wrapper));
    present.fold(name.into(), |name, wrapper| name.replace(wrapper, "").into())
}
