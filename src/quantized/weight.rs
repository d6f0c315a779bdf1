//! One quantized weight, as a scheme puts it together.

use super::part::ComponentView;
use super::scales::module_and_leaf;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::format::json;
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;
use crate::text::quoted;

pub(super) struct Scheme {
    /// Its `quant_method` in a config.
    pub method: &'static str,
    /// Whether the scheme can be recognised only with a config.
    pub needs_config: bool,
    /// Whether a tensor holds the codes of a weight in this scheme.
    pub has_codes: fn(&ComponentView<'_>, &str, &Tensor) -> bool,
    pub plain: fn(&mut Pieces<'_>) -> Result<Dequantized>,
}

/// A dequantized weight.
pub(crate) struct Dequantized {
    /// The weight's name in the unquantized model.
    pub name: String,
    pub values: Formula,
    /// Whether the unquantized model stores the transpose of `values`.
    pub is_transposed: bool,
    /// The scheme's name for messages, such as "GPTQ, 4 bits".
    pub scheme: String,
}

impl Dequantized {
    pub(super) fn new(name: impl Into<String>, values: Formula, scheme: impl Into<String>) -> Self {
        Self { name: name.into(), values, is_transposed: false, scheme: scheme.into() }
    }
}

/// Looks up the tensors of one quantized weight for a scheme, and records which were used.
pub(super) struct Pieces<'a> {
    pub part: &'a ComponentView<'a>,
    /// The name of the tensor that holds the codes.
    pub name: &'a str,
    pub codes: &'a Tensor,
    pub taken: Vec<String>,
}

impl<'a> Pieces<'a> {
    /// The name of another tensor in the same module.
    pub fn beside(&self, leaf: &str) -> String {
        beside(self.name, leaf)
    }

    pub fn take_if_there(&mut self, name: &str) -> Option<&'a Tensor> {
        let tensor = self.part.checkpoint.tensors.get(name)?;
        self.taken.push(name.to_owned());
        Some(tensor)
    }

    pub fn take(&mut self, name: &str) -> Result<&'a Tensor> {
        let tensor = self.take_if_there(name).ok_or_else(|| {
            Error::not_found(format!("there is no {}", quoted(name)))
                .with_hint("give the whole model, and dequantize before you select or rename")
        })?;
        if tensor.nbytes() == 0 {
            return Err(tensor.misshapen(name, "one that has values"));
        }
        Ok(tensor)
    }

    /// Takes a tensor that must be a matrix of `dtype`, and returns it with its shape.
    pub fn take_matrix(&mut self, name: &str, dtype: Dtype) -> Result<(&'a Tensor, [u64; 2])> {
        let tensor = self.take(name)?;
        let shape = tensor.shape().try_into().ok().filter(|_| tensor.dtype() == dtype);
        Ok((tensor, shape.ok_or_else(|| tensor.misshapen(name, &format!("a matrix of {dtype}")))?))
    }

    /// Takes a tensor of float scales. U8 is read as E8M0 exponents, as in the microscaling
    /// formats.
    pub fn take_scales(&mut self, name: &str) -> Result<Tensor> {
        let tensor = self.take(name)?;
        match tensor.dtype() {
            Dtype::U8 => Ok(tensor.viewed(Dtype::F8E8M0, tensor.shape())),
            dtype if dtype.is_castable() || dtype.is_small_float() => Ok(tensor.clone()),
            _ => Err(tensor.misshapen(name, "floats")),
        }
    }

    /// Takes a tensor that holds JSON text, as some schemes store their settings, and parses it.
    pub fn take_json<T: serde::de::DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let parse = |bytes: &[u8]| json::parse(&json::decode(bytes)?);
        self.take(name)?.content.read_json(parse).map_err(|unusable| unusable.about(quoted(name)))
    }
}

pub(super) fn beside(name: &str, leaf: &str) -> String {
    format!("{}{leaf}", &name[..name.rfind('.').map_or(0, |dot| dot + 1)])
}

pub(super) fn leaf_of(name: &str) -> &str {
    module_and_leaf(name).1
}
