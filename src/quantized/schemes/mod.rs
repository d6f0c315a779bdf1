//! The schemes. Each knows which tensors hold its codes, and what one of those stands for.

mod awq;
mod bitsandbytes;
mod comfy;
mod compressed_tensors;
mod fp8;
mod gptq;
mod mlx;
mod mxfp4;

pub(crate) use self::comfy::METADATA_KEY;
use super::weight::Scheme;

/// Where there is no config, the first that knows a tensor takes it.
pub(super) const ALL: &[Scheme] = &[
    comfy::SCHEME,
    fp8::SCHEME,
    compressed_tensors::SCHEME,
    mxfp4::SCHEME,
    gptq::SCHEME,
    awq::SCHEME,
    bitsandbytes::SCHEME,
    mlx::SCHEME,
];
