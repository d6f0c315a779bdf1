//! Finding the quantized weights of a checkpoint and the values that they stand for, and making them.
//!
//! The tensors say which weights are quantized. The config says by which scheme, and with which
//! settings.

mod blocks;
mod codes;
mod encoder;
mod part;
mod rounding;
mod scales;
mod schemes;
mod strips;
mod survey;
mod unscaled;
mod weight;

pub(crate) use self::encoder::{Encoder, Loader, Plain, check_finite};
pub(crate) use self::part::{CONFIG_KEYS, method_of};
pub(crate) use self::scales::{Scales, module_of_weight};
pub(crate) use self::schemes::compressed_tensors::regex_of_target;
pub(crate) use self::schemes::mxfp4::ENDINGS as MXFP4_ENDINGS;
pub(crate) use self::schemes::{ENCODERS, METADATA_KEY};
pub(crate) use self::survey::Survey;
pub(crate) use self::unscaled::unscaled_fp8;
