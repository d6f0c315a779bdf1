//! Finding the quantized weights of a checkpoint, and the values that they stand for.
//!
//! The tensors say which weights are quantized. The config says by which scheme, and with which
//! settings.

mod blocks;
mod codes;
mod part;
mod scales;
mod schemes;
mod survey;
mod unscaled;
mod weight;

pub(crate) use self::part::method_of;
pub(crate) use self::part::{CONFIG_KEYS, SETTINGS_FILES};
pub(crate) use self::scales::{Scales, module_of_weight};
pub(crate) use self::schemes::METADATA_KEY;
pub(crate) use self::survey::Survey;
pub(crate) use self::unscaled::unscaled_fp8;
