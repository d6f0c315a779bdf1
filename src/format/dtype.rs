//! Element types, and how many bytes a run of elements takes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Defect, Result};
use crate::text::quoted;

macro_rules! dtypes {
    (
        $($variant:ident $name:literal $bits:literal $alias:literal,)*
        { $($block:ident $block_name:literal $number:literal $values:literal $bytes:literal,)* }
    ) => {
        /// The element type of a tensor. It serializes as its name. The order is that of
        /// safetensors, which lays a file out by it, so a new dtype may come between two others.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Dtype {
            $(#[doc = concat!("`", $name, "`")] #[serde(rename = $name)] $variant,)*
            $(#[doc = concat!("`", $block_name, "`, a block type of GGUF")] #[serde(rename = $block_name)] $block,)*
        }

        /// A pattern for every block type.
        macro_rules! any_block {
            () => { $(Dtype::$block)|* };
        }
        pub(crate) use any_block;

        impl Dtype {
            /// The dtypes that a safetensors file can hold.
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];
            /// The GGUF block types, each with its ggml type id.
            const BLOCKS: &[(Self, u64)] = &[$((Self::$block, $number),)*];

            /// Its name in a header, such as `BF16`.
            #[must_use]
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* $(Self::$block => $block_name,)* }
            }

            /// The bits in one element, rounded up for a block type.
            pub(crate) const fn bits(self) -> u64 {
                match self { $(Self::$variant => $bits,)* $(Self::$block => u64::div_ceil(8 * $bytes, $values),)* }
            }

            /// Its name in NumPy, ml_dtypes and most frameworks.
            pub(crate) const fn alias(self) -> &'static str {
                match self { $(Self::$variant => $alias,)* $(Self::$block => $block_name,)* }
            }

            pub(crate) const fn block(self) -> Option<Block> {
                match self {
                    $(Self::$block => Some(Block { values: $values, bytes: $bytes }),)*
                    _ => None,
                }
            }
        }
    };
}

dtypes! {
    Bool "BOOL" 8 "bool",
    F4 "F4" 4 "float4_e2m1fn",
    F6E2M3 "F6_E2M3" 6 "float6_e2m3fn",
    F6E3M2 "F6_E3M2" 6 "float6_e3m2fn",
    U8 "U8" 8 "uint8",
    I8 "I8" 8 "int8",
    F8E5M2 "F8_E5M2" 8 "float8_e5m2",
    F8E4M3 "F8_E4M3" 8 "float8_e4m3fn",
    F8E8M0 "F8_E8M0" 8 "float8_e8m0fnu",
    F8E4M3Fnuz "F8_E4M3FNUZ" 8 "float8_e4m3fnuz",
    F8E5M2Fnuz "F8_E5M2FNUZ" 8 "float8_e5m2fnuz",
    I16 "I16" 16 "int16",
    U16 "U16" 16 "uint16",
    F16 "F16" 16 "float16",
    BF16 "BF16" 16 "bfloat16",
    I32 "I32" 32 "int32",
    U32 "U32" 32 "uint32",
    F32 "F32" 32 "float32",
    C64 "C64" 64 "complex64",
    F64 "F64" 64 "float64",
    I64 "I64" 64 "int64",
    U64 "U64" 64 "uint64",
    // Block types: variant, name, ggml type id, values per block and bytes per block.
    {
        Q1_0 "Q1_0" 41 128 18,
        Q2_0 "Q2_0" 42 64 18,
        Q4_0 "Q4_0" 2 32 18,
        Q4_1 "Q4_1" 3 32 20,
        Q5_0 "Q5_0" 6 32 22,
        Q5_1 "Q5_1" 7 32 24,
        Q8_0 "Q8_0" 8 32 34,
        Q8_1 "Q8_1" 9 32 36,
        Q2K "Q2_K" 10 256 84,
        Q3K "Q3_K" 11 256 110,
        Q4K "Q4_K" 12 256 144,
        Q5K "Q5_K" 13 256 176,
        Q6K "Q6_K" 14 256 210,
        Q8K "Q8_K" 15 256 292,
        IQ1S "IQ1_S" 19 256 50,
        IQ1M "IQ1_M" 29 256 56,
        IQ2XXS "IQ2_XXS" 16 256 66,
        IQ2XS "IQ2_XS" 17 256 74,
        IQ2S "IQ2_S" 22 256 82,
        IQ3XXS "IQ3_XXS" 18 256 98,
        IQ3S "IQ3_S" 21 256 110,
        IQ4NL "IQ4_NL" 20 32 18,
        IQ4XS "IQ4_XS" 23 256 136,
        TQ1_0 "TQ1_0" 34 256 54,
        TQ2_0 "TQ2_0" 35 256 66,
        MXFP4 "MXFP4" 39 32 17,
        NVFP4 "NVFP4" 40 64 36,
    }
}

/// The size of a GGUF block, which stores a run of quantized values with their scales.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub values: u64,
    pub bytes: u64,
}

/// What the elements of a dtype are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NumberKind {
    Boolean,
    Integer,
    /// A float of at most 32 bits.
    Single,
    Double,
    Complex,
    /// A sub-byte dtype with no standard packing, so its values cannot be read.
    Opaque,
}

