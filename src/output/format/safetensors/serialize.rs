//! A whole `.safetensors` file as content.

use crate::error::Result;
use crate::format::layout::{self, Padding};
use crate::format::metadata::Metadata;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// The file that has `tensors` in this order.
pub(crate) fn in_order(
    metadata: Option<&Metadata>,
    tensors: &[(&str, &Tensor)],
    padding: Padding,
) -> Result<ContentRef> {
    let specs = tensors.iter().map(|&(name, tensor)| (name, &tensor.spec));
    let header = content::bytes(layout::header(metadata, specs, padding)?);
    let data = tensors.iter().map(|(_, tensor)| tensor.content.clone());
    Ok(content::concat([header].into_iter().chain(data)))
}

/// The file that safetensors 0.8 would write, except that metadata keeps its order.
pub(crate) fn canonical<'a>(
    metadata: Option<&Metadata>,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<ContentRef> {
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_unstable_by_key(|&(name, tensor)| layout::canonical_order(name, tensor.dtype()));
    in_order(metadata, &tensors, Padding::Canonical)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(1000))]

        #[test]
        fn canonical_form_is_what_the_crate_writes(file in crate::testing::any_file()) {
            let checkpoint = crate::container::safetensors::read(&content::bytes(&*file), "").unwrap();
            let reversed = checkpoint.tensors().collect::<Vec<_>>().into_iter().rev();
            let ours = canonical(checkpoint.metadata.as_deref(), reversed).unwrap();
            prop_assert_eq!(ours.read_vec(0, ours.len()).unwrap(), file);
        }
    }
}
