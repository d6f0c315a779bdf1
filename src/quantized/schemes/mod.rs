//! The quantization schemes. Each recognises its tensors of codes, and dequantizes them.

mod awq;
mod bitsandbytes;
mod comfy;
mod compressed_tensors;
mod fbgemm;
mod fp8;
mod gptq;
mod mlx;
mod modelopt;
mod mxfp4;

pub(crate) use self::comfy::METADATA_KEY;
use super::weight::Scheme;

/// All schemes. Without a config, the first that recognises a tensor is used.
pub(super) const ALL: &[Scheme] = &[
    comfy::SCHEME,
    fp8::SCHEME,
    compressed_tensors::SCHEME,
    mxfp4::SCHEME,
    gptq::SCHEME,
    awq::SCHEME,
    bitsandbytes::SCHEME,
    mlx::SCHEME,
    modelopt::SCHEME,
    fbgemm::SCHEME,
];