impl Dtype {
    pub(crate) fn number_kind(self) -> NumberKind {
        match self {
            Self::Bool => NumberKind::Boolean,
            Self::U8
            | Self::I8
            | Self::U16
            | Self::I16
            | Self::U32
            | Self::I32
            | Self::U64
            | Self::I64 => NumberKind::Integer,
            Self::F4
            | Self::F8E5M2
            | Self::F8E4M3
            | Self::F8E8M0
            | Self::F8E4M3Fnuz
            | Self::F8E5M2Fnuz
            | Self::F16
            | Self::BF16
            | Self::F32
            | any_block!() => NumberKind::Single,
            Self::F64 => NumberKind::Double,
            Self::C64 => NumberKind::Complex,
            Self::F6E2M3 | Self::F6E3M2 => NumberKind::Opaque,
        }
    }

    pub(crate) fn is_block(self) -> bool {
        self.block().is_some()
    }

    /// Whether it is a float of 4 or 8 bits.
    pub(crate) fn is_small_float(self) -> bool {
        self.number_kind() == NumberKind::Single && self.bits() <= 8 && !self.is_block()
    }

    pub(crate) fn is_fp8(self) -> bool {
        self.is_small_float() && self.bits() == 8
    }

    /// The dtypes that ggml has, each with its number there.
    fn of_ggml() -> impl Iterator<Item = (Self, u64)> {
        use Dtype::{BF16, F16, F32, F64, I8, I16, I32, I64};
        let plain =
            [(F32, 0), (F16, 1), (I8, 24), (I16, 25), (I32, 26), (I64, 27), (F64, 28), (BF16, 30)];
        plain.into_iter().chain(Self::BLOCKS.iter().copied())
    }

    pub(crate) fn from_ggml(number: u64) -> Option<Self> {
        Self::of_ggml().find(|&(_, each)| each == number).map(|(dtype, _)| dtype)
    }

    pub(crate) fn in_ggml(self) -> Option<u64> {
        Self::of_ggml().find(|&(dtype, _)| dtype == self).map(|(_, number)| number)
    }

    /// The dtype with this header name, in any letter case.
    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name().eq_ignore_ascii_case(name))
    }

    /// The dtype as people type it: `BF16`, `bf16`, `bfloat16` or `torch.bfloat16`.
    pub(crate) fn from_spelling(text: &str) -> Result<Self, Defect> {
        let word = text.trim().rsplit('.').next().unwrap_or_default();
        let mut blocks = Self::BLOCKS.iter().map(|&(dtype, _)| dtype);
        Self::from_name(word)
            .or_else(|| blocks.find(|dtype| dtype.name().eq_ignore_ascii_case(word)))
            .or_else(|| Self::ALL.iter().copied().find(|d| d.alias().eq_ignore_ascii_case(word)))
            .ok_or_else(|| {
                Defect::new(format!("has the unknown dtype {}", quoted(text)))
                    .with_hint(format!("the dtypes are {}", Self::list()))
            })
    }

    pub(crate) fn list() -> String {
        Self::ALL.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(", ")
    }

    /// The bytes in one element, rounded up.
    pub(crate) fn width(self) -> u64 {
        self.bits().div_ceil(8)
    }

    /// How many whole elements `bytes` hold.
    pub(crate) fn elements_in(self, bytes: u64) -> u64 {
        match self.block() {
            Some(block) => bytes / block.bytes * block.values,
            None => (u128::from(bytes) * 8 / u128::from(self.bits())) as u64,
        }
    }

    /// The bytes that `elements` take, unless they end inside a byte or a block, or exceed any file.
    pub(crate) fn bytes_of(self, elements: u64) -> Option<u64> {
        let bits = match self.block() {
            Some(block) if !elements.is_multiple_of(block.values) => return None,
            Some(block) => u128::from(elements / block.values) * u128::from(8 * block.bytes),
            None => u128::from(elements) * u128::from(self.bits()),
        };
        let bytes = i64::try_from(bits / 8).ok()?;
        bits.is_multiple_of(8).then_some(bytes as u64)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// A dtype and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub dtype: Dtype,
    pub shape: Box<[u64]>,
}

impl Spec {
    pub fn new(dtype: Dtype, shape: impl Into<Box<[u64]>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The number of elements, or `None` if that overflows.
    pub fn elements(&self) -> Option<u64> {
        if self.shape.contains(&0) {
            return Some(0);
        }
        self.shape.iter().try_fold(1_u64, |product, &size| product.checked_mul(size))
    }

    pub fn nbytes(&self) -> Option<u64> {
        self.dtype.bytes_of(self.elements()?)
    }

    /// Fails unless a tensor of this dtype and shape has exactly `length` bytes.
    pub fn check_length(&self, length: u64) -> Result<(), Defect> {
        let needs = match self.nbytes() {
            Some(needed) if needed == length => return Ok(()),
            Some(needed) => format!("needs {needed}"),
            None if self.dtype.is_block() => "does not fill a whole number of blocks".to_owned(),
            None if self.dtype.bits() < 8 && self.elements().is_some() => {
                "does not fill a whole number of bytes".to_owned()
            }
            None => "is larger than any file".to_owned(),
        };
        Err(Defect::new(format!("has {length} bytes, but {self} {needs}")))
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {:?}", self.dtype, self.shape)
    }
}
