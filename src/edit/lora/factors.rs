//! The two thin matrices of one adapted layer.

use indexmap::IndexMap;

use super::keys::{Key, KeyRole};
use super::settings::{Settings, unknown};
use crate::error::{Error, Result};
use crate::model::head;
use crate::tensor::Tensor;
use crate::tensor::low_rank::{Magnitudes, Update};
use crate::text::quoted;

/// An adapter's tensors for one layer, each with its name.
pub(super) type Module<'a> = IndexMap<KeyRole, (&'a str, &'a Tensor)>;

#[derive(Clone)]
pub(super) struct Factors {
    /// The B matrix, of shape `[outputs, rank]`.
    pub up: Tensor,
    /// The A matrix, of shape `[rank, inputs]` followed for a convolution by its kernel's sizes.
    pub down: Tensor,
    pub scale: f64,
    pub magnitudes: Option<Tensor>,
    pub is_embedding: bool,
}

/// A module's A and B, each with its name. Fails unless all its tensors are numbers.
pub(super) fn down_and_up<'a>(module: &Module<'a>) -> Result<[(&'a str, &'a Tensor); 2]> {
    for (&role, &(name, tensor)) in module {
        let is_number = tensor.dtype().is_castable()
            || tensor.dtype().is_small_float()
            || (role == KeyRole::Alpha && tensor.dtype().is_integer());
        if !is_number {
            return Err(tensor.misshapen(name, "floats"));
        }
    }
    let down = *module.get(&KeyRole::Down).ok_or_else(|| lacking(module, "lora_A or lora_down"))?;
    let up = *module.get(&KeyRole::Up).ok_or_else(|| lacking(module, "lora_B or lora_up"))?;
    Ok([down, up])
}

fn lacking(module: &Module<'_>, what: &str) -> Error {
    Error::invalid(format!("{} has no {what} beside it", quoted(module[0].0)))
}

impl Factors {
    /// `path` is what the patterns of the settings are matched against.
    pub fn of(
        module: &Module<'_>,
        path: &str,
        settings: Option<&Settings>,
        strength: f64,
    ) -> Result<Self> {
        let [(down_name, down), (up_name, up)] = down_and_up(module)?;
        let key = Key::parse(down_name);
        // mlx-lm keeps each factor transposed.
        let [down, up] =
            [down, up].map(|it| if key.is_of_mlx { it.transposed() } else { it.clone() });
        let &[rank, _, ..] = down.shape() else {
            return Err(down.misshapen(down_name, "[rank, inputs]"));
        };
        let outputs = up.elements() / rank;
        if !up.shape().starts_with(&[outputs, rank]) {
            return Err(up.misshapen(up_name, &format!("[outputs, {rank}]")));
        }
        let magnitudes = module.get(&KeyRole::Magnitudes).copied();
        let is_embedding =
            key.is_embedding || (key.is_of_mlx && head::is_embedding(&format!("{path}.weight")));
        match magnitudes {
            Some(_) if is_embedding && key.is_of_mlx => {
                return Err(unknown("mlx-lm's DoRA on an embedding"));
            }
            Some((name, tensor)) if tensor.elements() != outputs => {
                return Err(tensor.misshapen(name, "one for each output"));
            }
            None if settings.is_some_and(|it| it.uses_dora) => {
                return Err(lacking(module, "lora_magnitude_vector"));
            }
            _ => {}
        }
        let scale = match (module.get(&KeyRole::Alpha), settings) {
            (Some((name, alpha)), _) if alpha.elements() != 1 => {
                return Err(alpha.misshapen(name, "one number"));
            }
            (Some((_, alpha)), _) => match alpha.read_f64(0, 1)?[0] {
                // In kohya's files, an alpha of zero means that alpha equals the rank.
                0.0 => 1.0,
                alpha => alpha / rank as f64,
            },
            (None, Some(settings)) => settings.scale(path, rank)?,
            (None, None) => 1.0,
        };
        Ok(Self {
            up: up.viewed(up.dtype(), &[outputs, rank]),
            down,
            scale: scale * strength,
            magnitudes: magnitudes.filter(|_| strength != 0.0).map(|(_, tensor)| tensor.clone()),
            is_embedding,
        })
    }

    pub fn plain(up: Tensor, down: Tensor, scale: f64) -> Self {
        Self { up, down, scale, magnitudes: None, is_embedding: false }
    }

    /// The shape of the weight that the factors update: `[outputs, inputs]`, then any kernel sizes.
    pub fn shape(&self) -> Vec<u64> {
        [&self.up.shape()[..1], &self.down.shape()[1..]].concat()
    }

    /// The low-rank update for a weight of `shape`, or `None` if the factors do not fit it.
    pub fn update(&self, shape: &[u64], is_transposed: bool) -> Option<Update> {
        let mut own = self.shape();
        let scale = self.scale;
        let magnitudes = self.magnitudes.clone();
        let magnitudes =
            magnitudes.map(|values| Magnitudes { values, are_of_columns: is_transposed });
        if is_transposed {
            own.reverse();
            return (own.len() == 2 && own == shape).then(|| Update {
                left: self.down.matrix_transposed(),
                right: self.up.matrix_transposed(),
                scale,
                magnitudes,
            });
        }
        // A layer can be linear in one library and a convolution of size 1 in another.
        let (short, long) = if own.len() < shape.len() { (&*own, shape) } else { (shape, &*own) };
        let more = long.strip_prefix(short).filter(|_| short.len() > 1)?;
        more.iter().all(|&size| size == 1).then(|| Update {
            left: self.up.clone(),
            right: self.down.clone(),
            scale,
            magnitudes,
        })
    }
}
