//! The quantization schemes. Each recognises its tensors of codes, and dequantizes them. Some
//! can also be written.

mod awq;
mod bitsandbytes;
mod comfy;
pub(super) mod compressed_tensors;
mod fbgemm;
mod fp8;
mod gptq;
mod mlx;
mod modelopt;
pub(super) mod mxfp4;

pub(crate) use self::comfy::METADATA_KEY;
use super::encoder::Encoder;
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

pub(crate) const ENCODERS: &[Encoder] = &[
    fp8::ENCODER,
    compressed_tensors::encode::FP8_DYNAMIC,
    compressed_tensors::encode::W8A16,
    compressed_tensors::encode::W4A16,
    compressed_tensors::encode::NVFP4A16,
    bitsandbytes::encode::NF4,
    comfy::ENCODER,
];
